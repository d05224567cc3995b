//! Reads one pod, with the objects that its current stage depends on.

use std::sync::Arc;

use futures_util::future::join_all;
use nodeplug_kube::api::paths;

use super::node_facts::read_log;
use super::reader::{Reader, encode};
use super::{attachment_facts, claim_facts, dra_api_path, label_selector, lists, read_events};
use crate::doctor::facts::objects::{Node, OwnerKind, Pod, PodOwner, ResourceClaim, Volume};
use crate::doctor::facts::{
    DraClaim, InstalledPlugins, NodeFacts, PodFacts, UnreadFact, VolumeFacts, is_failing,
};
use crate::doctor::rules::pod::candidate;

/// The maximum number of nodes that are compared to find the best match for an unscheduled pod.
const MAX_CANDIDATE_NODES: usize = 1000;

/// Reads the facts that do not depend on the pod's node. [`add_node_dependent_facts`] reads the
/// rest.
pub(super) async fn read(reader: &Reader<'_>, installed: &InstalledPlugins, pod: Pod) -> PodFacts {
    let volumes = pod
        .spec
        .volumes
        .iter()
        .map(|volume| Box::pin(read_volume(reader, installed, &pod, volume)));
    let claims = pod.spec.resource_claims.iter().map(|claim| {
        let mut statuses = pod.status.resource_claim_statuses.iter();
        let from_template = statuses.find(|status| status.name == claim.name);
        let name = claim
            .resource_claim_name
            .as_ref()
            .or_else(|| from_template?.resource_claim_name.as_ref());
        (claim.name.clone(), name.cloned())
    });
    let for_extended_resources = pod.status.extended_resource_claim_status.iter();
    let claims = claims
        .chain(for_extended_resources.map(|it| {
            (
                "for extended resources".to_owned(),
                Some(it.resource_claim_name.clone()),
            )
        }))
        .map(|(name_in_pod, name)| read_dra_claim(reader, installed, &pod, name_in_pod, name));
    let logs = pod.spec.all_containers().filter_map(|container| {
        let status = pod.container_status(&container.name)?;
        let has_crashed =
            is_failing(&pod, status, reader.now()) && status.last_termination().is_some();
        let log = async {
            Some((
                container.name.clone(),
                read_log(reader, &pod, &container.name, true).await.ok()?,
            ))
        };
        (has_crashed && !container.volume_mounts.is_empty()).then_some(log)
    });

    let (events, volumes, claims, logs) = tokio::join!(
        read_events(reader, &pod.metadata),
        join_all(volumes),
        join_all(claims),
        join_all(logs)
    );
    let mut facts = PodFacts {
        volumes: volumes.into_iter().flatten().collect(),
        events,
        claims,
        logs: logs.into_iter().flatten().collect(),
        ..PodFacts::new(pod)
    };
    add_device_classes(reader, installed, &mut facts).await;
    facts
}

/// Returns the pod's node, or else the node that best matches the pod. The name is empty if no node
/// matches.
pub(super) async fn choose_node(
    reader: &Reader<'_>,
    installed: &InstalledPlugins,
    pod: &PodFacts,
    unread: &mut Vec<UnreadFact>,
) -> String {
    if let Some(node) = pod.pod.node() {
        return node.to_owned();
    }
    let path = format!(
        "{}?labelSelector={}",
        paths::NODES,
        label_selector(&pod.pod.spec.node_selector)
    );
    let keep = |mut node: Node| {
        node.metadata.annotations.clear();
        Some(node)
    };
    let read = async {
        reader
            .list_first(MAX_CANDIDATE_NODES, "the Nodes", &path, keep)
            .await
            .map(Arc::new)
    };
    let nodes = reader.once(&path, read).await.unwrap_or_else(|failure| {
        unread.push(UnreadFact::required(failure.what, failure.reason));
        Arc::default()
    });
    if nodes.len() >= MAX_CANDIDATE_NODES {
        let reason = format!(
            "only the first {MAX_CANDIDATE_NODES} nodes were compared; --cluster examines all of them"
        );
        unread.push(UnreadFact::optional("the other nodes", reason));
    }
    candidate::best_match(pod, installed, &nodes)
        .map_or("", Node::name)
        .to_owned()
}

