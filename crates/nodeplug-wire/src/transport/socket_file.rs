//! Identifies a socket file, and detects when it is removed or replaced by another file at the same
//! path.

use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tokio::time::{sleep, timeout};

use nodeplug_util::FileId;
use nodeplug_util::disk::{self, Symlink};
use nodeplug_util::inotify::{FILE_DISPLACED, Inotify, WatchFlags};

/// How often to check a file that inotify is watching. Polling is still needed, because the watches
/// miss two changes: a mount that covers the file, and a rename of any directory above the file's
/// parent.
const WATCHED_POLL_INTERVAL: Duration = Duration::from_secs(30);
/// How often to check a file that cannot be watched, for example because the inotify limits have
/// been reached.
const UNWATCHED_POLL_INTERVAL: Duration = Duration::from_secs(1);

/// A handle to one specific socket file, as opposed to any file that later has the same path.
///
/// In a rolling update, the new process binds the same path before the old process stops. This type
/// lets the old process detect that, and prevents it from removing the new process's socket.
///
/// ```no_run
/// use nodeplug_wire::Listener;
///
/// # async fn example(shutdown: impl Future<Output = ()>) -> Result<(), Box<dyn std::error::Error>> {
/// let listener = Listener::bind("/var/lib/kubelet/plugins/disk.example.com/csi.sock").await?;
/// let file = listener.file();
/// tokio::select! {
///     () = file.displaced() => println!("the socket was removed or replaced"),
///     () = shutdown => file.remove().await?,
/// }
/// # Ok(())
/// # }
/// ```
#[derive(Debug, Clone)]
pub struct SocketFile {
    path: PathBuf,
    id: FileId,
}

impl SocketFile {
    pub(super) fn new(path: PathBuf, id: FileId) -> Self {
        Self { path, id }
    }

    /// Returns a handle to the file that is currently at `path`. Dropping the future has no effect.
    ///
    /// # Errors
    ///
    /// Returns the operating system's error, or a timeout error if the file system is hung.
    pub async fn at(path: impl AsRef<Path>) -> io::Result<Self> {
        let path = path.as_ref();
        let id = FileId::from_metadata(&disk::metadata(path).await?);
        Ok(Self::new(path.to_owned(), id))
    }

    /// Returns the path at which the socket was bound.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Waits until the file has been removed, renamed or replaced.
    ///
    /// Dropping the future has no effect.
    pub async fn displaced(&self) {
        // Add the watch before the first check, so that no change between the two is missed.
        let path = self.path.clone();
        let watch = disk::run(&self.path, move || watch_file(&path)).await;
        loop {
            match (self.check_presence().await, &watch) {
                (Presence::Displaced, _) => return,
                (Presence::InPlace, Ok(Ok(watch))) => {
                    let _ = timeout(WATCHED_POLL_INTERVAL, watch.changed()).await;
                }
                // Poll if there is no watch. Also poll after a `stat` has timed out, since inotify
                // will not repeat the event that triggered the `stat`.
                _ => sleep(UNWATCHED_POLL_INTERVAL).await,
            }
        }
    }

    /// Returns whether the file is known to have been removed, renamed or replaced. Returns `false`
    /// if its file system is hung.
    ///
    /// Dropping the future has no effect.
    pub async fn is_displaced(&self) -> bool {
        self.check_presence().await == Presence::Displaced
    }

    async fn check_presence(&self) -> Presence {
        match disk::metadata(&self.path).await {
            // `unlink` sends its only inotify event before it removes the name from the dentry
            // cache, so an immediate `stat` can still find the file. The file's link count is
            // already zero by then, so check the link count too.
            Ok(file) if FileId::from_metadata(&file) == self.id && file.nlink() > 0 => {
                Presence::InPlace
            }
            Err(error) if disk::is_hang(&error) => Presence::Unknown,
            _ => Presence::Displaced,
        }
    }

    /// Removes the file, unless it has already been removed or replaced. The removal continues if
    /// the future is dropped.
    ///
    /// # Errors
    ///
    /// Returns an error if the file exists and cannot be removed, for example because its directory
    /// is read-only or on a hung mount.
    pub async fn remove(&self) -> io::Result<()> {
        let file = self.clone();
        disk::run(&self.path, move || file.remove_blocking()).await?
    }

    /// A version of [`remove`](Self::remove) for destructors. It removes the file immediately if
    /// the path is in the dentry cache and on a local file system. Otherwise the removal could
    /// block, so it runs on another thread. Errors are ignored, and leave the file in place.
    pub fn remove_best_effort(&self) {
        if disk::open_cached(&self.path, Symlink::Follow).is_some() {
            let _ = self.remove_blocking();
        } else {
            let file = self.clone();
            drop(disk::spawn(move || file.remove_blocking()));
        }
    }

    #[expect(
        clippy::disallowed_methods,
        reason = "the file is cached, or the caller runs on a blocking thread"
    )]
    fn remove_blocking(&self) -> io::Result<()> {
        if FileId::at(&self.path).ok() != Some(self.id) {
            return Ok(());
        }
        match fs::remove_file(&self.path) {
            // Another process has removed the file since the check above.
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            result => result,
        }
    }
}

/// Whether a socket file is still at its path, according to `stat`.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Presence {
    InPlace,
    Displaced,
    /// The file system did not respond in time.
    Unknown,
}

/// Returns an inotify instance that reports an event whenever the file at `path` may have been
/// removed, renamed or replaced.
#[expect(
    clippy::disallowed_methods,
    reason = "the call runs on a blocking thread"
)]
fn watch_file(path: &Path) -> io::Result<Inotify> {
    let inotify = Inotify::open()?;
    inotify.add_watch(path, FILE_DISPLACED)?;
    if let Some(dir) = path.parent()
        && dir.is_dir()
    {
        inotify.add_watch(dir, WatchFlags::MOVE_SELF)?;
    }
    Ok(inotify)
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixListener;

    use super::*;

    /// A path under `/proc/self/fd` still resolves after the file has been removed. This simulates
    /// the short window in which an ordinary path still resolves after `unlink` has sent its only
    /// event.
    #[tokio::test]
    async fn a_removal_is_detected_while_the_path_still_resolves() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("a.sock");
        let _listener = UnixListener::bind(&path).unwrap();
        let handle = disk::open_path(&path).unwrap();
        let file = SocketFile::at(disk::proc_fd_path(&handle)).await.unwrap();

        fs::remove_file(&path).unwrap();

        timeout(WATCHED_POLL_INTERVAL / 3, file.displaced())
            .await
            .unwrap();
    }
}
