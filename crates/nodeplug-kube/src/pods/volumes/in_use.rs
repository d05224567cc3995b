//! Maintains the Node's `volumesInUse`. While the Node is Ready, that list prevents the
//! attach/detach controller from detaching a mounted disk.
//!
//! The pod records determine which entries to add and which to remove. All other entries are left
//! alone, since the node agent that uses this crate may have volumes of its own.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::time::Duration;

use http::Method;
use nodeplug_util::backoff::{Backoff, jitter};
use serde_json::json;
use tokio::time::{Instant, sleep, timeout_at};

use super::paths;
use crate::api::ErrorKind as ApiErrorKind;
use crate::api::paths::NODES;
use crate::pods::error::{Error, ErrorKind};
use crate::pods::record::Record;
use crate::pods::shared::Shared;

/// The controller attaches volumes only to a Node that has this annotation.
const MANAGED_ANNOTATION: &str = "volumes.kubernetes.io/controller-managed-attach-detach";
/// An annotation that stores a `resourceVersion`. It is written only to force a change to the Node.
/// See [`InUseState`].
const FENCE_ANNOTATION: &str = "nodeplug/volumes-in-use-fence";
/// The maximum number of attempts when other writers keep changing the Node.
const MAX_UPDATE_ATTEMPTS: usize = 8;
/// How often to check the list, in order to restore entries that another writer has removed.
const RESYNC_PERIOD: Duration = Duration::from_secs(60);
const BACKOFF: Backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(30));

type VolumeNames = BTreeSet<String>;

/// What is known about this node's earlier patches to `volumesInUse`.
#[derive(Debug, Default)]
pub(in crate::pods) struct InUseState {
    /// Whether it is certain that no earlier patch can still be applied. This is false at startup.
    ///
    /// A patch that got no response may be applied at any later time, as long as the Node still has
    /// the `resourceVersion` that the patch specifies. Such a patch could overwrite a list that
    /// currently looks correct. So while this is false, the Node is patched even if its list is
    /// correct. The new patch changes the `resourceVersion`, which makes the API server reject the
    /// earlier patch.
    no_patch_in_flight: bool,
    /// The start time of the last successful write, and the names that it put in the list.
    last_write: Option<(Instant, VolumeNames)>,
}

/// Adds a volume to the Node's `volumesInUse`. The name must already be in a pod record.
pub(super) async fn add(shared: &Shared, name: &str) -> Result<(), Error> {
    let requested_at = Instant::now();
    let mut state = shared.in_use.lock().await;
    // Each write adds the names from all pod records. So a write that started while this call
    // waited for the lock may already have added this name.
    if let Some((started, names)) = &state.last_write
        && *started > requested_at
        && names.contains(name)
    {
        return Ok(());
    }
    let result = update_node(shared, &mut state, &VolumeNames::new()).await;
    result.map_err(|error| error.context(format!("cannot add {name} to the Node's volumesInUse")))
}

/// Keeps `volumesInUse` in sync with the pod records. It removes volumes that are no longer in use,
/// and restores entries that another writer has removed.
pub(super) async fn keep_in_sync(shared: &Shared) -> Infallible {
    if shared.cluster().is_err() {
        return std::future::pending().await;
    }
    let mut changes = shared.records.subscribe();
    let mut backoff = BACKOFF;
    let mut is_failing = false;
    let mut rng = fastrand::Rng::new();
    loop {
        if let Err(error) = resync(shared).await {
            if !is_failing {
                tracing::warn!("cannot update the Node's volumesInUse: {error}");
            }
            is_failing = true;
            sleep(jitter(backoff.next_delay(), &mut rng)).await;
            continue;
        }
        is_failing = false;
        backoff.reset();

        // Wait until a name has to be removed or, if any volume is in use, until the next resync is
        // due. `changed` cannot fail, because the sender lives as long as `shared`.
        let due_at = Instant::now() + jitter(RESYNC_PERIOD, &mut rng);
        while !shared
            .records
            .any(|record| !record.no_longer_in_use.is_empty())
        {
            if desired_names(shared).is_empty() {
                let _ = changes.changed().await;
            } else if timeout_at(due_at, changes.changed()).await.is_err() {
                break;
            }
        }
    }
}

