//! The host's settings, and the driver that joins discovery, the lifecycle, handlers and the registry.

mod erased;
mod event_loop;
mod handshake;
mod kubelet_socket;
mod status;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, fs, io};

use erased::AnyHandler;
use event_loop::Driver;
use nodeplug_wire::is_listening;
use nodeplug_wire::proto::device::KUBELET_SOCKET;

use crate::discovery::{Config, Target};
use crate::registry::Writer;
use crate::{Handler, Registry};

type Handlers = HashMap<String, Arc<dyn AnyHandler>>;

/// Finds plugin sockets in a directory, registers them with handlers, and lets them go when they leave.
pub struct Host {
    discovery: Config,
    device_plugin_dir: Option<PathBuf>,
    handlers: Handlers,
    writer: Writer,
}

impl Host {
    /// Starts to set up a host for a registry directory, such as `/var/lib/kubelet/plugins_registry`.
    pub fn builder(dir: impl Into<PathBuf>) -> HostBuilder {
        HostBuilder {
            discovery: Config::new(dir.into(), Target::Sockets),
            legacy_dir: None,
            device_plugin_dir: None,
            handlers: Handlers::new(),
        }
    }

    /// A view of this host's plugins.
    pub fn registry(&self) -> Registry {
        self.writer.registry().clone()
    }

    /// Hosts plugins until `shutdown` completes. No fault of a plugin or of the directory ends it.
    ///
    /// Shutdown is not removal: no plugin is deregistered or told. Dropping the future has the same effect.
    pub async fn run(self, shutdown: impl Future<Output = ()>) {
        tokio::select! {
            () = Driver::new(self.handlers, self.writer).run(self.discovery, self.device_plugin_dir) => {}
            () = shutdown => {}
        }
    }
}

impl fmt::Debug for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Host")
            .field("directories", &self.discovery.roots)
            .finish_non_exhaustive()
    }
}

/// The settings of a [`Host`].
#[must_use]
pub struct HostBuilder {
    discovery: Config,
    legacy_dir: Option<PathBuf>,
    device_plugin_dir: Option<PathBuf>,
    handlers: Handlers,
}

impl HostBuilder {
    /// Gives the plugins of one type to a handler. A plugin whose type has none is refused.
    pub fn handler(mut self, plugin_type: impl Into<String>, handler: impl Handler) -> Self {
        self.handlers.insert(plugin_type.into(), Arc::new(handler));
        self
    }

    /// Also looks in the `plugins` directory that kubelets watched before 1.17, but not in its `kubernetes.io`
    /// tree, where volumes are mounted.
    pub fn legacy_dir(mut self, dir: impl Into<PathBuf>) -> Self {
        self.legacy_dir = Some(dir.into());
        self
    }

    /// Also serves `kubelet.sock` in this directory, through which most device plugins register.
    ///
    /// Running clears the sockets there, and no other file: that is how those plugins learn to register again.
    /// [`build`](Self::build) fails, and touches nothing, if a `kubelet.sock` there answers.
    pub fn device_plugin_dir(mut self, dir: impl Into<PathBuf>) -> Self {
        self.device_plugin_dir = Some(dir.into());
        self
    }

    /// How many levels of subdirectories to enter. The default is 8.
    pub fn max_depth(mut self, levels: usize) -> Self {
        self.discovery.walk.max_depth = levels;
        self
    }

    /// How many inotify watches to take from the user's share. The default is 256. The shallowest directories get
    /// them, and the others are scanned about once a second.
    pub fn max_watches(mut self, watches: usize) -> Self {
        self.discovery.max_watches = watches;
        self
    }

    /// How many sockets to serve; further ones wait, with a warning. The default is 10,000. Each takes one file
    /// descriptor, or two if its endpoint is another socket.
    pub fn max_sockets(mut self, sockets: usize) -> Self {
        self.discovery.max_found = sockets;
        self
    }

    /// How often to scan for what events have missed, from 10 ms to a day. The default is 30 s. An idle host wakes
    /// for nothing else.
    pub fn scan_period(mut self, period: Duration) -> Self {
        self.discovery.scan_period =
            period.clamp(Duration::from_millis(10), Duration::from_secs(86_400));
        self
    }

    /// Makes the directories if they are missing. Nothing is watched until [`Host::run`].
    pub fn build(mut self) -> Result<Host, BuildError> {
        if let Some(dir) = self
            .device_plugin_dir
            .as_ref()
            .filter(|dir| is_listening(&dir.join(KUBELET_SOCKET)))
        {
            let reason = "its kubelet.sock answers, so a kubelet or another host owns it; stop that, or choose another";
            return Err(BuildError {
                path: dir.clone(),
                source: io::Error::new(io::ErrorKind::AddrInUse, reason),
            });
        }
        let has_legacy_dir = self.legacy_dir.is_some();
        self.discovery.roots.extend(self.legacy_dir);
        for root in self
            .discovery
            .roots
            .iter_mut()
            .chain(&mut self.device_plugin_dir)
        {
            let made = fs::create_dir_all(&root).and_then(|()| std::path::absolute(&root));
            *root = made.map_err(|source| BuildError {
                path: root.clone(),
                source,
            })?;
        }
        let overlaps = |dir: &&PathBuf| {
            self.discovery
                .roots
                .iter()
                .any(|root| root.starts_with(dir) || dir.starts_with(root))
        };
        if let Some(dir) = self.device_plugin_dir.as_ref().filter(overlaps) {
            let reason = "the sockets in a device plugin directory are cleared, so keep it apart from the registry";
            return Err(BuildError {
                path: dir.clone(),
                source: io::Error::new(io::ErrorKind::InvalidInput, reason),
            });
        }
        let legacy_dir = self.discovery.roots.last().filter(|_| has_legacy_dir);
        self.discovery
            .walk
            .skipped
            .extend(legacy_dir.map(|dir| dir.join("kubernetes.io")));
        Ok(Host {
            discovery: self.discovery,
            device_plugin_dir: self.device_plugin_dir,
            handlers: self.handlers,
            writer: Writer::new(Registry::new()),
        })
    }
}

impl fmt::Debug for HostBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HostBuilder")
            .field("directories", &self.discovery.roots)
            .finish_non_exhaustive()
    }
}

/// A [`Host`] could not be set up.
#[derive(Debug, thiserror::Error)]
#[error("cannot use the directory {}", path.display())]
pub struct BuildError {
    path: PathBuf,
    source: io::Error,
}
