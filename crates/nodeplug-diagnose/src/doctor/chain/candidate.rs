//! Chooses the node to look at for a pod that has none.

use k8s_openapi::jiff::Timestamp;

use super::placement::Obstacle;
use crate::doctor::facts::objects::Node;
use crate::doctor::facts::remote::{Installed, NodeFacts, PodFacts, Scene, VolumeFacts};

/// How far a node is from taking the pod. The fields are in the order of their weight.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Distance {
    /// A taint that is meant to stay.
    is_reserved: bool,
    is_out_of_volumes_reach: bool,
    devices: Option<Devices>,
    is_not_ready: bool,
    /// A node that waits behind a start-up taint is the one that was added for this pod.
    has_started: bool,
}

/// What a node has of a resource, from the likeliest to hold the cause.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Devices {
    Lost,
    Allocatable,
    Expected,
    Foreign,
}

/// The node that would take the pod if its plugins worked. `None` if the pod selects none.
pub(crate) fn nearest<'n>(
    pod: &PodFacts,
    installed: &Installed,
    nodes: &'n [Node],
) -> Option<&'n Node> {
    let spec = &pod.pod.spec;
    let affinities = Vec::from_iter(pod.volumes.iter().filter_map(VolumeFacts::affinity));
    let nowhere = NodeFacts::empty("");
    let scene = Scene::new(installed, &nowhere, Timestamp::UNIX_EPOCH, []);
    let plugins = Vec::from_iter(
        spec.devices()
            .into_keys()
            .map(|resource| (resource, scene.serving(resource))),
    );

    let distance = |node: &Node| {
        let taints = Vec::from_iter(
            node.spec
                .taints
                .iter()
                .filter(|taint| !spec.tolerates(taint)),
        );
        let devices = plugins.iter().map(|(resource, workloads)| {
            let mut sets = workloads.iter().filter_map(|workload| workload.set);
            let has_plugin = sets.any(|set| Obstacle::in_labels(set.template(), node).is_none());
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
                .any(|taint| !taint.is_for_start_up() && !taint.is_for_condition()),
            is_out_of_volumes_reach: affinities.iter().any(|affinity| {
                affinity
                    .unmet_by(&node.metadata.name, &node.metadata.labels)
                    .is_some()
            }),
            devices: devices.max(),
            is_not_ready: taints.iter().any(|taint| taint.is_for_condition()),
            has_started: !taints.iter().any(|taint| taint.is_for_start_up()),
        }
    };

    let selected = nodes
        .iter()
        .filter(|node| Obstacle::in_labels(spec, node).is_none());
    selected.min_by_key(|node| distance(node))
}
