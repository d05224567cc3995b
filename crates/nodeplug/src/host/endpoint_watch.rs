//! Detects that a plugin's endpoint socket has been replaced.
//!
//! A driver with a separate registrar can be replaced while its registration socket remains, and
//! while the old process keeps our connection open. The only sign of that is a new file at the
//! endpoint's path.

use std::collections::HashMap;
use std::io;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use nodeplug_util::{FileId, disk};
use rustix::fs::inotify::{self, WatchFlags};
use tokio::net::unix::pipe;
use tokio::sync::watch;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use crate::runtime::{lock, open_inotify};

/// Endpoints beyond this limit are polled. A node has few drivers, and inotify watches are scarce.
const MAX_WATCHES: usize = 256;
/// How often to poll an endpoint that is missing or has no watch.
const POLL_PERIOD: Duration = Duration::from_secs(1);
/// Removing a file, or renaming another file over it, changes its link count and raises `ATTRIB`.
const EVENTS: WatchFlags = WatchFlags::ATTRIB
    .union(WatchFlags::MOVE_SELF)
    .union(WatchFlags::DELETE_SELF);

/// The watches on all endpoints of a host, which share one inotify instance.
#[derive(Clone, Default)]
pub(super) struct EndpointWatches {
    /// `None` until the first watch is added.
    inotify: Arc<Mutex<Option<Inotify>>>,
    /// Events are rare, so every event simply wakes the watchers of all endpoints.
    wakeups: watch::Sender<()>,
}

struct Inotify {
    descriptor: Arc<pipe::Receiver>,
    /// The reference count of each watch. Instances of one name may share an endpoint.
    users: HashMap<i32, usize>,
    _reader: AbortOnDropHandle<()>,
}

/// A reference to an inotify watch. Dropping the last reference removes the watch.
struct Watch {
    watches: EndpointWatches,
    number: i32,
}

impl EndpointWatches {
    /// Checks every endpoint again. This catches changes that raise no event, such as a retargeted
    /// symlink or a new mount.
    pub(super) fn recheck_all(&self) {
        self.wakeups.send_replace(());
    }

    /// Waits until `path` refers to a file other than `file`.
    pub(super) async fn replaced(&self, path: &Path, file: FileId) {
        let mut wakeups = self.wakeups.subscribe();
        // Add the watch before the first `stat`, so that no change is missed in between.
        let (watches, owned) = (self.clone(), path.to_owned());
        let watch = disk::run(path, move || watches.add(&owned)).await;
        let is_watched = matches!(watch, Ok(Ok(_)));

        loop {
            match disk::metadata(path).await {
                Ok(metadata) if FileId::of(&metadata) != file => return,
                Ok(_) if is_watched => {
                    // This fails only when every sender is dropped, and `self` owns a sender.
                    let _ = wakeups.changed().await;
                }
                _ => sleep(POLL_PERIOD).await,
            }
        }
    }

    /// Adds a watch on `path`. This blocks on disk I/O, but holds no lock while it does.
    #[expect(clippy::disallowed_methods, reason = "it runs on a disk thread")]
    fn add(&self, path: &Path) -> io::Result<Watch> {
        let file = disk::open_path(path)?;
        let descriptor = self.inotify_with_capacity()?;
        let number = inotify::add_watch(descriptor, disk::alias(&file), EVENTS)?;
        if let Some(inotify) = &mut *lock(&self.inotify) {
            *inotify.users.entry(number).or_default() += 1;
        }
        Ok(Watch {
            watches: self.clone(),
            number,
        })
    }

    fn inotify_with_capacity(&self) -> io::Result<Arc<pipe::Receiver>> {
        let mut slot = lock(&self.inotify);
        let inotify = match &mut *slot {
            Some(inotify) => inotify,
            None => slot.insert(Inotify::open(self.wakeups.clone())?),
        };
        if inotify.users.len() >= MAX_WATCHES {
            return Err(io::ErrorKind::QuotaExceeded.into());
        }
        Ok(inotify.descriptor.clone())
    }
}

impl Inotify {
    fn open(wakeups: watch::Sender<()>) -> io::Result<Self> {
        let descriptor = Arc::new(open_inotify()?);
        let events = descriptor.clone();
        let reader = tokio::spawn(async move {
            while events.readable().await.is_ok() {
                let mut discarded = [0; 512];
                while let Ok(1..) = events.try_read(&mut discarded) {}
                wakeups.send_replace(());
            }
        });
        Ok(Self {
            descriptor,
            users: HashMap::new(),
            _reader: AbortOnDropHandle::new(reader),
        })
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        let mut slot = lock(&self.watches.inotify);
        let Some(inotify) = &mut *slot else {
            return;
        };
        let Some(users) = inotify.users.get_mut(&self.number) else {
            return;
        };
        *users -= 1;
        if *users == 0 {
            inotify.users.remove(&self.number);
            // This fails if the file was deleted, as the kernel then removes the watch.
            let _ = inotify::remove_watch(&inotify.descriptor, self.number);
        }
    }
}
