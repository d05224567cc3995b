//! The scripted kubelet. It behaves like a real kubelet, but only acts when a case tells it to.

mod plugin;
mod register;
mod root;

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};
use std::time::Duration;

use nodeplug_util::FileId;
use nodeplug_wire::proto::registration::{CSI_PLUGIN, PluginInfo};
pub(super) use plugin::{Identity, Mechanism, Plugin, Server};
use register::KubeletSocket;
pub(super) use root::{DEFAULT_KUBELET_ROOT, Root};

use crate::error::FailedStep;
use nodeplug_wire::handshake::{CallFailure, CallFailureKind, Caller};

/// The result of one poll for new plugins.
#[derive(Default)]
pub(super) struct Discovery {
    pub(super) plugins: Vec<Plugin>,
    /// The sockets that a kubelet could not register in their current state, by path.
    pub(super) failed_sockets: BTreeMap<PathBuf, DiscoveryFailure>,
}

pub(super) struct DiscoveryFailure {
    pub(super) mechanism: Mechanism,
    pub(super) reason: String,
}

pub(super) struct Kubelet {
    root: Root,
    timeout: Duration,
    socket: KubeletSocket,
    /// The sockets that have already been discovered. They are tracked by file identity, so a new
    /// socket at an old path is discovered again.
    known_sockets: HashSet<FileId>,
}

impl Kubelet {
    /// Starts the kubelet in `root`. Returns an error if `root` is in use. `timeout` is the
    /// deadline for calls to plugins.
    pub(super) fn start(root: Root, timeout: Duration) -> Result<Self, FailedStep> {
        root.ensure_unused()?;
        root.create_dirs()?;
        Self::start_unchecked(root, timeout)
    }

    /// Simulates a kubelet restart, in which the kubelet forgets every plugin.
    pub(super) fn restart(&mut self) -> Result<(), FailedStep> {
        *self = Self::start_unchecked(self.root.clone(), self.timeout)?;
        Ok(())
    }

    fn start_unchecked(root: Root, timeout: Duration) -> Result<Self, FailedStep> {
        // A real kubelet deletes the sockets of device plugins at every start, which signals those
        // plugins to register again.
        root.remove_device_plugin_sockets();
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

    pub(super) fn socket_mut(&mut self) -> &mut KubeletSocket {
        &mut self.socket
    }

    /// Polls once for new `Register` calls and new sockets.
    pub(super) async fn discover(&mut self) -> Discovery {
        let mut discovery = self.socket.take_calls();
        for socket in self.root.registration_sockets() {
            self.probe_socket(socket, Mechanism::Watcher, &mut discovery)
                .await;
        }
        if let Some(endpoint) = self.root.csi_endpoint.clone() {
            self.probe_socket(endpoint, Mechanism::CsiEndpoint, &mut discovery)
                .await;
        }
        discovery
    }

    async fn probe_socket(
        &mut self,
        socket: PathBuf,
        mechanism: Mechanism,
        discovery: &mut Discovery,
    ) {
        let Ok(file_id) = FileId::at(&socket) else {
            return;
        };
        if self.known_sockets.contains(&file_id) {
            return;
        }

        match self.fetch_plugin_info(&socket, mechanism).await {
            Ok(info) => {
                self.known_sockets.insert(file_id);
                discovery.plugins.push(Plugin::new(mechanism, socket, info));
            }
            // The socket is left over from an earlier instance of the plugin, or the plugin is not
            // listening on it yet.
            Err(failure) if failure.kind == CallFailureKind::Absent => {}
            Err(failure) => discovery.add_failure(socket, mechanism, failure.message),
        }
    }

    async fn fetch_plugin_info(
        &self,
        socket: &Path,
        mechanism: Mechanism,
    ) -> Result<PluginInfo, CallFailure> {
        let caller = Caller::with_deadline(self.timeout);
        if mechanism == Mechanism::CsiEndpoint {
            return Ok(PluginInfo {
                r#type: CSI_PLUGIN.into(),
                name: caller.get_driver_name(socket).await?,
                ..PluginInfo::default()
            });
        }
        let mut info = caller.get_info(socket).await?;
        info.endpoint = self.root.to_host_path(info.endpoint);
        Ok(info)
    }
}

impl Discovery {
    fn add_failure(&mut self, socket: PathBuf, mechanism: Mechanism, reason: String) {
        self.failed_sockets
            .insert(socket, DiscoveryFailure { mechanism, reason });
    }
}
