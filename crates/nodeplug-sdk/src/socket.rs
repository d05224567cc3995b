//! Keeps a socket at its path: binds again when it is removed, and gives way to a live replacement.
//!
//! A starting process always takes the path, since in a rolling update it is the new instance. The
//! process that loses the path stands by, and binds again only once nothing listens there.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::time::Duration;

use nodeplug_wire::client::Client;
use nodeplug_wire::text::with_causes;
use nodeplug_wire::{Listener, SocketFile, disk, is_listening};
use tokio::time::sleep;

use crate::error::Error;

/// How long to leave the path alone after our own socket has gone. A replacement that is not built
/// on this crate removes our socket, binds, and only then listens.
const OWNER_GRACE: Duration = Duration::from_millis(100);
/// The same for an instance that stands by. It is longer, so that the last owner of a socket that
/// was merely deleted is the one that binds again.
const STANDBY_GRACE: Duration = Duration::from_millis(500);
/// How often to try a bind that fails, as it does while the directory is missing.
const BIND_RETRY: Duration = Duration::from_secs(1);

/// What serves on each of the sockets that [`keep_bound`] binds.
pub(crate) trait SocketServer {
    /// Serves until the future is dropped, or returns to ask for a fresh socket.
    fn serve(&mut self, listener: Listener) -> impl Future<Output = ()> + Send;

    /// Is told that another live process has the path.
    fn stand_by(&mut self) {}
}

/// The path of the socket `name` in `dir`, unless a host would not find it there.
pub(crate) fn path_in(dir: &Path, name: &str) -> Result<PathBuf, Error> {
    // Hosts ignore a name that starts with a dot.
    if name.is_empty() || name.starts_with('.') || name.contains('/') {
        return Err(Error::SocketName(name.into()));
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
    let mut listener = Listener::bind_async(path).await?;
    loop {
        let file = listener.file();
        {
            // This is pinned outside `select!` so that the listener is still open while the file
            // is removed. Otherwise a host could see a dead socket.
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
    file.remove_async()
        .await
        .map_err(|error| Error::Remove(file.path().into(), error))
}

/// Binds the path of `old` once no other process listens there, however long that takes.
async fn bind_again(old: &SocketFile, server: &mut impl SocketServer) -> Result<Listener, Error> {
    let mut has_warned = false;
    loop {
        if old.has_left().await {
            wait_until_vacant(old.path(), server).await;
        }

        let error = match Listener::bind_async(old.path()).await {
            Ok(listener) => return Ok(listener),
            Err(error) => error,
        };
        // A file that is not a socket is in the way, and is not ours to remove.
        if error.io_error().kind() == ErrorKind::AlreadyExists {
            return Err(error.into());
        }

        if !has_warned {
            tracing::warn!("{}; trying again", with_causes(&error));
            has_warned = true;
        }
        sleep(BIND_RETRY).await;
    }
}

async fn wait_until_vacant(path: &Path, server: &mut impl SocketServer) {
    sleep(OWNER_GRACE).await;
    while is_taken(path).await {
        server.stand_by();
        wait_for_replacement_to_leave(path).await;
        sleep(STANDBY_GRACE).await;
    }
}

/// A path that hangs counts as vacant, since binding it then says what is wrong.
#[expect(
    clippy::disallowed_methods,
    reason = "it runs on a thread for the disk"
)]
async fn is_taken(path: &Path) -> bool {
    let owned = path.to_owned();
    let answer = disk::run(path, move || is_listening(&owned)).await;
    answer.unwrap_or(false)
}

/// Returns when the process that listens at `path` may have left, or at once if it is out of reach.
async fn wait_for_replacement_to_leave(path: &Path) {
    let Ok(file) = SocketFile::at_async(path).await else {
        return;
    };
    // A replacement that is killed leaves its file, and only the end of a connection tells.
    let Ok(replacement) = Client::connect(path).await else {
        return;
    };
    tokio::select! {
        () = file.displaced() => {}
        () = replacement.closed() => {}
    }
}
