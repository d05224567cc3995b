//! From a kubeconfig or a service account to a client.

use std::path::Path;
use std::time::Duration;

use kube::config::{KubeConfigOptions, Kubeconfig, KubeconfigError};
use kube::{Client, Config};

use super::error::Error;

const CONNECT_DEADLINE: Duration = Duration::from_secs(5);

/// Makes a client for the cluster in `kubeconfig`. Without one it tries `$KUBECONFIG`,
/// `~/.kube/config` and then the pod's service account, as kubectl does.
///
/// If the future is dropped, a credential helper that has started runs to its end.
///
/// # Errors
///
/// Fails if there is no usable configuration. It makes no request, so a cluster that is down is no
/// error yet.
pub async fn connect(kubeconfig: Option<&Path>, context: Option<&str>) -> Result<Client, Error> {
    let options = KubeConfigOptions {
        context: context.map(String::from),
        ..KubeConfigOptions::default()
    };
    let config = match kubeconfig {
        Some(path) => {
            config_from_file(path, &options)
                .await
                .map_err(|source| Error::Kubeconfig {
                    path: path.to_owned(),
                    source,
                })?
        }
        None => default_config(&options).await?,
    };
    client(config).await
}

/// Makes a client from the service account of the pod that this process runs in.
///
/// Dropping the future has no effect.
///
/// # Errors
///
/// Fails outside a pod, or if the account's files are unusable.
pub async fn connect_from_pod() -> Result<Client, Error> {
    let config = Config::incluster().map_err(Error::NotInPod)?;
    client(config).await
}

async fn config_from_file(
    path: &Path,
    options: &KubeConfigOptions,
) -> Result<Config, KubeconfigError> {
    let kubeconfig = Kubeconfig::read_from(path)?;
    Config::from_custom_kubeconfig(kubeconfig, options).await
}

async fn default_config(options: &KubeConfigOptions) -> Result<Config, Error> {
    let error = match Config::from_kubeconfig(options).await {
        Ok(config) => return Ok(config),
        Err(error) => error,
    };
    // A service account has no contexts, so it cannot be what a user who named one meant.
    if options.context.is_none()
        && let Ok(config) = Config::incluster()
    {
        return Ok(config);
    }
    Err(Error::NoCluster(error))
}

async fn client(mut config: Config) -> Result<Client, Error> {
    config.connect_timeout = Some(CONNECT_DEADLINE);
    // This runs the kubeconfig's credential helper, which may take any time.
    let task = tokio::task::spawn_blocking(|| Client::try_from(config).map_err(Box::new));
    let client = task.await.map_err(Error::CredentialsTask)?;
    client.map_err(Error::Credentials)
}
