//! Finishes work that a crash, an absent driver or a failed call has interrupted, with one task for
//! each volume.
//!
//! A volume with no pending work has no task, and so causes no wake-ups.

use std::collections::{HashMap, HashSet};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use nodeplug_util::backoff::{Backoff, jitter};
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout};

use super::error::Error;
use super::locking::VolumeGuard;
use super::machine::Goal;
use super::shared::Shared;
use super::{mounting, reconcile};
use crate::runtime::{lock, may_log};

/// The same delays as the kubelet's.
const BACKOFF: Backoff = Backoff::new(Duration::from_millis(500), LONGEST_DELAY);
const LONGEST_DELAY: Duration = Duration::from_secs(122);

/// The outcome of one round of retries.
enum Round {
    Finished,
    Unfinished,
    /// The driver does not implement a call. Only a different version of the driver can fix that.
    Unimplemented,
}

pub(super) async fn run(shared: &Arc<Shared>) -> Infallible {
    let mut tasks = JoinSet::new();
    let mut names = HashMap::new();
    loop {
        // A volume that already has a task stays in the set, because that task may be about to
        // exit.
        let busy: HashSet<&String> = names.values().collect();
        let idle =
            Vec::from_iter(lock(&shared.unfinished).extract_if(.., |name| !busy.contains(name)));
        for name in idle {
            let task = tasks.spawn(finish(shared.clone(), name.clone()));
            names.insert(task.id(), name);
        }

        tokio::select! {
            () = shared.has_unfinished.notified() => {}
            Some(ended) = tasks.join_next_with_id() => {
                let id = ended.map_or_else(|error| error.id(), |(id, ())| id);
                names.remove(&id);
            }
        }
    }
}

async fn finish(shared: Arc<Shared>, name: String) {
    let mut backoff = BACKOFF;
    let mut random = fastrand::Rng::new();
    let Some(driver) = lock(&shared.table)
        .get(&name)
        .map(|entry| entry.volume.driver.clone())
    else {
        return;
    };
    let mut activations = shared.drivers.activations(&driver);
    let mut round = Round::Unfinished;
    loop {
        // Retry immediately when the volume's own driver is activated again. `changed` cannot fail,
        // because the sender lives as long as `shared`.
        match round {
            Round::Finished => return,
            Round::Unfinished => {
                let delay = jitter(backoff.next_delay(), &mut random);
                let _ = timeout(delay, activations.changed()).await;
            }
            // Keep retrying slowly, because a later request may leave other work, and no other task
            // would pick it up.
            Round::Unimplemented => {
                let _ = timeout(LONGEST_DELAY, activations.changed()).await;
            }
        }
        let Ok(guard) = VolumeGuard::lock(&shared, &name).await else {
            return;
        };
        // The spawned task survives a shutdown, which would otherwise release the volume's lock
        // while a call is in flight.
        let trying = tokio::spawn(try_once(guard));
        round = trying.await.unwrap_or(Round::Unfinished);
    }
}

async fn try_once(mut guard: VolumeGuard) -> Round {
    let mut errors = Vec::from_iter(reconcile::reconcile_once(&mut guard).await.err());
    let kept_until = guard.entry.keep_unused_until;
    if kept_until.is_none_or(|time| time <= Instant::now()) {
        guard.entry.volume.drop_unused_mounts();
    }

    for goal in guard.volume().unfinished() {
        errors.extend(resume(&mut guard, &goal).await.err());
    }
    let name = guard.volume().name.as_str();
    if let Some(error) = errors.first()
        && may_log(name)
    {
        tracing::warn!(volume = name, "{error}");
    }

    if !guard.entry.has_work_left() && guard.entry.is_reconciled {
        Round::Finished
    } else if !errors.is_empty() && errors.iter().all(|error| error.is_unimplemented) {
        Round::Unimplemented
    } else {
        Round::Unfinished
    }
}

async fn resume(guard: &mut VolumeGuard, goal: &Goal) -> Result<(), Error> {
    match goal {
        Goal::Mount(owner) => mounting::resume(guard, owner).await,
        _ => guard.drive(goal).await,
    }
}
