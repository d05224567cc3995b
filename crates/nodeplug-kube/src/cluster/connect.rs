//! From a kubeconfig or a service account to a client.

use std::path::{Path, PathBuf};
use std::time::Duration;

use futures_util::FutureExt;
use kube::config::{KubeConfigOptions, Kubeconfig, KubeconfigError};
use kube::{Client, Config};
use nodeplug_wire::disk;

use super::error::Error;
use super::{proxy, transport};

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
    let source = Source::like_kubectl(kubeconfig);
    let context = context.map(String::from);
    on_a_thread(move || client(source.read(context)?)).await
}

/// Like [`connect`], for a kubeconfig of another root, such as a node's that is mounted in a pod.
/// `resolve` turns its path, and each path in it, into ours.
///
/// # Errors
///
/// Fails as [`connect`] does.
pub async fn connect_in_root(
    kubeconfig: PathBuf,
    context: Option<String>,
    resolve: impl Fn(&Path) -> PathBuf + Send + 'static,
) -> Result<Client, Error> {
    on_a_thread(move || {
        let config = read_in_root(&kubeconfig, &resolve).and_then(|file| select(file, context));
        let path = kubeconfig;
        client(config.map_err(|source| Error::Kubeconfig { path, source })?)
    })
    .await
}

#[expect(
    clippy::disallowed_methods,
    reason = "it runs on a thread for the disk"
)]
fn read_in_root(
    path: &Path,
    resolve: &impl Fn(&Path) -> PathBuf,
) -> Result<Kubeconfig, KubeconfigError> {
    let text = std::fs::read_to_string(resolve(path));
    let text = text.map_err(|error| KubeconfigError::ReadConfig(error, path.to_owned()))?;
    let mut file = Kubeconfig::from_yaml(&text)?;

    let mut paths = Vec::new();
    for cluster in file
        .clusters
        .iter_mut()
        .flat_map(|named| &mut named.cluster)
    {
        paths.extend(&mut cluster.certificate_authority);
    }
    for user in file
        .auth_infos
        .iter_mut()
        .flat_map(|named| &mut named.auth_info)
    {
        paths.extend(&mut user.client_certificate);
        paths.extend(&mut user.client_key);
        paths.extend(&mut user.token_file);
        // A helper with a bare name is looked for on the PATH.
        let helper = user.exec.iter_mut().flat_map(|helper| &mut helper.command);
        paths.extend(helper.filter(|command| command.contains('/')));
    }

    // A relative path starts at the kubeconfig.
    let dir = path.parent().unwrap_or(path);
    for path in paths {
        *path = resolve(&dir.join(&path)).to_string_lossy().into_owned();
    }
    Ok(file)
}

/// Runs `work`, which reads files and may run a credential helper, and so may take any time.
pub(super) async fn on_a_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    disk::spawn(work).await.map_err(Error::CredentialsTask)?
}

/// Where a configuration comes from.
#[derive(Debug, Clone)]
pub(super) enum Source {
    File(PathBuf),
    /// The places that kubectl tries.
    Default,
    Pod,
}

impl Source {
    pub(super) fn like_kubectl(kubeconfig: Option<&Path>) -> Self {
        match kubeconfig {
            Some(path) => Self::File(path.to_owned()),
            None => Self::Default,
        }
    }

    /// The context that is used if none is named. This blocks on the disk.
    pub(super) fn current_context(&self) -> Option<String> {
        let file = match self {
            Self::File(path) => Kubeconfig::read_from(path),
            Self::Default => Kubeconfig::read(),
            Self::Pod => return None,
        };
        // Whatever is wrong with the file, `read` reports it.
        file.ok()?.current_context
    }

    /// This blocks on the disk. The result's proxy is the one that the kubeconfig names, if any.
    pub(super) fn read(&self, context: Option<String>) -> Result<Config, Error> {
        match self {
            Self::File(path) => {
                let config = Kubeconfig::read_from(path).and_then(|file| select(file, context));
                config.map_err(|source| Error::Kubeconfig {
                    path: path.clone(),
                    source,
                })
            }
            Self::Default => default_config(context),
            Self::Pod => Config::incluster().map_err(Error::NotInPod),
        }
    }
}

fn default_config(context: Option<String>) -> Result<Config, Error> {
    let names_a_context = context.is_some();
    let error = match Kubeconfig::read().and_then(|file| select(file, context)) {
        Ok(config) => return Ok(config),
        Err(error) => error,
    };
    // A service account has no contexts, so it cannot be what a user who named one meant.
    if !names_a_context && let Ok(config) = Config::incluster() {
        return Ok(config);
    }
    Err(Error::NoCluster(error))
}

fn select(mut file: Kubeconfig, context: Option<String>) -> Result<Config, KubeconfigError> {
    // kube fills a missing `proxy-url` from the environment, by rules that are not kubectl's.
    const NO_PROXY_URL: &str = "unset://proxy/";
    for cluster in file
        .clusters
        .iter_mut()
        .flat_map(|named| &mut named.cluster)
    {
        if cluster.proxy_url.as_deref().unwrap_or_default().is_empty() {
            cluster.proxy_url = Some(NO_PROXY_URL.into());
        }
    }

    let options = KubeConfigOptions {
        context,
        ..KubeConfigOptions::default()
    };
    // The function is `async`, but reads its files in place and waits for nothing.
    let loading = Config::from_custom_kubeconfig(file, &options).now_or_never();
    let mut config = loading.unwrap_or(Err(KubeconfigError::MissingClusterUrl))?;
    config.proxy_url.take_if(|url| *url == NO_PROXY_URL);
    // A credential helper may be told of the cluster too.
    if let Some(helper) = &mut config.auth_info.exec
        && let Some(cluster) = &mut helper.cluster
    {
        cluster.proxy_url.take_if(|url| url == NO_PROXY_URL);
    }
    Ok(config)
}

/// This reads the credentials, and so blocks.
pub(super) fn client(mut config: Config) -> Result<Client, Error> {
    config.connect_timeout = Some(CONNECT_DEADLINE);
    // As with kubectl, `NO_PROXY` does not apply to the kubeconfig's own setting.
    let proxy = match config.proxy_url.take() {
        Some(url) => Some(proxy::parse(
            &url.to_string(),
            "the kubeconfig's proxy-url",
        )?),
        None => proxy::from_environment(&config.cluster_url, |name| std::env::var(name).ok())?,
    };
    let client = transport::client(&config, proxy.as_ref());
    client.map_err(|error| Error::Credentials(Box::new(error)))
}
