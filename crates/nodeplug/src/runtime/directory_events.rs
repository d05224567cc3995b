//! Tells when somebody has changed a file in one directory.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::io;
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use nodeplug_wire::disk;
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use tokio::net::unix::pipe;

const EVENTS: WatchFlags = WatchFlags::CLOSE_WRITE
    .union(WatchFlags::MOVE)
    .union(WatchFlags::CREATE)
    .union(WatchFlags::DELETE)
    .union(WatchFlags::MOVE_SELF);

/// An inotify instance is no pipe, but this is Tokio's safe way to wait until it can be read.
pub(crate) fn open_inotify() -> io::Result<pipe::Receiver> {
    let instance = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
    pipe::Receiver::from_owned_fd_unchecked(instance)
}

/// An inotify instance for one directory.
pub(crate) struct DirectoryEvents(Arc<pipe::Receiver>);

/// What is worth a look.
pub(crate) enum Changed {
    Files(BTreeSet<OsString>),
    /// The directory itself has gone, or events were lost.
    Anything,
}

impl DirectoryEvents {
    pub(crate) fn open() -> io::Result<Self> {
        Ok(Self(Arc::new(open_inotify()?)))
    }

    /// Says whether `dir` is watched.
    #[expect(
        clippy::disallowed_methods,
        reason = "it runs on a thread for the disk"
    )]
    pub(crate) async fn watch(&self, dir: &Path) -> bool {
        let (instance, owned) = (self.0.clone(), dir.to_owned());
        let added = disk::run(dir, move || inotify::add_watch(instance, owned, EVENTS)).await;
        matches!(added, Ok(Ok(_)))
    }

    pub(crate) async fn wait(&self) {
        // An error is a reason to look, too.
        let _ = self.0.readable().await;
    }

    /// Takes the events so far.
    pub(crate) fn take(&self) -> Changed {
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
