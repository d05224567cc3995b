//! Why a cluster could not be found or read.

use std::path::PathBuf;
use std::time::Duration;

use kube::config::{InClusterError, KubeconfigError};

/// A cluster could not be found or read. The advice names flags of the `nodeplug` program.
///
/// A `purpose` completes the words "cannot …", as "list pods" does.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The kubeconfig that was given is unreadable, or lacks the context.
    #[error("cannot use the kubeconfig {}", path.display())]
    Kubeconfig {
        path: PathBuf,
        source: KubeconfigError,
    },
    /// No kubeconfig was given, and none of the usual places has one.
    #[error("found no cluster; pass --kubeconfig")]
    NoCluster(#[source] KubeconfigError),
    /// This process has no service account.
    #[error("--in-cluster works only in a pod; use --kubeconfig")]
    NotInPod(#[source] InClusterError),
    /// A certificate or a key is unusable, or the credential helper failed.
    #[error("cannot use the cluster's credentials")]
    Credentials(#[source] Box<kube::Error>),
    /// The file that should hold a token is unreadable.
    #[error("cannot read the token in {path}")]
    Token {
        path: String,
        source: std::io::Error,
    },
    /// The task that loads the credentials did not run to its end.
    #[error(transparent)]
    CredentialsTask(std::io::Error),
    /// A proxy's URL is malformed, or has a scheme that kubectl does not take either.
    #[error("{setting} is no http, https or socks5 URL; correct it, or unset it")]
    Proxy { setting: &'static str },
    /// The API server answered with an error.
    #[error("cannot {purpose}: {message}")]
    Refused { purpose: String, message: String },
    /// The API server could not be reached, or its answer could not be read.
    #[error("cannot {purpose}")]
    Request {
        purpose: String,
        source: Box<kube::Error>,
    },
    /// The API server did not answer in time.
    #[error("cannot {purpose}: no answer within {deadline:?}")]
    TimedOut { purpose: String, deadline: Duration },
    /// The API server's version is not of the form 1.x.
    #[error("the server's version is {0:?}; pass --controller-version")]
    UnknownVersion(String),
}
