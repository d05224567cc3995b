//! Reports changes to the files in one directory, using inotify.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use crate::disk;
use crate::inotify::{Inotify, QUEUE_LENGTH, WatchFlags};

const EVENTS: WatchFlags = WatchFlags::CLOSE_WRITE
    .union(WatchFlags::MOVE)
    .union(WatchFlags::CREATE)
    .union(WatchFlags::DELETE)
    .union(WatchFlags::MOVE_SELF);

/// An inotify instance for one directory.
pub struct DirectoryEvents(Arc<Inotify>);

/// The files that may have changed, and should be checked.
pub enum DirectoryChanges {
    /// The names of the files that had events.
    Files(BTreeSet<OsString>),
    /// Any file may have changed, because the directory was moved or deleted, or events were lost.
    Anything,
}

impl DirectoryEvents {
    /// Opens an instance that watches nothing yet. Fails if the inotify limits have been reached.
    pub fn open() -> io::Result<Self> {
        Ok(Self(Arc::new(Inotify::open()?)))
    }

    /// Adds a watch on `dir`, and returns whether that succeeded.
    #[expect(clippy::disallowed_methods, reason = "it runs on a disk thread")]
    pub async fn try_watch(&self, dir: &Path) -> bool {
        let (instance, owned) = (self.0.clone(), dir.to_owned());
        let added = disk::run(dir, move || instance.add_watch(&owned, EVENTS)).await;
        matches!(added, Ok(Ok(_)))
    }

    /// Waits until an event is queued. Dropping the future loses no event.
    pub async fn wait(&self) {
        self.0.readable().await;
    }

    /// Reads the queued events without waiting.
    pub fn read_changes(&self) -> DirectoryChanges {
        let mut names = BTreeSet::new();
        let mut is_about_directory = false;
        self.0.drain(QUEUE_LENGTH, |event| match event.file_name() {
            Some(name) => {
                names.insert(OsStr::from_bytes(name.to_bytes()).to_owned());
            }
            None => is_about_directory = true,
        });
        if is_about_directory {
            DirectoryChanges::Anything
        } else {
            DirectoryChanges::Files(names)
        }
    }
}
