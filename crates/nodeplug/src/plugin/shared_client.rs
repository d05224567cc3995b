//! The host's connection to one socket.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use nodeplug_wire::FileId;
use nodeplug_wire::client::Client;

use super::call_error::CallError;
use crate::runtime::lock;

/// The one connection to a socket, shared by the handshake, the handler and the host's monitoring.
#[derive(Debug)]
pub(crate) struct SharedClient {
    path: PathBuf,
    /// If set, a socket that has replaced this file is not talked to: it is another generation.
    file: Option<FileId>,
    client: Mutex<Option<Client>>,
}

impl SharedClient {
    pub(crate) fn new(path: PathBuf, file: Option<FileId>) -> Arc<Self> {
        Arc::new(Self {
            path,
            file,
            client: Mutex::new(None),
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
        // The file is looked at after connecting, so that it cannot be replaced in between unseen.
        if let Some(file) = self.file
            && FileId::at(&self.path).ok() != Some(file)
        {
            return Err(CallError::replaced(self.path.clone()));
        }

        *lock(&self.client) = Some(client.clone());
        Ok(client)
    }

    /// Lets the connection close once the calls that use it have ended.
    pub(crate) fn disconnect(&self) {
        *lock(&self.client) = None;
    }
}
