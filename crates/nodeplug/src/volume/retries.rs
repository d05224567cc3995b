//! Finishes what a crash, an absent driver or a failed call has left, with a task for each volume.
//!
//! A volume that has no work left has no task, and so causes no wake-up.

use std::collections::{HashMap, HashSet};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use nodeplug_wire::backoff::{Backoff, jitter};
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout};

use super::error::Error;
use super::locking::VolumeGuard;
use super::machine::Goal;
use super::shared::Shared;
use super::{mounting, reconcile};
use crate::runtime::{lock, may_log};

/// The kubelet's delays.
const BACKOFF: Backoff = Backoff::new(Duration::from_millis(500), LONGEST_DELAY);
const LONGEST_DELAY: Duration = Duration::from_secs(122);

/// How one round has ended.
enum Round {
    Finished,
    Unfinished,
    /// The driver lacks a call, which only another version of it can change.
    Unimplemented,
}

pub(super) async fn run(shared: &Arc<Shared>) -> Infallible {
    let mut tasks = JoinSet::new();
    let mut names = HashMap::new();
    loop {
        // One that has a task stays noted, since that task may be about to end.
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
        // The volume's own driver is tried at once when it has come back.
        // The sender lives as long as `shared`.
        match round {
            Round::Finished => return,
            Round::Unfinished => {
                let delay = jitter(backoff.next_delay(), &mut random);
                let _ = timeout(delay, activations.changed()).await;
            }
            // A later request may leave other work, which no other task would take up.
            Round::Unimplemented => {
                let _ = timeout(LONGEST_DELAY, activations.changed()).await;
            }
        }
        let Ok(guard) = VolumeGuard::lock(&shared, &name).await else {
            return;
        };
        // This outlives a stop, which would otherwise free the volume with a call in flight.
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
