//! Tells a socket's file from another that takes its path, and notices when that happens.

use std::fs::{self, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use tokio::net::unix::pipe;
use tokio::time::{sleep, timeout};

use crate::disk::{self, Symlink};

/// How often to look at a watched file anyway. No event tells of a mount over the file, or of a
/// directory further up that moves.
const WATCHED_POLL: Duration = Duration::from_secs(30);
/// How often to look at a file that cannot be watched, as when inotify's limits are used up.
const UNWATCHED_POLL: Duration = Duration::from_secs(1);

/// Tells a file from another that takes its path. A rename or a `chmod` does not change it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct FileId {
    device: u64,
    inode: u64,
    /// A new file often gets the inode number of one that was just removed.
    created: Option<SystemTime>,
}

impl FileId {
    /// Identifies the file that `metadata` describes.
    pub fn of(metadata: &Metadata) -> Self {
        // Not every file system keeps a time of creation. Traffic does not change a socket's mtime.
        let created = metadata.created().or_else(|_| metadata.modified());
        Self {
            device: metadata.dev(),
            inode: metadata.ino(),
            created: created.ok(),
        }
    }

    /// Identifies the file at `path`, following symlinks. This blocks on the disk.
    ///
    /// # Errors
    ///
    /// Fails if there is no such file, or its directory may not be searched.
    #[expect(clippy::disallowed_methods, reason = "the lint bans this function too")]
    pub fn at(path: &Path) -> io::Result<Self> {
        Ok(Self::of(&fs::metadata(path)?))
    }
}

/// One particular socket file, as against whatever takes its path later.
///
/// In a rolling update, the new process binds the same path before the old one stops. With this,
/// the old one notices, and does not remove the new one's socket.
///
/// ```no_run
/// use nodeplug_wire::Listener;
///
/// # async fn example(shutdown: impl Future<Output = ()>) -> Result<(), Box<dyn std::error::Error>> {
/// let listener = Listener::bind("/var/lib/kubelet/plugins/disk.example.com/csi.sock")?;
/// let file = listener.file();
/// tokio::select! {
///     () = file.displaced() => println!("the socket was removed or replaced"),
///     () = shutdown => file.remove()?,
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

    /// The file that is at `path` at the time of the call. This blocks on the disk.
    ///
    /// # Errors
    ///
    /// Fails as [`FileId::at`] does.
    #[doc(hidden)]
    #[expect(clippy::disallowed_methods, reason = "the lint bans this function too")]
    pub fn at(path: impl Into<PathBuf>) -> io::Result<Self> {
        let path = path.into();
        let id = FileId::at(&path)?;
        Ok(Self::new(path, id))
    }

    /// [`at`](Self::at) with no risk of blocking. Dropping the future has no effect.
    ///
    /// # Errors
    ///
    /// Fails as [`disk::metadata`] does.
    #[doc(hidden)]
    pub async fn at_async(path: &Path) -> io::Result<Self> {
        let id = FileId::of(&disk::metadata(path).await?);
        Ok(Self::new(path.to_owned(), id))
    }

    /// Where it was bound.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Whether the path still holds this very socket. This blocks on the disk.
    #[expect(clippy::disallowed_methods, reason = "the lint bans this function too")]
    pub fn is_in_place(&self) -> bool {
        match FileId::at(&self.path) {
            Ok(id) => id == self.id,
            Err(_) => false,
        }
    }

    /// Returns once the file has been removed, renamed or replaced.
    ///
    /// Dropping the future has no effect.
    pub async fn displaced(&self) {
        // The watch comes before the first look, so that no change falls between the two.
        let path = self.path.clone();
        let watch = disk::run(&self.path, move || FileWatch::new(&path)).await;
        loop {
            match (self.presence().await, &watch) {
                (Presence::Gone, _) => return,
                (Presence::InPlace, Ok(Ok(watch))) => watch.wait().await,
                // After a `stat` that timed out, the event that caused it will not come again.
                _ => sleep(UNWATCHED_POLL).await,
            }
        }
    }

    /// Whether the file is known to have left its path, which one that hangs does not show.
    ///
    /// Dropping the future has no effect.
    #[doc(hidden)]
    pub async fn has_left(&self) -> bool {
        self.presence().await == Presence::Gone
    }

    async fn presence(&self) -> Presence {
        match disk::metadata(&self.path).await {
            // `unlink` sends its only event before it removes the name from the dentry cache, so
            // a prompt `stat` can still find the file. The link count is already zero by then.
            Ok(file) if FileId::of(&file) == self.id && file.nlink() > 0 => Presence::InPlace,
            Err(error) if disk::is_hang(&error) => Presence::Unknown,
            _ => Presence::Gone,
        }
    }

    /// [`remove`](Self::remove) on another thread, where it goes on if the future is dropped.
    ///
    /// # Errors
    ///
    /// Fails as that does, and if the path hangs.
    #[doc(hidden)]
    #[expect(
        clippy::disallowed_methods,
        reason = "it runs on a thread for the disk"
    )]
    pub async fn remove_async(&self) -> io::Result<()> {
        let file = self.clone();
        disk::run(&self.path, move || file.remove()).await?
    }

    /// [`remove`](Self::remove) for a destructor: at once if the path is sure to answer, and
    /// otherwise on another thread. A failure leaves the file.
    #[doc(hidden)]
    #[expect(
        clippy::disallowed_methods,
        reason = "the file is cached, or a thread is used"
    )]
    pub fn remove_on_drop(&self) {
        if disk::open_cached(&self.path, Symlink::Follow).is_some() {
            let _ = self.remove();
        } else {
            let file = self.clone();
            drop(disk::spawn(move || file.remove()));
        }
    }

    /// Removes the file, unless it is gone or a replacement has taken its path. This blocks on the
    /// disk.
    ///
    /// # Errors
    ///
    /// Fails if the file is there and cannot be removed, as in a directory that is read-only.
    #[expect(clippy::disallowed_methods, reason = "the lint bans this function too")]
    pub fn remove(&self) -> io::Result<()> {
        if !self.is_in_place() {
            return Ok(());
        }
        match fs::remove_file(&self.path) {
            // Someone else has removed it since the look above.
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            result => result,
        }
    }
}

