//! The host's connection to one socket.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use nodeplug_wire::client::Client;
use nodeplug_wire::{FileId, IdleConnection};
use tokio::sync::watch;

use super::call_error::CallError;

/// The one connection to a socket, shared by the handshake, the handler and the host's monitoring.
#[derive(Debug)]
pub(crate) struct SharedClient {
    path: PathBuf,
    /// If set, a socket that has replaced this file is not talked to: it is another generation.
    only_file: Option<FileId>,
    client: watch::Sender<Option<Client>>,
    failed_connects: watch::Sender<()>,
    /// The socket that the latest connection was made to.
    connected_file: watch::Sender<Option<FileId>>,
}

impl SharedClient {
    pub(crate) fn new(path: PathBuf, only_file: Option<FileId>) -> Arc<Self> {
        Arc::new(Self {
            path,
            only_file,
            client: watch::Sender::new(None),
            failed_connects: watch::Sender::new(()),
            connected_file: watch::Sender::new(None),
        })
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    /// Gives the connection that is open, or else opens one.
    pub(crate) async fn connect(&self) -> Result<Client, CallError> {
        if let Some(client) = self.open_client() {
            return Ok(client);
        }

        let client = match Client::connect(&self.path).await {
            Ok(client) => client,
            Err(error) => {
                self.failed_connects.send_replace(());
                return Err(CallError::client(error));
            }
        };
        if self.is_other_generation(client.file()) {
            return Err(CallError::replaced(self.path.clone()));
        }
        // Calls that began together share the connection of the first.
        if let Some(first) = self.open_client() {
            return Ok(first);
        }

        self.client.send_replace(Some(client.clone()));
        self.connected_file.send_replace(Some(client.file()));
        Ok(client)
    }

    fn open_client(&self) -> Option<Client> {
        let client = self.client.borrow().clone();
        client.filter(|client| !client.is_closed())
    }

    /// Lets the connection close once the calls that use it have ended.
    pub(crate) fn disconnect(&self) {
        self.client.send_replace(None);
    }

    /// Closes the connection unless a call or a stream is on it. Its buffers are most of what a
    /// plugin costs.
    pub(crate) fn disconnect_if_unused(&self) {
        self.client.send_if_modified(|slot| {
            let closed = slot.take_if(|client| !client.is_shared());
            closed.is_some()
        });
    }

    /// Returns when the server closes a connection, or takes none.
    ///
    /// While no connection is open for calls, it holds an idle one in its place. So a socket takes
    /// one descriptor either way.
    pub(crate) async fn hung_up(&self) {
        let mut clients = self.client.subscribe();
        loop {
            let closed = clients.borrow().as_ref().map(Client::closed);
            if let Some(closed) = closed {
                tokio::select! {
                    // It also closes when we disconnect, which says nothing of the server.
                    biased;
                    _ = clients.wait_for(Option::is_none) => {}
                    () = closed => return,
                }
            } else {
                let mut failed_connects = self.failed_connects.subscribe();
                tokio::select! {
                    biased;
                    () = self.hold_idle_connection() => return,
                    // A server may live on after its file has gone, and no call can reach it then.
                    _ = failed_connects.changed() => return,
                    _ = clients.wait_for(Option::is_some) => {}
                }
            }
        }
    }

    async fn hold_idle_connection(&self) {
        // The box keeps the room for connecting from being taken for as long as the plugin lives.
        if let Ok(connection) = Box::pin(IdleConnection::dial(&self.path)).await
            && !self.is_other_generation(connection.file())
        {
            connection.hold().await;
        }
    }

    fn is_other_generation(&self, file: FileId) -> bool {
        self.only_file.is_some_and(|only| only != file)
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
