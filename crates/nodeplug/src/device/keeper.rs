//! Looks after the allocation file and the inventory while nobody asks for a device.

use std::io;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use nodeplug_wire::disk::{self, Symlink};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use tokio::net::unix::pipe;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::store::Store;
use super::watch::Watch;
use crate::runtime::lock;

/// Whoever changed the file may be half way through a copy, or through removing its directory.
const SETTLE_TIME: Duration = Duration::from_millis(200);
/// How often to look while the directory has no watch, or something is wrong.
const POLL_PERIOD: Duration = Duration::from_secs(1);
const EVENTS: WatchFlags = WatchFlags::CLOSE_WRITE
    .union(WatchFlags::MOVE)
    .union(WatchFlags::CREATE)
    .union(WatchFlags::DELETE)
    .union(WatchFlags::MOVE_SELF);

/// The task that does so. When this is dropped, the file is put right a last time.
#[derive(Debug)]
pub(super) struct Keeper {
    store: Arc<Store>,
    task: Mutex<Option<AbortOnDropHandle<()>>>,
}

impl Keeper {
    pub(super) fn new(store: Arc<Store>) -> Self {
        Self {
            store,
            task: Mutex::new(None),
        }
    }

    /// Starts the task unless it runs. A manager may be opened before there is a runtime.
    pub(super) fn start(&self) {
        let mut task = lock(&self.task);
        if task.as_ref().is_some_and(|task| !task.is_finished()) {
            return;
        }
        let store = self.store.clone();
        let handle = tokio::spawn(async move {
            tokio::join!(keep_file(&store), forget_departed(&store));
        });
        *task = Some(AbortOnDropHandle::new(handle));
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        let has_allocations = self.store.inventory.lock().holdings.count() > 0;
        // A program that has removed the whole directory is done with it.
        let dir = directory(&self.store);
        let is_dir_gone = matches!(disk::open_cached(dir, Symlink::Follow), Some(Err(_)));
        if has_allocations && !is_dir_gone && !self.store.is_sound() {
            self.store.sync_briefly();
        }
    }
}

fn directory(store: &Store) -> &Path {
    store.path().parent().unwrap_or(Path::new("/"))
}

async fn keep_file(store: &Arc<Store>) {
    let mut events = DirectoryEvents::open().ok();
    loop {
        // The watch comes before the look, so that no change falls between the two. It is added
        // each time, since the directory may be a new one.
        let is_watched = match &mut events {
            Some(events) => events.watch(directory(store)).await,
            None => false,
        };
        // A failure shows in the manager's warning.
        let is_well = store.is_sound() || store.sync().await.is_ok();

        match &events {
            Some(events) if is_watched && is_well => events.wait().await,
            Some(events) => {
                let _ = timeout(POLL_PERIOD, events.wait()).await;
            }
            None => sleep(POLL_PERIOD).await,
        }
        sleep(SETTLE_TIME).await;
    }
}

async fn forget_departed(store: &Store) {
    let mut watch = Watch::new(store.inventory.clone());
    loop {
        watch.changed().await;
        store.inventory.lock().forget_departed(Instant::now());
    }
}

/// An inotify instance. It is no pipe, but this is Tokio's safe way to wait until it can be read.
struct DirectoryEvents(Arc<pipe::Receiver>);

impl DirectoryEvents {
    fn open() -> io::Result<Self> {
        let instance = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
        Ok(Self(Arc::new(pipe::Receiver::from_owned_fd_unchecked(
            instance,
        )?)))
    }

    /// Discards the events so far, and says whether `dir` is watched.
    #[expect(
        clippy::disallowed_methods,
        reason = "it runs on a thread for the disk"
    )]
    async fn watch(&mut self, dir: &Path) -> bool {
        let mut discarded = [0; 4096];
        while let Ok(1..) = self.0.try_read(&mut discarded) {}

        let (instance, owned) = (self.0.clone(), dir.to_owned());
        let added = disk::run(dir, move || inotify::add_watch(instance, owned, EVENTS)).await;
        matches!(added, Ok(Ok(_)))
    }

    async fn wait(&self) {
        // An error is a reason to look, too.
        let _ = self.0.readable().await;
    }
}
