//! Waits for changes to a directory of records.

use std::path::PathBuf;
use std::time::Duration;

use tokio::time::sleep;

use crate::{DirectoryChanges, DirectoryEvents};

/// How long to wait after an event. The program that caused the event may still be copying a file
/// or removing the directory.
const SETTLE_TIME: Duration = Duration::from_millis(200);

/// Watches a directory with inotify, and polls while the directory cannot be watched.
pub struct DirectoryWatcher {
    dir: PathBuf,
    poll_period: Duration,
    /// `None` if the user's limit of inotify instances has been reached.
    events: Option<DirectoryEvents>,
    is_watching: bool,
}

impl DirectoryWatcher {
    /// Creates a watcher that polls until [`watch`](Self::watch) has succeeded.
    pub fn new(dir: PathBuf, poll_period: Duration) -> Self {
        Self {
            dir,
            poll_period,
            events: DirectoryEvents::open().ok(),
            is_watching: false,
        }
    }

    /// Adds the watch. Call this before checking the files, so that no change is missed in between.
    /// Call it again after [`DirectoryChanges::Anything`], because the directory may have been
    /// replaced.
    pub async fn watch(&mut self) {
        if let Some(events) = &self.events {
            self.is_watching = events.try_watch(&self.dir).await;
        }
    }

    /// Waits until files may have changed, and returns which. Dropping the future loses no change.
    pub async fn changed(&self) -> DirectoryChanges {
        match &self.events {
            Some(events) if self.is_watching => {
                events.wait().await;
                sleep(SETTLE_TIME).await;
                events.read_changes()
            }
            _ => {
                sleep(self.poll_period).await;
                DirectoryChanges::Anything
            }
        }
    }
}
