//! The settings of a host.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use super::directories::{self, BuildError};
use super::handlers::Handlers;
use super::run::Host;
use crate::discovery::{Config, WantedKind};
use crate::handler::Handler;
use crate::registry::Writer;

/// With a shorter period, the host would spend most of its time scanning.
const MIN_SCAN_PERIOD: Duration = Duration::from_millis(10);
/// Keeps the time of the next scan from overflowing.
const MAX_SCAN_PERIOD: Duration = Duration::from_secs(24 * 60 * 60);
/// The subdirectory in which the kubelet mounts volumes. See [`HostBuilder::legacy_dir`].
const LEGACY_VOLUMES_DIR: &str = "kubernetes.io";

impl Host {
    /// Returns a builder for a host that watches a registry directory, such as
    /// `/var/lib/kubelet/plugins_registry`.
    pub fn builder(dir: impl Into<PathBuf>) -> HostBuilder {
        HostBuilder {
            discovery: Config::new(dir.into(), WantedKind::Sockets),
            legacy_dir: None,
            device_plugin_dir: None,
            state_dirs: Vec::new(),
            csi_endpoints: Vec::new(),
            handlers: Handlers::default(),
        }
    }

    /// Returns a builder for a host that has no registry directory, and uses only its [CSI
    /// endpoints](HostBuilder::csi_endpoint). Use this to call drivers whose sockets you know,
    /// without letting any other plugin register.
    pub fn builder_without_registry() -> HostBuilder {
        let mut builder = Self::builder("");
        builder.discovery.roots.clear();
        builder
    }
}

/// Configures a [`Host`]. Create a builder with [`Host::builder`].
///
/// ```no_run
/// use std::time::Duration;
///
/// use nodeplug::{Host, csi, dra};
///
/// let host = Host::builder("/var/lib/agent/plugins_registry")
///     .handler(csi::PLUGIN_TYPE, csi::Drivers::new())
///     .handler(dra::PLUGIN_TYPE, dra::Drivers::new())
///     .scan_period(Duration::from_secs(300))
///     .build()?;
/// # Ok::<(), nodeplug::BuildError>(())
/// ```
#[must_use]
pub struct HostBuilder {
    discovery: Config,
    legacy_dir: Option<PathBuf>,
    device_plugin_dir: Option<PathBuf>,
    state_dirs: Vec<PathBuf>,
    csi_endpoints: Vec<PathBuf>,
    handlers: Handlers,
}

impl HostBuilder {
    /// Sets the handler for one plugin type, replacing any earlier handler for that type.
    ///
    /// The host refuses a plugin whose type has no handler.
    pub fn handler(mut self, plugin_type: impl Into<String>, handler: impl Handler) -> Self {
        self.handlers.insert(plugin_type.into(), handler);
        self
    }

    /// Also watches the `plugins` directory, which kubelets watched before 1.17. Its
    /// `kubernetes.io` subdirectory is skipped, because volumes are mounted there.
    pub fn legacy_dir(mut self, dir: impl Into<PathBuf>) -> Self {
        self.legacy_dir = Some(dir.into());
        self
    }

    /// Also serves `kubelet.sock` in this directory. Most device plugins register through that
    /// socket.
    ///
    /// When the host starts running, it deletes every socket in the directory, which tells those
    /// plugins to register again. It deletes no other files. If another process is listening on
    /// `kubelet.sock` there, [`build`](Self::build) fails without changing anything.
    pub fn device_plugin_dir(mut self, dir: impl Into<PathBuf>) -> Self {
        self.device_plugin_dir = Some(dir.into());
        self
    }

    /// Declares a directory in which the program stores allocations or volume records, so that
    /// [`build`](Self::build) fails if the directory is world-writable. Call this once for each
    /// such directory.
    pub fn state_dir(mut self, dir: impl Into<PathBuf>) -> Self {
        self.state_dirs.push(dir.into());
        self
    }

    /// Also registers the CSI driver that serves on this socket without a registrar. Call this once
    /// for each such driver.
    ///
    /// The socket does not have to exist yet. Whenever it exists, the driver is registered under
    /// the name that `GetPluginInfo` returns.
    pub fn csi_endpoint(mut self, socket: impl Into<PathBuf>) -> Self {
        self.csi_endpoints.push(socket.into());
        self
    }

    /// Sets how many levels of subdirectories the host searches. The default is 8.
    pub fn max_depth(mut self, levels: usize) -> Self {
        self.discovery.walk.max_depth = levels;
        self
    }

    /// Sets how many of the user's inotify watches the host may use. The default is 256.
    ///
    /// The shallowest directories get the watches. Directories without a watch are scanned about
    /// once a second.
    pub fn max_watches(mut self, watches: usize) -> Self {
        self.discovery.max_watches = watches;
        self
    }

    /// Sets the maximum number of plugin sockets. The default is 10,000. Beyond the limit, the host
    /// warns, and further sockets wait until others are removed.
    ///
    /// Each plugin uses one file descriptor, or two if its endpoint is a separate socket.
    pub fn max_sockets(mut self, sockets: usize) -> Self {
        self.discovery.max_files = sockets;
        self
    }

    /// Sets how often the host scans for changes that inotify missed. The period is clamped to
    /// between 10 ms and one day. The default is 30 s.
    ///
    /// This scan is the only thing that wakes an idle host.
    pub fn scan_period(mut self, period: Duration) -> Self {
        self.discovery.scan_period = period.clamp(MIN_SCAN_PERIOD, MAX_SCAN_PERIOD);
        self
    }

    /// Builds the host, and creates missing directories with mode 0755. This blocks on disk I/O.
    /// The host does not watch anything until [`Host::run`] is called.
    ///
    /// # Errors
    ///
    /// - A directory cannot be created.
    /// - The registry, legacy, device plugin or state directory is world-writable, or has a
    ///   world-writable ancestor without the sticky bit.
    /// - Another process is listening on `kubelet.sock` in the device plugin directory.
    /// - The device plugin directory is, contains or lies inside the registry or legacy directory.
    /// - A CSI endpoint is in the device plugin directory.
    pub fn build(self) -> Result<Host, BuildError> {
        // Check this first, so that nothing is created on a node where a kubelet is running.
        if let Some(dir) = &self.device_plugin_dir {
            directories::check_not_in_use(dir)?;
        }
        for dir in &self.state_dirs {
            directories::check_permissions(dir)?;
        }

        let mut discovery = self.discovery;
        for root in &mut discovery.roots {
            *root = directories::check_permissions_and_create(root)?;
        }
        if let Some(dir) = &self.legacy_dir {
            let dir = directories::check_permissions_and_create(dir)?;
            discovery.walk.skipped.push(dir.join(LEGACY_VOLUMES_DIR));
            discovery.roots.push(dir);
        }

        let mut device_plugin_dir = self.device_plugin_dir;
        if let Some(dir) = &mut device_plugin_dir {
            *dir = directories::check_permissions_and_create(dir)?;
            directories::check_no_overlap(dir, &discovery.roots)?;
        }

        let mut csi_endpoints = Vec::new();
        for socket in &self.csi_endpoints {
            let socket = directories::create_socket_dir(socket)?;
            if let Some(dir) = &device_plugin_dir {
                directories::check_outside_device_plugin_dir(&socket, dir)?;
            }
            csi_endpoints.push(socket);
        }

        Ok(Host {
            discovery,
            csi_endpoints,
            device_plugin_dir,
            handlers: self.handlers,
            writer: Writer::with_new_registry(),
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
