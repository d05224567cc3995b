//! Finishes work that a crash, an absent driver or a failed call has interrupted. Each volume has
//! at most one retry job.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use nodeplug_util::backoff::Backoff;
use nodeplug_util::retry::{Job, Outcome};
use nodeplug_util::{Interrupted, run_to_completion};
use tokio::sync::watch;
use tokio::time::Instant;

use super::locking::VolumeGuard;
use super::machine::Goal;
use super::shared::Shared;
use super::{machine, reconcile};
use crate::runtime::{lock, may_log};

/// The same delays as the kubelet's.
pub(super) const BACKOFF: Backoff = Backoff::new(Duration::from_millis(500), MAX_DELAY);
const MAX_DELAY: Duration = Duration::from_secs(122);

struct VolumeJob<'a> {
    shared: &'a Arc<Shared>,
    name: String,
    /// Notified each time that an instance of the volume's driver becomes active.
    activations: watch::Receiver<()>,
}

pub(super) async fn run(shared: &Arc<Shared>) -> Infallible {
    let create_job = |name: String| {
        let driver = lock(&shared.table).get(&name)?.volume.driver.clone();
        Some(VolumeJob {
            shared,
            name,
            activations: shared.drivers.subscribe_to_activations(&driver),
        })
    };
    shared.retries.run(create_job).await
}

impl Job for VolumeJob<'_> {
    fn backoff(&self) -> Backoff {
        BACKOFF
    }

    async fn wake_early(&mut self) {
        // `changed` cannot fail, because the sender lives as long as `shared`.
        let _ = self.activations.changed().await;
    }

    async fn attempt(&mut self) -> Result<Outcome, Interrupted> {
        match VolumeGuard::lock(self.shared, &self.name).await {
            Ok(guard) => run_to_completion(resume_unfinished_work(guard)).await,
            // The volume has been removed.
            Err(_) => Ok(Outcome::Finished),
        }
    }
}

async fn resume_unfinished_work(mut guard: VolumeGuard) -> Outcome {
    let mut errors = Vec::from_iter(reconcile::reconcile_once(&mut guard).await.err());
    let kept_until = guard.entry.keep_unused_until;
    if kept_until.is_none_or(|time| time <= Instant::now()) {
        guard.entry.volume.drop_unused_mounts();
    }

    for goal in guard.volume().unfinished_goals() {
        match machine::resume(&mut guard, &goal).await {
            Ok(()) => log_reached_goal(&guard.volume().name, &goal),
            Err(error) => errors.push(error),
        }
    }
    let name = guard.volume().name.as_str();
    if let Some(error) = errors.first()
        && may_log(name)
    {
        tracing::warn!(volume = name, "{error}");
    }

    if !guard.entry.has_work_left() && guard.entry.is_reconciled {
        Outcome::Finished
    } else if !errors.is_empty() && errors.iter().all(|error| error.is_unimplemented) {
        // Only a different version of the driver can fix an unimplemented call. Keep retrying
        // slowly anyway: this is the volume's only job, and a later request may leave other
        // unfinished work for it.
        Outcome::RetryAfter(MAX_DELAY)
    } else {
        Outcome::Retry
    }
}

/// Logs the end of work whose caller has already received an error, or has gone.
fn log_reached_goal(volume: &str, goal: &Goal) {
    let (work, owner) = match goal {
        Goal::Create => ("creation", None),
        Goal::Mount(owner) => ("mount", Some(owner)),
        Goal::Unmount(owner) => ("unmount", Some(owner)),
        Goal::Release => ("unmount", None),
        Goal::Expand => ("expansion", None),
        Goal::Remove => ("deletion", None),
        Goal::ClearLostMount(_) | Goal::Save => return,
    };
    if may_log(volume) {
        tracing::info!(volume, owner, "finished the {work} in the background");
    }
}