async fn resync(shared: &Shared) -> Result<(), Error> {
    let mut removals = Vec::new();
    shared.records.for_each(|record| {
        if !record.no_longer_in_use.is_empty() {
            removals.push((record.uid.clone(), record.no_longer_in_use.clone()));
        }
    });
    if removals.is_empty() && desired_names(shared).is_empty() {
        return Ok(());
    }

    let to_remove = removals.iter().flat_map(|(_, names)| names.clone());
    let mut to_remove: VolumeNames = to_remove.collect();
    // Another pod whose record is damaged or missing may still use the volume. In that case the
    // volume manager still tracks the volume, and its name must stay in the list.
    let desired = desired_names(shared);
    let still_in_use = to_remove
        .iter()
        .filter(|name| is_used_by_volume_manager(shared, name) && !desired.contains(*name));
    let still_in_use: VolumeNames = still_in_use.cloned().collect();
    to_remove.retain(|name| !still_in_use.contains(name));

    update_node(shared, &mut *shared.in_use.lock().await, &to_remove).await?;
    for (uid, mut names) in removals {
        names.retain(|name| to_remove.contains(name));
        let forget =
            |record: &mut Record| record.no_longer_in_use.retain(|name| !names.contains(name));
        shared.records.edit_for_teardown(&uid, forget).await;
    }
    match still_in_use.first() {
        Some(name) => Err(Error::node(format!(
            "{name} cannot be removed while it is still mounted"
        ))),
        None => Ok(()),
    }
}

/// Returns the names that the pod records list as in use.
fn desired_names(shared: &Shared) -> VolumeNames {
    let mut names = VolumeNames::new();
    shared
        .records
        .for_each(|record| names.extend(record.volumes_in_use().cloned()));
    names
}

/// Updates the Node's `volumesInUse`. Adds all names that the pod records list as in use, and
/// removes the names in `to_remove` unless another pod uses them.
async fn update_node(
    shared: &Shared,
    state: &mut InUseState,
    to_remove: &VolumeNames,
) -> Result<(), Error> {
    let started = Instant::now();
    for _ in 0..MAX_UPDATE_ATTEMPTS {
        if let Some(added) = try_update_node(shared, state, to_remove).await? {
            state.last_write = Some((started, added));
            return Ok(());
        }
    }
    Err(Error::new(ErrorKind::ApiServer, "the Node keeps changing"))
}

/// Tries once to update `volumesInUse`. Returns the desired names, which are now in the list, or
/// `None` after a conflict.
async fn try_update_node(
    shared: &Shared,
    state: &mut InUseState,
    to_remove: &VolumeNames,
) -> Result<Option<VolumeNames>, Error> {
    let cluster = shared.cluster()?;
    let node = cluster.read_node_after(Instant::now()).await?;
    let (listed, desired) = (&node.status.volumes_in_use, desired_names(shared));
    let names = &(listed - to_remove) | &desired;

    // The patch specifies the `resourceVersion`, so even a delayed patch cannot overwrite a later
    // change.
    let version = &node.metadata.resource_version;
    let mut annotations = BTreeMap::from([(MANAGED_ANNOTATION, "true")]);
    if names == *listed && node.metadata.annotations.contains_key(MANAGED_ANNOTATION) {
        if state.no_patch_in_flight {
            return Ok(Some(desired));
        }
        // The API server does not bump the version for a no-op patch, so force a change.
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
    // Clear the flag first, since the future may be dropped during the request.
    state.no_patch_in_flight = false;
    let written = match cluster.client.send(Method::PATCH, &uri, Some(&patch)).await {
        Ok(Some(_)) => Some(desired),
        Ok(None) => None,
        Err(error) if error.kind() == ApiErrorKind::Conflict => None,
        Err(error) => return Err(Error::from_api(error)),
    };
    // Whether the patch succeeded or conflicted, the Node's `resourceVersion` is now newer than
    // `version`. No earlier patch specifies a version newer than that, so none can still be
    // applied.
    state.no_patch_in_flight = true;
    Ok(written)
}

/// Returns whether the volume manager still uses this volume. A pod's volume counts as used for as
/// long as the manager lists it. Any other volume counts as used only while it is mounted.
pub(super) fn is_used_by_volume_manager(shared: &Shared, unique_name: &str) -> bool {
    shared.parts.volumes.list().iter().any(|volume| {
        let handle = volume.handle().unwrap_or_default();
        let is_in_use = volume.is_for_pods() || !volume.mounts().is_empty();
        is_in_use && paths::csi_unique_name(volume.driver(), handle) == unique_name
    })
}
