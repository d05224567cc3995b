//! Owns the inotify instance, limits its watches, and translates its events into hints: the paths
//! to `stat`, and whether a scan is needed.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::future::pending;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use nodeplug_util::inotify::{Event, Inotify, ReadFlags, WatchDescriptor, WatchFlags};
use rustix::io::Errno;

use super::config::{Config, WantedKind};

/// A flood of events is read in batches, so that handshakes can make progress in between.
const MAX_EVENTS_PER_BATCH: usize = 1024;

/// An entry was added to or removed from a directory, or the directory was deleted or moved.
const NAME_EVENTS: WatchFlags = WatchFlags::CREATE
    .union(WatchFlags::DELETE)
    .union(WatchFlags::MOVE)
    .union(WatchFlags::DELETE_SELF)
    .union(WatchFlags::MOVE_SELF)
    .union(WatchFlags::ONLYDIR);
/// A file has been written, or its mode has changed.
const WRITE_EVENTS: WatchFlags = WatchFlags::MODIFY
    .union(WatchFlags::CLOSE_WRITE)
    .union(WatchFlags::ATTRIB);

/// Why a directory is watched.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    /// The directory may contain the files that discovery looks for.
    Content,
    /// The directory is the parent of a root, which is one of the directories in `Config::roots`. A
    /// deleted directory raises no event of its own while a socket is still bound in it, so the
    /// removal of a root is detected through its parent.
    ParentOfRoot,
}

/// The work that a batch of events requires.
#[derive(Debug, Default)]
pub(super) struct Hints {
    /// The paths to `stat`.
    pub(super) paths: Vec<PathBuf>,
    pub(super) needs_scan: bool,
}

#[derive(Debug)]
struct Watch {
    dir: PathBuf,
    role: Role,
}

/// The watches of one tree. Each scan decides again which directories are watched.
#[derive(Debug, Default)]
pub(super) struct Watches {
    /// `None` while no inotify instance can be created.
    inotify: Option<Inotify>,
    current: HashMap<WatchDescriptor, Watch>,
    /// During a walk, the watches that existed before the walk began.
    previous: HashMap<WatchDescriptor, Watch>,
    /// The first reason why the current walk could not watch a directory.
    unwatched_reason: Option<String>,
}

impl Watches {
    pub(super) fn len(&self) -> usize {
        self.current.len()
    }

    /// Starts a walk. The walk must add again every watch that it wants to keep.
    pub(super) fn begin_walk(&mut self) {
        self.previous = std::mem::take(&mut self.current);
        if self.inotify.is_none() {
            match Inotify::open() {
                Ok(inotify) => self.inotify = Some(inotify),
                Err(error) => self.record_unwatched_reason(describe_inotify_error(&error)),
            }
        }
    }

    #[expect(clippy::disallowed_methods, reason = "a scan runs on a disk thread")]
    pub(super) fn add(&mut self, dir: &Path, role: Role, config: &Config) {
        let Some(inotify) = &self.inotify else {
            return;
        };
        let max_watches = config.max_watches;
        if self.current.len() >= max_watches {
            self.record_unwatched_reason(format!(
                "the limit of {max_watches} watches has been reached"
            ));
            return;
        }

        let events = match (role, config.wanted_kind) {
            (Role::Content, WantedKind::Files) => NAME_EVENTS | WRITE_EVENTS,
            _ => NAME_EVENTS,
        };
        // For a directory that is watched already, the kernel returns the same descriptor.
        match inotify.add_watch(dir, events) {
            Ok(descriptor) => {
                let dir = dir.to_owned();
                self.current.insert(descriptor, Watch { dir, role });
            }
            // The directory was removed after it was listed.
            Err(Errno::NOENT | Errno::NOTDIR) => {}
            // The host may lack permission to read the parent of a root. That is not a problem,
            // because discovery also works without that watch.
            Err(Errno::ACCESS) if role == Role::ParentOfRoot => {}
            Err(error) => self.record_unwatched_reason(describe_inotify_error(&error.into())),
        }
    }

    /// Ends a walk, and removes the watches that it did not add again. Returns the reason if any
    /// directory was left unwatched.
    pub(super) fn end_walk(&mut self) -> Option<String> {
        for (descriptor, _) in self.previous.drain() {
            if !self.current.contains_key(&descriptor)
                && let Some(inotify) = &self.inotify
            {
                inotify.remove_watch(descriptor);
            }
        }
        self.unwatched_reason.take()
    }

    fn record_unwatched_reason(&mut self, reason: String) {
        if self.unwatched_reason.is_none() {
            self.unwatched_reason = Some(reason);
        }
    }

    /// Waits for a batch of events. Never returns if inotify is unavailable. This is cancel safe:
    /// dropping the future loses no event.
    pub(super) async fn next_hints(&self, config: &Config) -> Hints {
        let Some(inotify) = &self.inotify else {
            return pending().await;
        };
        inotify.readable().await;

        let mut hints = Hints::default();
        inotify.drain(MAX_EVENTS_PER_BATCH, |event| {
            self.interpret_event(event, config, &mut hints);
        });
        hints.paths.dedup();
        hints
    }

    fn interpret_event(&self, event: &Event<'_>, config: &Config, hints: &mut Hints) {
        if event.events().contains(ReadFlags::QUEUE_OVERFLOW) {
            hints.needs_scan = true;
        }
        // An event can still be queued for a watch that has been removed.
        let Some(watch) = self.current.get(&event.wd()) else {
            return;
        };
        // An event with no name is about the watched directory itself.
        let Some(name) = event.file_name() else {
            hints.needs_scan = true;
            return;
        };

        let name = name.to_bytes();
        let path = watch.dir.join(OsStr::from_bytes(name));
        if config.roots.contains(&path) {
            hints.needs_scan = true;
            return;
        }
        // Ignore the siblings of a root. Also ignore hidden names, as the walk does.
        if watch.role == Role::ParentOfRoot || name.starts_with(b".") {
            return;
        }

        if event.events().contains(ReadFlags::ISDIR) {
            hints.needs_scan = true;
        } else {
            hints.paths.push(path);
        }
    }
}

/// Describes an inotify error by naming the limit that was reached. The standard messages for these
/// errors are misleading, because they refer to disk space and open files.
fn describe_inotify_error(error: &io::Error) -> String {
    match Errno::from_io_error(error) {
        Some(Errno::NOSPC) => "this user is out of inotify watches; \
                               raise the sysctl fs.inotify.max_user_watches"
            .into(),
        Some(Errno::MFILE) => "this user is out of inotify instances; \
                               raise the sysctl fs.inotify.max_user_instances, \
                               or else the process's limit on open files"
            .into(),
        _ => format!("inotify failed: {error}"),
    }
}
