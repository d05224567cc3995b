//! Reads the volumes of one node's pods, using only the permissions that the node itself has.

use std::collections::{HashMap, HashSet};

use futures_util::future::try_join_all;
use nodeplug_kube::api::{Client, Error, paths};
use nodeplug_kube::objects::{PersistentVolume, PersistentVolumeClaim, Pod};

use super::pod_volume::{ClaimName, PodVolume, Reference, Volume};
use super::volume::VolumeUse;
use super::{Progress, list_each, live_pods_path};

/// Reads the volumes that the pods on `node` use. Unbound PersistentVolumeClaims are skipped.
///
/// Dropping the future cancels its requests.
///
/// # Errors
///
/// Returns an error if the API server is unreachable, rejects a request, or times out.
pub async fn list_volume_uses_on_node(
    client: &Client,
    node: &str,
    progress: Progress<'_>,
) -> Result<Vec<VolumeUse>, Error> {
    let mut volumes = Vec::new();
    let keep = |pod: Pod| volumes.extend(PodVolume::all_in_pod(&pod));
    let pods_path = live_pods_path(&format!("spec.nodeName={node}"));
    list_each(client, &pods_path, progress, keep).await?;
    resolve_claims(client, volumes).await
}

/// Like [`list_volume_uses_on_node`], for pods that have already been listed.
pub(crate) async fn read_volume_uses_of(
    client: &Client,
    pods: &[Pod],
) -> Result<Vec<VolumeUse>, Error> {
    let live = pods
        .iter()
        .filter(|pod| pod.is_scheduled() && !pod.has_terminated());
    resolve_claims(client, live.flat_map(PodVolume::all_in_pod).collect()).await
}

async fn resolve_claims(client: &Client, volumes: Vec<PodVolume>) -> Result<Vec<VolumeUse>, Error> {
    // A node is authorized to get the PersistentVolumeClaims and PersistentVolumes of its pods by
    // name, but not to list them.
    let claims = volumes.iter().filter_map(|volume| match &volume.reference {
        Reference::Claim(claim) => Some(claim.clone()),
        Reference::Inline(_) => None,
    });
    let claims: HashSet<ClaimName> = claims.collect();
    let bound_volumes =
        try_join_all(claims.iter().map(|claim| get_bound_volume(client, claim))).await?;
    let by_claim: HashMap<_, _> = claims.iter().zip(bound_volumes).collect();

    let uses = volumes.into_iter().filter_map(|pod_volume| {
        let volume = match &pod_volume.reference {
            Reference::Inline(volume) => volume.clone(),
            Reference::Claim(claim) => by_claim.get(claim)?.clone()?,
        };
        Some(pod_volume.into_use(volume))
    });
    Ok(uses.collect())
}

async fn get_bound_volume(client: &Client, name: &ClaimName) -> Result<Option<Volume>, Error> {
    let claims_path = paths::in_namespace(&name.namespace, "persistentvolumeclaims");
    let claim = client.get_named::<PersistentVolumeClaim>(&claims_path, &name.name);
    let Some(claim) = claim.await? else {
        return Ok(None);
    };
    // An unbound claim has an empty volume name. For an empty name, `get_named` returns `None`
    // without sending a request.
    let volume =
        client.get_named::<PersistentVolume>(paths::PERSISTENT_VOLUMES, &claim.spec.volume_name);
    Ok(volume
        .await?
        .as_ref()
        .and_then(Volume::from_persistent_volume))
}
