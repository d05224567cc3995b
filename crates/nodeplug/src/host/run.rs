//! The [`Host`] type, and how it runs and stops.

use std::fmt;
use std::path::PathBuf;

use super::csi_endpoints;
use super::event_loop::EventLoop;
use super::handlers::Handlers;
use super::kubelet_socket::KubeletSocket;
use crate::discovery::Config;
use crate::registry::{Registry, Writer};

/// Finds plugin sockets in a directory, registers the plugins with their handlers, and deregisters
/// them when their sockets are removed.
///
/// ```no_run
/// use nodeplug::{Host, csi};
///
/// # async fn example() -> Result<(), nodeplug::BuildError> {
/// let host = Host::builder("/var/lib/agent/plugins_registry")
///     .handler(csi::PLUGIN_TYPE, csi::Drivers::new())
///     .build()?;
///
/// // `run` consumes the host, so get the registry first.
/// let registry = host.registry();
/// let shutdown = async {
///     let _ = tokio::signal::ctrl_c().await;
/// };
/// host.run(shutdown).await;
/// println!("{} registrations", registry.statistics().registrations());
/// # Ok(())
/// # }
/// ```
pub struct Host {
    pub(super) discovery: Config,
    pub(super) device_plugin_dir: Option<PathBuf>,
    pub(super) csi_endpoints: Vec<PathBuf>,
    pub(super) handlers: Handlers,
    pub(super) writer: Writer,
}

impl Host {
    /// Returns a read-only view of this host's plugins.
    pub fn registry(&self) -> Registry {
        self.writer.registry().clone()
    }

    /// Runs the host until `shutdown` completes. A failing plugin or a problem with the directory
    /// never stops the host.
    ///
    /// Stopping does not deregister or notify any plugin, and leaves the plugins' sockets for the
    /// next host to find. Dropping the future stops the host in the same way.
    pub async fn run(self, shutdown: impl Future<Output = ()>) {
        tokio::select! {
            () = self.run_forever() => {}
            () = shutdown => {}
        }
    }

    async fn run_forever(self) {
        let mut kubelet_socket = None;
        if let Some(dir) = &self.device_plugin_dir {
            kubelet_socket = Some(KubeletSocket::start(dir, &self.discovery, self.registry()));
        }

        let event_loop = EventLoop::new(self.handlers, self.writer, self.csi_endpoints.clone());
        let csi_endpoints = csi_endpoints::watch(self.csi_endpoints, &self.discovery);
        event_loop
            .run(self.discovery, kubelet_socket, csi_endpoints)
            .await;
    }
}

impl fmt::Debug for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Host")
            .field("directories", &self.discovery.roots)
            .finish_non_exhaustive()
    }
}