/// Determines the backend of each volume on `node`, and reads what keeps the pod from being
/// scheduled or its volumes from being attached. These reads come last, because their lists may be
/// so long that they use up the deadline.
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
        let has_multi_attach_event = facts
            .events
            .iter()
            .flatten()
            .any(|it| it.message.contains("Multi-Attach"));
        let attachments = facts.volumes.iter_mut().map(|volume| {
            Box::pin(attachment_facts::add(
                reader,
                installed,
                volume,
                &node.name,
                has_multi_attach_event,
            ))
        });
        join_all(attachments).await;
    } else if !facts.pod.is_scheduled() && facts.volumes.iter().any(limits_nodes) {
        facts.nodes = lists::nodes(reader).await;
    }

    let is_shared = |volume: &VolumeFacts| {
        volume
            .claim
            .iter()
            .any(|claim| claim.users.iter().flatten().count() > 1)
    };
    if facts.volumes.iter().any(is_shared) {
        facts.deployment = read_deployment(reader, &facts.pod).await;
    }
}

/// Whether the volume can be used or created only on some nodes.
fn limits_nodes(volume: &VolumeFacts) -> bool {
    let class = volume.claim.as_ref().and_then(|claim| claim.class());
    volume.affinity().is_some() || class.is_some_and(|class| class.waits_for_first_consumer())
}

/// Returns `None` for a volume that never needs a plugin, such as a ConfigMap.
async fn read_volume(
    reader: &Reader<'_>,
    installed: &InstalledPlugins,
    pod: &Pod,
    volume: &Volume,
) -> Option<VolumeFacts> {
    let mut facts = VolumeFacts::new(volume)?;
    if let Some(name) = volume.claim_name(&pod.metadata.name) {
        let mut claim = claim_facts::read(reader, installed, &pod.metadata.namespace, &name).await;
        let is_for_one_pod = claim
            .known_claim()
            .is_some_and(|it| it.spec.access_modes == ["ReadWriteOncePod"]);
        if is_for_one_pod && pod.is_pending() {
            claim_facts::add_users(reader, &mut claim).await;
        }
        facts.claim = Some(claim);
    }
    Some(facts)
}

/// A Deployment names each ReplicaSet after itself and the hash of the pod template.
async fn read_deployment(reader: &Reader<'_>, pod: &Pod) -> Option<PodOwner> {
    let hash = pod.metadata.labels.get("pod-template-hash")?;
    let name = pod
        .metadata
        .controller()?
        .name
        .strip_suffix(&format!("-{hash}"))?;
    let path = paths::object(
        &OwnerKind::Deployment.collection(Some(&pod.metadata.namespace)),
        name,
    );
    reader.get("the pod's Deployment", &path).await.ok()?
}

async fn read_dra_claim(
    reader: &Reader<'_>,
    installed: &InstalledPlugins,
    pod: &Pod,
    name_in_pod: String,
    name: Option<String>,
) -> DraClaim {
    let mut claim = Ok(None);
    if let Some(name) = &name {
        let claims = format!(
            "{}/namespaces/{}/resourceclaims",
            dra_api_path(installed),
            encode(&pod.metadata.namespace)
        );
        claim = reader
            .get(
                &format!("the ResourceClaim {name}"),
                &paths::object(&claims, name),
            )
            .await;
    }
    DraClaim {
        name_in_pod,
        name,
        claim,
    }
}

/// Adds the DeviceClasses and the shared ResourceSlices, if the pod is waiting for devices that DRA
/// may have to allocate.
async fn add_device_classes(
    reader: &Reader<'_>,
    installed: &InstalledPlugins,
    facts: &mut PodFacts,
) {
    let is_unallocated =
        |it: &DraClaim| matches!(&it.claim, Ok(Some(claim)) if claim.allocated_drivers().is_none());
    let waits_for_resource =
        !facts.pod.is_scheduled() && !facts.pod.spec.peak_device_counts().is_empty();
    if !waits_for_resource && !facts.claims.iter().any(is_unallocated) {
        return;
    }
    let api = dra_api_path(installed);
    let classes = format!("{api}/deviceclasses");
    let slices = paths::with_field_selector(&format!("{api}/resourceslices"), "spec.nodeName=");
    (facts.device_classes, facts.shared_slices) = tokio::join!(
        reader.once(&classes, reader.list("the DeviceClasses", &classes)),
        reader.once(&slices, reader.list("the ResourceSlices", &slices)),
    );
    if facts
        .pod
        .scheduler_message()
        .is_some_and(|it| it.contains("cannot allocate"))
    {
        let path = format!("{api}/resourceclaims");
        let keep = |claim: ResourceClaim| claim.status.allocation.is_some().then_some(claim);
        // These only add evidence, so a failure is ignored.
        let read = async {
            Arc::new(
                reader
                    .list_filtered("the ResourceClaims", &path, keep)
                    .await
                    .unwrap_or_default(),
            )
        };
        facts.allocated_claims = reader.once(&path, read).await;
    }
}
