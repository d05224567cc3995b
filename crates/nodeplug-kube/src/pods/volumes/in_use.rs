//! The Node's `volumesInUse`, which keeps the controller from detaching a mounted disk while the
//! Node is Ready.
//!
//! The pods' records say what belongs there, and what has to go. Any other entry is left alone,
//! since the agent may have volumes of its own.

use std::collections::{BTreeMap, BTreeSet};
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
use crate::pods::record::Record;
use crate::pods::shared::Shared;

/// Without this, the controller attaches nothing to a node.
const MANAGED_ANNOTATION: &str = "volumes.kubernetes.io/controller-managed-attach-detach";
/// Holds a `resourceVersion`. It is written only so that the Node changes: see [`InUseState`].
const FENCE_ANNOTATION: &str = "nodeplug/volumes-in-use-fence";
/// How often to start again because somebody else has written the Node.
const MAX_CONFLICTS: usize = 8;
/// How soon an entry is put back that somebody has removed.
const RESYNC_PERIOD: Duration = Duration::from_secs(60);
const BACKOFF: Backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(30));

type Names = BTreeSet<String>;

/// What is known of our earlier patches.
#[derive(Debug, Default)]
pub(in crate::pods) struct InUseState {
    /// Whether none of them can still be applied. That is not known at the start.
    ///
    /// A patch that got no answer may land at any later time, for as long as the Node keeps the
    /// `resourceVersion` that the patch names. A list that looks right may then still be undone. So
    /// until this is true, the Node is changed even if its list is right.
    is_settled: bool,
    /// When the last successful write started, and the names that it put in the list.
    last_write: Option<(Instant, Names)>,
}

/// The name is in a record already.
pub(super) async fn add(shared: &Shared, name: &str) -> Result<(), Error> {
    let asked_at = Instant::now();
    let mut state = shared.in_use.lock().await;
    // The volumes that queue up behind one write share the next.
    if let Some((started, names)) = &state.last_write
        && *started > asked_at
        && names.contains(name)
    {
        return Ok(());
    }
    let result = write(shared, &mut state, &Names::new()).await;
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

    write(shared, &mut *shared.in_use.lock().await, &unwanted).await?;
    for (uid, mut names) in leaving {
        names.retain(|name| unwanted.contains(name));
        let forget = |pod: &mut Record| pod.no_longer_in_use.retain(|name| !names.contains(name));
        shared.records.edit_for_teardown(&uid, forget).await;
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
async fn write(shared: &Shared, state: &mut InUseState, unwanted: &Names) -> Result<(), Error> {
    let started = Instant::now();
    for _ in 0..MAX_CONFLICTS {
        if let Some(added) = try_write(shared, state, unwanted).await? {
            state.last_write = Some((started, added));
            return Ok(());
        }
    }
    Err(Error::retryable("the Node keeps changing"))
}

/// Returns the wanted names that are now in the list, or `None` after a conflict.
async fn try_write(
    shared: &Shared,
    state: &mut InUseState,
    unwanted: &Names,
) -> Result<Option<Names>, Error> {
    let cluster = shared.cluster()?;
    let node = cluster.node_after(Instant::now()).await?;
    let (listed, wanted) = (&node.status.volumes_in_use, wanted(shared));
    let names = &(listed - unwanted) | &wanted;

    // With the version, a patch cannot undo a later change, even if it arrives late.
    let version = &node.metadata.resource_version;
    let mut annotations = BTreeMap::from([(MANAGED_ANNOTATION, "true")]);
    if names == *listed && node.metadata.annotations.contains_key(MANAGED_ANNOTATION) {
        if state.is_settled {
            return Ok(Some(wanted));
        }
        // The API server keeps the version if a patch changes nothing.
        annotations.insert(FENCE_ANNOTATION, version);
    }
    let patch = json!({
        "metadata": {"resourceVersion": version, "annotations": annotations},
        "status": {"volumesInUse": names},
    });

    let uri = format!(
        "{NODES}/{}/status?fieldManager=nodeplug-volumes",
        cluster.node_name
    );
    // This is set first, since the future may be dropped during the request.
    state.is_settled = false;
    let written = match cluster
        .requests
        .send(Method::PATCH, &uri, Some(&patch))
        .await
    {
        Ok(Some(_)) => Some(wanted),
        Ok(None) | Err(ApiError::Conflict) => None,
        Err(error) => return Err(Error::retryable(error)),
    };
    // Either way the Node has left `version` behind, and no earlier patch names a newer one.
    state.is_settled = true;
    Ok(written)
}

/// Whether the volume manager has this volume for pods, or has it mounted under a name.
pub(super) fn is_held(shared: &Shared, unique_name: &str) -> bool {
    shared.parts.volumes.list().iter().any(|volume| {
        let handle = volume.handle().unwrap_or_default();
        let is_in_use = volume.is_for_pods() || !volume.mounts().is_empty();
        is_in_use && paths::csi_unique_name(volume.driver(), handle) == unique_name
    })
}
