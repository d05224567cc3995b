//! The scripted kubelet. It does what a real one does, but only when a case tells it to.

mod plugin;
mod register;
mod root;

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};
use std::time::Duration;

use nodeplug_wire::FileId;
use nodeplug_wire::proto::registration::{CSI_PLUGIN, PluginInfo};
pub(super) use plugin::{Identity, Mechanism, Plugin, Server};
use register::KubeletSocket;
pub(super) use root::{Root, USUAL_ROOT};

use crate::error::Step;
use crate::handshake::{CallFailure, CallFailureKind, Caller};

/// What one look for new plugins has shown.
#[derive(Default)]
pub(super) struct Discovery {
    pub(super) plugins: Vec<Plugin>,
    /// What has appeared that a kubelet could not register as it is, by its socket.
    pub(super) obstacles: BTreeMap<PathBuf, Obstacle>,
}

pub(super) struct Obstacle {
    pub(super) mechanism: Mechanism,
    pub(super) reason: String,
}

pub(super) struct Kubelet {
    root: Root,
    timeout: Duration,
    socket: KubeletSocket,
    /// The sockets that it has found. A new socket at an old path is a new file.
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

    pub(super) fn socket(&mut self) -> &mut KubeletSocket {
        &mut self.socket
    }

    /// Looks once for calls to `Register`, and for sockets that it does not know.
    pub(super) async fn discover(&mut self) -> Discovery {
        let mut discovery = self.socket.take_calls();
        for socket in self.root.registration_sockets() {
            self.ask(socket, Mechanism::Watcher, &mut discovery).await;
        }
        if let Some(endpoint) = self.root.csi_endpoint.clone() {
            self.ask(endpoint, Mechanism::Endpoint, &mut discovery)
                .await;
        }
        discovery
    }

    async fn ask(&mut self, socket: PathBuf, mechanism: Mechanism, discovery: &mut Discovery) {
        let Ok(file) = FileId::at(&socket) else {
            return;
        };
        if self.known_sockets.contains(&file) {
            return;
        }

        match self.info_of(&socket, mechanism).await {
            Ok(info) => {
                self.known_sockets.insert(file);
                discovery.plugins.push(Plugin::new(mechanism, socket, info));
            }
            // It is left from an earlier instance, or the plugin has yet to listen on it.
            Err(failure) if failure.kind == CallFailureKind::Absent => {}
            Err(failure) => discovery.add_obstacle(socket, mechanism, failure.message),
        }
    }

    async fn info_of(
        &self,
        socket: &Path,
        mechanism: Mechanism,
    ) -> Result<PluginInfo, CallFailure> {
        let caller = Caller::within(self.timeout);
        if mechanism == Mechanism::Endpoint {
            return Ok(PluginInfo {
                r#type: CSI_PLUGIN.into(),
                name: caller.driver_name(socket).await?,
                ..PluginInfo::default()
            });
        }
        let mut info = caller.get_info(socket).await?;
        info.endpoint = self.root.outside_container(info.endpoint);
        Ok(info)
    }
}

impl Discovery {
    fn add_obstacle(&mut self, socket: PathBuf, mechanism: Mechanism, reason: String) {
        self.obstacles
            .insert(socket, Obstacle { mechanism, reason });
    }
}
