//! Chooses which node to examine for an unscheduled pod.

use k8s_openapi::jiff::Timestamp;

use crate::doctor::facts::objects::Node;
use crate::doctor::facts::{InstalledPlugins, NodeContext, NodeFacts, PodFacts, VolumeFacts};
use crate::doctor::rules::plugin::placement::Exclusion;

/// How poorly a node matches the pod. The smallest value wins, and the fields are compared in
/// order.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Mismatch {
    /// The node has a permanent taint that the pod does not tolerate.
    has_untolerated_taint: bool,
    violates_volume_affinity: bool,
    resource_state: Option<ResourceState>,
    is_not_ready: bool,
    /// A node that still has a startup taint is preferred, because such a node is new, and was
    /// probably added to the cluster for this pod.
    lacks_startup_taint: bool,
}

/// The state of a resource on a node. Earlier variants are more likely to explain why the pod is
/// unscheduled.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum ResourceState {
    /// The Node lists the resource and the plugin's DaemonSet selects the node, but no device is
    /// allocatable.
    Unavailable,
    Allocatable,
    /// No device is allocatable. Either the Node lists the resource, or the DaemonSet selects the
    /// node, but not both.
    Possible,
    /// The Node does not list the resource, and the DaemonSet does not select the node.
    Absent,
}

/// Returns the node that best matches the pod. A broken plugin does not rule a node out. Returns
/// `None` if no node matches the pod's selector and affinity.
pub(crate) fn best_match<'n>(
    pod: &PodFacts,
    installed: &InstalledPlugins,
    nodes: &'n [Node],
) -> Option<&'n Node> {
    let spec = &pod.pod.spec;
    let affinities = Vec::from_iter(pod.volumes.iter().filter_map(VolumeFacts::affinity));
    let empty_node = NodeFacts::empty("");
    let context = NodeContext::new(installed, &empty_node, Timestamp::UNIX_EPOCH, []);
    let workloads_by_resource = Vec::from_iter(
        spec.peak_device_counts()
            .into_keys()
            .map(|resource| (resource, context.device_workloads(resource))),
    );

    let mismatch = |node: &Node| {
        let untolerated = Vec::from_iter(
            node.spec
                .taints
                .iter()
                .filter(|taint| !spec.tolerates(taint)),
        );
        let resource_states = workloads_by_resource.iter().map(|(resource, workloads)| {
            let mut daemonsets = workloads.iter().filter_map(|workload| workload.daemonset);
            let has_plugin = daemonsets
                .any(|daemonset| Exclusion::by_labels(daemonset.template(), node).is_none());
            match (
                node.allocatable(resource),
                node.has_resource(resource),
                has_plugin,
            ) {
                (0, true, true) => ResourceState::Unavailable,
                (1.., ..) => ResourceState::Allocatable,
                (_, true, _) | (_, _, true) => ResourceState::Possible,
                _ => ResourceState::Absent,
            }
        });
        Mismatch {
            has_untolerated_taint: untolerated
                .iter()
                .any(|taint| !taint.is_startup_taint() && !taint.is_condition_taint()),
            violates_volume_affinity: affinities.iter().any(|affinity| {
                affinity
                    .first_unmet_requirement(&node.metadata.name, &node.metadata.labels)
                    .is_some()
            }),
            resource_state: resource_states.max(),
            is_not_ready: untolerated.iter().any(|taint| taint.is_condition_taint()),
            lacks_startup_taint: !untolerated.iter().any(|taint| taint.is_startup_taint()),
        }
    };

    let selected = nodes
        .iter()
        .filter(|node| Exclusion::by_labels(spec, node).is_none());
    selected.min_by_key(|node| mismatch(node))
}
