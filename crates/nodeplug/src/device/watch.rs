//! Lets a caller wait for changes to the inventory.

use std::sync::Arc;

use tokio::sync::watch;
use tokio::time::Instant;

use super::inventory::SharedInventory;
use crate::runtime::sleep_until;

/// Signals when the inventory of a [`Manager`](super::Manager) may have changed.
///
/// ```no_run
/// # async fn example(devices: nodeplug::device::Manager) {
/// let mut watch = devices.watch();
/// loop {
///     watch.changed().await;
///     for resource in devices.resources() {
///         println!("{}: {} allocatable", resource.name(), resource.allocatable());
///     }
/// }
/// # }
/// ```
#[derive(Debug)]
pub struct Watch {
    inventory: Arc<SharedInventory>,
    changes: watch::Receiver<()>,
    /// When `changed` last returned. Any grace period that ended before then has been reported.
    last_returned_at: Instant,
}

impl Watch {
    pub(super) fn new(inventory: Arc<SharedInventory>) -> Self {
        let mut changes = inventory.subscribe();
        changes.mark_changed();
        Self {
            inventory,
            changes,
            last_returned_at: Instant::now(),
        }
    }

    /// Returns immediately on the first call. Later calls wait for the next change. Dropping the
    /// future does not lose a change.
    pub async fn changed(&mut self) {
        let expiry = self.inventory.lock().next_expiry(self.last_returned_at);
        tokio::select! {
            _ = self.changes.changed() => {}
            () = sleep_until(expiry) => {}
        }
        self.last_returned_at = Instant::now();
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use futures_util::FutureExt;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn the_end_of_the_grace_period_is_reported_once() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("allocations");
        let content = r#"{"version":1,"resources":["example.com/gpu"],"allocations":[]}"#;
        std::fs::write(&path, content).unwrap();
        let started = Instant::now();
        let mut watch = crate::device::Manager::open(path).watch();

        watch.changed().await;
        assert_eq!(started.elapsed(), Duration::ZERO);
        watch.changed().await;
        assert_eq!(started.elapsed(), Duration::from_secs(300));
        assert!(watch.changed().now_or_never().is_none());
    }
}
