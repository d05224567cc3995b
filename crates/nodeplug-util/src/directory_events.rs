//! Reports changes to the files in one directory, using inotify.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::io;
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use tokio::net::unix::pipe;

use crate::disk;

const EVENTS: WatchFlags = WatchFlags::CLOSE_WRITE
    .union(WatchFlags::MOVE)
    .union(WatchFlags::CREATE)
    .union(WatchFlags::DELETE)
    .union(WatchFlags::MOVE_SELF);

/// Opens an inotify instance. It is not a pipe, but `pipe::Receiver` is how Tokio can wait for it
/// to become readable without unsafe code.
pub fn open_inotify() -> io::Result<pipe::Receiver> {
    let instance = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
    pipe::Receiver::from_owned_fd_unchecked(instance)
}

/// An inotify instance for one directory.
pub struct DirectoryEvents(Arc<pipe::Receiver>);

/// The files that may have changed, and should be checked.
pub enum Changed {
    /// The names of the files that had events.
    Files(BTreeSet<OsString>),
    /// Any file may have changed, because the directory was moved or deleted, or events were lost.
    Anything,
}

impl DirectoryEvents {
    /// Opens an instance that watches nothing yet. Fails if the inotify limits have been reached.
    pub fn open() -> io::Result<Self> {
        Ok(Self(Arc::new(open_inotify()?)))
    }

    /// Adds a watch on `dir`, and returns whether that succeeded.
    #[expect(clippy::disallowed_methods, reason = "it runs on a disk thread")]
    pub async fn watch(&self, dir: &Path) -> bool {
        let (instance, owned) = (self.0.clone(), dir.to_owned());
        let added = disk::run(dir, move || inotify::add_watch(instance, owned, EVENTS)).await;
        matches!(added, Ok(Ok(_)))
    }

    /// Waits until an event is queued. Dropping the future loses no event.
    pub async fn wait(&self) {
        // After an error, the caller should check the directory too.
        let _ = self.0.readable().await;
    }

    /// Reads the queued events without waiting.
    pub fn take(&self) -> Changed {
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut reader = inotify::Reader::new(&*self.0, &mut buffer);
        let mut next_name = || {
            let event = reader.next()?;
            Ok(event
                .file_name()
                .map(|name| OsStr::from_bytes(name.to_bytes()).to_owned()))
        };

        let mut names = BTreeSet::new();
        let mut is_about_directory = false;
        while let Ok(name) = self.0.try_io(&mut next_name) {
            match name {
                Some(name) => drop(names.insert(name)),
                None => is_about_directory = true,
            }
        }
        if is_about_directory {
            Changed::Anything
        } else {
            Changed::Files(names)
        }
    }
}
