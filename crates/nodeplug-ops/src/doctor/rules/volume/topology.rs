//! Explains why no node can reach a pod's volumes, or can have them created.
//!
//! Codes: `volume-unreachable`, `no-storage-capacity`.

use crate::doctor::facts::objects::{Node, NodeSelector};
use crate::doctor::facts::{PodFacts, VolumeFacts};
use crate::doctor::report::{Finding, Fix};
use crate::doctor::rules::plugin::placement::Exclusion;

const CODE: &str = "volume-unreachable";
const LIST_NODES: &str = "kubectl get nodes --show-labels";

/// Returns a finding if the pod's volumes leave no node on which the unscheduled pod may run.
pub(crate) fn check(pod: &PodFacts) -> Option<Finding> {
    let scheduler_message = pod.pod.scheduler_message()?;
    let nodes = pod.nodes.as_ref().ok().filter(|nodes| !nodes.is_empty())?;
    let mut remaining = Vec::from_iter(nodes.iter());
    let mut last_limit: Option<Limit> = None;
    for limit in pod.volumes.iter().filter_map(Limit::from_volume) {
        remaining.retain(|node| limit.allows(node));
        if remaining.is_empty() {
            let finding = match last_limit.filter(|_| nodes.iter().any(|node| limit.allows(node))) {
                Some(other) => limit.finding(
                    &format!("but the pod's {} needs a node with {}, and no node has both", other.subject, other.requirement),
                    "Copy the data of one volume into a new volume in the other's zone. For new volumes, use a StorageClass with volumeBindingMode: WaitForFirstConsumer.".into(),
                ),
                None => limit.finding("but the cluster has no such node", Fix::with_command(format!("Add such a node, or correct a node's labels. {}", limit.last_resort), LIST_NODES)),
            };
            return Some(finding.with_evidence([scheduler_message]));
        }
        last_limit = Some(limit);
    }

    let limit = last_limit.filter(|_| remaining.len() < nodes.len())?;
    let obstacles =
        Option::<Vec<_>>::from_iter(remaining.iter().map(|node| describe_obstacle(pod, node)))?;
    let advice = "Make one of those nodes available to the pod: start it, uncordon it, or change the pod's node selector or tolerations.";
    let finding = limit.finding("but the pod cannot run on any such node", advice.into());
    Some(finding.with_evidence([scheduler_message.to_owned()].into_iter().chain(obstacles)))
}

/// Explains a scheduler's message that blames the pod's volumes, if no other rule has found a cause.
pub(crate) fn explain_scheduler_message(pod: &PodFacts, message: &str) -> Option<Finding> {
    let has_any = |signs: &[&str]| signs.iter().any(|sign| message.contains(sign));
    let unbound = || {
        pod.volumes
            .iter()
            .find_map(|it| it.claim.as_ref().filter(|claim| claim.class().is_some()))
    };
    let finding = if has_any(&[
        "volume node affinity",
        "PersistentVolume's node affinity",
        "no available volume zone",
    ]) {
        let limit = pod.volumes.iter().find_map(Limit::from_volume)?;
        let advice = "The scheduler's message above gives the reasons for those nodes. Free resources on one of them, or add such a node.";
        let nodes = pod
            .nodes
            .iter()
            .flat_map(|nodes| nodes.iter())
            .filter(|node| limit.allows(node));
        let names = nodes
            .take(5)
            .map(|node| format!("{} can reach the volume", node.name()));
        limit
            .finding(
                "and the scheduler has ruled out every such node",
                advice.into(),
            )
            .with_evidence(names)
    } else if has_any(&["did not have enough free storage"]) {
        let claim = unbound()?;
        let (driver, size) = (
            claim.provisioner()?,
            &claim.known_claim()?.spec.resources.requests,
        );
        let why = format!(
            "the driver publishes no capacity for the class {}, or none with {size} free for the claim {}",
            claim.class()?.metadata.name,
            claim.full_name()
        );
        let advice = "If it publishes none, start its provisioner with --enable-capacity, or set storageCapacity: false in its CSIDriver. Otherwise request less, or add storage. To see what it publishes:";
        Finding::error(
            "no-storage-capacity",
            driver,
            why,
            Fix::with_command(advice, "kubectl get csistoragecapacities -A"),
        )
    } else {
        return None;
    };
    Some(finding.with_evidence([message]))
}

/// Returns why the pod cannot run on the node. A startup taint does not count, because its driver
/// has a chain of its own.
fn describe_obstacle(pod: &PodFacts, node: &Node) -> Option<String> {
    let (spec, name) = (&pod.pod.spec, node.name());
    let mut taints = node
        .spec
        .taints
        .iter()
        .filter(|taint| !spec.tolerates(taint) && !taint.is_startup_taint());
    Some(
        match Exclusion::by_labels(spec, node).or(taints.next().map(Exclusion::Taint))? {
            Exclusion::Selector { key, value } => {
                format!("{name} does not match the pod's nodeSelector {key}={value}")
            }
            Exclusion::Affinity { requirement, .. } => {
                format!("{name} does not match the pod's node affinity {requirement}")
            }
            Exclusion::Taint(taint) => match taint.key.strip_prefix("node.kubernetes.io/") {
                Some("unschedulable") => format!("{name} is cordoned"),
                Some("not-ready" | "unreachable") => format!("{name} is NotReady"),
                _ => format!("{name} has the taint {taint}"),
            },
        },
    )
}

/// The nodes that one volume allows.
struct Limit<'a> {
    subject: String,
    requirement: String,
    last_resort: &'static str,
    affinity: Option<NodeSelector>,
    volume: &'a VolumeFacts,
}

impl<'a> Limit<'a> {
    fn from_volume(volume: &'a VolumeFacts) -> Option<Self> {
        if let Some(affinity) = volume.affinity() {
            return Some(Self {
                subject: format!("PersistentVolume {}", volume.name_in_events()),
                requirement: affinity.to_string(),
                last_resort: "If that node or zone is gone for good, delete the claim and the pod to get a new volume, which loses the data:",
                affinity: Some(affinity),
                volume,
            });
        }
        let class = volume.claim.as_ref()?.class()?;
        let requirements = class
            .allowed_topologies
            .first()?
            .match_label_expressions
            .iter();
        Some(Self {
            subject: format!("StorageClass {}", class.metadata.name),
            requirement: Vec::from_iter(
                requirements.map(|it| format!("{} In ({})", it.key, it.values.join(", "))),
            )
            .join(" and "),
            last_resort: "Or recreate the class with other allowedTopologies:",
            affinity: None,
            volume,
        })
    }

    fn allows(&self, node: &Node) -> bool {
        let labels = &node.metadata.labels;
        match &self.affinity {
            Some(affinity) => affinity
                .first_unmet_requirement(node.name(), labels)
                .is_none(),
            None => self
                .volume
                .claim
                .as_ref()
                .and_then(|it| it.class())
                .is_none_or(|class| class.allows_node(labels)),
        }
    }

    fn finding(&self, but: &str, fix: Fix) -> Finding {
        let message = format!(
            "the {} needs a node with {}, {but}",
            self.subject, self.requirement
        );
        Finding::error(CODE, &self.subject, message, fix)
    }
}
