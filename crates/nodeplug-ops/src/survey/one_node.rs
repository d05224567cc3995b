//! Reads the volumes of one node's pods, using only the permissions that the node itself has.

use futures_util::future::try_join_all;
use nodeplug_kube::api::{Client, Error, paths};
use nodeplug_kube::objects::{PersistentVolume, PersistentVolumeClaim, Pod};

use super::pod_volume::{ClaimName, PodVolume, Reference, Volume};
use super::volume::VolumeUse;
use super::{Progress, for_each, live_pods};

/// Reads the volumes that the pods on `node` use. Unbound claims are skipped.
///
/// Dropping the future cancels its requests.
///
/// # Errors
///
/// Returns an error if the API server is unreachable, rejects a request, or times out.
pub async fn uses_on(
    client: &Client,
    node: &str,
    progress: Progress<'_>,
) -> Result<Vec<VolumeUse>, Error> {
    let mut volumes = Vec::new();
    let keep = |pod: Pod| volumes.extend(PodVolume::all_of(&pod));
    let pods = live_pods(&format!("spec.nodeName={node}"));
    for_each(client, &pods, progress, keep).await?;

    // A node may get the claims and PersistentVolumes of its pods one by one, but may not list
    // them.
    let lookups = volumes.into_iter().map(|volume| resolve(client, volume));
    let uses = try_join_all(lookups).await?;
    Ok(uses.into_iter().flatten().collect())
}

async fn resolve(client: &Client, pod_volume: PodVolume) -> Result<Option<VolumeUse>, Error> {
    let volume = match &pod_volume.reference {
        Reference::Inline(volume) => Some(volume.clone()),
        Reference::Claim(claim) => bound_volume(client, claim).await?,
    };
    Ok(volume.map(|volume| pod_volume.into_use(volume)))
}

async fn bound_volume(client: &Client, name: &ClaimName) -> Result<Option<Volume>, Error> {
    let claims = paths::in_namespace(&name.namespace, "persistentvolumeclaims");
    let claim = client.get_named::<PersistentVolumeClaim>(&claims, &name.name);
    let Some(claim) = claim.await? else {
        return Ok(None);
    };
    // An unbound claim has an empty volume name, for which no request is sent.
    let volume =
        client.get_named::<PersistentVolume>(paths::PERSISTENT_VOLUMES, &claim.spec.volume_name);
    Ok(volume.await?.as_ref().and_then(Volume::of))
}
