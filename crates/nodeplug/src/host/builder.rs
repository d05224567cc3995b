//! The settings of a host.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use super::directories::{self, BuildError};
use super::handlers::Handlers;
use super::run::Host;
use crate::discovery::{Config, Target};
use crate::handler::Handler;
use crate::registry::Writer;

/// With less, the host would do little but scan.
const MIN_SCAN_PERIOD: Duration = Duration::from_millis(10);
/// Keeps the time of the next scan from overflowing.
const MAX_SCAN_PERIOD: Duration = Duration::from_secs(24 * 60 * 60);
/// The folder of the legacy directory in which the kubelet mounts volumes.
const LEGACY_VOLUMES: &str = "kubernetes.io";

impl Host {
    /// Starts to set up a host for a registry directory, such as
    /// `/var/lib/kubelet/plugins_registry`.
    pub fn builder(dir: impl Into<PathBuf>) -> HostBuilder {
        HostBuilder {
            discovery: Config::new(dir.into(), Target::Sockets),
            legacy_dir: None,
            device_plugin_dir: None,
            state_dirs: Vec::new(),
            csi_endpoints: Vec::new(),
            handlers: Handlers::default(),
        }
    }

    /// Starts to set up a host that has no registry directory, and serves only its
    /// [CSI endpoints](HostBuilder::csi_endpoint). This is not a stable API.
    #[doc(hidden)]
    pub fn builder_without_registry() -> HostBuilder {
        let mut builder = Self::builder("");
        builder.discovery.roots.clear();
        builder
    }
}

/// The settings of a [`Host`], from [`Host::builder`].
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
    /// Gives the plugins of one type to a handler, in place of any earlier one for that type.
    ///
    /// A plugin whose type has no handler is refused.
    pub fn handler(mut self, plugin_type: impl Into<String>, handler: impl Handler) -> Self {
        self.handlers.insert(plugin_type.into(), handler);
        self
    }

    /// Also looks in the `plugins` directory that kubelets watched before 1.17, but not in its
    /// `kubernetes.io` tree, where volumes are mounted.
    pub fn legacy_dir(mut self, dir: impl Into<PathBuf>) -> Self {
        self.legacy_dir = Some(dir.into());
        self
    }

    /// Also serves `kubelet.sock` in this directory, through which most device plugins register.
    ///
    /// Running clears the sockets there, and no other file: that is how those plugins learn to
    /// register again. [`build`](Self::build) fails, and touches nothing, if a `kubelet.sock` there
    /// answers.
    pub fn device_plugin_dir(mut self, dir: impl Into<PathBuf>) -> Self {
        self.device_plugin_dir = Some(dir.into());
        self
    }

    /// Names a directory in which the program keeps allocations or volume records, so that
    /// [`build`](Self::build) fails if every user can write to it. Call it once for each.
    pub fn state_dir(mut self, dir: impl Into<PathBuf>) -> Self {
        self.state_dirs.push(dir.into());
        self
    }

    /// Also takes the CSI driver that serves on this socket, and has no registrar. Call it once for
    /// each such driver.
    ///
    /// The socket need not be there yet. The driver is registered whenever it is, under the name
    /// that `GetPluginInfo` gives.
    pub fn csi_endpoint(mut self, socket: impl Into<PathBuf>) -> Self {
        self.csi_endpoints.push(socket.into());
        self
    }

    /// How many levels of subdirectories to enter. The default is 8.
    pub fn max_depth(mut self, levels: usize) -> Self {
        self.discovery.walk.max_depth = levels;
        self
    }

    /// How many inotify watches to take from the user's share. The default is 256.
    ///
    /// The shallowest directories get them, and the others are scanned about once a second.
    pub fn max_watches(mut self, watches: usize) -> Self {
        self.discovery.max_watches = watches;
        self
    }

    /// How many sockets to serve; further ones wait, with a warning. The default is 10,000.
    ///
    /// Each takes one file descriptor, or two if its endpoint is another socket.
    pub fn max_sockets(mut self, sockets: usize) -> Self {
        self.discovery.max_found = sockets;
        self
    }

    /// How often to scan for what events have missed, from 10 ms to a day. The default is 30 s.
    ///
    /// An idle host wakes for nothing else.
    pub fn scan_period(mut self, period: Duration) -> Self {
        self.discovery.scan_period = period.clamp(MIN_SCAN_PERIOD, MAX_SCAN_PERIOD);
        self
    }

    /// Makes the directories that are missing, with mode 0755, and so blocks on the disk. Nothing
    /// is watched until [`Host::run`].
    ///
    /// # Errors
    ///
    /// - A directory cannot be made.
    /// - Every user can write to the registry, legacy, device plugin or state directory, or to a
    ///   directory above it that lacks the sticky bit.
    /// - A `kubelet.sock` in the device plugin directory answers.
    /// - The device plugin directory is, contains or lies inside the registry or legacy directory.
    /// - A CSI endpoint is in the device plugin directory.
    pub fn build(self) -> Result<Host, BuildError> {
        // This comes first, so that nothing is made on a node that has a kubelet.
        if let Some(dir) = &self.device_plugin_dir {
            directories::check_not_in_use(dir)?;
        }
        for dir in &self.state_dirs {
            directories::check_protected(dir)?;
        }

        let mut discovery = self.discovery;
        for root in &mut discovery.roots {
            *root = directories::make_protected(root)?;
        }
        if let Some(dir) = &self.legacy_dir {
            let dir = directories::make_protected(dir)?;
            discovery.walk.skipped.push(dir.join(LEGACY_VOLUMES));
            discovery.roots.push(dir);
        }

        let mut device_plugin_dir = self.device_plugin_dir;
        if let Some(dir) = &mut device_plugin_dir {
            *dir = directories::make_protected(dir)?;
            directories::check_apart(dir, &discovery.roots)?;
        }

        let mut csi_endpoints = Vec::new();
        for socket in &self.csi_endpoints {
            let socket = directories::make_for_socket(socket)?;
            if let Some(dir) = &device_plugin_dir {
                directories::check_not_cleared(&socket, dir)?;
            }
            csi_endpoints.push(socket);
        }

        Ok(Host {
            discovery,
            csi_endpoints,
            device_plugin_dir,
            handlers: self.handlers,
            writer: Writer::of_new_registry(),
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
