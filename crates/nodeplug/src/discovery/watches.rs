//! The inotify instance, its budget of watches, and what its events call for.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::future::pending;
use std::io;
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::inotify::{self, ReadFlags, WatchFlags};
use rustix::io::Errno;
use tokio::net::unix::pipe;

use super::config::{Config, Target};
use crate::runtime::open_inotify;

/// A flood of events is taken in portions, so that handshakes go on meanwhile.
const MAX_EVENTS_AT_ONCE: usize = 1024;
/// The kernel needs room for one event with the longest name, which is under 300 bytes.
const BUFFER_SIZE: usize = 4096;

/// A name has come or gone in a directory, or the directory itself has.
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
    /// It may hold what is looked for.
    Content,
    /// It is the parent of a root. A bound socket keeps its deleted directory from raising an event
    /// of its own, so the removal of a root is seen from above.
    AboveRoot,
}

/// What some events call for.
#[derive(Debug, Default)]
pub(super) struct Hints {
    /// The files to look at.
    pub(super) paths: Vec<PathBuf>,
    pub(super) needs_scan: bool,
}

/// The kernel's number for a watch.
type WatchDescriptor = i32;

#[derive(Debug)]
struct Watch {
    dir: PathBuf,
    role: Role,
}

/// The watches of one tree. Each scan decides anew which directories have one.
#[derive(Debug, Default)]
pub(super) struct Watches {
    /// `None` while no instance can be had.
    inotify: Option<pipe::Receiver>,
    current: HashMap<WatchDescriptor, Watch>,
    /// During a walk, the watches from before it.
    previous: HashMap<WatchDescriptor, Watch>,
    /// The first reason for which this walk has left a directory unwatched.
    why_unwatched: Option<String>,
}

impl Watches {
    pub(super) fn len(&self) -> usize {
        self.current.len()
    }

    /// Starts a walk, which adds again every watch that it wants to keep.
    pub(super) fn begin_walk(&mut self) {
        self.previous = std::mem::take(&mut self.current);
        if self.inotify.is_none() {
            match open_inotify() {
                Ok(inotify) => self.inotify = Some(inotify),
                Err(error) => self.leave_unwatched(explain(&error)),
            }
        }
    }

    #[expect(
        clippy::disallowed_methods,
        reason = "a scan runs on a thread for the disk"
    )]
    pub(super) fn add(&mut self, dir: &Path, role: Role, config: &Config) {
        let Some(inotify) = &self.inotify else {
            return;
        };
        let budget = config.max_watches;
        if self.current.len() >= budget {
            self.leave_unwatched(format!("the budget of {budget} watches is used up"));
            return;
        }

        let events = match (role, config.target) {
            (Role::Content, Target::Files) => NAME_EVENTS | WRITE_EVENTS,
            _ => NAME_EVENTS,
        };
        // For a directory that is watched already, the kernel returns the same descriptor.
        match inotify::add_watch(inotify, dir, events) {
            Ok(descriptor) => {
                let dir = dir.to_owned();
                self.current.insert(descriptor, Watch { dir, role });
            }
            // The directory has gone since it was listed.
            Err(Errno::NOENT | Errno::NOTDIR) => {}
            // The host may have no right to read the parent of a root, and can do without.
            Err(Errno::ACCESS) if role == Role::AboveRoot => {}
            Err(error) => self.leave_unwatched(explain(&error.into())),
        }
    }

    /// Ends a walk, and says why directories were left unwatched, if any were.
    pub(super) fn end_walk(&mut self) -> Option<String> {
        for (descriptor, _) in self.previous.drain() {
            if !self.current.contains_key(&descriptor)
                && let Some(inotify) = &self.inotify
            {
                // This fails if the directory is gone, since the kernel has then dropped the watch.
                let _ = inotify::remove_watch(inotify, descriptor);
            }
        }
        self.why_unwatched.take()
    }

    fn leave_unwatched(&mut self, why: String) {
        if self.why_unwatched.is_none() {
            self.why_unwatched = Some(why);
        }
    }

    /// Waits for events, or for ever if inotify does not work. Dropping the future loses none.
    pub(super) async fn hints(&self, config: &Config) -> Hints {
        let Some(inotify) = &self.inotify else {
            return pending().await;
        };
        if inotify.readable().await.is_err() {
            return pending().await;
        }

        let mut buffer = [MaybeUninit::uninit(); BUFFER_SIZE];
        let mut reader = inotify::Reader::new(inotify, &mut buffer);
        let mut hints = Hints::default();
        let mut count = 0;
        // The events in the buffer have left the kernel's queue, so all of them must be taken.
        while count < MAX_EVENTS_AT_ONCE || !reader.is_buffer_empty() {
            // Through `try_io`, Tokio learns when the queue is empty.
            let read = inotify.try_io(|| {
                let event = reader.next()?;
                self.interpret(&event, config, &mut hints);
                Ok(())
            });
            if read.is_err() {
                break;
            }
            count += 1;
        }
        hints.paths.dedup();
        hints
    }

    fn interpret(&self, event: &inotify::Event<'_>, config: &Config, hints: &mut Hints) {
        if event.events().contains(ReadFlags::QUEUE_OVERFLOW) {
            hints.needs_scan = true;
        }
        // An event can still be queued for a watch that has been given up.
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
        // The siblings of a root are of no interest, and the walk passes over hidden names.
        if watch.role == Role::AboveRoot || name.starts_with(b".") {
            return;
        }

        if event.events().contains(ReadFlags::ISDIR) {
            hints.needs_scan = true;
        } else {
            hints.paths.push(path);
        }
    }
}

/// Names the limit that was hit. The kernel's own words for these point at disks and files.
fn explain(error: &io::Error) -> String {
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
