//! A background task that repairs the allocation file and prunes the inventory between requests.

use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use nodeplug_util::disk::{self, Symlink};
use nodeplug_util::records::DirectoryWatcher;
use tokio::time::{Instant, sleep};
use tokio_util::task::AbortOnDropHandle;

use super::store::Store;
use super::watch::Watch;
use crate::runtime::lock;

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
            tokio::join!(keep_file_in_sync(&store), prune_expired_on_change(&store));
        });
        *task = Some(AbortOnDropHandle::new(handle));
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        let has_allocations = self.store.inventory.lock().allocations.allocation_count() > 0;
        // If the program has removed the whole directory, it no longer wants the file.
        let dir = allocation_file_dir(&self.store);
        let is_dir_removed = matches!(disk::open_cached(dir, Symlink::Follow), Some(Err(_)));
        if has_allocations && !is_dir_removed && !self.store.is_in_sync() {
            // Wait for the write. The process may be about to exit, and any allocation that is only
            // in memory would then be lost.
            let _ = self.store.sync_in_background().recv_timeout(DROP_DEADLINE);
        }
    }
}

fn allocation_file_dir(store: &Store) -> &Path {
    store.path().parent().unwrap_or(Path::new("/"))
}

async fn keep_file_in_sync(store: &Arc<Store>) {
    let mut watcher = DirectoryWatcher::new(allocation_file_dir(store).to_owned(), POLL_PERIOD);
    loop {
        // The watch is added in every iteration, because the directory may have been replaced.
        watcher.watch().await;
        // A failure is reported through `Manager::warning`.
        let is_in_sync = store.is_in_sync() || store.sync().await.is_ok();

        tokio::select! {
            _ = watcher.changed() => {}
            // A request's failed write may cause no inotify event. Wake on the store's new warning
            // too, so that this loop starts to retry.
            () = store.new_warning.notified(), if is_in_sync => {}
            () = sleep(POLL_PERIOD), if !is_in_sync => {}
        }
    }
}

async fn prune_expired_on_change(store: &Store) {
    let mut watch = Watch::new(store.inventory.clone());
    loop {
        watch.changed().await;
        store.inventory.lock().prune_expired(Instant::now());
    }
}
