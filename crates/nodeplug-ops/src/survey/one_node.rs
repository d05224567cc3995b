//! Reads the volumes of one node's pods, using only the permissions that the node itself has.

use futures_util::future::try_join_all;
use k8s_openapi::api::core::v1 as core;
use kube::{Api, Client};
use serde::Deserialize;
use serde_json::json;

use super::objects::{ClaimName, PersistentVolume, Pod, PodVolume, Reference, Volume};
use super::pages::{List, Progress};
use super::volume::VolumeUse;
use crate::cluster::{self, Error};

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
    List::pods_on(node)
        .for_each(client, progress, |pod: Pod| volumes.extend(pod.volumes()))
        .await?;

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
    let claims = Api::<core::PersistentVolumeClaim>::namespaced(client.clone(), &name.namespace);
    let Some(claim) = cluster::request("read a claim", claims.get_opt(&name.name)).await? else {
        return Ok(None);
    };
    let Some(volume_name) = claim.spec.unwrap_or_default().volume_name else {
        return Ok(None);
    };

    let Some(object) = cluster::get::<core::PersistentVolume>(client, &volume_name).await? else {
        return Ok(None);
    };
    let Ok(object) = PersistentVolume::deserialize(json!(object)) else {
        return Ok(None);
    };
    Ok(object.volume())
}
