//! Looks after the allocation file and the inventory while nobody asks for a device.

use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use nodeplug_wire::disk::{self, Symlink};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::store::Store;
use super::watch::Watch;
use crate::runtime::{DirectoryEvents, lock};

/// Whoever changed the file may be half way through a copy, or through removing its directory.
const SETTLE_TIME: Duration = Duration::from_millis(200);
/// How often to look while the directory has no watch, or something is wrong.
const POLL_PERIOD: Duration = Duration::from_secs(1);
/// How long the last write may delay the drop of the manager.
const DROP_DEADLINE: Duration = Duration::from_millis(500);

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
            // The process may be about to exit, and would take these allocations with it.
            let _ = self.store.sync_in_background().recv_timeout(DROP_DEADLINE);
        }
    }
}

fn directory(store: &Store) -> &Path {
    store.path().parent().unwrap_or(Path::new("/"))
}

async fn keep_file(store: &Arc<Store>) {
    let events = DirectoryEvents::open().ok();
    loop {
        // The watch comes before the look, so that no change falls between the two. It is added
        // each time, since the directory may be a new one.
        let is_watched = match &events {
            Some(events) => {
                events.take();
                events.watch(directory(store)).await
            }
            None => false,
        };
        // A failure shows in the manager's warning.
        let is_well = store.is_sound() || store.sync().await.is_ok();

        match &events {
            Some(events) if is_watched && is_well => {
                // A write that fails may cause no event.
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

async fn forget_departed(store: &Store) {
    let mut watch = Watch::new(store.inventory.clone());
    loop {
        watch.changed().await;
        store.inventory.lock().forget_departed(Instant::now());
    }
}
