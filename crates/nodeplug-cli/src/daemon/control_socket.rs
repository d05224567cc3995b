//! Keeps the control socket and the lock in place, even if somebody deletes the root.

use std::time::Duration;

use anyhow::Context;
use nodeplug_wire::{Listener, SocketFile};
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
    pub(super) fn bind(root: &'a Root, lock: RootLock) -> anyhow::Result<Self> {
        let listener = Listener::bind(root.control_socket())?;
        Ok(Self {
            root,
            lock,
            listener,
        })
    }

    /// Serves the control API until `shutdown`, and then removes the socket.
    ///
    /// If the root is deleted, this locks it again, so that no second host can start there. If that
    /// fails, it cancels `shutdown`, since a host must not run without the lock.
    pub(super) async fn serve(
        mut self,
        agent: Agent,
        shutdown: &CancellationToken,
    ) -> anyhow::Result<()> {
        let _cancel_on_return = shutdown.clone().drop_guard();
        loop {
            let file = self.listener.file();
            tokio::select! {
                () = api::serve(self.listener, agent.clone()) => {}
                () = time_to_rebind(&file) => {}
                () = shutdown.cancelled() => {
                    return file.remove().context("cannot remove the control socket");
                }
            }

            tracing::warn!("the control socket was removed; claiming the root again");
            let lock = self.lock.renew(self.root)?;
            self = Self::bind(self.root, lock)?;
        }
    }
}

async fn time_to_rebind(file: &SocketFile) {
    file.displaced().await;
    tokio::time::sleep(REBIND_DELAY).await;
}