/// What a `stat` of its path says about a socket file.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Presence {
    InPlace,
    Gone,
    /// The file system did not answer in time.
    Unknown,
}

/// An inotify instance that has an event whenever one file may have left its path.
struct FileWatch {
    /// It is no pipe, but this type is Tokio's safe way to wait until a descriptor can be read.
    events: pipe::Receiver,
}

impl FileWatch {
    #[expect(
        clippy::disallowed_methods,
        reason = "it runs on a thread for the disk"
    )]
    fn new(path: &Path) -> io::Result<Self> {
        let instance = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;

        // Removing a file changes its link count, which is an attribute. DELETE_SELF alone would
        // not do, since it comes only when the last process has closed the socket.
        let flags = WatchFlags::ATTRIB | WatchFlags::MOVE_SELF | WatchFlags::DELETE_SELF;
        inotify::add_watch(&instance, path, flags)?;
        if let Some(dir) = path.parent()
            && dir.is_dir()
        {
            inotify::add_watch(&instance, dir, WatchFlags::MOVE_SELF)?;
        }

        let events = pipe::Receiver::from_owned_fd_unchecked(instance)?;
        Ok(Self { events })
    }

    /// Returns when it is time to look at the file again.
    async fn wait(&self) {
        let _ = timeout(WATCHED_POLL, self.events.readable()).await;

        // What the events say does not matter, since the caller looks at the file itself.
        let mut discarded = [0; 512];
        while let Ok(1..) = self.events.try_read(&mut discarded) {}
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixListener;

    use super::*;

    /// A path under `/proc/self/fd` still leads to a file after its removal. That is the state in
    /// which `unlink` leaves an ordinary path for a moment after it has sent its only event.
    #[tokio::test]
    async fn a_removal_is_noticed_while_the_path_still_leads_to_the_socket() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("a.sock");
        let _listener = UnixListener::bind(&path).unwrap();
        let handle = disk::open_path(&path).unwrap();
        let file = SocketFile::at(disk::alias(&handle)).unwrap();

        fs::remove_file(&path).unwrap();

        timeout(WATCHED_POLL / 3, file.displaced()).await.unwrap();
    }
}
