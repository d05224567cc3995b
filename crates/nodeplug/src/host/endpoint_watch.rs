//! Notices that another socket has taken the path of a plugin's endpoint.
//!
//! A driver behind a separate registrar can be replaced while its registration socket stays, and
//! while the old process keeps our connection open. Only the endpoint's file shows that.

use std::collections::HashMap;
use std::io;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use nodeplug_wire::{FileId, disk};
use rustix::fs::inotify::{self, WatchFlags};
use tokio::net::unix::pipe;
use tokio::sync::watch;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use crate::runtime::{lock, open_inotify};

/// Further endpoints are polled. A node has a few drivers, and watches are a scarce resource.
const MAX_WATCHES: usize = 256;
/// How often to look at an endpoint that is missing, or has no watch.
const POLL_PERIOD: Duration = Duration::from_secs(1);
/// Removing a file, or renaming another over it, changes its link count, which is an attribute.
const EVENTS: WatchFlags = WatchFlags::ATTRIB
    .union(WatchFlags::MOVE_SELF)
    .union(WatchFlags::DELETE_SELF);

/// The watches on all endpoints of a host, which share one inotify instance.
#[derive(Clone, Default)]
pub(super) struct EndpointWatches {
    /// `None` until the first watch.
    inotify: Arc<Mutex<Option<Inotify>>>,
    /// Events are rare, so each of them makes every endpoint's watcher look.
    wakeups: watch::Sender<()>,
}

struct Inotify {
    descriptor: Arc<pipe::Receiver>,
    /// How many users each watch has. Instances of one name may share their endpoint.
    users: HashMap<i32, usize>,
    _reader: AbortOnDropHandle<()>,
}

/// Dropping it gives the watch back.
struct Watch {
    watches: EndpointWatches,
    number: i32,
}

impl EndpointWatches {
    /// Looks at every endpoint, for what raises no event: a new target of a symlink, or a mount.
    pub(super) fn look_again(&self) {
        self.wakeups.send_replace(());
    }

    /// Returns once `path` holds another file than `file`.
    pub(super) async fn replaced(&self, path: &Path, file: FileId) {
        let mut wakeups = self.wakeups.subscribe();
        // The watch comes before the first look, so that no change falls between the two.
        let (watches, owned) = (self.clone(), path.to_owned());
        let watch = disk::run(path, move || watches.add(&owned)).await;
        let is_watched = matches!(watch, Ok(Ok(_)));

        loop {
            match disk::metadata(path).await {
                Ok(metadata) if FileId::of(&metadata) != file => return,
                Ok(_) if is_watched => {
                    // This fails only when every sender is gone, and `self` has one.
                    let _ = wakeups.changed().await;
                }
                _ => sleep(POLL_PERIOD).await,
            }
        }
    }

    /// This blocks on the disk, and holds no lock meanwhile.
    #[expect(
        clippy::disallowed_methods,
        reason = "it runs on a thread for the disk"
    )]
    fn add(&self, path: &Path) -> io::Result<Watch> {
        let file = disk::open_path(path)?;
        let descriptor = self.instance_with_room()?;
        let number = inotify::add_watch(descriptor, disk::alias(&file), EVENTS)?;
        if let Some(inotify) = &mut *lock(&self.inotify) {
            *inotify.users.entry(number).or_default() += 1;
        }
        Ok(Watch {
            watches: self.clone(),
            number,
        })
    }

    fn instance_with_room(&self) -> io::Result<Arc<pipe::Receiver>> {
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
            // This fails if the file is gone, since the kernel has then dropped the watch.
            let _ = inotify::remove_watch(&inotify.descriptor, self.number);
        }
    }
}
