//! The channel that notifies a loader of changes in its driver's directory. A loader is the task
//! that runs the `init` of one driver.
//!
//! Changes are coalesced instead of queued, so memory use does not grow while a loader is busy.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Mutex;

use tokio::sync::watch;

use crate::runtime::lock;

/// The maximum number of changed files that are recorded. A change to any further file still wakes
/// the loader.
const MAX_FILES: usize = 64;

/// The driver's directory has been removed.
#[derive(Debug)]
pub(super) struct DirectoryRemoved;

/// The changes since the loader last called [`Receiver::take`].
#[derive(Debug)]
pub(super) struct DirectoryChanges {
    /// Incremented at each change to the executable.
    pub(super) executable_version: u64,
    /// The changed files other than the executable.
    pub(super) other_files: HashSet<PathBuf>,
}

#[derive(Debug, Default)]
struct PendingChanges {
    executable_version: u64,
    /// A `watch` receiver gets only a shared reference to the value. This set has its own lock, so
    /// that the receiver can still empty it.
    other_files: Mutex<HashSet<PathBuf>>,
}

pub(super) fn channel() -> (Sender, Receiver) {
    let (sender, receiver) = watch::channel(PendingChanges::default());
    (Sender(sender), Receiver(receiver))
}

/// The prober's end of the channel. Dropping it signals that the directory has been removed.
pub(super) struct Sender(watch::Sender<PendingChanges>);

impl Sender {
    pub(super) fn notify_executable_changed(&self) {
        self.0
            .send_modify(|pending| pending.executable_version += 1);
    }

    pub(super) fn notify_other_file_changed(&self, path: PathBuf) {
        self.0.send_modify(|pending| {
            let mut files = lock(&pending.other_files);
            if files.len() < MAX_FILES {
                files.insert(path);
            }
        });
    }
}

/// The loader's end of the channel.
pub(super) struct Receiver(watch::Receiver<PendingChanges>);

impl Receiver {
    /// Waits for a change that has not been seen yet.
    pub(super) async fn changed(&mut self) -> Result<(), DirectoryRemoved> {
        self.0.changed().await.map_err(|_| DirectoryRemoved)
    }

    /// Returns the pending changes, and marks them as seen.
    pub(super) fn take(&mut self) -> DirectoryChanges {
        let pending = self.0.borrow_and_update();
        let other_files = std::mem::take(&mut *lock(&pending.other_files));
        DirectoryChanges {
            executable_version: pending.executable_version,
            other_files,
        }
    }

    /// Waits until the executable has changed since `version`. With `None`, this returns only when
    /// the directory is removed. It does not mark any change as seen.
    pub(super) async fn wait_for_new_executable(
        &self,
        version: Option<u64>,
    ) -> Result<(), DirectoryRemoved> {
        let mut receiver = self.0.clone();
        let is_replaced =
            |pending: &PendingChanges| version.is_some_and(|old| pending.executable_version != old);
        match receiver.wait_for(is_replaced).await {
            Ok(_) => Ok(()),
            Err(_) => Err(DirectoryRemoved),
        }
    }
}
