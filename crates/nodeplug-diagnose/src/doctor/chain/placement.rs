//! The link of the DaemonSet: why it has no pod on the node.
//!
//! Code: `driver-not-on-node`.

use serde_json::json;

use super::{Chain, Outcome, broken, kubectl};
use crate::doctor::checks::topology;
use crate::doctor::facts::objects::{DaemonSet, Event, Node, Pod, PodSpec, Taint};
use crate::doctor::facts::remote::{Scene, Workload};
use crate::doctor::report::Finding;
use crate::doctor::shell::quote;

const LINK: &str = "DaemonSet";
const CODE: &str = "driver-not-on-node";

/// What keeps a pod off a node.
pub(super) enum Obstacle<'a> {
    Selector {
        key: &'a str,
        value: &'a str,
    },
    /// The requirement in words, and its key.
    Affinity {
        requirement: String,
        key: &'a str,
    },
    Taint(&'a Taint),
}

impl<'a> Obstacle<'a> {
    /// Looks at the node's labels alone.
    pub(super) fn in_labels(spec: &'a PodSpec, node: &Node) -> Option<Self> {
        for (key, value) in &spec.node_selector {
            if node.metadata.labels.get(key) != Some(value) {
                return Some(Self::Selector { key, value });
            }
        }
        let unmet = spec
            .required_affinity()?
            .unmet_by(&node.metadata.name, &node.metadata.labels)?;
        Some(Self::Affinity {
            requirement: unmet.to_string(),
            key: unmet.key(),
        })
    }

    pub(super) fn to(set: &'a DaemonSet, node: &'a Node) -> Option<Self> {
        let spec = set.template();
        // The controller adds tolerations for the node's conditions.
        let is_waived = |taint: &Taint| {
            let needs_network = taint.key.ends_with("/network-unavailable") && !spec.host_network;
            taint.is_for_condition() && !needs_network
        };
        let taint = node
            .spec
            .taints
            .iter()
            .find(|taint| !is_waived(taint) && !spec.tolerates(taint));
        Self::in_labels(spec, node).or(taint.map(Self::Taint))
    }

    /// Whether it is one by which charts leave out whole kinds of node on purpose.
    pub(super) fn is_usual(&self) -> bool {
        match self {
            Self::Selector { key, .. } | Self::Affinity { key, .. } => {
                key.ends_with("kubernetes.io/os")
            }
            Self::Taint(taint) => taint.key.starts_with("node-role.kubernetes.io/"),
        }
    }
}

/// What keeps a workload's DaemonSet off the scene's node.
pub(super) fn obstacle<'a>(scene: &Scene<'a>, workload: &Workload<'a>) -> Option<Obstacle<'a>> {
    Obstacle::to(workload.set?, scene.node.object()?)
}

/// Of the workloads of one plugin, the one that is meant for this node.
pub(super) fn nearest<'w, 'a>(
    scene: &Scene<'a>,
    workloads: Vec<&'w Workload<'a>>,
) -> Option<&'w Workload<'a>> {
    workloads.into_iter().min_by_key(|workload| {
        let is_for_other_kind = obstacle(scene, workload).map(|obstacle| obstacle.is_usual());
        (workload.pod.is_none(), is_for_other_kind)
    })
}

/// Gives the workload's pod on the node.
pub(super) fn check<'a>(
    chain: &mut Chain<'_>,
    scene: &Scene<'a>,
    workload: &Workload<'a>,
    plugin: &str,
) -> Outcome<&'a Pod> {
    let name = workload.metadata.full_name();
    if let Some(pod) = workload.pod {
        if workload.set.is_some() {
            chain.sound(LINK, format!("{name} has a pod here"));
        }
        return Ok(pod);
    }

    chain.need(LINK, &scene.node.pods)?;
    let lack = format!("the DaemonSet {name} has no pod on {}", scene.node.name);
    let finding = match (
        chain.need(LINK, &scene.node.node)?,
        obstacle(scene, workload),
    ) {
        (Some(node), Some(obstacle)) => kept_off(scene, workload, node, &obstacle, plugin, &lack),
        _ => {
            let events = scene.node.events_of(workload.metadata);
            let events = chain.want(&events).copied().unwrap_or_default();
            let failure = Event::latest(events, Event::is_warning);
            let message = match failure {
                Some(_) => format!("{lack}, since its controller cannot make one"),
                None => format!("{lack}, although nothing keeps it off"),
            };
            let advice =
                "Mend what its events name. With none, see that the controller manager runs:";
            Finding::error(CODE, plugin, message, advice)
                .with_command(kubectl::on("describe", "daemonset", workload.metadata))
                .quoting(failure.map(|event| &event.message))
        }
    };
    broken(LINK, finding.about(plugin))
}

