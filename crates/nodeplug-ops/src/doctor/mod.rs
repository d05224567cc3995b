//! Finds out why a pod is stuck, or why a plugin is not registered with a real kubelet. Start at
//! [`Doctor`].
//!
//! An examination is read-only, with two exceptions: [`Doctor::image`] creates a pod, and
//! [`Doctor::run_flex_init`] runs each Flexvolume driver's own code. It never sends
//! `NotifyRegistrationStatus`, because upstream's registrar exits when it is told that registration
//! failed. It never opens `ListAndWatch`, because a second stream can take device updates away from
//! the kubelet.
//!
//! # Adding a check
//!
//! Each folder imports only from those below it:
//!
//! | Folder | Job |
//! | --- | --- |
//! | `examine/` | Collects facts under deadlines and runs checks. One file per examination |
//! | `chain/` | Remote checks, through the API server. One file per link from pod to plugin |
//! | `checks/` | Checks that run on a node. One file per subject |
//! | `facts/` | Reads the node and the API server. Creates no findings |
//!
//! There are two kinds of check. Most only evaluate facts that were already collected, and are
//! tested with made-up facts. `checks/duplicates.rs` is a good one to copy. A few checks call a
//! plugin or run a driver themselves, because each call depends on the result of the previous one.
//! `checks/device_socket.rs` is the shortest of those.
//!
//! 1. If the check needs data that is not collected yet, read it in `facts/`.
//! 2. Write a function in `checks/` that takes facts and adds findings to the [`Report`]. If the
//!    facts are unavailable, the function reports the check as skipped, with the reason.
//! 3. Call it from the examination that it belongs to: `examine/node.rs`, `examine/sockets.rs` or
//!    `examine/cluster.rs`.
//! 4. Give its code a heading in `docs/doctor.md`, and a test in the CLI's `tests/cli/doctor/`.
//!
//! A remote check is a function in `chain/`, which is called at its link's position in the chain.
//! Its test goes in the CLI's `tests/cli/pods/stuck/`, and breaks one thing in real pods.
//!
//! A new kind of examination is a new file in `examine/`, and a new method of [`Doctor`].

mod chain;
mod checks;
mod error;
mod examine;
mod facts;
mod report;
mod shell;

use std::path::PathBuf;
use std::time::Duration;

use nodeplug_util::disk;
use tokio::time::timeout;

pub use error::{Error, ErrorKind};
use examine::debug_pod::{DEFAULT_NAMESPACE, DebugPodConfig};
use examine::remote::Target;
use facts::access::Access;
use facts::node::{Node, Overrides};
pub use report::{Finding, Healthy, Link, LinkState, Report, Severity, Skipped, Unconfirmed};

use crate::doctor::error::Step;

/// The time limit for finding the kubelet and its root directory. That step reads the command line
/// of every process.
const LOCATE_DEADLINE: Duration = Duration::from_secs(5);

/// Examines a pod, a node or a cluster, and reports what prevents plugins from working.
///
/// By default it finds the kubelet among this machine's processes, and finds the cluster the way
/// kubectl does.
///
/// ```no_run
/// # async fn example() -> Result<(), nodeplug_ops::doctor::Error> {
/// use nodeplug_ops::doctor::Doctor;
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
    namespace: Option<String>,
    image: Option<String>,
    image_namespace: Option<String>,
}

impl Doctor {
    /// Creates a `Doctor` with the default settings.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets where the node's file system is mounted, such as `/host` in a debug container. The
    /// default is `/`. All other directories, in the settings and in the report, are paths as the
    /// node sees them.
    pub fn host_root(mut self, dir: impl Into<PathBuf>) -> Self {
        self.node.host_root = Some(dir.into());
        self
    }

    /// Sets the kubelet's root directory, which contains `plugins_registry`. The default is the
    /// root of the running kubelet. If none is running, the roots of common distributions are
    /// tried.
    pub fn root_dir(mut self, dir: impl Into<PathBuf>) -> Self {
        self.node.root = Some(dir.into());
        self
    }

