//! The rules, which turn a snapshot of facts into a report.
//!
//! Every rule is a pure, synchronous function, and each finding code is produced by one module,
//! which lists its codes at the top. The folders are by subject:
//!
//! | Folder | Subject |
//! | --- | --- |
//! | `pod/` | A pod: its dependencies, and its own state |
//! | `volume/` | The stages of a volume, from provisioning to deletion |
//! | `device/` | Device resources and DRA claims |
//! | `plugin/` | A plugin: its pod, its sockets and its registration |
//! | `node/` | A node: its kubelet, its taints and its limits |
//! | `group/` | Several pods, claims and volumes, grouped by cause |
//! | `cluster/` | The comparison of nodes, and their grouping by cause |

mod chain;
pub(super) mod cluster;
mod device;
mod group;
pub(super) mod known_errors;
mod kubectl;
mod node;
mod plugin;
pub(super) mod pod;
#[cfg(test)]
mod tests;
mod volume;

use crate::doctor::facts::{NodeContext, NodeFacts, PodFacts, Scope, Snapshot};
use crate::doctor::report::Report;
use cluster::causes::ClusterAnalysis;
use node::host;

/// Evaluates every rule that applies to the snapshot's scope.
pub(super) fn run(snapshot: &Snapshot) -> Report {
    let mut report = Report::default();
    for unread in &snapshot.unread {
        if unread.is_required {
            report.skip_required(&unread.what, &unread.reason);
        } else {
            report.skip(&unread.what, &unread.reason);
        }
    }

    match &snapshot.scope {
        Scope::Pod { pod, node } => {
            report.set_pod(&pod.pod.metadata.full_name());
            if pod.pod.is_scheduled() {
                report.set_node(&node.name);
            }
            let context = build_context(snapshot, node, std::slice::from_ref(pod));
            pod::check(&context, pod, &mut report);
            if node.host.is_none() && PodFacts::has_mounted_volumes(&pod.pod) {
                pod::skip_mounts(&mut report);
            }
            merge_host_checks(&context, &mut report);
            node::pod_mounts::check(&context, Some(&pod.pod), &mut report);
        }
        Scope::Node { node, pods } => {
            report.set_node(&node.name);
            let context = build_context(snapshot, node, pods);
            node::check(&context, pods, &mut report);
            if node.host.is_none()
                && node
                    .pods
                    .iter()
                    .flatten()
                    .any(PodFacts::has_mounted_volumes)
            {
                pod::skip_mounts(&mut report);
            }
            merge_host_checks(&context, &mut report);
            node::pod_mounts::check(&context, None, &mut report);
        }
        Scope::Host { node } => {
            let context = build_context(snapshot, node, &[]);
            if context.has_node() {
                report.set_node(&node.name);
            }
            host::check(&context, &mut report);
            node::pod_mounts::check(&context, None, &mut report);
            // These checks come last, because they ignore the drivers that already have an error.
            if let Ok(controller) = &snapshot.installed.controller {
                // Check in-tree volumes first, so that `check_needed` does not report the same
                // missing driver again.
                volume::check_in_tree(node, controller, &mut report);
                plugin::csinode::check_needed(node, &mut report);
            }
        }
        Scope::Group(facts) => group::check(snapshot, facts, &mut report),
        Scope::Cluster {
            nodes,
            listed_daemonsets,
            group,
        } => {
            report.node_count = Some(nodes.len());
            ClusterAnalysis::new(&snapshot.installed, nodes, snapshot.now)
                .check(listed_daemonsets, &mut report);
            group::check(snapshot, group, &mut report);
        }
    }
    report.sort();
    report
}

fn build_context<'a>(
    snapshot: &'a Snapshot,
    node: &'a NodeFacts,
    pods: &[PodFacts],
) -> NodeContext<'a> {
    let mut needed_drivers = Vec::from_iter(pods.iter().flat_map(PodFacts::csi_drivers));
    needed_drivers.extend(node.used_csi_drivers());
    NodeContext::new(&snapshot.installed, node, snapshot.now, needed_drivers)
}

/// If facts were collected on the node itself, evaluates them and merges the result into `report`.
/// Then removes each plugin that has a finding from the lists of healthy and unconfirmed plugins.
fn merge_host_checks(context: &NodeContext<'_>, report: &mut Report) {
    if context.node.host.is_some() {
        let mut host_report = Report::default();
        host::check(context, &mut host_report);
        report.merge_from_host(host_report);
    }
    report.remove_plugins_with_findings();
}
