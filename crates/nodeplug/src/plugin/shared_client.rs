//! The host's connection to one socket.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use nodeplug_wire::FileId;
use nodeplug_wire::client::Client;
use tokio::sync::watch;

use super::call_error::CallError;
use crate::runtime::lock;

/// The one connection to a socket, shared by the handshake, the handler and the host's monitoring.
#[derive(Debug)]
pub(crate) struct SharedClient {
    path: PathBuf,
    /// If set, a socket that has replaced this file is not talked to: it is another generation.
    only_file: Option<FileId>,
    client: Mutex<Option<Client>>,
    /// The socket that the latest connection was made to.
    connected_file: watch::Sender<Option<FileId>>,
}

impl SharedClient {
    pub(crate) fn new(path: PathBuf, only_file: Option<FileId>) -> Arc<Self> {
        Arc::new(Self {
            path,
            only_file,
            client: Mutex::new(None),
            connected_file: watch::Sender::new(None),
        })
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    /// Gives the connection that is open, or else opens one.
    pub(crate) async fn connect(&self) -> Result<Client, CallError> {
        if let Some(client) = &*lock(&self.client)
            && !client.is_closed()
        {
            return Ok(client.clone());
        }

        let client = Client::connect(&self.path)
            .await
            .map_err(CallError::client)?;
        if self.only_file.is_some_and(|file| file != client.file()) {
            return Err(CallError::replaced(self.path.clone()));
        }

        *lock(&self.client) = Some(client.clone());
        self.connected_file.send_replace(Some(client.file()));
        Ok(client)
    }

    /// Lets the connection close once the calls that use it have ended.
    pub(crate) fn disconnect(&self) {
        *lock(&self.client) = None;
    }

    pub(crate) fn connected_file(&self) -> Option<FileId> {
        *self.connected_file.borrow()
    }

    /// Returns once the latest connection is to another socket than `file`.
    pub(crate) async fn moved_from(&self, file: Option<FileId>) {
        let mut files = self.connected_file.subscribe();
        // This fails only when the sender is gone, and `self` has it.
        let _ = files.wait_for(|&connected| connected != file).await;
    }
}