    /// Sets the directory that contains `kubelet.sock`. The default is
    /// `/var/lib/kubelet/device-plugins`. If no kubelet runs in [`root_dir`](Self::root_dir) and it
    /// has a `device-plugins` subdirectory, that subdirectory is the default.
    pub fn device_plugin_dir(mut self, dir: impl Into<PathBuf>) -> Self {
        self.node.device_plugins = Some(dir.into());
        self
    }

    /// Sets the directory of Flexvolume drivers. The default is the directory that the kubelet
    /// uses. If no kubelet runs in [`root_dir`](Self::root_dir) and it has a `volumeplugins`
    /// subdirectory, that subdirectory is the default.
    pub fn volume_plugin_dir(mut self, dir: impl Into<PathBuf>) -> Self {
        self.node.volume_plugins = Some(dir.into());
        self
    }

    /// Sets the node's name in the cluster. The default is the name that the running kubelet uses.
    /// If the name is unknown, the checks against the cluster are skipped.
    pub fn node_name(mut self, name: impl Into<String>) -> Self {
        self.node.name = Some(name.into());
        self
    }

    /// Sets whether to run each Flexvolume driver's `init`. This runs the driver's own code, so it
    /// is off by default. It has no effect when a [`host_root`](Self::host_root) is set.
    pub fn run_flex_init(mut self, run: bool) -> Self {
        self.run_flex_init = run;
        self
    }

    /// Sets the kubeconfig file. The default is `$KUBECONFIG`, then `~/.kube/config`, then the
    /// pod's service account. On a node, the kubelet's kubeconfig is tried too.
    pub fn kubeconfig(mut self, file: impl Into<PathBuf>) -> Self {
        self.cluster.kubeconfig = Some(file.into());
        self
    }

    /// Sets the kubeconfig context to use instead of the current context.
    pub fn context(mut self, name: impl Into<String>) -> Self {
        self.cluster.context = Some(name.into());
        self
    }

    /// Sets the namespace of the pod to examine. The default is the namespace of the kubeconfig
    /// context.
    pub fn namespace(mut self, name: impl Into<String>) -> Self {
        self.namespace = Some(name.into());
        self
    }

    /// Adds the node-local checks to an examination through the API server. The checks run on the
    /// node, in a privileged debug pod that uses this image. The image's entry point must be
    /// `nodeplug`. The pod is deleted afterwards.
    pub fn image(mut self, image: impl Into<String>) -> Self {
        self.image = Some(image.into());
        self
    }

    /// Sets the namespace of the debug pod that [`image`](Self::image) creates. The default is
    /// `kube-system`.
    pub fn image_namespace(mut self, name: impl Into<String>) -> Self {
        self.image_namespace = Some(name.into());
        self
    }

    /// Supplies the Node and the CSINode as JSON. The debug pod has no credentials, so it receives
    /// these objects from the `doctor` that created it.
    #[doc(hidden)]
    pub fn given_objects(mut self, json: String) -> Self {
        self.cluster.given_objects = Some(json);
        self
    }

    /// Calls `progress` with the number of objects in each page that is read from the API server.
    pub fn on_progress(mut self, progress: impl Fn(usize) + Send + Sync + 'static) -> Self {
        self.cluster.progress = Box::new(progress);
        self
    }

    /// Examines the plugins on this node, and compares them with the node's objects in the cluster.
    ///
    /// Finding the kubelet may take up to 5 s, and the rest takes less than 5 s more. Checks that
    /// did not finish in time are listed in [`Report::skipped`]. All sockets are called
    /// concurrently, so a node with thousands of plugins needs a high limit on open files.
    ///
    /// Dropping the future cancels its calls, and kills any Flexvolume driver that it is running.
    ///
    /// # Errors
    ///
    /// Fails with [`NoRegistry`](crate::doctor::ErrorKind::NoRegistry) if `plugins_registry` is missing,
    /// unreadable or on a hung mount. Fails with [`System`](crate::doctor::ErrorKind::System) if a
    /// directory cannot be converted to an absolute path. An unreadable cluster is not an error:
    /// the checks that need it are skipped.
    pub async fn examine_node(self) -> Result<Report, Error> {
        let root = self.node.root.clone();
        let locating = disk::spawn(move || Node::locate(self.node));
        let Ok(located) = timeout(LOCATE_DEADLINE, locating).await else {
            return Err(Step::RootHangs { root }.into());
        };
        let node = located.map_err(Step::System)??;
        // In a debug pod the flags would name a kubeconfig or a context that only that pod has.
        let kubectl_flags = if node.host.is_ours() {
            self.cluster.kubectl_flags()
        } else {
            String::new()
        };
        let mut report = examine::node::run(node, &self.cluster, self.run_flex_init).await;
        report.add_kubectl_flags(&kubectl_flags);
        Ok(report)
    }

