//! Checks that the plugin's DaemonSet has a pod on the node, and finds the reason if it has none.
//!
//! Code: `driver-not-on-node`.

use serde_json::json;

use super::topology;
use crate::doctor::facts::objects::{DaemonSet, Event, Node, Pod, PodSpec, Taint};
use crate::doctor::facts::{NodeContext, Workload};
use crate::doctor::report::Finding;
use crate::doctor::rules::chain::{Chain, ChainResult, fail_link};
use crate::doctor::rules::kubectl;
use crate::doctor::shell::quote;

const LINK: &str = "DaemonSet";
const CODE: &str = "driver-not-on-node";

/// The reason why a pod cannot be scheduled on a node.
pub(crate) enum Exclusion<'a> {
    Selector {
        key: &'a str,
        value: &'a str,
    },
    /// The unmet requirement as text, and its label key.
    Affinity {
        requirement: String,
        key: &'a str,
    },
    Taint(&'a Taint),
}

impl<'a> Exclusion<'a> {
    /// Finds an unmet node selector or node affinity. Taints are ignored.
    pub(crate) fn by_labels(spec: &'a PodSpec, node: &Node) -> Option<Self> {
        for (key, value) in &spec.node_selector {
            if node.metadata.labels.get(key) != Some(value) {
                return Some(Self::Selector { key, value });
            }
        }
        let unmet = spec
            .required_affinity()?
            .first_unmet_requirement(&node.metadata.name, &node.metadata.labels)?;
        Some(Self::Affinity {
            requirement: unmet.to_string(),
            key: unmet.key(),
        })
    }

    /// Finds the selector, affinity or taint that keeps the DaemonSet's pods off the node.
    pub(crate) fn find(daemonset: &'a DaemonSet, node: &'a Node) -> Option<Self> {
        let spec = daemonset.template();
        // The DaemonSet controller adds tolerations for the taints that reflect node conditions.
        let is_auto_tolerated = |taint: &Taint| {
            let needs_network = taint.key.ends_with("/network-unavailable") && !spec.host_network;
            taint.is_condition_taint() && !needs_network
        };
        let taint = node
            .spec
            .taints
            .iter()
            .find(|taint| !is_auto_tolerated(taint) && !spec.tolerates(taint));
        Self::by_labels(spec, node).or(taint.map(Self::Taint))
    }

    /// Whether this excludes an operating system or a node role, which charts commonly do on
    /// purpose.
    pub(crate) fn is_for_os_or_role(&self) -> bool {
        match self {
            Self::Selector { key, .. } | Self::Affinity { key, .. } => {
                key.ends_with("kubernetes.io/os")
            }
            Self::Taint(taint) => taint.key.starts_with("node-role.kubernetes.io/"),
        }
    }
}

/// Returns what prevents a workload's DaemonSet from running on the node.
pub(crate) fn find_exclusion<'a>(
    context: &NodeContext<'a>,
    workload: &Workload<'a>,
) -> Option<Exclusion<'a>> {
    Exclusion::find(workload.daemonset?, context.node.known_node()?)
}

/// Chooses, among the workloads of one plugin, the one that is meant for this node. A workload with
/// a pod on the node is preferred, then one that is not excluded from the node. A workload for
/// another operating system or node role comes last.
pub(crate) fn select_workload<'w, 'a>(
    context: &NodeContext<'a>,
    workloads: Vec<&'w Workload<'a>>,
) -> Option<&'w Workload<'a>> {
    workloads.into_iter().min_by_key(|workload| {
        let exclusion_rank =
            find_exclusion(context, workload).map(|obstacle| obstacle.is_for_os_or_role());
        (workload.pod.is_none(), exclusion_rank)
    })
}

