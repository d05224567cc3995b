//! Finds why plugins are not registered with a real kubelet. Start at [`Doctor`].
//!
//! It changes nothing. It never sends `NotifyRegistrationStatus`, since a refusal ends upstream's
//! registrar, and never opens `ListAndWatch`, which can take updates away from the kubelet.
//!
//! # Adding a check
//!
//! The source has three layers, and each imports only from those below it:
//!
//! | Folder | Job |
//! | --- | --- |
//! | `examine/` | One file for each kind of examination. Gathers facts under deadlines, and runs the checks |
//! | `checks/` | One file for each subject. Turns facts into findings |
//! | `facts/` | Reads the node and the API server. Judges nothing |
//!
//! There are two kinds of check. Most only judge facts, and are tested with made-up ones:
//! `checks/duplicates.rs` is the one to copy. A few call a plugin or run a driver, since each call
//! depends on how the last one went: `checks/device_socket.rs` is the shortest of those.
//!
//! 1. If the check needs something that is not read yet, read it in `facts/`.
//! 2. Write a function in `checks/` that takes facts and adds findings to the [`Report`]. If it
//!    cannot look, it adds the reason as skipped.
//! 3. Call it from the examination that it belongs to: `examine/node.rs`, `examine/sockets.rs` or
//!    `examine/cluster.rs`.
//! 4. Give its code a heading in `docs/doctor.md`, and a test in the CLI's `tests/cli/doctor/`.
//!
//! A new kind of examination is a new file in `examine/`, and a new method of [`Doctor`].

mod checks;
mod examine;
mod facts;
mod report;
mod shell;

use std::path::PathBuf;
use std::time::Duration;

use nodeplug_wire::disk;
use tokio::time::timeout;

use facts::access::Access;
use facts::node::{Node, Overrides};
pub use report::{Finding, Healthy, Report, Severity, Skipped, Unconfirmed};

use crate::error::{Error, Step};

/// For finding the kubelet and its root, which reads the command line of every process.
const LOCATE_DEADLINE: Duration = Duration::from_secs(5);

/// Examines a node or a cluster, and reports what keeps plugins from working.
///
/// With no settings it finds the kubelet among this machine's processes, and the cluster as
/// kubectl does.
///
/// ```no_run
/// # async fn example() -> Result<(), nodeplug_diagnose::Error> {
/// use nodeplug_diagnose::doctor::Doctor;
///
/// let report = Doctor::new().host_root("/host").examine_node().await?;
/// for finding in report.findings() {
///     println!("{}: {}", finding.subject(), finding.message());
/// }
/// # Ok(())
/// # }
/// ```
#[derive(Debug, Default)]
#[must_use]
pub struct Doctor {
    node: Overrides,
    cluster: Access,
    run_flex_init: bool,
}

impl Doctor {
    /// Starts with the default of every setting.
    pub fn new() -> Self {
        Self::default()
    }

    /// Where the node's file system is mounted, such as `/host` in a debug container. The default
    /// is `/`. The other directories, and those in the report, are as the node sees them.
    pub fn host_root(mut self, dir: impl Into<PathBuf>) -> Self {
        self.node.host_root = Some(dir.into());
        self
    }

    /// The directory that holds `plugins_registry`. The default is the running kubelet's, or else
    /// that of a common distribution.
    pub fn root_dir(mut self, dir: impl Into<PathBuf>) -> Self {
        self.node.root = Some(dir.into());
        self
    }

    /// The directory of `kubelet.sock`. The default is `/var/lib/kubelet/device-plugins`, unless
    /// [`root_dir`](Self::root_dir) is no kubelet's and has a `device-plugins` of its own.
    pub fn device_plugin_dir(mut self, dir: impl Into<PathBuf>) -> Self {
        self.node.device_plugins = Some(dir.into());
        self
    }

    /// The directory of Flexvolume drivers. The default is the kubelet's, unless
    /// [`root_dir`](Self::root_dir) is no kubelet's and has a `volumeplugins` of its own.
    pub fn volume_plugin_dir(mut self, dir: impl Into<PathBuf>) -> Self {
        self.node.volume_plugins = Some(dir.into());
        self
    }

    /// The node's name in the cluster. The default is the running kubelet's. With neither, the
    /// checks against the cluster are skipped.
    pub fn node_name(mut self, name: impl Into<String>) -> Self {
        self.node.name = Some(name.into());
        self
    }

    /// Whether to run each Flexvolume driver's `init`. That runs the driver's own code, so it is
    /// off by default. It has no effect under a [`host_root`](Self::host_root).
    pub fn run_flex_init(mut self, run: bool) -> Self {
        self.run_flex_init = run;
        self
    }

    /// The kubeconfig to use. The default is `$KUBECONFIG`, `~/.kube/config`, or else the pod's
    /// service account.
    pub fn kubeconfig(mut self, file: impl Into<PathBuf>) -> Self {
        self.cluster.kubeconfig = Some(file.into());
        self
    }

    /// The context to use, in place of the kubeconfig's current one.
    pub fn context(mut self, name: impl Into<String>) -> Self {
        self.cluster.context = Some(name.into());
        self
    }

    /// Calls `progress` with the number of objects in each page that is read from the API server.
    pub fn on_progress(mut self, progress: impl Fn(usize) + Send + Sync + 'static) -> Self {
        self.cluster.progress = Box::new(progress);
        self
    }

    /// Examines this node's plugins, and compares them with what the cluster says of the node.
    ///
    /// Finding the kubelet has 5 s. After that it takes under 5 s, and what it could
    /// not look at by then is in [`Report::skipped`]. It calls all sockets at once, so thousands
    /// of plugins need a high limit on open files.
    ///
    /// Dropping the future cancels its calls, and kills any Flexvolume driver that it is running.
    ///
    /// # Errors
    ///
    /// Fails with [`NoRegistry`](crate::ErrorKind::NoRegistry) if there is no `plugins_registry`
    /// that it may read and that answers, and with [`System`](crate::ErrorKind::System) if a directory cannot be
    /// made absolute. A cluster that cannot be read is skipped, and is no error.
    pub async fn examine_node(self) -> Result<Report, Error> {
        let root = self.node.root.clone();
        let locating = disk::spawn(move || Node::locate(self.node));
        let Ok(located) = timeout(LOCATE_DEADLINE, locating).await else {
            return Err(Step::RootHangs { root }.into());
        };
        let node = located.map_err(Step::System)??;
        Ok(examine::node::run(node, &self.cluster, self.run_flex_init).await)
    }

    /// Finds the nodes that lack a driver, through the API server alone. The settings that
    /// describe a node have no effect.
    ///
    /// Dropping the future cancels its requests.
    ///
    /// # Errors
    ///
    /// Fails with [`Cluster`](crate::ErrorKind::Cluster) if no cluster is found, or if its Nodes,
    /// CSINodes, PersistentVolumes or Pods cannot be listed.
    pub async fn examine_cluster(self) -> Result<Report, Error> {
        let report = examine::cluster::run(&self.cluster).await;
        Ok(report.map_err(Step::ReadCluster)?)
    }
}
