//! What goes on with no request: unmounts that have failed, republishing, and `volumesInUse`.
//!
//! A pod that needs none of it has no task, and so causes no wake-up.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use nodeplug_wire::backoff::{Backoff, jitter};
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::{in_use, mount, unmount};
use crate::pods::cluster::Object;
use crate::pods::error::Error;
use crate::pods::pending::Purpose;
use crate::pods::pod::Pod;
use crate::pods::record::{Record, VolumeRecord};
use crate::pods::shared::{Shared, Subject};

/// The kubelet's first delay. A disk is detached only after this has ended, so the last is shorter.
const BACKOFF: Backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(30));

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum Chore {
    Unmount,
    Republish,
}

fn chore_of(record: &Record) -> Option<Chore> {
    if record.unmounting {
        Some(Chore::Unmount)
    } else if record
        .volumes
        .values()
        .any(VolumeRecord::needs_republishing)
    {
        Some(Chore::Republish)
    } else {
        None
    }
}

pub(in crate::pods) async fn look_after(shared: &Arc<Shared>) -> Infallible {
    tokio::select! {
        never = in_use::keep(shared) => never,
        never = start_chores(shared) => never,
        never = shared.records.retry_failed_saves() => never,
    }
}

async fn start_chores(shared: &Arc<Shared>) -> Infallible {
    let mut changes = shared.records.subscribe();
    let mut tasks = JoinSet::new();
    let mut running = HashMap::new();
    loop {
        shared.records.for_each(|record| {
            if let Some(chore) = chore_of(record) {
                running
                    .entry((record.uid.clone(), chore))
                    .or_insert_with(|| {
                        tasks
                            .spawn(repeat(shared.clone(), record.uid.clone(), chore))
                            .id()
                    });
            }
        });

        tokio::select! {
            // The sender lives as long as `shared`.
            _ = changes.changed() => {}
            Some(ended) = tasks.join_next_with_id() => {
                let id = ended.map_or_else(|error| error.id(), |(id, ())| id);
                running.retain(|_, task| *task != id);
            }
        }
    }
}

/// Ends when the pod no longer has this chore.
async fn repeat(shared: Arc<Shared>, uid: String, chore: Chore) {
    let mut backoff = BACKOFF;
    let mut random = fastrand::Rng::new();
    let mut last_error = None;
    while record_with(&shared, &uid, chore).is_some() {
        let delay = match chore {
            Chore::Unmount => backoff.next_delay(),
            Chore::Republish => shared.settings.republish_period,
        };
        sleep(jitter(delay, &mut random)).await;

        // This outlives a stop, which would otherwise free the pod with a call in flight.
        let trying = tokio::spawn(try_once(shared.clone(), uid.clone(), chore));
        let error = trying.await.ok().and_then(Result::err);
        if let Some(error) = &error
            && last_error.as_ref() != Some(error)
        {
            tracing::warn!(pod = uid, "{error}");
        }
        last_error = error;
    }
}

async fn try_once(shared: Arc<Shared>, uid: String, chore: Chore) -> Result<(), Error> {
    let (result, context) = match chore {
        Chore::Unmount => (retry_unmount(&shared, &uid).await, "cannot unmount"),
        Chore::Republish => (republish(&shared, &uid).await, "cannot publish again"),
    };
    result.map_err(|error| error.about(context))
}

fn record_with(shared: &Shared, uid: &str, chore: Chore) -> Option<Record> {
    let record = shared.records.get(uid)?;
    (chore_of(&record) == Some(chore)).then_some(record)
}

async fn retry_unmount(shared: &Shared, uid: &str) -> Result<(), Error> {
    let _guard = shared.lock(Subject::VolumesOfPod(uid.to_owned())).await;
    match record_with(shared, uid, Chore::Unmount) {
        Some(_) => unmount::unmount(shared, uid).await,
        None => Ok(()),
    }
}

async fn republish(shared: &Shared, uid: &str) -> Result<(), Error> {
    let Some(Record {
        namespace, name, ..
    }) = record_with(shared, uid, Chore::Republish)
    else {
        return Ok(());
    };
    let pod = format!("{namespace}/{name}");
    let request = shared.pending.add(Purpose::Volumes, pod, Some(uid));

    // The pod is read before it is locked, so that a slow API server delays no request for it.
    let reading = shared.cluster()?.find(Object::Pod(&namespace, &name));
    let pod = match request.cancellation.run_until_cancelled(reading).await {
        Some(Ok(Some(pod))) if pod["metadata"]["uid"] == uid => Pod::new(&pod)?,
        Some(Err(error)) => return Err(error),
        // The pod has been deleted or is being unmounted.
        _ => return Ok(()),
    };

    let _guard = shared.lock(Subject::VolumesOfPod(uid.to_owned())).await;
    match record_with(shared, uid, Chore::Republish) {
        Some(record) => mount::republish(shared, &pod, &record, &request).await,
        None => Ok(()),
    }
}
