//! Finishes the work on snapshots that was interrupted, and rewrites records that somebody has
//! deleted or replaced.

use std::convert::Infallible;
use std::sync::Arc;

use nodeplug_util::backoff::Backoff;
use nodeplug_util::retry::{Job, Outcome};
use nodeplug_util::{Interrupted, run_to_completion};
use tokio::sync::watch;

use super::calls;
use super::store::SnapshotGuard;
use crate::runtime::{lock, may_log};
use crate::volume::retries::BACKOFF;
use crate::volume::shared::Shared;

pub(in crate::volume) async fn run(shared: &Arc<Shared>) -> Infallible {
    let snapshots = &shared.snapshots;
    let create_job = |name: String| {
        let entry = snapshots.get(&name).filter(|entry| entry.has_work_left())?;
        let activations = shared
            .drivers
            .subscribe_to_activations(&entry.snapshot.driver);
        Some(SnapshotJob {
            shared,
            name,
            activations,
        })
    };
    let names = || lock(&snapshots.table).keys().cloned().collect();
    tokio::select! {
        never = snapshots.retries.run(create_job) => never,
        never = snapshots.records.watch(names, |name| repair_record(shared, name)) => never,
    }
}

/// Rewrites a record if its file has changed. If the record is new to this host, locking its name
/// loads it.
async fn repair_record(shared: &Arc<Shared>, name: String) {
    if let Ok(guard) = SnapshotGuard::lock(shared, &name).await
        && let Ok(mut entry) = guard.entry()
        && !shared
            .snapshots
            .records
            .is_unchanged(&name, entry.revision)
            .await
    {
        guard.save_eventually(&mut entry).await;
    }
}

struct SnapshotJob<'a> {
    shared: &'a Arc<Shared>,
    name: String,
    /// Notified each time that an instance of the snapshot's driver becomes active.
    activations: watch::Receiver<()>,
}

impl Job for SnapshotJob<'_> {
    fn backoff(&self) -> Backoff {
        BACKOFF
    }

    async fn wake_early(&mut self) {
        // `changed` cannot fail, because the sender lives as long as `shared`.
        let _ = self.activations.changed().await;
    }

    async fn attempt(&mut self) -> Result<Outcome, Interrupted> {
        match SnapshotGuard::lock(self.shared, &self.name).await {
            Ok(guard) => run_to_completion(resume(guard)).await,
            Err(_) => Ok(Outcome::Finished),
        }
    }
}

async fn resume(guard: SnapshotGuard) -> Outcome {
    if let Ok(mut entry) = guard.entry()
        && entry.has_work_left()
        && let Err(error) = calls::advance(&guard, &mut entry).await
        && may_log(&guard.name)
    {
        tracing::warn!(snapshot = guard.name, "{error}");
    }
    match guard.entry() {
        Ok(entry) if entry.has_work_left() => Outcome::Retry,
        _ => Outcome::Finished,
    }
}
