//! Builds a client from a kubeconfig or from a pod's service account.

use std::path::{Path, PathBuf};
use std::time::Duration;

use futures_util::FutureExt;
use kube::config::{KubeConfigOptions, Kubeconfig, KubeconfigError};
use kube::{Client, Config};
use nodeplug_util::disk;

use super::error::Error;
use super::{proxy, transport};

const CONNECT_DEADLINE: Duration = Duration::from_secs(5);

/// Creates a client for the cluster in `kubeconfig`. If that is `None`, it tries `$KUBECONFIG`,
/// `~/.kube/config` and then the pod's service account, as kubectl does.
///
/// If the future is dropped, a credential helper that has already started runs to completion.
///
/// # Errors
///
/// Fails if there is no usable configuration. It sends no request, so it succeeds even if the
/// cluster is down.
pub async fn connect(kubeconfig: Option<&Path>, context: Option<&str>) -> Result<Client, Error> {
    let source = Source::like_kubectl(kubeconfig);
    let context = context.map(String::from);
    run_blocking(move || client(source.read(context)?)).await
}

/// Like [`connect`], for a kubeconfig that belongs to another root file system, such as a node's
/// root that is mounted in a pod. `resolve` maps the kubeconfig's path, and each path inside the
/// file, to a path that this process can open.
///
/// # Errors
///
/// Fails as [`connect`] does.
pub async fn connect_in_root(
    kubeconfig: PathBuf,
    context: Option<String>,
    resolve: impl Fn(&Path) -> PathBuf + Send + 'static,
) -> Result<Client, Error> {
    run_blocking(move || {
        let config =
            read_in_root(&kubeconfig, &resolve).and_then(|file| config_for_context(file, context));
        let path = kubeconfig;
        client(config.map_err(|source| Error::Kubeconfig { path, source })?)
    })
    .await
}

#[expect(
    clippy::disallowed_methods,
    reason = "runs on a thread for blocking file I/O"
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
        // A credential helper whose command has no slash is looked up on the PATH.
        let helper = user.exec.iter_mut().flat_map(|helper| &mut helper.command);
        paths.extend(helper.filter(|command| command.contains('/')));
    }

    // Relative paths are relative to the kubeconfig's directory.
    let dir = path.parent().unwrap_or(path);
    for path in paths {
        *path = resolve(&dir.join(&path)).to_string_lossy().into_owned();
    }
    Ok(file)
}

/// Runs `work` on its own thread. It reads files and may run a credential helper, so it can block
/// for any length of time.
pub(super) async fn run_blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    disk::spawn(work).await.map_err(Error::CredentialsTask)?
}

/// Where a configuration comes from.
#[derive(Debug, Clone)]
pub(super) enum Source {
    File(PathBuf),
    /// The default locations that kubectl tries.
    Default,
    /// The pod's service account.
    Pod,
}

impl Source {
    pub(super) fn like_kubectl(kubeconfig: Option<&Path>) -> Self {
        match kubeconfig {
            Some(path) => Self::File(path.to_owned()),
            None => Self::Default,
        }
    }

    /// Returns the kubeconfig's `current-context`. This does blocking file I/O.
    pub(super) fn current_context(&self) -> Option<String> {
        let file = match self {
            Self::File(path) => Kubeconfig::read_from(path),
            Self::Default => Kubeconfig::read(),
            Self::Pod => return None,
        };
        // Errors are ignored here, because `read` reports them.
        file.ok()?.current_context
    }

    /// Loads the configuration. This does blocking file I/O. The result has a proxy only if the
    /// kubeconfig sets one.
    pub(super) fn read(&self, context: Option<String>) -> Result<Config, Error> {
        match self {
            Self::File(path) => {
                let config =
                    Kubeconfig::read_from(path).and_then(|file| config_for_context(file, context));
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
    let error = match Kubeconfig::read().and_then(|file| config_for_context(file, context)) {
        Ok(config) => return Ok(config),
        Err(error) => error,
    };
    // A service account has no contexts, so do not fall back to it if the user named a context.
    if !names_a_context && let Ok(config) = Config::incluster() {
        return Ok(config);
    }
    Err(Error::NoCluster(error))
}

fn config_for_context(
    mut file: Kubeconfig,
    context: Option<String>,
) -> Result<Config, KubeconfigError> {
    // kube fills in a missing `proxy-url` from the environment, by rules that differ from
    // kubectl's. A placeholder prevents that, and is removed again below.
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
    // kube's function is `async`, but it reads its files synchronously and never yields.
    let loading = Config::from_custom_kubeconfig(file, &options).now_or_never();
    let mut config = loading.unwrap_or(Err(KubeconfigError::MissingClusterUrl))?;
    config.proxy_url.take_if(|url| *url == NO_PROXY_URL);
    // The cluster information that is passed to a credential helper contains the placeholder too.
    if let Some(helper) = &mut config.auth_info.exec
        && let Some(cluster) = &mut helper.cluster
    {
        cluster.proxy_url.take_if(|url| url == NO_PROXY_URL);
    }
    Ok(config)
}

/// Builds a client from a configuration. This blocks, because it reads the credentials.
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
