//! A client that reloads its credentials when they are renewed.
//!
//! kube reads a client certificate only once, but a node's certificate is rotated on disk
//! while the process runs. This client is rebuilt when its files change, and when it gets a 401.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use http::{Request, Response, StatusCode};
use kube::client::Body;
use kube::{Client, Config};
use nodeplug_util::text::with_causes;
use nodeplug_util::token_bucket::TokenBucket;
use nodeplug_util::{FileId, disk, lock};
use tokio::sync::Mutex as AsyncMutex;

use super::config::{Source, build_client, run_blocking};
use super::error::FailedStep;

/// Limits how often the credentials are reloaded, because each reload may run a credential helper.
const RELOAD_BUDGET: TokenBucket = TokenBucket::new(3, Duration::from_secs(5));

pub(super) async fn build_reloading_client(
    source: Source,
    context: Option<String>,
) -> Result<Client, FailedStep> {
    // Pin the context. If someone later changes the file's `current-context`, a reload must not
    // switch this client to another identity.
    let context = match context {
        Some(context) => Some(context),
        None => {
            let source = source.clone();
            run_blocking(move || Ok(source.current_context())).await?
        }
    };
    let loaded = LoadedClient::load(source.clone(), context.clone()).await?;
    let namespace = loaded.client.default_namespace().to_owned();

    let reloading = Arc::new(ReloadingClient {
        source,
        context,
        last_failure: Mutex::default(),
        current: Mutex::new(Arc::new(loaded)),
        reload_budget: AsyncMutex::new(RELOAD_BUDGET),
    });
    let service = tower::service_fn(move |request| reloading.clone().send(request));
    Ok(Client::new(service, namespace))
}

struct ReloadingClient {
    source: Source,
    context: Option<String>,
    /// The error of the last reload, kept so that a repeated error is logged only once.
    last_failure: Mutex<Option<String>>,
    current: Mutex<Arc<LoadedClient>>,
    /// Limits the rate of reloads. It stays locked for the duration of a reload, so that a
    /// credential helper that hangs is started only once.
    reload_budget: AsyncMutex<TokenBucket>,
}

/// A client, and the files that it was built from.
struct LoadedClient {
    client: Client,
    files: Vec<WatchedFile>,
}

struct WatchedFile {
    path: PathBuf,
    version: Option<FileVersion>,
}

/// Identifies one version of a file. Both fields are needed: kubeadm points a symlink at a new
/// file, which changes `id`, while other tools rewrite the file in place, which changes only
/// `modified`.
#[derive(PartialEq)]
struct FileVersion {
    id: FileId,
    modified: Option<SystemTime>,
}

impl ReloadingClient {
    async fn send(self: Arc<Self>, request: Request<Body>) -> kube::Result<Response<Body>> {
        if self.current().have_files_changed().await {
            // Spawn the reload, so that it completes even if this request times out first.
            let _ = tokio::spawn(self.clone().reload()).await;
        }
        let response = self.current().client.send(request).await?;
        if response.status() == StatusCode::UNAUTHORIZED {
            // A certificate from a credential helper has no file to watch, so a 401 is the only
            // sign that it needs reloading.
            tokio::spawn(self.reload());
        }
        Ok(response)
    }

    fn current(&self) -> Arc<LoadedClient> {
        lock(&self.current).clone()
    }

    /// Rebuilds the client. If that fails, the old client stays in use. A failure can be transient,
    /// for example if a new certificate has been written but its key has not.
    async fn reload(self: Arc<Self>) {
        let Ok(mut budget) = self.reload_budget.try_lock() else {
            return;
        };
        if !budget.try_spend(Instant::now()) {
            return;
        }
        match LoadedClient::load(self.source.clone(), self.context.clone()).await {
            Ok(loaded) => {
                tracing::debug!("reloaded the cluster's credentials");
                *lock(&self.current) = Arc::new(loaded);
                *lock(&self.last_failure) = None;
            }
            Err(error) => {
                let reason = with_causes(&error);
                if lock(&self.last_failure).replace(reason.clone()).as_ref() != Some(&reason) {
                    tracing::warn!("cannot reload the credentials, keeping the old ones: {reason}");
                }
            }
        }
    }
}

impl LoadedClient {
    async fn load(source: Source, context: Option<String>) -> Result<Self, FailedStep> {
        // Record each file's version before reading the file, so that no change is missed.
        let mut files = Vec::new();
        let source_for_thread = source.clone();
        for path in run_blocking(move || Ok(source_for_thread.files())).await? {
            files.push(WatchedFile::stat(path).await);
        }
        // Do not watch a missing kubeconfig. If it were created later, the reload would switch from
        // the pod's service account to that kubeconfig.
        files.retain(|file| file.version.is_some());
        let config = run_blocking(move || source.load(context)).await?;
        let auth_info = &config.auth_info;
        let paths = [
            &auth_info.client_certificate,
            &auth_info.client_key,
            &auth_info.token_file,
        ];
        for path in paths.into_iter().flatten() {
            files.push(WatchedFile::stat(path.into()).await);
        }

        let client = run_blocking(|| build_client(inline_token_file(config)?)).await?;
        Ok(Self { client, files })
    }

    async fn have_files_changed(&self) -> bool {
        for file in &self.files {
            let version = read_file_version(&file.path).await;
            if version.is_some() && version != file.version {
                return true;
            }
        }
        false
    }
}

/// Reads the token file into the configuration. Otherwise kube would read the file again every
/// minute, blocking a thread of the runtime.
#[expect(
    clippy::disallowed_methods,
    reason = "runs on a thread for blocking file I/O"
)]
fn inline_token_file(mut config: Config) -> Result<Config, FailedStep> {
    if let Some(path) = config.auth_info.token_file.take() {
        let token =
            fs::read_to_string(&path).map_err(|source| FailedStep::Token { path, source })?;
        config.auth_info.token = Some(token.trim().into());
    }
    Ok(config)
}

impl WatchedFile {
    async fn stat(path: PathBuf) -> Self {
        let version = read_file_version(&path).await;
        Self { path, version }
    }
}

async fn read_file_version(path: &Path) -> Option<FileVersion> {
    let metadata = disk::metadata(path).await.ok()?;
    Some(FileVersion {
        id: FileId::from_metadata(&metadata),
        modified: metadata.modified().ok(),
    })
}
