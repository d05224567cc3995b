//! Detects that a plugin's endpoint socket has been replaced.
//!
//! A driver with a separate registrar can be replaced while its registration socket remains, and
//! while the old process keeps our connection open. The only sign of the replacement is a new file
//! at the endpoint's path.

use std::collections::HashMap;
use std::io;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use nodeplug_util::inotify::{FILE_DISPLACED, Inotify, WatchDescriptor};
use nodeplug_util::{FileId, disk};
use tokio::sync::watch;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use crate::runtime::lock;

/// The maximum number of endpoints that get an inotify watch. Further endpoints are polled. The
/// limit is low because a node has few drivers, and the kernel limits the watches of each user.
const MAX_WATCHES: usize = 256;
/// How often to poll an endpoint that is missing or has no watch.
const POLL_PERIOD: Duration = Duration::from_secs(1);

/// The watches on all endpoints of a host, which share one inotify instance.
#[derive(Clone, Default)]
pub(super) struct EndpointWatches {
    /// `None` until the first watch is added.
    instance: Arc<Mutex<Option<InotifyInstance>>>,
    /// Events are rare, so every event simply wakes the watchers of all endpoints.
    wakeups: watch::Sender<()>,
}

/// The inotify instance, and the task that reads its events.
struct InotifyInstance {
    inotify: Arc<Inotify>,
    /// The reference count of each watch. Several instances of one plugin may share an endpoint.
    ref_counts: HashMap<WatchDescriptor, usize>,
    _reader: AbortOnDropHandle<()>,
}

/// A reference to an inotify watch. Dropping the last reference removes the watch.
struct Watch {
    watches: EndpointWatches,
    descriptor: WatchDescriptor,
}

impl EndpointWatches {
    /// Checks every endpoint again. This catches changes that raise no event, such as a retargeted
    /// symlink or a new mount.
    pub(super) fn recheck_all(&self) {
        self.wakeups.send_replace(());
    }

    /// Waits until `path` refers to a file other than `file`.
    pub(super) async fn wait_until_replaced(&self, path: &Path, file: FileId) {
        let mut wakeups = self.wakeups.subscribe();
        // Add the watch before the first `stat`, so that no change is missed in between.
        let (watches, owned_path) = (self.clone(), path.to_owned());
        let watch = disk::run(path, move || watches.add(&owned_path)).await;
        let is_watched = matches!(watch, Ok(Ok(_)));

        loop {
            match disk::metadata(path).await {
                Ok(metadata) if FileId::from_metadata(&metadata) != file => return,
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
        let inotify = self.inotify_if_below_limit()?;
        let descriptor = inotify.add_watch(&disk::proc_fd_path(&file), FILE_DISPLACED)?;
        if let Some(instance) = &mut *lock(&self.instance) {
            *instance.ref_counts.entry(descriptor).or_default() += 1;
        }
        Ok(Watch {
            watches: self.clone(),
            descriptor,
        })
    }

    fn inotify_if_below_limit(&self) -> io::Result<Arc<Inotify>> {
        let mut slot = lock(&self.instance);
        let instance = match &mut *slot {
            Some(instance) => instance,
            None => slot.insert(InotifyInstance::open(self.wakeups.clone())?),
        };
        if instance.ref_counts.len() >= MAX_WATCHES {
            return Err(io::ErrorKind::QuotaExceeded.into());
        }
        Ok(instance.inotify.clone())
    }
}

impl InotifyInstance {
    fn open(wakeups: watch::Sender<()>) -> io::Result<Self> {
        let inotify = Arc::new(Inotify::open()?);
        let events = inotify.clone();
        let reader = tokio::spawn(async move {
            loop {
                events.changed().await;
                wakeups.send_replace(());
            }
        });
        Ok(Self {
            inotify,
            ref_counts: HashMap::new(),
            _reader: AbortOnDropHandle::new(reader),
        })
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        let mut slot = lock(&self.watches.instance);
        let Some(instance) = &mut *slot else {
            return;
        };
        let Some(ref_count) = instance.ref_counts.get_mut(&self.descriptor) else {
            return;
        };
        *ref_count -= 1;
        if *ref_count == 0 {
            instance.ref_counts.remove(&self.descriptor);
            instance.inotify.remove_watch(self.descriptor);
        }
    }
}
