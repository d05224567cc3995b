use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use tokio::net::unix::pipe;

use crate::FileId;

/// No event tells of a mount over the file, or of a directory further up that moves.
const WATCHED_PERIOD: Duration = Duration::from_secs(30);
const UNWATCHED_PERIOD: Duration = Duration::from_secs(1);

/// One particular socket file, as against whatever takes its path later.
#[derive(Debug, Clone)]
pub struct SocketFile {
    path: PathBuf,
    id: FileId,
}

impl SocketFile {
    pub(crate) fn new(path: PathBuf, id: FileId) -> Self {
        Self { path, id }
    }

    /// The file that is at `path` now.
    #[doc(hidden)]
    pub fn at(path: impl Into<PathBuf>) -> io::Result<Self> {
        let path = path.into();
        Ok(Self {
            id: FileId::at(&path)?,
            path,
        })
    }

    /// Where it was bound.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Whether the path still holds this very socket.
    pub fn is_in_place(&self) -> bool {
        FileId::at(&self.path).is_ok_and(|id| id == self.id)
    }

    /// Returns once the file has been removed, renamed or replaced. Dropping the future has no effect.
    pub async fn displaced(&self) {
        let watch = self.watch().ok();
        while self.is_in_place() {
            let Some(watch) = &watch else {
                tokio::time::sleep(UNWATCHED_PERIOD).await;
                continue;
            };
            // Any event is only a reason to look again.
            let _ = tokio::time::timeout(WATCHED_PERIOD, watch.readable()).await;
            while watch.try_read(&mut [0; 512]).is_ok_and(|count| count > 0) {}
        }
    }

    fn watch(&self) -> io::Result<pipe::Receiver> {
        let watch = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
        // Removing a file changes its link count, which is an attribute.
        inotify::add_watch(
            &watch,
            &self.path,
            WatchFlags::ATTRIB | WatchFlags::MOVE_SELF | WatchFlags::DELETE_SELF,
        )?;
        if let Some(dir) = self.path.parent().filter(|dir| dir.is_dir()) {
            inotify::add_watch(&watch, dir, WatchFlags::MOVE_SELF)?;
        }
        // It is no pipe, but this is Tokio's safe way to wait until a descriptor can be read.
        pipe::Receiver::from_owned_fd_unchecked(watch)
    }

    /// Removes the file, unless it is gone or a replacement has taken its path.
    pub fn remove(&self) -> io::Result<()> {
        match self.is_in_place().then(|| fs::remove_file(&self.path)) {
            Some(Err(error)) if error.kind() != io::ErrorKind::NotFound => Err(error),
            _ => Ok(()),
        }
    }
}
