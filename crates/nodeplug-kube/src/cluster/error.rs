//! The errors from loading a cluster's configuration.

use std::path::PathBuf;

use kube::config::{InClusterError, KubeconfigError};

/// The error for a cluster configuration that is missing or unusable. The message names the step
/// that failed, and `source()` returns the cause. A retry helps only after someone has changed the
/// configuration.
///
/// ```no_run
/// use nodeplug_kube::ConnectErrorKind;
///
/// # async fn example() {
/// match nodeplug_kube::connect().await {
///     Ok(_) => println!("joining the cluster"),
///     Err(error) if error.kind() == ConnectErrorKind::NotFound => println!("running alone"),
///     Err(error) => eprintln!("{error}"),
/// }
/// # }
/// ```
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct ConnectError(pub(super) FailedStep);

/// The category of a [`ConnectError`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum ConnectErrorKind {
    /// No kubeconfig or context was named, and neither a default kubeconfig nor a service account
    /// was found.
    NotFound,
    /// The kubeconfig, the named context or the proxy setting is unusable.
    Invalid,
    /// A certificate, a key or a token is unusable, or the credential helper failed.
    Credentials,
}

/// The step that failed.
#[derive(Debug, thiserror::Error)]
pub(super) enum FailedStep {
    #[error("cannot use the kubeconfig {}", path.display())]
    Kubeconfig {
        path: PathBuf,
        source: Box<KubeconfigError>,
    },
    #[error("cannot use $KUBECONFIG, which is {}", value.display())]
    KubeconfigVariable {
        value: std::ffi::OsString,
        source: Box<KubeconfigError>,
    },
    #[error("cannot use the kubeconfig ~/.kube/config")]
    DefaultKubeconfig(#[source] Box<KubeconfigError>),
    #[error("found no cluster configuration; set $KUBECONFIG to a kubeconfig file")]
    NoCluster(#[source] Box<KubeconfigError>),
    #[error("found no service account; outside a pod, use a kubeconfig")]
    NotInPod(#[source] InClusterError),
    #[error("cannot use the cluster's credentials")]
    Credentials(#[source] Box<kube::Error>),
    #[error("cannot read the token in {path}")]
    Token {
        path: String,
        source: std::io::Error,
    },
    /// The thread that loads the credentials did not run to completion.
    #[error(transparent)]
    CredentialsThread(std::io::Error),
    #[error("{setting} is not an http, https or socks5 URL; correct it or unset it")]
    Proxy { setting: &'static str },
}

impl ConnectError {
    /// Returns the category of this error.
    pub fn kind(&self) -> ConnectErrorKind {
        match self.0 {
            FailedStep::NoCluster(_) | FailedStep::NotInPod(_) => ConnectErrorKind::NotFound,
            FailedStep::Kubeconfig { .. }
            | FailedStep::KubeconfigVariable { .. }
            | FailedStep::DefaultKubeconfig(_)
            | FailedStep::Proxy { .. } => ConnectErrorKind::Invalid,
            FailedStep::Credentials(_)
            | FailedStep::Token { .. }
            | FailedStep::CredentialsThread(_) => ConnectErrorKind::Credentials,
        }
    }
}
