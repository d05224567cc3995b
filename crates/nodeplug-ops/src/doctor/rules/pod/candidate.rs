//! Chooses which node to examine for an unscheduled pod.

use k8s_openapi::jiff::Timestamp;

use crate::doctor::facts::objects::Node;
use crate::doctor::facts::{Installed, NodeContext, NodeFacts, PodFacts, VolumeFacts};
use crate::doctor::rules::plugin::placement::Obstacle;

/// How poorly a node matches the pod. The smallest value wins, and the fields are compared in
/// order.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Distance {
    /// The node has a permanent taint that the pod does not tolerate.
    is_reserved: bool,
    violates_volume_affinity: bool,
    devices: Option<Devices>,
    is_not_ready: bool,
    /// A node that still has a startup taint is preferred, because it was probably added for this
    /// pod.
    has_started: bool,
}

/// The state of a resource on a node. Earlier variants are more likely to explain why the pod is
/// unscheduled.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Devices {
    Lost,
    Allocatable,
    Expected,
    Foreign,
}

/// Returns the node that would run the pod if its plugins worked. Returns `None` if no node matches
/// the pod's selector and affinity.
pub(crate) fn nearest<'n>(
    pod: &PodFacts,
    installed: &Installed,
    nodes: &'n [Node],
) -> Option<&'n Node> {
    let spec = &pod.pod.spec;
    let affinities = Vec::from_iter(pod.volumes.iter().filter_map(VolumeFacts::affinity));
    let no_node = NodeFacts::empty("");
    let context = NodeContext::new(installed, &no_node, Timestamp::UNIX_EPOCH, []);
    let plugins = Vec::from_iter(
        spec.devices()
            .into_keys()
            .map(|resource| (resource, context.serving(resource))),
    );

    let distance = |node: &Node| {
        let taints = Vec::from_iter(
            node.spec
                .taints
                .iter()
                .filter(|taint| !spec.tolerates(taint)),
        );
        let devices = plugins.iter().map(|(resource, workloads)| {
            let mut daemonsets = workloads.iter().filter_map(|workload| workload.daemonset);
            let has_plugin = daemonsets
                .any(|daemonset| Obstacle::in_labels(daemonset.template(), node).is_none());
            match (
                node.allocatable(resource),
                node.has_resource(resource),
                has_plugin,
            ) {
                (0, true, true) => Devices::Lost,
                (1.., ..) => Devices::Allocatable,
                (_, true, _) | (_, _, true) => Devices::Expected,
                _ => Devices::Foreign,
            }
        });
        Distance {
            is_reserved: taints
                .iter()
                .any(|taint| !taint.is_startup_taint() && !taint.is_for_condition()),
            violates_volume_affinity: affinities.iter().any(|affinity| {
                affinity
                    .unmet_by(&node.metadata.name, &node.metadata.labels)
                    .is_some()
            }),
            devices: devices.max(),
            is_not_ready: taints.iter().any(|taint| taint.is_for_condition()),
            has_started: !taints.iter().any(|taint| taint.is_startup_taint()),
        }
    };

    let selected = nodes
        .iter()
        .filter(|node| Obstacle::in_labels(spec, node).is_none());
    selected.min_by_key(|node| distance(node))
}
