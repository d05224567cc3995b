//! Finds a cluster and its credentials as kubectl does, and builds a kube client for it.
//!
//! | Module | Job |
//! | --- | --- |
//! | `config` | Loads a kubeconfig or a pod's service account |
//! | `proxy` | Chooses the proxy, if any |
//! | `transport` | Builds the HTTP client |
//! | `renewal` | Rebuilds that client when its credentials are renewed |

mod config;
mod error;
mod proxy;
mod renewal;
mod transport;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use config::{Source, run_blocking};
pub use error::{ConnectError, ConnectErrorKind};

/// Returns a client for the cluster that kubectl would find. This is short for
/// [`ClusterConfig::like_kubectl`] with no arguments, followed by [`ClusterConfig::connect`].
///
/// ```no_run
/// # async fn example() -> Result<(), Box<dyn std::error::Error>> {
/// let publisher = nodeplug_kube::Publisher::new(nodeplug_kube::connect().await?, "node-1")?;
/// # Ok(())
/// # }
/// ```
///
/// # Errors
///
/// Returns an error if there is no usable configuration.
pub async fn connect() -> Result<kube::Client, ConnectError> {
    ClusterConfig::like_kubectl(None, None).connect().await
}

/// Says where to find a cluster's address and the credentials for it.
///
/// The clients that this type creates choose their proxy by kubectl's rules. Unlike a client from
/// `kube::Client::try_default`, they never retry a request themselves, which would bypass
/// nodeplug's rate limits. Connecting sends no request, so it succeeds even if the cluster is down.
///
/// ```no_run
/// use nodeplug_kube::{ClusterConfig, ConnectError};
///
/// # async fn example() -> Result<(), ConnectError> {
/// let kubeconfig = std::path::Path::new("/etc/kubernetes/kubelet.conf");
/// let client = ClusterConfig::like_kubectl(Some(kubeconfig), None).connect().await?;
/// # Ok(())
/// # }
/// ```
#[derive(Debug, Clone)]
pub struct ClusterConfig {
    source: Source,
    context: Option<String>,
}

impl ClusterConfig {
    /// Selects a cluster as kubectl's flags `--kubeconfig` and `--context` do. If `kubeconfig` is
    /// `None`, it tries `$KUBECONFIG`, `~/.kube/config` and then the pod's service account.
    pub fn like_kubectl(kubeconfig: Option<&Path>, context: Option<&str>) -> Self {
        let source = match kubeconfig {
            Some(path) => Source::File(path.to_owned()),
            None => Source::Default,
        };
        let context = context.map(String::from);
        Self { source, context }
    }

    /// Selects the service account of the pod that this process runs in.
    pub fn in_cluster() -> Self {
        Self {
            source: Source::ServiceAccount,
            context: None,
        }
    }

    /// Selects a kubeconfig that belongs to another root file system, such as a node's root that is
    /// mounted in a pod. `resolve` maps the kubeconfig's path, and each path inside the file, to a
    /// path that this process can open. It runs on a thread where it may block.
    pub fn in_root(
        kubeconfig: PathBuf,
        context: Option<&str>,
        resolve: impl Fn(&Path) -> PathBuf + Send + Sync + 'static,
    ) -> Self {
        Self {
            source: Source::InRoot(kubeconfig, config::PathResolver(Arc::new(resolve))),
            context: context.map(String::from),
        }
    }

    /// Creates a client that reloads the kubeconfig, the certificate and the token when their files
    /// change, and after a 401 response. Every reload uses the same kubeconfig context, even if
    /// the file's `current-context` has changed.
    ///
    /// If the future is dropped, a credential helper that has already started runs to completion.
    ///
    /// # Errors
    ///
    /// Returns an error if there is no usable configuration.
    pub async fn connect(self) -> Result<kube::Client, ConnectError> {
        let client = renewal::build_reloading_client(self.source, self.context);
        client.await.map_err(ConnectError)
    }

    /// Like [`connect`](Self::connect), but loads the credentials only once. Use this in a
    /// short-lived command, which should not run an interactive credential helper a second time.
    ///
    /// # Errors
    ///
    /// Returns an error if there is no usable configuration.
    pub async fn connect_once(self) -> Result<kube::Client, ConnectError> {
        let client = run_blocking(move || config::build_client(self.source.load(self.context)?));
        client.await.map_err(ConnectError)
    }

    /// Like [`connect_once`](Self::connect_once), but impersonates a user and its groups, as
    /// kubectl's flags `--as` and `--as-group` do.
    ///
    /// # Errors
    ///
    /// Returns an error if there is no usable configuration.
    pub async fn connect_once_as(
        self,
        user: String,
        groups: Vec<String>,
    ) -> Result<kube::Client, ConnectError> {
        let client = run_blocking(move || {
            let mut config = self.source.load(self.context)?;
            config.auth_info.impersonate = Some(user);
            config.auth_info.impersonate_groups = Some(groups);
            config::build_client(config)
        });
        client.await.map_err(ConnectError)
    }
}
