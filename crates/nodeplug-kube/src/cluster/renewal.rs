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
use nodeplug_util::budget::Budget;
use nodeplug_util::text::with_causes;
use nodeplug_util::{FileId, disk, lock};
use tokio::sync::Mutex as AsyncMutex;

use super::config::{Source, client, run_blocking};
use super::error::Step;

/// Limits how often the credentials are reloaded, because each reload may run a credential helper.
const RELOAD_BUDGET: Budget = Budget::new(3, Duration::from_secs(5));

pub(super) async fn reloading_client(
    source: Source,
    context: Option<String>,
) -> Result<Client, Step> {
    // Pin the context. If someone later changes the file's `current-context`, a reload must not
    // switch this client to another identity.
    let context = match context {
        Some(context) => Some(context),
        None => {
            let source = source.clone();
            run_blocking(move || Ok(source.current_context())).await?
        }
    };
    let loaded = LoadedClient::read(source.clone(), context.clone()).await?;
    let namespace = loaded.client.default_namespace().to_owned();

    let reloading = Arc::new(ReloadingClient {
        source,
        context,
        last_failure: Mutex::default(),
        current: Mutex::new(Arc::new(loaded)),
        reloads: AsyncMutex::new(RELOAD_BUDGET),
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
    /// Locked for the duration of a reload, so that a credential helper that hangs is started only
    /// once.
    reloads: AsyncMutex<Budget>,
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

/// Identifies one version of a file. Both fields are needed, because kubeadm points a symlink at a
/// new file, while other tools rewrite the file in place.
#[derive(PartialEq)]
struct FileVersion {
    id: FileId,
    modified: Option<SystemTime>,
}

impl ReloadingClient {
    async fn send(self: Arc<Self>, request: Request<Body>) -> kube::Result<Response<Body>> {
        if self.current().has_changed().await {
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
    /// as when a new certificate has been written and its key has not been yet.
    async fn reload(self: Arc<Self>) {
        let Ok(mut budget) = self.reloads.try_lock() else {
            return;
        };
        if !budget.try_spend(Instant::now()) {
            return;
        }
        match LoadedClient::read(self.source.clone(), self.context.clone()).await {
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
    async fn read(source: Source, context: Option<String>) -> Result<Self, Step> {
        // Record each file's version before reading the file, so that no change is missed.
        let mut files = Vec::new();
        let kubeconfigs = source.clone();
        for path in run_blocking(move || Ok(kubeconfigs.files())).await? {
            files.push(WatchedFile::at(path).await);
        }
        // A kubeconfig that appears later must not replace the pod's service account.
        files.retain(|file| file.version.is_some());
        let config = run_blocking(move || source.read(context)).await?;
        let identity = &config.auth_info;
        let paths = [
            &identity.client_certificate,
            &identity.client_key,
            &identity.token_file,
        ];
        for path in paths.into_iter().flatten() {
            files.push(WatchedFile::at(path.into()).await);
        }

        let client = run_blocking(|| client(inline_token_file(config)?)).await?;
        Ok(Self { client, files })
    }

    async fn has_changed(&self) -> bool {
        for file in &self.files {
            let version = version_of(&file.path).await;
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
fn inline_token_file(mut config: Config) -> Result<Config, Step> {
    if let Some(path) = config.auth_info.token_file.take() {
        let token = fs::read_to_string(&path).map_err(|source| Step::Token { path, source })?;
        config.auth_info.token = Some(token.trim().into());
    }
    Ok(config)
}

impl WatchedFile {
    async fn at(path: PathBuf) -> Self {
        let version = version_of(&path).await;
        Self { path, version }
    }
}

async fn version_of(path: &Path) -> Option<FileVersion> {
    let metadata = disk::metadata(path).await.ok()?;
    Some(FileVersion {
        id: FileId::of(&metadata),
        modified: metadata.modified().ok(),
    })
}
