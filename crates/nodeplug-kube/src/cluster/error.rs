//! Errors from connecting to a cluster or reading from it.

use std::path::PathBuf;
use std::time::Duration;

use kube::config::{InClusterError, KubeconfigError};

/// An error from connecting to a cluster or reading from it. The hints in the messages name flags
/// of the `nodeplug` program.
///
/// Each `purpose` is a phrase that follows "cannot", such as "list pods".
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The given kubeconfig is unreadable, or does not have the context.
    #[error("cannot use the kubeconfig {}", path.display())]
    Kubeconfig {
        path: PathBuf,
        source: KubeconfigError,
    },
    /// No kubeconfig was given, and none was found in the default locations.
    #[error("found no cluster configuration; pass --kubeconfig")]
    NoCluster(#[source] KubeconfigError),
    /// This process has no service account.
    #[error("--in-cluster works only in a pod; use --kubeconfig")]
    NotInPod(#[source] InClusterError),
    /// A certificate or a key is unusable, or the credential helper failed.
    #[error("cannot use the cluster's credentials")]
    Credentials(#[source] Box<kube::Error>),
    /// The token file is unreadable.
    #[error("cannot read the token in {path}")]
    Token {
        path: String,
        source: std::io::Error,
    },
    /// The task that loads the credentials did not run to completion.
    #[error(transparent)]
    CredentialsTask(std::io::Error),
    /// A proxy URL is malformed, or has a scheme that kubectl does not support either.
    #[error("{setting} is not an http, https or socks5 URL; correct it or unset it")]
    Proxy { setting: &'static str },
    /// The API server responded with an error.
    #[error("cannot {purpose}: {message}")]
    Refused { purpose: String, message: String },
    /// The API server could not be reached, or its response could not be read.
    #[error("cannot {purpose}")]
    Request {
        purpose: String,
        source: Box<dyn std::error::Error + Send + Sync>,
    },
    /// The API server did not respond in time.
    #[error("cannot {purpose}: no response within {deadline:?}")]
    TimedOut { purpose: String, deadline: Duration },
    /// The API server's version is not of the form 1.x.
    #[error("cannot parse the API server's version {0:?}; pass --controller-version")]
    UnknownVersion(String),
}