fn kept_off(
    scene: &Scene<'_>,
    workload: &Workload<'_>,
    node: &Node,
    obstacle: &Obstacle<'_>,
    plugin: &str,
    lack: &str,
) -> Finding {
    let node_has = |key: &str| match node.metadata.labels.get(key) {
        Some(value) => format!("the node has {key}={value}"),
        None => "the node has no such label".to_owned(),
    };
    let finding = |why: String, advice: &str, command| {
        Finding::error(CODE, plugin, format!("{lack}: {why}"), advice)
            .with_command(command)
            .variant(&why)
    };

    match *obstacle {
        Obstacle::Selector { key, value } => {
            let why = format!(
                "its nodeSelector wants {key}={value}, and {}",
                node_has(key)
            );
            if obstacle.is_usual() {
                let advice = "Install the plugin for this system, or run the pod on another node:";
                finding(why, advice, "kubectl get nodes -L kubernetes.io/os".into())
            } else if node.metadata.labels.contains_key(key)
                || label_needed_by(scene, key, value, plugin).is_some()
            {
                let advice = "Others may depend on the node's labels. If the plugin belongs here, drop the selector:";
                finding(
                    why,
                    advice,
                    kubectl::patch(workload, json!({"nodeSelector": {key: null}})),
                )
            } else {
                let command = format!(
                    "kubectl label node {} {}",
                    quote(node.name()),
                    quote(format!("{key}={value}"))
                );
                finding(
                    why,
                    "If the plugin belongs on this node, label it:",
                    command,
                )
            }
        }
        Obstacle::Affinity {
            ref requirement,
            key,
        } => {
            let why = format!(
                "its node affinity wants {requirement}, and {}",
                node_has(key)
            );
            finding(
                why,
                "If the plugin belongs on this node, widen the affinity:",
                kubectl::edit(workload),
            )
        }
        Obstacle::Taint(taint) => {
            let toleration = json!({"key": taint.key, "operator": "Exists"});
            // A merge would replace the whole list.
            let patch = if workload.spec.0.tolerations.is_empty() {
                json!({"tolerations": [toleration]})
            } else {
                json!([{"op": "add", "path": "/spec/template/spec/tolerations/-", "value": toleration}])
            };
            let why = format!("it does not tolerate the taint {taint}");
            finding(
                why,
                "If the plugin belongs on this node, let it:",
                kubectl::patch(workload, patch),
            )
        }
    }
}

/// Another plugin than `plugin` that would break if the node got the label `key=value`.
pub(super) fn label_needed_by(
    scene: &Scene<'_>,
    key: &str,
    value: &str,
    plugin: &str,
) -> Option<String> {
    if let Some(driver) = topology::other_user(key, plugin, scene.node.known_csinode()) {
        return Some(driver.to_owned());
    }

    let node = scene.node.object()?;
    let mut labelled = node.clone();
    labelled
        .metadata
        .labels
        .insert(key.to_owned(), value.to_owned());
    let mut sets = scene.installed.daemonsets.iter().flatten();
    let driven_off = sets.find(|set| {
        Obstacle::in_labels(set.template(), node).is_none()
            && Obstacle::in_labels(set.template(), &labelled).is_some()
    })?;
    Some(format!("the DaemonSet {}", driven_off.metadata.full_name()))
}
