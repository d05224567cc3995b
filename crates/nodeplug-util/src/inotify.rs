//! An async inotify instance, which all file watches in nodeplug are built on.
//!
//! The `inotify` crate's stream is not used, because it needs exclusive access, allocates for each
//! event, and cannot wait for an event without consuming it.

use std::future::pending;
use std::io;
use std::mem::MaybeUninit;
use std::path::Path;

use rustix::fs::inotify::{self, CreateFlags};
pub use rustix::fs::inotify::{Event, ReadFlags, WatchFlags};
use tokio::net::unix::pipe;
use tokio::task::yield_now;

/// The events that show that a watched file may have been removed, renamed or replaced.
///
/// Removing a file, or renaming another file over it, changes its link count and raises `ATTRIB`.
/// `DELETE_SELF` alone is not enough, since it is sent only after the last process has closed the
/// file.
pub const FILE_DISPLACED: WatchFlags = WatchFlags::ATTRIB
    .union(WatchFlags::MOVE_SELF)
    .union(WatchFlags::DELETE_SELF);

/// The default length of the kernel's event queue, `fs.inotify.max_queued_events`.
pub(crate) const QUEUE_LENGTH: usize = 16_384;
/// The size of the read buffer. It must hold at least one event, and an event with the longest file
/// name is under 300 bytes.
const BUFFER_SIZE: usize = 4096;

/// The kernel's identifier for a watch.
pub type WatchDescriptor = i32;

/// An inotify instance that is registered with the Tokio runtime.
#[derive(Debug)]
pub struct Inotify {
    /// The inotify descriptor. It is not a pipe, but `pipe::Receiver` is the safe way to wait until
    /// a descriptor is readable. Tokio's `AsyncFd` has only unsafe or deprecated constructors.
    descriptor: pipe::Receiver,
}

impl Inotify {
    /// Opens an instance that has no watches.
    ///
    /// # Errors
    ///
    /// Returns `EMFILE` if the user is out of inotify instances, or the process is out of file
    /// descriptors.
    pub fn open() -> io::Result<Self> {
        let instance = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
        let descriptor = pipe::Receiver::from_owned_fd_unchecked(instance)?;
        Ok(Self { descriptor })
    }

    /// Adds a watch on `path`. For a file that is watched already, the kernel returns the same
    /// descriptor. This does blocking I/O.
    ///
    /// # Errors
    ///
    /// Returns `ENOSPC` if the user is out of watches, or the error from resolving `path`.
    #[expect(
        clippy::disallowed_methods,
        reason = "`clippy.toml` bans this function too, so the lint checks its callers"
    )]
    pub fn add_watch(
        &self,
        path: &Path,
        events: WatchFlags,
    ) -> rustix::io::Result<WatchDescriptor> {
        inotify::add_watch(&self.descriptor, path, events)
    }

    /// Removes a watch, if it still exists.
    pub fn remove_watch(&self, watch: WatchDescriptor) {
        // This fails if the file was deleted, as the kernel then removes the watch.
        let _ = inotify::remove_watch(&self.descriptor, watch);
    }

    /// Waits until an event may be queued. Dropping the future loses no event.
    pub async fn readable(&self) {
        // An error means that the runtime is shutting down. Returning would make the caller spin.
        if self.descriptor.readable().await.is_err() {
            pending().await
        }
    }

    /// Passes the queued events to `on_event`, without waiting. This stops soon after `limit`
    /// events, so that a flood cannot stall the runtime. Further events stay queued.
    pub fn drain(&self, limit: usize, mut on_event: impl FnMut(&Event<'_>)) {
        let mut buffer = [MaybeUninit::uninit(); BUFFER_SIZE];
        let mut reader = inotify::Reader::new(&self.descriptor, &mut buffer);
        let mut count = 0;
        // Events in the buffer have left the kernel's queue, and would be lost on return. So
        // process all of them, even beyond `limit`.
        while count < limit || !reader.is_buffer_empty() {
            // Reading through `try_io` lets Tokio clear the readiness flag when the queue is empty.
            let read = self.descriptor.try_io(|| {
                on_event(&reader.next()?);
                Ok(())
            });
            if read.is_err() {
                break;
            }
            count += 1;
        }
    }

    /// Waits for an event, and discards the queued events. This suits a caller that then checks its
    /// files itself. Dropping the future loses no event.
    pub async fn changed(&self) {
        self.readable().await;
        // Yield explicitly. During a flood of events, `readable` is always ready, so other tasks
        // would never run.
        yield_now().await;
        self.drain(QUEUE_LENGTH, |_| {});
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::time::Duration;

    use tokio::time::timeout;

    use super::*;

    const DEADLINE: Duration = Duration::from_secs(10);

    #[tokio::test]
    async fn a_drain_stops_at_its_limit_and_loses_no_event() {
        let dir = tempfile::tempdir().unwrap();
        let inotify = Inotify::open().unwrap();
        inotify.add_watch(dir.path(), WatchFlags::CREATE).unwrap();
        for number in 0..500 {
            fs::write(dir.path().join(number.to_string()), "").unwrap();
        }

        let (mut first, mut second) = (0, 0);
        timeout(DEADLINE, inotify.readable()).await.unwrap();
        inotify.drain(10, |_| first += 1);
        timeout(DEADLINE, inotify.readable()).await.unwrap();
        inotify.drain(QUEUE_LENGTH, |_| second += 1);

        assert!((10..500).contains(&first), "{first}");
        assert_eq!(first + second, 500);
    }

    #[tokio::test]
    async fn one_change_causes_one_wakeup() {
        let dir = tempfile::tempdir().unwrap();
        let inotify = Inotify::open().unwrap();
        inotify.add_watch(dir.path(), WatchFlags::CREATE).unwrap();
        fs::write(dir.path().join("a"), "").unwrap();

        timeout(DEADLINE, inotify.changed()).await.unwrap();

        tokio::time::pause();
        assert!(timeout(DEADLINE, inotify.changed()).await.is_err());
    }
}
