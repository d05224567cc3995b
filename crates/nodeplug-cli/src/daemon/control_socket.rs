//! Serves the control socket, and restores the socket and the lock if the root is deleted.

use std::time::Duration;

use anyhow::Context;
use nodeplug_util::disk;
use nodeplug_wire::{Listener, SocketFile};
use tokio_util::sync::CancellationToken;

use super::agent::Agent;
use super::api;
use crate::root::{Root, RootLock};

/// The delay before the root is recreated, so that a program that is deleting it can finish first.
const REBIND_DELAY: Duration = Duration::from_millis(500);

/// The control socket of a root, with the lock that entitles this host to bind it.
pub(super) struct ControlSocket<'a> {
    root: &'a Root,
    lock: RootLock,
    listener: Listener,
}

impl<'a> ControlSocket<'a> {
    pub(super) async fn bind(root: &'a Root, lock: RootLock) -> anyhow::Result<Self> {
        let listener = Listener::bind(&root.control_socket()).await?;
        Ok(Self {
            root,
            lock,
            listener,
        })
    }

    /// Serves the control API until `shutdown`, and then removes the socket and returns the lock.
    ///
    /// If the root is deleted, this recreates it and locks it again, so that no second host can
    /// start there. If locking fails, this returns an error and the host must exit, because it must
    /// not run without the lock.
    pub(super) async fn serve(
        mut self,
        agent: Agent,
        shutdown: &CancellationToken,
    ) -> anyhow::Result<RootLock> {
        loop {
            let file = self.listener.file();
            tokio::select! {
                _ = api::serve(self.listener, agent.clone()) => {}
                () = wait_until_rebind_is_due(&file) => {}
                () = shutdown.cancelled() => {
                    if let Err(error) = file.remove().await {
                        tracing::warn!("cannot remove the control socket: {error}");
                    }
                    return Ok(self.lock);
                }
            }

            tracing::warn!("the control socket was removed; locking the root directory again");
            let root = self.root.clone();
            let renewal = disk::run(self.root.path(), move || self.lock.reacquire(&root));
            let lock = renewal.await.context("cannot lock the root again")??;
            self = Self::bind(self.root, lock).await?;
        }
    }
}

async fn wait_until_rebind_is_due(file: &SocketFile) {
    file.displaced().await;
    tokio::time::sleep(REBIND_DELAY).await;
}
