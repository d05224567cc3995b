//! The errors that prevent `doctor` from producing a report.

use std::io;
use std::path::{Path, PathBuf};

use nodeplug_kube::{ConnectError, api};

/// An error that prevented `doctor` from producing a report.
///
/// The message names the step that failed, and `source()` returns the cause. Advice in the message
/// refers to flags of the `nodeplug` program. Each flag has a builder method with a similar name.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct Error(Step);

/// The category of an [`Error`], for callers that handle errors differently.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// `doctor` found no readable `plugins_registry` directory.
    NoRegistry,
    /// `doctor` could not find the cluster, or could not read from it.
    Cluster,
    /// `doctor` was interrupted before it finished its report.
    Interrupted,
    /// A system call failed.
    System,
    /// The pod or the node that `doctor` was asked about does not exist.
    NotFound,
}

/// The step that failed.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Step {
    #[error("cannot use --host-root {}", path.display())]
    OpenHostRoot { path: PathBuf, source: io::Error },
    #[error(
        "no kubelet is running here, and none of the usual roots has a plugins_registry; \
         pass --root-dir or --host-root, or ask the cluster with --pod, --node or --cluster"
    )]
    FindRoot,
    #[error("cannot read {}; check the kubelet's root directory, and run as root", path.display())]
    ReadRegistry { path: PathBuf, source: io::Error },
    #[error(
        "{} is not responding; check for a hung mount",
        root.as_deref().unwrap_or(Path::new("the kubelet's root")).display()
    )]
    RootHangs { root: Option<PathBuf> },
    #[error(transparent)]
    ReadCluster(ConnectError),
    #[error(transparent)]
    Request(api::Error),
    #[error(transparent)]
    ReadObject(ReadFailure),
    #[error(
        "there is no pod {name} in the namespace {namespace}; check its name, its namespace (as NAMESPACE/NAME) and the context"
    )]
    NoSuchPod { namespace: String, name: String },
    #[error("there is no node {0}; `kubectl get nodes` lists them")]
    NoSuchNode(String),
    #[error("interrupted, and the diagnostic pod was not deleted: {reason}; run: {command}")]
    PodLeftBehind { reason: String, command: String },
    #[error("interrupted")]
    Interrupted,

    /// A system call failed that only fails when this process itself is in trouble: it has run out
    /// of file descriptors, or its working directory has been deleted.
    #[error(transparent)]
    System(io::Error),
}

/// A failure to read something from the API server.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("cannot read {what}: {reason}")]
pub(crate) struct ReadFailure {
    pub(crate) what: String,
    pub(crate) reason: String,
}

impl Error {
    /// Returns the category of this error.
    pub fn kind(&self) -> ErrorKind {
        match self.0 {
            Step::OpenHostRoot { .. }
            | Step::FindRoot
            | Step::RootHangs { .. }
            | Step::ReadRegistry { .. } => ErrorKind::NoRegistry,
            Step::ReadCluster(_) | Step::Request(_) | Step::ReadObject(_) => ErrorKind::Cluster,
            Step::NoSuchPod { .. } | Step::NoSuchNode(_) => ErrorKind::NotFound,
            Step::Interrupted | Step::PodLeftBehind { .. } => ErrorKind::Interrupted,
            Step::System(_) => ErrorKind::System,
        }
    }
}

impl From<Step> for Error {
    fn from(step: Step) -> Self {
        Self(step)
    }
}
