//! Reads one pod, with the PersistentVolumeClaims, PersistentVolumes and ResourceClaims that it
//! references.

use futures_util::future::join_all;
use nodeplug_kube::api::paths;

use super::reader::{Reader, encode};
use super::{dra_api_path, read_events};
use crate::doctor::facts::objects::{Pod, ResourceClaim, Volume};
use crate::doctor::facts::{
    ClaimFacts, CsiVolume, DraClaim, InstalledPlugins, NodeFacts, PodFacts, ReadResult, VolumeFacts,
};

/// Reads the facts that do not depend on the pod's node. [`add_node_dependent_facts`] reads the
/// rest.
pub(super) async fn read(reader: &Reader<'_>, installed: &InstalledPlugins, pod: Pod) -> PodFacts {
    let volumes = pod
        .spec
        .volumes
        .iter()
        .map(|volume| read_volume(reader, &pod, volume));
    let claims = pod.spec.resource_claims.iter().map(|claim| {
        let mut statuses = pod.status.resource_claim_statuses.iter();
        let from_template = statuses.find(|status| status.name == claim.name);
        let name = claim
            .resource_claim_name
            .as_ref()
            .or_else(|| from_template?.resource_claim_name.as_ref());
        read_dra_claim(reader, installed, &pod, claim.name.clone(), name.cloned())
    });

    let (events, volumes, claims) = tokio::join!(
        read_events(reader, &pod.metadata),
        join_all(volumes),
        join_all(claims)
    );
    PodFacts {
        volumes: volumes.into_iter().flatten().collect(),
        pod,
        events,
        claims,
    }
}

/// Determines the backend of each volume on `node`. If the kubelet is still setting up the pod,
/// also reads each volume's VolumeAttachment.
pub(super) async fn add_node_dependent_facts(
    facts: &mut PodFacts,
    reader: &Reader<'_>,
    installed: &InstalledPlugins,
    node: &NodeFacts,
) {
    for volume in &mut facts.volumes {
        volume.resolve_backend(
            &facts.pod.metadata.namespace,
            &installed.controller,
            node.known_csinode(),
        );
    }
    if facts.pod.is_being_prepared() {
        let volumes = facts.volumes.iter_mut();
        join_all(volumes.map(|volume| read_attachment(reader, volume, &node.name))).await;
    }
}

/// Returns `None` for a volume that never needs a plugin, such as a ConfigMap.
async fn read_volume(reader: &Reader<'_>, pod: &Pod, volume: &Volume) -> Option<VolumeFacts> {
    let mut facts = VolumeFacts::new(volume)?;
    if let Some(claim) = volume.claim_name(&pod.metadata.name) {
        facts.claim = Some(read_claim(reader, &pod.metadata.namespace, claim).await);
    }
    Some(facts)
}

async fn read_claim(reader: &Reader<'_>, namespace: &str, name: String) -> ClaimFacts {
    let claims = paths::in_namespace(namespace, "persistentvolumeclaims");
    let path = paths::object(&claims, &name);
    let mut facts = ClaimFacts {
        claim: reader.get(&format!("the claim {name}"), &path).await,
        name,
        volume: Ok(None),
        events: Ok(Vec::new()),
        classes: Ok(Vec::new()),
    };
    let Ok(Some(claim)) = &facts.claim else {
        return facts;
    };

    let volume_name = &claim.spec.volume_name;
    if !volume_name.is_empty() {
        let path = paths::object(paths::PERSISTENT_VOLUMES, volume_name);
        facts.volume = reader
            .get(&format!("the PersistentVolume {volume_name}"), &path)
            .await;
    }
    if claim.status.phase != "Bound" {
        (facts.events, facts.classes) = tokio::join!(
            read_events(reader, &claim.metadata),
            reader.list("the StorageClasses", paths::STORAGE_CLASSES),
        );
    }
    facts
}

async fn read_attachment(reader: &Reader<'_>, volume: &mut VolumeFacts, node: &str) {
    let Some(CsiVolume {
        driver,
        handle: Some(handle),
        ..
    }) = volume.csi()
    else {
        return;
    };
    // No field selector can find a VolumeAttachment, so compute its name.
    let name = nodeplug_kube::pods::attachment_name(handle, driver, node);
    let path = format!("/apis/storage.k8s.io/v1/volumeattachments/{name}");
    volume.attachment = reader.get("the VolumeAttachments", &path).await;
}

async fn read_dra_claim(
    reader: &Reader<'_>,
    installed: &InstalledPlugins,
    pod: &Pod,
    reference: String,
    name: Option<String>,
) -> DraClaim {
    let api = dra_api_path(installed);
    let mut claim: ReadResult<Option<ResourceClaim>> = Ok(None);
    if let Some(name) = &name {
        let path = format!(
            "{api}/namespaces/{}/resourceclaims/{}",
            encode(&pod.metadata.namespace),
            encode(name)
        );
        claim = reader
            .get(&format!("the ResourceClaim {name}"), &path)
            .await;
    }

    let mut classes = Ok(Vec::new());
    if matches!(&claim, Ok(Some(claim)) if claim.allocated_drivers().is_none()) {
        classes = reader
            .list("the DeviceClasses", &format!("{api}/deviceclasses"))
            .await;
    }
    DraClaim {
        name_in_pod: reference,
        name,
        claim,
        classes,
    }
}