    /// Follows each of a pod's dependencies through the API server, up to the first broken link.
    ///
    /// Once credentials are loaded this takes less than 5 s. With an [`image`](Self::image) it
    /// takes up to 150 s more. Objects that the user may not read are listed in
    /// [`Report::skipped`].
    ///
    /// To stop early, complete `interrupt`. The debug pod is then deleted before this returns. If
    /// the future is dropped instead, a background task deletes the pod, provided that the runtime
    /// keeps running.
    ///
    /// ```no_run
    /// # async fn example() -> Result<(), nodeplug_ops::doctor::Error> {
    /// use nodeplug_ops::doctor::Doctor;
    ///
    /// let doctor = Doctor::new().namespace("shop");
    /// let report = doctor.examine_pod("web-0", std::future::pending()).await?;
    /// assert!(!report.has_errors());
    /// # Ok(())
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// - [`Cluster`](crate::doctor::ErrorKind::Cluster): there is no cluster, or the pod cannot be read.
    /// - [`NotFound`](crate::doctor::ErrorKind::NotFound): there is no such pod.
    /// - [`Interrupted`](crate::doctor::ErrorKind::Interrupted): `interrupt` has completed.
    pub async fn examine_pod(
        self,
        name: &str,
        interrupt: impl Future<Output = ()>,
    ) -> Result<Report, Error> {
        let namespace = self.namespace.as_deref();
        self.examine_remote(Target::Pod { namespace, name }, interrupt)
            .await
    }

    /// Like [`examine_pod`](Self::examine_pod), but examines every plugin that a node has or should
    /// have.
    ///
    /// # Errors
    ///
    /// Fails in the same ways as `examine_pod`, with the node in place of the pod.
    pub async fn examine_remote_node(
        self,
        name: &str,
        interrupt: impl Future<Output = ()>,
    ) -> Result<Report, Error> {
        self.examine_remote(Target::Node(name), interrupt).await
    }

    async fn examine_remote(
        &self,
        target: Target<'_>,
        interrupt: impl Future<Output = ()>,
    ) -> Result<Report, Error> {
        let debug_pod = self.image.clone().map(|image| DebugPodConfig {
            image,
            namespace: self
                .image_namespace
                .as_deref()
                .unwrap_or(DEFAULT_NAMESPACE)
                .to_owned(),
            kubectl_flags: self.cluster.kubectl_flags(),
        });
        let mut report =
            examine::remote::run(&self.cluster, target, debug_pod.as_ref(), interrupt).await?;
        report.add_kubectl_flags(&self.cluster.kubectl_flags());
        Ok(report)
    }

    /// Finds the nodes that are missing a driver, and groups them by cause. This uses only the API
    /// server, so the settings that describe a node have no effect.
    ///
    /// Dropping the future cancels its requests.
    ///
    /// # Errors
    ///
    /// Fails with [`Cluster`](crate::doctor::ErrorKind::Cluster) if no cluster is found, or if its Nodes,
    /// CSINodes, PersistentVolumes or Pods cannot be listed.
    pub async fn examine_cluster(self) -> Result<Report, Error> {
        let mut report = examine::cluster::run(&self.cluster).await?;
        report.add_kubectl_flags(&self.cluster.kubectl_flags());
        Ok(report)
    }
}
