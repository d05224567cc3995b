//! Builds a client from a kubeconfig or from a pod's service account.

use std::ffi::OsString;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use kube::config::{KubeConfigOptions, Kubeconfig, KubeconfigError};
use kube::{Client, Config};
use nodeplug_util::disk;

use super::error::FailedStep;
use super::{proxy, transport};

const CONNECT_DEADLINE: Duration = Duration::from_secs(5);

/// Maps a path in another root file system to a path that this process can open.
#[derive(Clone)]
pub(super) struct PathResolver(pub(super) Arc<dyn Fn(&Path) -> PathBuf + Send + Sync>);

impl fmt::Debug for PathResolver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PathResolver").finish_non_exhaustive()
    }
}

/// Reads a kubeconfig in another root file system, and rewrites the paths in it so that this
/// process can open them.
#[expect(
    clippy::disallowed_methods,
    reason = "runs on a thread for blocking file I/O"
)]
fn read_kubeconfig_in_root(
    path: &Path,
    PathResolver(resolve): &PathResolver,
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

/// Runs `work` on its own thread, because reading files or running a credential helper can block
/// for any length of time.
pub(super) async fn run_blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, FailedStep> + Send + 'static,
) -> Result<T, FailedStep> {
    disk::spawn(work)
        .await
        .map_err(FailedStep::CredentialsThread)?
}

/// Where a configuration comes from.
#[derive(Debug, Clone)]
pub(super) enum Source {
    File(PathBuf),
    /// A kubeconfig in another root file system.
    InRoot(PathBuf, PathResolver),
    /// The default locations that kubectl tries.
    Default,
    /// The pod's service account.
    ServiceAccount,
}

impl Source {
    /// Returns the kubeconfig files that the configuration is read from. This may block.
    pub(super) fn files(&self) -> Vec<PathBuf> {
        match self {
            Self::File(path) => vec![path.clone()],
            Self::InRoot(path, PathResolver(resolve)) => vec![resolve(path)],
            Self::Default => default_files(std::env::var_os("KUBECONFIG"), std::env::home_dir()),
            Self::ServiceAccount => Vec::new(),
        }
    }

    /// Returns the kubeconfig's `current-context`. This does blocking file I/O.
    pub(super) fn current_context(&self) -> Option<String> {
        let file = match self {
            Self::File(path) => Kubeconfig::read_from(path),
            Self::InRoot(path, resolver) => read_kubeconfig_in_root(path, resolver),
            Self::Default => read_and_merge(&self.files()),
            Self::ServiceAccount => return None,
        };
        // Errors are ignored here, because `load` reports them.
        file.ok()?.current_context
    }

    /// Loads the configuration. This does blocking file I/O. The result has a proxy only if the
    /// kubeconfig sets one.
    pub(super) fn load(&self, context: Option<String>) -> Result<Config, FailedStep> {
        let (path, file) = match self {
            Self::File(path) => (path, Kubeconfig::read_from(path)),
            Self::InRoot(path, resolver) => (path, read_kubeconfig_in_root(path, resolver)),
            Self::Default => return load_default_config(&self.files(), context),
            Self::ServiceAccount => return Config::incluster().map_err(FailedStep::NotInPod),
        };
        let config = file.and_then(|file| config_for_context(file, context));
        config.map_err(|source| FailedStep::Kubeconfig {
            path: path.clone(),
            source: Box::new(source),
        })
    }
}

/// Returns the files that kubectl reads by default, given `$KUBECONFIG` and the home directory.
fn default_files(kubeconfig_variable: Option<OsString>, home: Option<PathBuf>) -> Vec<PathBuf> {
    let mut files = Vec::from_iter(std::env::split_paths(
        &kubeconfig_variable.unwrap_or_default(),
    ));
    files.retain(|path| !path.as_os_str().is_empty());
    if files.is_empty() {
        files.extend(home.map(|home| home.join(".kube/config")));
    }
    files
}

/// Reads and merges the files that exist, as kubectl does. Returns an error if none exists.
fn read_and_merge(files: &[PathBuf]) -> Result<Kubeconfig, KubeconfigError> {
    let mut merged: Option<Kubeconfig> = None;
    let mut last_error = KubeconfigError::FindPath;
    for path in files {
        match Kubeconfig::read_from(path) {
            Err(error) if is_missing_file(&error) => last_error = error,
            file => merged = Some(merged.unwrap_or_default().merge(file?)?),
        }
    }
    merged.ok_or(last_error)
}

fn is_missing_file(error: &KubeconfigError) -> bool {
    match error {
        KubeconfigError::FindPath => true,
        KubeconfigError::ReadConfig(cause, _) => cause.kind() == std::io::ErrorKind::NotFound,
        _ => false,
    }
}

fn load_default_config(files: &[PathBuf], context: Option<String>) -> Result<Config, FailedStep> {
    let is_context_named = context.is_some();
    let error = match read_and_merge(files).and_then(|file| config_for_context(file, context)) {
        Ok(config) => return Ok(config),
        Err(error) => error,
    };
    // A service account has no contexts, so do not fall back to it if the user named a context.
    if !is_context_named && let Ok(config) = Config::incluster() {
        return Ok(config);
    }
    let variable = std::env::var_os("KUBECONFIG").filter(|value| !value.is_empty());
    Err(classify_default_config_error(
        error,
        variable,
        is_context_named,
    ))
}

