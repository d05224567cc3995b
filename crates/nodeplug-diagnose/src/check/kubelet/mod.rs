//! The scripted kubelet. It does what a real one does, but only when a case tells it to.

mod plugin;
mod register;
mod root;

use std::collections::HashSet;
use std::time::Duration;

use nodeplug_wire::FileId;
pub(super) use plugin::{Mechanism, Plugin};
use register::{KubeletSocket, RegisterCall};
pub(super) use root::Root;

use crate::error::Step;
use crate::handshake::{CallFailureKind, Caller};

/// What one look for a new plugin has shown.
pub(super) enum Discovery {
    Found(Plugin),
    /// Something has appeared that a kubelet could not register as it is. The text says why.
    Obstacle(String),
    Nothing,
}

pub(super) struct Kubelet {
    root: Root,
    timeout: Duration,
    socket: KubeletSocket,
    /// The registration sockets that it has found. A new socket at an old path is a new file.
    known_sockets: HashSet<FileId>,
}

impl Kubelet {
    /// Starts in `root`, unless that is in use. `timeout` is the deadline of its calls.
    pub(super) fn start(root: Root, timeout: Duration) -> Result<Self, Step> {
        root.check_unused()?;
        root.create()?;
        Self::start_in_own(root, timeout)
    }

    /// Forgets every plugin, and starts again.
    pub(super) fn restart(&mut self) -> Result<(), Step> {
        *self = Self::start_in_own(self.root.clone(), self.timeout)?;
        Ok(())
    }

    fn start_in_own(root: Root, timeout: Duration) -> Result<Self, Step> {
        // A real kubelet does this at each start. It is the sign for device plugins to register.
        root.remove_device_sockets();
        Ok(Self {
            socket: KubeletSocket::serve(&root, timeout)?,
            known_sockets: HashSet::new(),
            root,
            timeout,
        })
    }

    pub(super) fn root(&self) -> &Root {
        &self.root
    }

    /// Drops the calls to `Register` that [`discover`](Self::discover) has not given yet.
    pub(super) fn forget_register_calls(&mut self) {
        while self.socket.next_call().is_some() {}
    }

    /// Looks once for a call to `Register`, and for a registration socket that it does not know.
    pub(super) async fn discover(&mut self) -> Discovery {
        let mut discovery = match self.socket.next_call() {
            Some(RegisterCall::Accepted(plugin)) => return Discovery::Found(plugin),
            Some(RegisterCall::Waiting(reason)) => Discovery::Obstacle(reason),
            None => Discovery::Nothing,
        };

        for socket in self.root.registration_sockets() {
            let Ok(file) = FileId::at(&socket) else {
                continue;
            };
            if self.known_sockets.contains(&file) {
                continue;
            }

            match Caller::within(self.timeout).get_info(&socket).await {
                Ok(info) => {
                    self.known_sockets.insert(file);
                    return Discovery::Found(Plugin::new(Mechanism::Watcher, socket, info));
                }
                // It is left from an earlier instance, or the plugin has yet to listen on it.
                Err(failure) if failure.kind == CallFailureKind::Absent => {}
                Err(failure) => discovery = Discovery::Obstacle(failure.message),
            }
        }
        discovery
    }
}
