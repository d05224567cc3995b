//! Background tasks that retry failed unmounts, republish volumes and maintain `volumesInUse`.
//!
//! A pod that needs none of this has no task, so it causes no wake-ups.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use nodeplug_util::backoff::{Backoff, jitter};
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::{in_use, mount, unmount};
use crate::pods::cluster::Object;
use crate::pods::error::Error;
use crate::pods::pending::Purpose;
use crate::pods::pod::Pod;
use crate::pods::record::{Record, VolumeRecord};
use crate::pods::shared::{LockKey, Shared};

/// The initial delay is the same as the kubelet's. The maximum is shorter than the kubelet's,
/// because a disk cannot be detached until its unmount has succeeded.
const BACKOFF: Backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(30));

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum Operation {
    Unmount,
    Republish,
}

fn pending_operation(record: &Record) -> Option<Operation> {
    if record.unmounting {
        Some(Operation::Unmount)
    } else if record
        .volumes
        .values()
        .any(VolumeRecord::needs_republishing)
    {
        Some(Operation::Republish)
    } else {
        None
    }
}

pub(in crate::pods) async fn run_background_tasks(shared: &Arc<Shared>) -> Infallible {
    tokio::select! {
        never = in_use::keep_in_sync(shared) => never,
        never = spawn_pod_tasks(shared) => never,
        never = shared.records.retry_failed_saves() => never,
    }
}

async fn spawn_pod_tasks(shared: &Arc<Shared>) -> Infallible {
    let mut changes = shared.records.subscribe();
    let mut tasks = JoinSet::new();
    let mut running = HashMap::new();
    loop {
        shared.records.for_each(|record| {
            if let Some(operation) = pending_operation(record) {
                running
                    .entry((record.uid.clone(), operation))
                    .or_insert_with(|| {
                        tasks
                            .spawn(repeat(shared.clone(), record.uid.clone(), operation))
                            .id()
                    });
            }
        });

        tokio::select! {
            // `changed` cannot fail, because the sender lives as long as `shared`.
            _ = changes.changed() => {}
            Some(ended) = tasks.join_next_with_id() => {
                let id = ended.map_or_else(|error| error.id(), |(id, ())| id);
                running.retain(|_, task| *task != id);
            }
        }
    }
}

/// Repeats an operation with a delay between attempts, until the pod no longer needs it.
async fn repeat(shared: Arc<Shared>, uid: String, operation: Operation) {
    let mut backoff = BACKOFF;
    let mut random = fastrand::Rng::new();
    let mut last_error = None;
    while record_needing(&shared, &uid, operation).is_some() {
        let delay = match operation {
            Operation::Unmount => backoff.next_delay(),
            Operation::Republish => shared.settings.republish_period,
        };
        sleep(jitter(delay, &mut random)).await;

        // The attempt runs in its own task, so that it survives a shutdown. Dropping it would
        // release the pod's lock with a call still in flight.
        let attempt = tokio::spawn(try_once(shared.clone(), uid.clone(), operation));
        let error = attempt.await.ok().and_then(Result::err);
        if let Some(error) = &error
            && last_error.as_ref() != Some(error)
        {
            tracing::warn!(pod = uid, "{error}");
        }
        last_error = error;
    }
}

async fn try_once(shared: Arc<Shared>, uid: String, operation: Operation) -> Result<(), Error> {
    let (result, context) = match operation {
        Operation::Unmount => (retry_unmount(&shared, &uid).await, "cannot unmount"),
        Operation::Republish => (republish(&shared, &uid).await, "cannot republish"),
    };
    result.map_err(|error| error.context(context))
}

fn record_needing(shared: &Shared, uid: &str, operation: Operation) -> Option<Record> {
    let record = shared.records.get(uid)?;
    (pending_operation(&record) == Some(operation)).then_some(record)
}

async fn retry_unmount(shared: &Shared, uid: &str) -> Result<(), Error> {
    let _guard = shared.lock(LockKey::VolumesOfPod(uid.to_owned())).await;
    match record_needing(shared, uid, Operation::Unmount) {
        Some(_) => unmount::unmount(shared, uid).await,
        None => Ok(()),
    }
}

async fn republish(shared: &Shared, uid: &str) -> Result<(), Error> {
    let Some(Record {
        namespace, name, ..
    }) = record_needing(shared, uid, Operation::Republish)
    else {
        return Ok(());
    };
    let pod = format!("{namespace}/{name}");
    let request = shared.pending.add(Purpose::Volumes, pod, Some(uid));

    // Read the pod before taking its lock, so that a slow API server does not delay other requests
    // for the pod.
    let reading = shared.cluster()?.find(Object::Pod(&namespace, &name));
    let pod = match request.cancellation.run_until_cancelled(reading).await {
        Some(Ok(Some(pod))) if pod["metadata"]["uid"] == uid => Pod::new(&pod)?,
        Some(Err(error)) => return Err(error),
        // The pod has been deleted or is being unmounted.
        _ => return Ok(()),
    };

    let _guard = shared.lock(LockKey::VolumesOfPod(uid.to_owned())).await;
    match record_needing(shared, uid, Operation::Republish) {
        Some(record) => mount::republish(shared, &pod, &record, &request).await,
        None => Ok(()),
    }
}
