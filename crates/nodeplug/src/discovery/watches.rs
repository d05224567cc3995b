//! The inotify instance, its budget of watches, and what its events suggest.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io;
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;
use tokio::net::unix::pipe;

use super::{Config, Target};

/// A flood of events is taken in portions, so that handshakes go on meanwhile.
const MAX_EVENTS_AT_ONCE: usize = 1024;

const NAME_EVENTS: WatchFlags = WatchFlags::CREATE
    .union(WatchFlags::DELETE)
    .union(WatchFlags::MOVE)
    .union(WatchFlags::DELETE_SELF)
    .union(WatchFlags::MOVE_SELF)
    .union(WatchFlags::ONLYDIR);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    Content,
    /// A bound socket keeps its deleted directory from raising an event of its own, so a root is watched from above.
    AboveRoot,
}

#[derive(Debug, Default)]
pub(super) struct Hints {
    pub(super) paths: Vec<PathBuf>,
    pub(super) scan: bool,
}

#[derive(Debug, Default)]
pub(super) struct Watches {
    /// It is no pipe, but this is Tokio's safe way to wait until a descriptor can be read.
    inotify: Option<pipe::Receiver>,
    current: HashMap<i32, (PathBuf, Role)>,
    previous: HashMap<i32, (PathBuf, Role)>,
    /// Why the last walk left a directory unwatched.
    shortfall: Option<String>,
}

impl Watches {
    pub(super) fn len(&self) -> usize {
        self.current.len()
    }

    /// Starts a walk, which adds again every watch that it wants to keep.
    pub(super) fn begin(&mut self) {
        self.previous = std::mem::take(&mut self.current);
        if self.inotify.is_none() {
            let opened = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)
                .map_err(io::Error::from);
            match opened.and_then(pipe::Receiver::from_owned_fd_unchecked) {
                Ok(inotify) => self.inotify = Some(inotify),
                Err(error) => self.shortfall = Some(explain(&error)),
            }
        }
    }

    pub(super) fn add(&mut self, dir: &Path, role: Role, config: &Config) {
        let Some(inotify) = &self.inotify else { return };
        if self.current.len() >= config.max_watches {
            self.shortfall.get_or_insert_with(|| {
                format!("the budget of {} watches is used up", config.max_watches)
            });
            return;
        }
        let events = match (role, config.target) {
            (Role::Content, Target::Files) => {
                NAME_EVENTS | WatchFlags::MODIFY | WatchFlags::CLOSE_WRITE | WatchFlags::ATTRIB
            }
            _ => NAME_EVENTS,
        };
        match inotify::add_watch(inotify, dir, events) {
            Ok(id) => drop(self.current.insert(id, (dir.to_owned(), role))),
            Err(Errno::NOENT | Errno::NOTDIR) => {}
            Err(Errno::ACCESS) if role == Role::AboveRoot => {}
            Err(error) => drop(self.shortfall.get_or_insert_with(|| explain(&error.into()))),
        }
    }

    /// Ends a walk, and says why directories were left unwatched, if any were.
    pub(super) fn finish(&mut self) -> Option<String> {
        for (id, _) in self
            .previous
            .drain()
            .filter(|(id, _)| !self.current.contains_key(id))
        {
            // The kernel has dropped the watch already if its directory is gone.
            let _ = self
                .inotify
                .as_ref()
                .map(|inotify| inotify::remove_watch(inotify, id));
        }
        self.shortfall.take()
    }

    /// Waits for events. Dropping the future loses none.
    pub(super) async fn hints(&self, config: &Config) -> Hints {
        let Some(inotify) = &self.inotify else {
            return std::future::pending().await;
        };
        let Ok(()) = inotify.readable().await else {
            return std::future::pending().await;
        };
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut reader = inotify::Reader::new(inotify, &mut buffer);
        let mut hints = Hints::default();
        for count in 1.. {
            let read = inotify.try_io(|| {
                Ok(reader
                    .next()
                    .map(|event| self.interpret(&event, config, &mut hints))?)
            });
            if read.is_err() || count >= MAX_EVENTS_AT_ONCE && reader.is_buffer_empty() {
                break;
            }
        }
        hints.paths.dedup();
        hints
    }

    fn interpret(&self, event: &inotify::Event<'_>, config: &Config, hints: &mut Hints) {
        hints.scan |= event.events().contains(ReadFlags::QUEUE_OVERFLOW);
        let Some((dir, role)) = self.current.get(&event.wd()) else {
            return;
        };
        // An event with no name is about the watched directory itself.
        let Some(name) = event.file_name().map(|name| name.to_bytes()) else {
            return hints.scan = true;
        };
        let path = dir.join(OsStr::from_bytes(name));
        match role {
            _ if config.roots.contains(&path) => hints.scan = true,
            Role::AboveRoot => {}
            Role::Content if name.starts_with(b".") => {}
            Role::Content if event.events().contains(ReadFlags::ISDIR) => hints.scan = true,
            Role::Content => hints.paths.push(path),
        }
    }
}

/// The kernel's own words for these limits point at disks and files instead.
fn explain(error: &io::Error) -> String {
    match Errno::from_io_error(error) {
        Some(Errno::NOSPC) => {
            "this user is out of inotify watches; raise the sysctl fs.inotify.max_user_watches".into()
        }
        Some(Errno::MFILE) => "this user is out of inotify instances; raise the sysctl fs.inotify.max_user_instances, \
                               or else the process's limit on open files"
            .into(),
        _ => format!("inotify failed: {error}"),
    }
}
