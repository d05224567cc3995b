//! The Node's `volumesInUse`, which keeps the controller from detaching a disk that is mounted.
//!
//! The pods' records say what belongs there, and what has to go. Any other entry is left alone,
//! since the agent may have volumes of its own.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::time::Duration;

use http::Method;
use nodeplug_wire::backoff::{Backoff, jitter};
use serde_json::json;
use tokio::time::{Instant, sleep, timeout_at};

use super::paths;
use crate::api::error::ApiError;
use crate::api::requests::NODES;
use crate::pods::error::Error;
use crate::pods::json::{items, text};
use crate::pods::record::Record;
use crate::pods::shared::{Shared, Subject};

/// Without this, the controller attaches nothing to a node.
const MANAGED_ANNOTATION: &str = "volumes.kubernetes.io/controller-managed-attach-detach";
/// How often to start again because somebody else has written the Node.
const MAX_CONFLICTS: usize = 8;
/// How soon an entry is put back that somebody has removed.
const RESYNC_PERIOD: Duration = Duration::from_secs(60);
const BACKOFF: Backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(30));

type Names = BTreeSet<String>;

/// The name is in a record already.
pub(super) async fn add(shared: &Shared, name: &str) -> Result<(), Error> {
    let result = write(shared, &Names::new()).await;
    result.map_err(|error| error.about(format!("cannot put {name} in the Node's volumesInUse")))
}

/// Takes out what is no longer in use, and puts back what somebody has removed.
pub(super) async fn keep(shared: &Shared) -> Infallible {
    if shared.cluster().is_err() {
        return std::future::pending().await;
    }
    let mut changes = shared.records.subscribe();
    let mut backoff = BACKOFF;
    let mut is_failing = false;
    let mut random = fastrand::Rng::new();
    loop {
        if let Err(error) = resync(shared).await {
            if !is_failing {
                tracing::warn!("cannot bring the Node's volumesInUse up to date: {error}");
            }
            is_failing = true;
            sleep(jitter(backoff.next_delay(), &mut random)).await;
            continue;
        }
        is_failing = false;
        backoff.reset();

        // The sender lives as long as `shared`.
        let due_at = Instant::now() + jitter(RESYNC_PERIOD, &mut random);
        while !shared.records.any(|pod| !pod.no_longer_in_use.is_empty()) {
            if wanted(shared).is_empty() {
                let _ = changes.changed().await;
            } else if timeout_at(due_at, changes.changed()).await.is_err() {
                break;
            }
        }
    }
}

async fn resync(shared: &Shared) -> Result<(), Error> {
    let mut leaving = Vec::new();
    shared.records.for_each(|pod| {
        if !pod.no_longer_in_use.is_empty() {
            leaving.push((pod.uid.clone(), pod.no_longer_in_use.clone()));
        }
    });
    if leaving.is_empty() && wanted(shared).is_empty() {
        return Ok(());
    }

    let unwanted = leaving.iter().flat_map(|(_, names)| names.clone());
    let mut unwanted: Names = unwanted.collect();
    // The volume manager still has a volume whose other pod's record is damaged or lost.
    let wanted = wanted(shared);
    let held = unwanted
        .iter()
        .filter(|name| is_held(shared, name) && !wanted.contains(*name));
    let held: Names = held.cloned().collect();
    unwanted.retain(|name| !held.contains(name));

    write(shared, &unwanted).await?;
    for (uid, mut names) in leaving {
        names.retain(|name| unwanted.contains(name));
        let forget = |pod: &mut Record| pod.no_longer_in_use.retain(|name| !names.contains(name));
        shared.records.edit(&uid, forget).await?;
    }
    match held.first() {
        Some(name) => Err(Error::retryable(format!(
            "{name} stays while it is mounted"
        ))),
        None => Ok(()),
    }
}

fn wanted(shared: &Shared) -> Names {
    let mut names = Names::new();
    shared
        .records
        .for_each(|pod| names.extend(pod.in_use().cloned()));
    names
}

/// Adds all that is wanted, and removes those of `unwanted` that no other pod has.
async fn write(shared: &Shared, unwanted: &Names) -> Result<(), Error> {
    let _turn = shared.lock(Subject::VolumesInUse).await;
    let cluster = shared.cluster()?;
    let path = format!("{NODES}/{}", cluster.node_name);
    for _ in 0..MAX_CONFLICTS {
        let node = cluster.requests.send(Method::GET, &path, None).await;
        let Some(node) = node.map_err(Error::retryable)? else {
            return Err(Error::retryable("the Node does not exist"));
        };

        let listed = items(&node["status"]["volumesInUse"]).iter();
        let listed: Names = listed.map(|name| text(name).to_owned()).collect();
        let mut names = listed.clone();
        names.retain(|name| !unwanted.contains(name));
        names.extend(wanted(shared));
        let is_managed = !node["metadata"]["annotations"][MANAGED_ANNOTATION].is_null();
        if names == listed && is_managed {
            return Ok(());
        }

        // With the version, this cannot undo another's change, even if it arrives late.
        let patch = json!({
            "metadata": {
                "resourceVersion": node["metadata"]["resourceVersion"],
                "annotations": {MANAGED_ANNOTATION: "true"},
            },
            "status": {"volumesInUse": names},
        });
        let uri = format!("{path}/status?fieldManager=nodeplug-volumes");
        match cluster
            .requests
            .send(Method::PATCH, &uri, Some(&patch))
            .await
        {
            Ok(Some(_)) => return Ok(()),
            Ok(None) | Err(ApiError::Conflict) => {}
            Err(error) => return Err(Error::retryable(error)),
        }
    }
    Err(Error::retryable("the Node keeps changing"))
}

/// Whether the volume manager has this volume for pods, or has it mounted under a name.
pub(super) fn is_held(shared: &Shared, unique_name: &str) -> bool {
    shared.parts.volumes.list().iter().any(|volume| {
        let handle = volume.handle().unwrap_or_default();
        let is_in_use = volume.is_for_pods() || !volume.mounts().is_empty();
        is_in_use && paths::csi_unique_name(volume.driver(), handle) == unique_name
    })
}
