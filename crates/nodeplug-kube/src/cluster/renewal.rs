//! A client that outlives its credentials.
//!
//! kube reads a client certificate once, and a node's is renewed on disk long before the node
//! stops. This client starts afresh when its files change, and when it gets a 401.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use http::{Request, Response, StatusCode};
use kube::client::Body;
use kube::{Client, Config};
use nodeplug_wire::budget::Budget;
use nodeplug_wire::text::with_causes;
use nodeplug_wire::{FileId, disk, lock};
use tokio::sync::Mutex as AsyncMutex;

use super::connect::{Source, client, on_a_thread};
use super::error::Error;

/// Each try may run a credential helper.
const RELOADS: Budget = Budget::new(3, Duration::from_secs(5));

/// Makes a client for a publisher, from a kubeconfig or else from the pod's service account.
///
/// It takes up renewed credentials, and leaves every retry to its caller.
///
/// If the future is dropped, a credential helper that has started runs to its end.
///
/// # Errors
///
/// Fails if there is no usable configuration.
pub async fn connect_for_publishing(kubeconfig: Option<&Path>) -> Result<Client, Error> {
    let source = match kubeconfig {
        Some(path) => Source::File(path.to_owned()),
        None => Source::Pod,
    };
    renewing_client(source, None).await
}

/// Like [`connect_for_publishing`], but finds the cluster as [`connect`](super::connect()) does.
///
/// # Errors
///
/// Fails if there is no usable configuration.
pub async fn connect_for_controller(
    kubeconfig: Option<&Path>,
    context: Option<&str>,
) -> Result<Client, Error> {
    renewing_client(Source::like_kubectl(kubeconfig), context.map(String::from)).await
}

async fn renewing_client(source: Source, context: Option<String>) -> Result<Client, Error> {
    // Whoever switches the file's context later does not mean to give us another identity.
    let context = match context {
        Some(context) => Some(context),
        None => {
            let source = source.clone();
            on_a_thread(move || Ok(source.current_context())).await?
        }
    };
    let loaded = Loaded::read(source.clone(), context.clone()).await?;
    let namespace = loaded.client.default_namespace().to_owned();

    let renewing = Arc::new(Renewing {
        source,
        context,
        last_failure: Mutex::default(),
        current: Mutex::new(Arc::new(loaded)),
        reloads: AsyncMutex::new(RELOADS),
    });
    let service = tower::service_fn(move |request| renewing.clone().send(request));
    Ok(Client::new(service, namespace))
}

struct Renewing {
    source: Source,
    context: Option<String>,
    /// Why the last reload failed, so that each reason is logged once.
    last_failure: Mutex<Option<String>>,
    current: Mutex<Arc<Loaded>>,
    /// Locked for the length of a reload, so that a helper which hangs is started once.
    reloads: AsyncMutex<Budget>,
}

/// A client, and the files that it was made from.
struct Loaded {
    client: Client,
    files: Vec<WatchedFile>,
}

struct WatchedFile {
    path: PathBuf,
    version: Option<FileVersion>,
}

/// kubeadm's symlink gets a new target, and other tools write the file in place.
#[derive(PartialEq)]
struct FileVersion {
    id: FileId,
    modified: Option<SystemTime>,
}

impl Renewing {
    async fn send(self: Arc<Self>, request: Request<Body>) -> kube::Result<Response<Body>> {
        if self.current().has_changed().await {
            // In a task it runs to its end, even if this request meets its deadline first.
            let _ = tokio::spawn(self.clone().reload()).await;
        }
        let response = self.current().client.send(request).await?;
        if response.status() == StatusCode::UNAUTHORIZED {
            // A certificate from a credential helper has no file to show its renewal.
            tokio::spawn(self.reload());
        }
        Ok(response)
    }

    fn current(&self) -> Arc<Loaded> {
        lock(&self.current).clone()
    }

    /// After a failure the old client stays. A key may be written just after its certificate.
    async fn reload(self: Arc<Self>) {
        let Ok(mut budget) = self.reloads.try_lock() else {
            return;
        };
        if !budget.try_spend(Instant::now()) {
            return;
        }
        match Loaded::read(self.source.clone(), self.context.clone()).await {
            Ok(loaded) => {
                tracing::debug!("the cluster's credentials have been read again");
                *lock(&self.current) = Arc::new(loaded);
                *lock(&self.last_failure) = None;
            }
            Err(error) => {
                let reason = with_causes(&error);
                if lock(&self.last_failure).replace(reason.clone()).as_ref() != Some(&reason) {
                    tracing::warn!("the old credentials stay in use: {reason}");
                }
            }
        }
    }
}

impl Loaded {
    async fn read(source: Source, context: Option<String>) -> Result<Self, Error> {
        // Each version is taken before its file is read, so that no change is missed.
        let mut files = Vec::new();
        if let Source::File(path) = &source {
            files.push(WatchedFile::at(path.clone()).await);
        }
        let mut config = on_a_thread(move || source.read(context)).await?;
        let identity = &config.auth_info;
        let paths = [
            &identity.client_certificate,
            &identity.client_key,
            &identity.token_file,
        ];
        for path in paths.into_iter().flatten() {
            files.push(WatchedFile::at(path.into()).await);
        }

        // kube would repeat a request 15 times, unseen by the caller and its budget.
        config.default_retry = false;
        let client = on_a_thread(|| client(with_token_read(config)?)).await?;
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

/// kube would read a token's file again each minute, on the runtime's own thread.
#[expect(
    clippy::disallowed_methods,
    reason = "it runs on a thread for the disk"
)]
fn with_token_read(mut config: Config) -> Result<Config, Error> {
    if let Some(path) = config.auth_info.token_file.take() {
        let token = fs::read_to_string(&path).map_err(|source| Error::Token { path, source })?;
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