/// Distinguishes a machine that has no kubeconfig from one whose kubeconfig is unusable. A user who
/// has set `$KUBECONFIG` or named a context expects a cluster, so a missing file is then a mistake.
fn classify_default_config_error(
    error: KubeconfigError,
    kubeconfig_variable: Option<OsString>,
    is_context_named: bool,
) -> FailedStep {
    let source = Box::new(error);
    match kubeconfig_variable {
        Some(value) => FailedStep::KubeconfigVariable { value, source },
        None if is_missing_file(&source) && !is_context_named => FailedStep::NoCluster(source),
        None => FailedStep::DefaultKubeconfig(source),
    }
}

fn config_for_context(
    mut file: Kubeconfig,
    context: Option<String>,
) -> Result<Config, KubeconfigError> {
    // kube fills in a missing `proxy-url` from the environment, by rules that differ from
    // kubectl's. A placeholder prevents that, and is removed again below.
    const PLACEHOLDER_PROXY_URL: &str = "unset://proxy/";
    for cluster in file
        .clusters
        .iter_mut()
        .flat_map(|named| &mut named.cluster)
    {
        if cluster.proxy_url.as_deref().unwrap_or_default().is_empty() {
            cluster.proxy_url = Some(PLACEHOLDER_PROXY_URL.into());
        }
    }

    let options = KubeConfigOptions {
        context,
        ..KubeConfigOptions::default()
    };
    // kube's function is `async`, but it reads its files synchronously and never yields.
    let result = Config::from_custom_kubeconfig(file, &options).now_or_never();
    let mut config = result.unwrap_or(Err(KubeconfigError::MissingClusterUrl))?;
    config
        .proxy_url
        .take_if(|url| *url == PLACEHOLDER_PROXY_URL);
    // The cluster information that is passed to a credential helper contains the placeholder too.
    if let Some(helper) = &mut config.auth_info.exec
        && let Some(cluster) = &mut helper.cluster
    {
        cluster
            .proxy_url
            .take_if(|url| url == PLACEHOLDER_PROXY_URL);
    }
    Ok(config)
}

/// Builds a client from a configuration. This blocks, because it reads the credentials.
pub(super) fn build_client(mut config: Config) -> Result<Client, FailedStep> {
    config.connect_timeout = Some(CONNECT_DEADLINE);
    // As with kubectl, `NO_PROXY` does not apply to the kubeconfig's `proxy-url`.
    let (proxy, setting) = match config.proxy_url.take() {
        Some(url) => {
            let setting = "the kubeconfig's proxy-url";
            (Some(proxy::parse(&url.to_string(), setting)?), setting)
        }
        None => {
            let server = &config.cluster_url;
            let proxy = proxy::from_environment(server, |name| std::env::var(name).ok())?;
            (proxy, proxy::env_variable_name(server))
        }
    };
    let client = transport::build_client(&config, proxy.as_ref(), setting);
    client.map_err(|error| FailedStep::Credentials(Box::new(error)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::error::{ConnectError, ConnectErrorKind};

    fn files(variable: Option<&str>) -> Vec<PathBuf> {
        default_files(variable.map(OsString::from), Some("/home/a".into()))
    }

    #[test]
    fn every_file_in_the_kubeconfig_variable_is_a_default_file() {
        assert_eq!(files(Some("/a::/b")), ["/a", "/b"].map(PathBuf::from));
    }

    #[test]
    fn without_the_kubeconfig_variable_the_default_file_is_in_the_home_directory() {
        assert_eq!(files(None), [PathBuf::from("/home/a/.kube/config")]);
        assert_eq!(files(Some("")), files(None));
    }

    #[test]
    fn a_missing_file_in_the_list_is_skipped_unless_all_are_missing() {
        let dir = tempfile::tempdir().unwrap();
        let (good, missing) = (dir.path().join("good"), dir.path().join("missing"));
        std::fs::write(&good, "current-context: a").unwrap();

        for files in [[good.clone(), missing.clone()], [missing.clone(), good]] {
            let merged = read_and_merge(&files).unwrap();
            assert_eq!(merged.current_context.unwrap(), "a");
        }
        assert!(is_missing_file(&read_and_merge(&[missing]).unwrap_err()));
    }

    #[test]
    fn the_error_for_a_wrong_kubeconfig_variable_shows_its_value() {
        let missing = Kubeconfig::read_from("/typo").unwrap_err();

        let step = classify_default_config_error(missing, Some("/typo".into()), false);

        assert_eq!(step.to_string(), "cannot use $KUBECONFIG, which is /typo");
        assert_eq!(ConnectError(step).kind(), ConnectErrorKind::Invalid);
    }

    #[test]
    fn only_a_missing_default_file_without_a_named_context_has_the_kind_not_found() {
        let kind = |error, is_context_named| {
            ConnectError(classify_default_config_error(error, None, is_context_named)).kind()
        };
        let missing = || Kubeconfig::read_from("/no/such/kubeconfig").unwrap_err();
        let malformed = Kubeconfig::from_yaml("clusters: [").unwrap_err();

        assert_eq!(kind(missing(), false), ConnectErrorKind::NotFound);
        assert_eq!(kind(missing(), true), ConnectErrorKind::Invalid);
        assert_eq!(kind(malformed, false), ConnectErrorKind::Invalid);
    }
}
