//! The errors that prevent `doctor` from producing a report.

use std::io;
use std::path::{Path, PathBuf};

use nodeplug_kube::{ConnectError, api};

use crate::doctor::facts::ReadFailure;

/// An error that prevented `doctor` from producing a report.
///
/// The message names the step that failed, and `source()` returns the cause.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct Error(FailedStep);

/// The step that failed.
#[derive(Debug, thiserror::Error)]
pub(crate) enum FailedStep {
    #[error("cannot use --host-root {}", path.display())]
    OpenHostRoot { path: PathBuf, source: io::Error },
    #[error(
        "no kubelet is running here, and none of the usual roots has a plugins_registry; \
         pass --root-dir or --host-root, or use the API server with a pod's name, -n NAMESPACE or --cluster"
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
    #[error("there is no {0}; check its name, its namespace and the context")]
    NoSuchObject(String),
    #[error("there is no node {0}; `kubectl get nodes` lists them")]
    NoSuchNode(String),
    #[error("interrupted, and the diagnostic pod was not deleted: {reason}; run: {command}")]
    PodLeftBehind { reason: String, command: String },
    #[error("it is not a complete file from `nodeplug doctor --save`")]
    ParseSavedFacts(#[source] serde_json::Error),
    #[error("it is not a file from `nodeplug doctor --save`")]
    NotSavedFacts,
    #[error("it has version {0} of the format; upgrade nodeplug")]
    NewerSavedFacts(u64),
    #[error("interrupted")]
    Interrupted,

    /// A system call failed because of a problem in this process itself: it has run out of file
    /// descriptors, or its working directory has been deleted.
    #[error(transparent)]
    System(io::Error),
}

impl Error {
    /// Whether the cause is a problem in this process itself, such as a lack of file descriptors.
    /// Every other error means that the pod, node or cluster to examine is not accessible, or that
    /// the examination was interrupted.
    pub fn is_system(&self) -> bool {
        matches!(self.0, FailedStep::System(_))
    }
}

impl From<FailedStep> for Error {
    fn from(step: FailedStep) -> Self {
        Self(step)
    }
}
