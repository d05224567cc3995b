//! Keeps the control socket and the lock in place, even if somebody deletes the root.

use std::time::Duration;

use anyhow::Context;
use nodeplug_wire::{Listener, SocketFile, disk};
use tokio_util::sync::CancellationToken;

use super::agent::Agent;
use super::api;
use crate::root::{Root, RootLock};

/// Lets whoever is deleting the root finish, before it is made again.
const REBIND_DELAY: Duration = Duration::from_millis(500);

/// The control socket of a root, with the lock that gives the right to it.
pub(super) struct ControlSocket<'a> {
    root: &'a Root,
    lock: RootLock,
    listener: Listener,
}

impl<'a> ControlSocket<'a> {
    pub(super) async fn bind(root: &'a Root, lock: RootLock) -> anyhow::Result<Self> {
        let listener = Listener::bind_async(&root.control_socket()).await?;
        Ok(Self {
            root,
            lock,
            listener,
        })
    }

    /// Serves the control API until `shutdown`, removes the socket, and gives the lock back.
    ///
    /// If the root is deleted, this locks it again, so that no second host can start there. If that
    /// fails, the host has to stop, since it must not run without the lock.
    pub(super) async fn serve(
        mut self,
        agent: Agent,
        shutdown: &CancellationToken,
    ) -> anyhow::Result<RootLock> {
        loop {
            let file = self.listener.file();
            tokio::select! {
                _ = api::serve(self.listener, agent.clone()) => {}
                () = time_to_rebind(&file) => {}
                () = shutdown.cancelled() => {
                    if let Err(error) = file.remove_async().await {
                        tracing::warn!("cannot remove the control socket: {error}");
                    }
                    return Ok(self.lock);
                }
            }

            tracing::warn!("the control socket was removed; claiming the root again");
            let root = self.root.clone();
            let renewing = disk::run(self.root.path(), move || self.lock.renew(&root));
            let lock = renewing.await.context("cannot claim the root again")??;
            self = Self::bind(self.root, lock).await?;
        }
    }
}

async fn time_to_rebind(file: &SocketFile) {
    file.displaced().await;
    tokio::time::sleep(REBIND_DELAY).await;
}
