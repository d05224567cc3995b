//! Keeps a socket bound at its path. The socket is bound again when it is removed, unless another
//! running instance has replaced it.
//!
//! A starting process always takes over the path, because in a rolling update it is the new
//! instance. The process that loses the path stands by, and binds again only once nothing listens
//! there.

use std::path::{Path, PathBuf};
use std::pin::pin;
use std::time::Duration;

use nodeplug_util::disk;
use nodeplug_util::text::with_causes;
use nodeplug_wire::client::Client;
use nodeplug_wire::{ErrorKind, Listener, SocketFile, is_listening};
use tokio::time::sleep;

use crate::error::{Error, FailedStep};

/// How long to wait before binding again after our socket is removed. A new instance that is not
/// built on this crate takes three separate steps: it removes our socket, binds its own, and
/// listens. The wait lets it finish those steps.
const REBIND_DELAY: Duration = Duration::from_millis(100);
/// Like [`REBIND_DELAY`], for an instance on standby. This wait is longer, so that if the active
/// instance's socket is deleted, the active instance binds the path again before the one on standby
/// does.
const STANDBY_REBIND_DELAY: Duration = Duration::from_millis(500);
/// How often to retry a failed bind, for example while the directory is missing.
const BIND_RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// A server that runs on each socket that [`keep_bound`] binds.
pub(crate) trait SocketServer {
    /// Serves until the future is dropped. If the future completes, the caller binds a new socket
    /// and calls this again.
    fn serve(&mut self, listener: Listener) -> impl Future<Output = ()> + Send;

    /// Called when another running process has taken over the path.
    fn report_standby(&mut self) {}
}

/// Returns the path of the socket `name` in `dir`, or an error if a host would not find it there.
pub(crate) fn checked_path(dir: &Path, name: &str) -> Result<PathBuf, Error> {
    // Hosts ignore a name that starts with a dot.
    if name.is_empty() || name.starts_with('.') || name.contains('/') {
        return Err(FailedStep::SocketName(name.into()).into());
    }
    Ok(dir.join(name))
}

/// Runs `server` at `path` until `shutdown` completes, and then removes the socket if it is ours.
pub(crate) async fn keep_bound(
    path: &Path,
    server: &mut impl SocketServer,
    shutdown: impl Future<Output = ()>,
) -> Result<(), Error> {
    let mut shutdown = pin!(shutdown);
    let mut listener = Listener::bind(path).await?;
    loop {
        let file = listener.file();
        {
            // `serving` owns the listener. It is pinned outside `select!` so that the listener is
            // still open while the socket file is removed. Otherwise a host could find a socket
            // file on which nothing listens.
            let mut serving = pin!(server.serve(listener));
            tokio::select! {
                () = &mut shutdown => return remove(&file).await,
                () = file.displaced() => {}
                () = &mut serving => {}
            }
        }

        listener = tokio::select! {
            () = &mut shutdown => return remove(&file).await,
            result = bind_again(&file, server) => result?,
        };
    }
}

async fn remove(file: &SocketFile) -> Result<(), Error> {
    file.remove()
        .await
        .map_err(|error| FailedStep::Remove(file.path().into(), error).into())
}

/// Binds the path of `old` once no other process listens there, however long that takes.
async fn bind_again(old: &SocketFile, server: &mut impl SocketServer) -> Result<Listener, Error> {
    let mut has_warned = false;
    loop {
        if old.is_displaced().await {
            wait_until_no_listener(old.path(), server).await;
        }

        let error = match Listener::bind(old.path()).await {
            Ok(listener) => return Ok(listener),
            Err(error) => error,
        };
        // A file that is not a socket is at the path. It is not ours, so do not remove it.
        if error.kind() == ErrorKind::Conflict {
            return Err(error.into());
        }

        if !has_warned {
            tracing::warn!("{}; trying again", with_causes(&error));
            has_warned = true;
        }
        sleep(BIND_RETRY_INTERVAL).await;
    }
}

async fn wait_until_no_listener(path: &Path, server: &mut impl SocketServer) {
    sleep(REBIND_DELAY).await;
    while has_listener(path).await {
        server.report_standby();
        wait_for_replacement_to_exit(path).await;
        sleep(STANDBY_REBIND_DELAY).await;
    }
}

/// Returns whether a process listens at `path`. Returns false for a path on a hung mount. The
/// caller then tries to bind the path, and that attempt reports the hung mount.
#[expect(clippy::disallowed_methods, reason = "the call runs on a disk thread")]
async fn has_listener(path: &Path) -> bool {
    let owned_path = path.to_owned();
    let result = disk::run(path, move || is_listening(&owned_path)).await;
    result.unwrap_or(false)
}

/// Waits for a sign that the process that listens at `path` has exited: its connection closes, or
/// its socket file is removed or replaced. Returns immediately if the process is unreachable.
async fn wait_for_replacement_to_exit(path: &Path) {
    let Ok(file) = SocketFile::at(path).await else {
        return;
    };
    // A killed process leaves its socket file behind, so only a closed connection reveals its exit.
    let Ok(replacement) = Client::connect(path).await else {
        return;
    };
    tokio::select! {
        () = file.displaced() => {}
        () = replacement.closed() => {}
    }
}
