//! Finds why a pod is stuck, or a plugin is not registered with a real kubelet. Start at [`Doctor`].
//!
//! It changes nothing, but for the pod that [`Doctor::image`] asks for, and what a driver does under
//! [`Doctor::run_flex_init`]. It never sends `NotifyRegistrationStatus`, since a refusal ends
//! upstream's registrar, and never opens
//! `ListAndWatch`, which can take updates away from the kubelet.
//!
//! # Adding a check
//!
//! Each folder imports only from those below it:
//!
//! | Folder | Job |
//! | --- | --- |
//! | `examine/` | One file for each kind of examination. Gathers facts under deadlines, and runs the checks |
//! | `chain/` | The checks from afar, one file for each link between a pod and its plugin |
//! | `checks/` | The checks on a node, one file for each subject |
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
//! A check from afar is a function in `chain/`, called where its link comes in the chain. Its test
//! breaks one thing in real pods, in the CLI's `tests/cli/pods/stuck/`.
//!
//! A new kind of examination is a new file in `examine/`, and a new method of [`Doctor`].

mod chain;
mod checks;
mod examine;
mod facts;
mod report;
mod shell;

use std::path::PathBuf;
use std::time::Duration;

use nodeplug_wire::disk;
use tokio::time::timeout;

use examine::remote::Target;
use examine::debug_pod::{DEFAULT_NAMESPACE, Visit};
use facts::access::Access;
use facts::node::{Node, Overrides};
pub use report::{Finding, Healthy, Link, LinkState, Report, Severity, Skipped, Unconfirmed};

use crate::error::{Error, Step};

/// For finding the kubelet and its root, which reads the command line of every process.
const LOCATE_DEADLINE: Duration = Duration::from_secs(5);

/// Examines a pod, a node or a cluster, and reports what keeps plugins from working.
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
    namespace: Option<String>,
    image: Option<String>,
    image_namespace: Option<String>,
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
    /// service account. On a node, the kubelet's own is tried too.
    pub fn kubeconfig(mut self, file: impl Into<PathBuf>) -> Self {
        self.cluster.kubeconfig = Some(file.into());
        self
    }

    /// The context to use, in place of the kubeconfig's current one.
    pub fn context(mut self, name: impl Into<String>) -> Self {
        self.cluster.context = Some(name.into());
        self
    }

    /// The namespace of the pod to examine. The default is that of the kubeconfig's context.
    pub fn namespace(mut self, name: impl Into<String>) -> Self {
        self.namespace = Some(name.into());
        self
    }

    /// Adds the checks on the node to an examination from afar. They run in a privileged pod of
    /// this image, whose entry point has to be `nodeplug`. That pod is deleted afterwards.
    pub fn image(mut self, image: impl Into<String>) -> Self {
        self.image = Some(image.into());
        self
    }

    /// The namespace for the pod of [`image`](Self::image). The default is `kube-system`.
    pub fn image_namespace(mut self, name: impl Into<String>) -> Self {
        self.image_namespace = Some(name.into());
        self
    }

    /// For the program inside that pod, which is given the objects in place of credentials.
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
        // In a debug pod, the flags name what only that pod has.
        let kubectl_flags = if node.host.is_ours() {
            self.cluster.kubectl_flags()
        } else {
            String::new()
        };
        let mut report = examine::node::run(node, &self.cluster, self.run_flex_init).await;
        report.aim_kubectl(&kubectl_flags);
        Ok(report)
    }

    /// Follows what a pod depends on through the API server, as far as the first broken link.
    ///
    /// Once it has credentials it takes under 5 s, and with an [`image`](Self::image) up to
    /// 150 s more. What it may not read is in [`Report::skipped`].
    ///
    /// To stop early, complete `interrupt`: the image's pod is then gone when this returns. If the
    /// future is dropped, a task deletes that pod, provided that the runtime lives on.
    ///
    /// ```no_run
    /// # async fn example() -> Result<(), nodeplug_diagnose::Error> {
    /// use nodeplug_diagnose::doctor::Doctor;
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
    /// - [`Cluster`](crate::ErrorKind::Cluster): there is no cluster, or the pod cannot be read.
    /// - [`NotFound`](crate::ErrorKind::NotFound): there is no such pod.
    /// - [`Interrupted`](crate::ErrorKind::Interrupted): `interrupt` has completed.
    pub async fn examine_pod(
        self,
        name: &str,
        interrupt: impl Future<Output = ()>,
    ) -> Result<Report, Error> {
        let namespace = self.namespace.as_deref();
        self.examine_from_afar(Target::Pod { namespace, name }, interrupt)
            .await
    }

    /// Like [`examine_pod`](Self::examine_pod), for every plugin that a node has or should have.
    ///
    /// # Errors
    ///
    /// Fails in the same ways, for the node.
    pub async fn examine_remote_node(
        self,
        name: &str,
        interrupt: impl Future<Output = ()>,
    ) -> Result<Report, Error> {
        self.examine_from_afar(Target::Node(name), interrupt).await
    }

    async fn examine_from_afar(
        &self,
        target: Target<'_>,
        interrupt: impl Future<Output = ()>,
    ) -> Result<Report, Error> {
        let visit = self.image.clone().map(|image| Visit {
            image,
            namespace: self
                .image_namespace
                .as_deref()
                .unwrap_or(DEFAULT_NAMESPACE)
                .to_owned(),
            kubectl_flags: self.cluster.kubectl_flags(),
        });
        let mut report =
            examine::remote::run(&self.cluster, target, visit.as_ref(), interrupt).await?;
        report.aim_kubectl(&self.cluster.kubectl_flags());
        Ok(report)
    }

    /// Finds the nodes that lack a driver, and groups them by the cause, through the API server
    /// alone. The settings that describe a node have no effect.
    ///
    /// Dropping the future cancels its requests.
    ///
    /// # Errors
    ///
    /// Fails with [`Cluster`](crate::ErrorKind::Cluster) if no cluster is found, or if its Nodes,
    /// CSINodes, PersistentVolumes or Pods cannot be listed.
    pub async fn examine_cluster(self) -> Result<Report, Error> {
        let mut report = examine::cluster::run(&self.cluster).await?;
        report.aim_kubectl(&self.cluster.kubectl_flags());
        Ok(report)
    }
}
