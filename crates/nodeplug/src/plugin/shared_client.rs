//! The host's connection to one socket.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use nodeplug_util::FileId;
use nodeplug_wire::IdleConnection;
use nodeplug_wire::client::Client;
use tokio::sync::watch;

use super::call_error::CallError;

/// The single connection to a socket, shared by the handshake, the handler and monitoring.
#[derive(Debug)]
pub(crate) struct SharedClient {
    path: PathBuf,
    /// If set, the only socket file to which this client may connect. A socket that has replaced
    /// this file at `path` belongs to another generation, so a connection to it is rejected.
    only_file: Option<FileId>,
    client: watch::Sender<Option<Client>>,
    /// Notified each time that a connection attempt fails.
    failed_connects: watch::Sender<()>,
    /// The socket file of the most recent connection.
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

    /// Returns the open connection, or opens a new one.
    pub(crate) async fn connect(&self) -> Result<Client, CallError> {
        if let Some(client) = self.existing_client() {
            return Ok(client);
        }

        let client = match Client::connect(&self.path).await {
            Ok(client) => client,
            Err(error) => {
                self.failed_connects.send_replace(());
                return Err(CallError::from_client_error(error));
            }
        };
        if self.is_other_generation(client.file_id()) {
            return Err(CallError::replaced(self.path.clone()));
        }
        // Concurrent callers share whichever connection was established first.
        if let Some(first) = self.existing_client() {
            return Ok(first);
        }

        self.client.send_replace(Some(client.clone()));
        self.connected_file.send_replace(Some(client.file_id()));
        Ok(client)
    }

    fn existing_client(&self) -> Option<Client> {
        let client = self.client.borrow().clone();
        client.filter(|client| !client.is_closed())
    }

    /// Closes the connection once the calls that use it have finished.
    pub(crate) fn disconnect(&self) {
        self.client.send_replace(None);
    }

    /// Closes the connection unless a call or a stream is using it. The connection's buffers are
    /// most of the memory that a plugin costs.
    pub(crate) fn disconnect_if_unused(&self) {
        self.client.send_if_modified(|slot| {
            let closed = slot.take_if(|client| !client.is_shared());
            closed.is_some()
        });
    }

    /// Waits until the server closes a connection, or until a connection attempt fails.
    ///
    /// While no gRPC connection is open, this function holds an idle connection instead. The host
    /// therefore uses one file descriptor for the socket in either case.
    pub(crate) async fn wait_for_hang_up(&self) {
        let mut clients = self.client.subscribe();
        loop {
            let closed = clients.borrow().as_ref().map(Client::closed);
            if let Some(closed) = closed {
                tokio::select! {
                    // The connection also closes when we disconnect, which is not a server failure.
                    biased;
                    _ = clients.wait_for(Option::is_none) => {}
                    () = closed => return,
                }
            } else {
                let mut failed_connects = self.failed_connects.subscribe();
                tokio::select! {
                    biased;
                    () = self.hold_idle_connection() => return,
                    // A server may keep running after its socket file is removed, but no call can
                    // reach it then.
                    _ = failed_connects.changed() => return,
                    _ = clients.wait_for(Option::is_some) => {}
                }
            }
        }
    }

    async fn hold_idle_connection(&self) {
        // Box the dial future, so that its memory is freed once the connection is established.
        if let Ok(connection) = Box::pin(IdleConnection::dial(&self.path)).await
            && !self.is_other_generation(connection.file_id())
        {
            connection.hold_until_closed().await;
        }
    }

    fn is_other_generation(&self, file: FileId) -> bool {
        self.only_file.is_some_and(|only| only != file)
    }

    pub(crate) fn connected_file(&self) -> Option<FileId> {
        *self.connected_file.borrow()
    }

    /// Waits until the most recent connection is to a socket other than `file`.
    pub(crate) async fn wait_for_different_file(&self, file: Option<FileId>) {
        let mut files = self.connected_file.subscribe();
        // This fails only when the sender is dropped, and `self` owns the sender.
        let _ = files.wait_for(|&connected| connected != file).await;
    }
}
