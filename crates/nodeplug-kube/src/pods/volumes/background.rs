//! Background tasks that retry failed unmounts, republish volumes and maintain `volumesInUse`.
//!
//! Republishing repeats `NodePublishVolume` periodically, for drivers that set `requiresRepublish`.
//! A pod that needs no background work has no task, so it causes no wake-ups.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use nodeplug_util::backoff::Backoff;
use nodeplug_util::retry::{Job, Outcome, Supervisor};
use nodeplug_util::{Interrupted, run_to_completion};

use super::{in_use, monitor, mount, republishing, unmount};
use crate::objects;
use crate::pods::cluster::ObjectName;
use crate::pods::error::Error;
use crate::pods::pending::Purpose;
use crate::pods::pod::Pod;
use crate::pods::record::{Record, VolumeEntry};
use crate::pods::shared::{LockKey, Shared};

/// The initial delay is the same as the kubelet's. The maximum is shorter than the kubelet's,
/// because a disk cannot be detached until its unmount has succeeded.
const UNMOUNT_BACKOFF: Backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(30));

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum Operation {
    Unmount,
    Republish,
}

fn pending_operation(record: &Record) -> Option<Operation> {
    if record.unmounting {
        Some(Operation::Unmount)
    } else if record.volumes.values().any(VolumeEntry::needs_republishing) {
        Some(Operation::Republish)
    } else {
        None
    }
}

pub(in crate::pods) async fn run_background_tasks(shared: &Arc<Shared>) -> Infallible {
    let supervisor = Supervisor::default();
    let create_job = |(uid, operation): (String, Operation)| {
        record_if_pending(shared, &uid, operation)?;
        Some(PodJob {
            shared,
            uid,
            operation,
            is_first_attempt: true,
            last_error: None,
        })
    };
    tokio::select! {
        never = in_use::keep_in_sync(shared) => never,
        never = schedule_operations(shared, &supervisor) => never,
        never = supervisor.run(create_job) => never,
        never = shared.records.maintain_files() => never,
        never = monitor::run(shared) => never,
    }
}

/// Schedules a job for each pod whose record has a pending operation.
async fn schedule_operations(
    shared: &Shared,
    supervisor: &Supervisor<(String, Operation)>,
) -> Infallible {
    let mut changes = shared.records.subscribe();
    loop {
        shared.records.for_each(|record| {
            if let Some(operation) = pending_operation(record) {
                supervisor.schedule((record.uid.clone(), operation));
            }
        });
        // `changed` cannot fail, because the sender lives as long as `shared`.
        let _ = changes.changed().await;
    }
}

/// Repeats an operation until the pod no longer needs it.
struct PodJob<'a> {
    shared: &'a Arc<Shared>,
    uid: String,
    operation: Operation,
    is_first_attempt: bool,
    /// The error of the previous attempt. An error is logged only if it differs from this one.
    last_error: Option<Error>,
}

impl Job for PodJob<'_> {
    fn backoff(&self) -> Backoff {
        let period = self.shared.settings.republish_period;
        match self.operation {
            Operation::Unmount => UNMOUNT_BACKOFF,
            Operation::Republish => Backoff::new(period, period),
        }
    }

    async fn attempt(&mut self) -> Result<Outcome, Interrupted> {
        let is_first = std::mem::take(&mut self.is_first_attempt);
        let attempt = attempt_operation(
            self.shared.clone(),
            self.uid.clone(),
            self.operation,
            is_first,
        );
        let error = run_to_completion(attempt).await?.err();
        if let Some(error) = &error
            && self.last_error.as_ref() != Some(error)
        {
            tracing::warn!(pod = self.uid, "{error}");
        }
        self.last_error = error;

        match record_if_pending(self.shared, &self.uid, self.operation) {
            Some(_) => Ok(Outcome::Retry),
            None => Ok(Outcome::Finished),
        }
    }
}

async fn attempt_operation(
    shared: Arc<Shared>,
    uid: String,
    operation: Operation,
    is_first: bool,
) -> Result<(), Error> {
    // If a teardown could not write the pod's record, the file still lists volumes that have been
    // unmounted. A teardown always updates the record in memory, so that record is outdated only if
    // it was loaded from such a file. The first attempt is therefore the only one that has to check
    // for unmounted volumes.
    if is_first && operation == Operation::Republish {
        republishing::stop_for_unmounted_volumes(&shared, &uid).await;
    }
    let (result, context) = match operation {
        Operation::Unmount => (retry_unmount(&shared, &uid).await, "cannot unmount"),
        Operation::Republish => (republish(&shared, &uid).await, "cannot republish"),
    };
    result.map_err(|error| error.context(context))
}

/// Returns the pod's record if `operation` is pending for the pod.
fn record_if_pending(shared: &Shared, uid: &str, operation: Operation) -> Option<Record> {
    let record = shared.records.get(uid)?;
    (pending_operation(&record) == Some(operation)).then_some(record)
}

async fn retry_unmount(shared: &Shared, uid: &str) -> Result<(), Error> {
    let _guard = shared.lock(LockKey::VolumesOfPod(uid.to_owned())).await;
    match record_if_pending(shared, uid, Operation::Unmount) {
        Some(_) => unmount::unmount(shared, uid).await,
        None => Ok(()),
    }
}

async fn republish(shared: &Shared, uid: &str) -> Result<(), Error> {
    let Some(Record {
        namespace, name, ..
    }) = record_if_pending(shared, uid, Operation::Republish)
    else {
        return Ok(());
    };
    let pod = format!("{namespace}/{name}");
    let request = shared.pending.add(Purpose::Volumes, pod, Some(uid));

    // Read the pod before taking its lock, so that a slow API server does not delay other requests
    // for the pod.
    let reading = shared
        .cluster()?
        .find::<objects::Pod>(ObjectName::Pod(&namespace, &name));
    let pod = match request.cancellation.run_until_cancelled(reading).await {
        Some(Ok(Some(pod))) if pod.metadata.uid == uid => Pod::from_object(pod)?,
        Some(Err(error)) => return Err(error),
        // The pod has been deleted or is being unmounted.
        _ => return Ok(()),
    };
    // After a reboot, a republish would mount the volumes of a terminated pod again.
    if pod.has_terminated() {
        return Ok(());
    }

    let _guard = shared.lock(LockKey::VolumesOfPod(uid.to_owned())).await;
    match record_if_pending(shared, uid, Operation::Republish) {
        Some(record) => mount::republish(shared, &pod, &record, &request).await,
        None => Ok(()),
    }
}