/// Returns the workload's pod on the node, or ends the chain with the reason why there is none.
pub(crate) fn check<'a>(
    chain: &mut Chain<'_>,
    context: &NodeContext<'a>,
    workload: &Workload<'a>,
    plugin: &str,
) -> ChainResult<&'a Pod> {
    let name = workload.metadata.full_name();
    if let Some(pod) = workload.pod {
        if workload.daemonset.is_some() {
            chain.pass_link(LINK, format!("{name} has a pod on this node"));
        }
        return Ok(pod);
    }

    chain.require(LINK, &context.node.pods)?;
    let no_pod_message = format!("the DaemonSet {name} has no pod on {}", context.node.name);
    let finding = match (
        chain.require(LINK, &context.node.node)?,
        find_exclusion(context, workload),
    ) {
        (Some(node), Some(exclusion)) => {
            exclusion_finding(context, workload, node, &exclusion, plugin, &no_pod_message)
        }
        _ => {
            let events = context.node.object_events(workload.metadata);
            let events = chain
                .ok_or_record_skipped(&events)
                .copied()
                .unwrap_or_default();
            let failure = Event::latest(events, Event::is_warning);
            let message = match failure {
                Some(_) => format!("{no_pod_message}, because its controller failed to create one"),
                None => {
                    format!(
                        "{no_pod_message}, although no selector, affinity or taint excludes the node"
                    )
                }
            };
            let advice = "Fix the error in the DaemonSet's events. If there is none, check that \
                          kube-controller-manager is running:";
            Finding::error(CODE, plugin, message, advice)
                .with_command(kubectl::command("describe", "daemonset", workload.metadata))
                .with_evidence(failure.map(|event| &event.message))
        }
    };
    fail_link(LINK, finding.with_plugin(plugin))
}

fn exclusion_finding(
    context: &NodeContext<'_>,
    workload: &Workload<'_>,
    node: &Node,
    exclusion: &Exclusion<'_>,
    plugin: &str,
    no_pod_message: &str,
) -> Finding {
    let describe_label = |key: &str| match node.metadata.labels.get(key) {
        Some(value) => format!("the node has {key}={value}"),
        None => "the node has no such label".to_owned(),
    };
    let finding = |why: String, advice: &str, command| {
        Finding::error(CODE, plugin, format!("{no_pod_message}: {why}"), advice)
            .with_command(command)
            .with_group_key(&why)
    };

    match *exclusion {
        Exclusion::Selector { key, value } => {
            let why = format!(
                "its nodeSelector requires {key}={value}, and {}",
                describe_label(key)
            );
            if exclusion.is_for_os_or_role() {
                let advice = "Install the plugin for this operating system, or run the pod on \
                              another node:";
                finding(why, advice, "kubectl get nodes -L kubernetes.io/os".into())
            } else if node.metadata.labels.contains_key(key)
                || plugin_broken_by_label(context, key, value, plugin).is_some()
            {
                let advice = "Other workloads may depend on the node's labels. If the plugin \
                              should run on this node, remove the selector:";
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
                    "If the plugin should run on this node, label the node:",
                    command,
                )
            }
        }
        Exclusion::Affinity {
            ref requirement,
            key,
        } => {
            let why = format!(
                "its node affinity requires {requirement}, and {}",
                describe_label(key)
            );
            finding(
                why,
                "If the plugin should run on this node, widen the affinity:",
                kubectl::edit(workload),
            )
        }
        Exclusion::Taint(taint) => {
            let toleration = json!({"key": taint.key, "operator": "Exists"});
            // A merge patch would replace the whole list, so append to an existing list with a JSON
            // patch.
            let patch = if workload.spec.0.tolerations.is_empty() {
                json!({"tolerations": [toleration]})
            } else {
                json!([{"op": "add", "path": "/spec/template/spec/tolerations/-", "value": toleration}])
            };
            let why = format!("it does not tolerate the taint {taint}");
            finding(
                why,
                "If the plugin should run on this node, add a toleration:",
                kubectl::patch(workload, patch),
            )
        }
    }
}

/// Returns a plugin, other than `plugin`, that would break if the node got the label `key=value`.
pub(crate) fn plugin_broken_by_label(
    context: &NodeContext<'_>,
    key: &str,
    value: &str,
    plugin: &str,
) -> Option<String> {
    if let Some(driver) =
        topology::other_driver_using_key(key, plugin, context.node.known_csinode())
    {
        return Some(driver.to_owned());
    }

    let node = context.node.known_node()?;
    let mut labelled = node.clone();
    labelled
        .metadata
        .labels
        .insert(key.to_owned(), value.to_owned());
    let mut daemonsets = context.installed.daemonsets.iter().flatten();
    let excluded = daemonsets.find(|daemonset| {
        Exclusion::by_labels(daemonset.template(), node).is_none()
            && Exclusion::by_labels(daemonset.template(), &labelled).is_some()
    })?;
    Some(format!("the DaemonSet {}", excluded.metadata.full_name()))
}
