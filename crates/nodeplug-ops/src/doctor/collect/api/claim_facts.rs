//! Reads one PersistentVolumeClaim, with the objects that its current stage depends on.

use nodeplug_kube::api::paths;

use super::node_objects::read_node;
use super::reader::{Reader, encode};
use super::{controller_facts, lists, read_events};
use crate::doctor::facts::objects::{Claim, PersistentVolume, VolumeSnapshot};
use crate::doctor::facts::{
    ClaimFacts, ClaimSource, InstalledPlugins, NO_PROVISIONER, ReadResult, Sidecar, driver_of,
};

pub(super) async fn read(
    reader: &Reader<'_>,
    installed: &InstalledPlugins,
    namespace: &str,
    name: &str,
) -> ClaimFacts {
    let mut facts = ClaimFacts::absent(namespace, name);
    facts.claim = read_claim(reader, namespace, name).await;
    // Nothing records when a change of class was requested, so give the resizer a moment to see it.
    if facts
        .known_claim()
        .is_some_and(|it| it.is_being_modified() && it.status.modify_volume_status.is_none())
    {
        tokio::time::sleep(super::CONTROLLER_REACTION_TIME).await;
        facts.claim = read_claim(reader, namespace, name).await;
    }
    let Some(claim) = facts.known_claim().cloned() else {
        return facts;
    };

    (facts.volume, facts.events) = tokio::join!(
        read_volume(reader, &claim.spec.volume_name),
        read_events(reader, &claim.metadata)
    );
    if claim.metadata.is_being_deleted() || claim.is_being_resized() {
        add_users(reader, &mut facts).await;
    }
    if claim.metadata.is_being_deleted()
        && claim
            .metadata
            .finalizers
            .iter()
            .any(|it| it.starts_with("snapshot."))
    {
        let keep = |it: VolumeSnapshot| {
            let is_ready = it.status.as_ref().is_some_and(|status| status.ready_to_use);
            (it.spec.source.persistent_volume_claim_name == name && !is_ready).then_some(it)
        };
        // These only add evidence, so a failure is ignored.
        facts.unready_snapshots = reader
            .list_filtered("the VolumeSnapshots", &snapshots_path(namespace), keep)
            .await
            .unwrap_or_default();
    }
    if claim.spec.volume_name.is_empty() {
        add_provisioning_facts(reader, installed, &claim, &mut facts).await;
    } else if (claim.is_being_resized() || claim.is_being_modified())
        && let Some(driver) = facts.known_volume().and_then(driver_of)
    {
        facts.controller =
            controller_facts::read(reader, installed, driver, Sidecar::Resizer).await;
    }
    facts
}

/// Adds the pods that refer to the claim.
pub(super) async fn add_users(reader: &Reader<'_>, facts: &mut ClaimFacts) {
    facts.users = lists::claim_users(reader, &facts.namespace)
        .await
        .map(|users| {
            let users = users
                .iter()
                .filter(|user| user.claims.contains(&facts.name));
            users.cloned().collect()
        });
}

pub(super) async fn read_claim(
    reader: &Reader<'_>,
    namespace: &str,
    name: &str,
) -> ReadResult<Option<Claim>> {
    let path = paths::object(
        &paths::in_namespace(namespace, "persistentvolumeclaims"),
        name,
    );
    reader.get(&format!("the claim {name}"), &path).await
}

pub(super) async fn read_volume(
    reader: &Reader<'_>,
    name: &str,
) -> ReadResult<Option<PersistentVolume>> {
    if name.is_empty() {
        return Ok(None);
    }
    let path = paths::object(paths::PERSISTENT_VOLUMES, name);
    reader
        .get(&format!("the PersistentVolume {name}"), &path)
        .await
}

async fn add_provisioning_facts(
    reader: &Reader<'_>,
    installed: &InstalledPlugins,
    claim: &Claim,
    facts: &mut ClaimFacts,
) {
    (facts.classes, facts.source) =
        tokio::join!(lists::storage_classes(reader), read_source(reader, claim));
    if let Some(node) = claim.selected_node() {
        facts.selected_node = read_node(reader, node).await;
    }

    let provisioner = facts.provisioner().filter(|name| *name != NO_PROVISIONER);
    let controller = async {
        let driver = provisioner?;
        Some(controller_facts::read(reader, installed, driver, Sidecar::Provisioner).await)
    };
    // Even a claim with a provisioner may have been meant for an existing volume.
    let (controller, unbound_volumes) = tokio::join!(controller, lists::unbound_volumes(reader));
    facts.unbound_volumes = unbound_volumes;
    if let Some(controller) = controller {
        facts.controller = controller;
    }
}

async fn read_source(reader: &Reader<'_>, claim: &Claim) -> Option<ClaimSource> {
    let source = claim.spec.data_source_ref.as_ref()?;
    let namespace = source
        .namespace
        .as_ref()
        .unwrap_or(&claim.metadata.namespace);
    match source.kind.as_str() {
        "VolumeSnapshot" => {
            let collection = snapshots_path(namespace);
            let what = format!("the VolumeSnapshot {}", source.name);
            Some(ClaimSource::Snapshot(Box::new(
                reader
                    .get(&what, &paths::object(&collection, &source.name))
                    .await,
            )))
        }
        "PersistentVolumeClaim" => Some(ClaimSource::Claim(Box::new(
            read_claim(reader, namespace, &source.name).await,
        ))),
        _ => None,
    }
}

fn snapshots_path(namespace: &str) -> String {
    format!(
        "/apis/snapshot.storage.k8s.io/v1/namespaces/{}/volumesnapshots",
        encode(namespace)
    )
}
