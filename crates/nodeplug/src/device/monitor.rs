//! A background task that repairs the allocation file and prunes the inventory between requests.

use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use nodeplug_util::disk::{self, Symlink};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::store::Store;
use super::watch::Watch;
use crate::runtime::{DirectoryEvents, lock};

/// The delay between a change and the next check. The program that changed the file may be half way
/// through a copy, or through removing the directory.
const SETTLE_TIME: Duration = Duration::from_millis(200);
/// How often to check the file while its directory cannot be watched, or while a sync fails.
const POLL_PERIOD: Duration = Duration::from_secs(1);
/// How long dropping the manager may wait for the final write.
const DROP_DEADLINE: Duration = Duration::from_millis(500);

/// Owns the background task. Dropping it syncs the allocation file one last time.
#[derive(Debug)]
pub(super) struct Monitor {
    store: Arc<Store>,
    task: Mutex<Option<AbortOnDropHandle<()>>>,
}

impl Monitor {
    pub(super) fn new(store: Arc<Store>) -> Self {
        Self {
            store,
            task: Mutex::new(None),
        }
    }

    /// Starts the task unless it is already running. This is separate from `new` because a manager
    /// may be opened before there is a runtime.
    pub(super) fn start(&self) {
        let mut task = lock(&self.task);
        if task.as_ref().is_some_and(|task| !task.is_finished()) {
            return;
        }
        let store = self.store.clone();
        let handle = tokio::spawn(async move {
            tokio::join!(watch_file(&store), prune_expired(&store));
        });
        *task = Some(AbortOnDropHandle::new(handle));
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        let has_allocations = self.store.inventory.lock().allocations.count() > 0;
        // If the program has removed the whole directory, it no longer wants the file.
        let dir = directory(&self.store);
        let is_dir_gone = matches!(disk::open_cached(dir, Symlink::Follow), Some(Err(_)));
        if has_allocations && !is_dir_gone && !self.store.is_in_sync() {
            // The process may be about to exit, which would lose these allocations.
            let _ = self.store.sync_in_background().recv_timeout(DROP_DEADLINE);
        }
    }
}

fn directory(store: &Store) -> &Path {
    store.path().parent().unwrap_or(Path::new("/"))
}

async fn watch_file(store: &Arc<Store>) {
    let events = DirectoryEvents::open().ok();
    loop {
        // Add the watch before checking the file, so that no change is missed in between. The watch
        // is added in every iteration, because the directory may have been replaced.
        let is_watched = match &events {
            Some(events) => {
                events.take();
                events.watch(directory(store)).await
            }
            None => false,
        };
        // A failure is reported through `Manager::warning`.
        let is_in_sync = store.is_in_sync() || store.sync().await.is_ok();

        match &events {
            Some(events) if is_watched && is_in_sync => {
                // A failed write may cause no inotify event, so wait for a new warning too.
                tokio::select! {
                    () = events.wait() => {}
                    () = store.new_warning.notified() => {}
                }
            }
            Some(events) => {
                let _ = timeout(POLL_PERIOD, events.wait()).await;
            }
            None => sleep(POLL_PERIOD).await,
        }
        sleep(SETTLE_TIME).await;
    }
}

async fn prune_expired(store: &Store) {
    let mut watch = Watch::new(store.inventory.clone());
    loop {
        watch.changed().await;
        store.inventory.lock().prune_expired(Instant::now());
    }
}
