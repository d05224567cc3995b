//! Runs all the [chains](super::chain) of one pod. If none of them is broken, checks the pod's own
//! status.

pub(crate) mod candidate;
pub(super) mod stuck;

use super::chain::run_chain;
use super::device::{self, dra};
use super::node::{readiness, select_check_for_plugin_pod, taints};
use super::plugin::csi;
use super::volume;
use crate::doctor::facts::objects::{POD_START_SECONDS, Pod, seconds_between};
use crate::doctor::facts::{NodeContext, PodFacts};
use crate::doctor::report::Report;

/// The result of checking a pod's node.
#[derive(PartialEq)]
enum NodeState {
    Ready,
    /// A startup taint keeps the pod off the node.
    Tainted,
    /// The node is not ready or its kubelet is down, so further checks would use stale data.
    Down,
}

pub(crate) fn check(context: &NodeContext<'_>, facts: &PodFacts, report: &mut Report) {
    let mut has_found_cause = false;
    if depends_on_node(&facts.pod) {
        let node_state = check_node(context, &facts.pod, report);
        if node_state == NodeState::Down {
            return;
        }
        has_found_cause =
            check_dependencies(context, facts, report) || node_state == NodeState::Tainted;
        if let Some(node_check) = select_check_for_plugin_pod(context, &facts.pod) {
            has_found_cause |= node_check.run(context, report);
        }
    }
    if !has_found_cause {
        run_chain(report, "pod", |chain| {
            stuck::check_state(chain, context, facts)
        });
    }
}

/// Checks a pod that is scheduled on a Ready node, but has not started.
pub(crate) fn check_waiting_pod(context: &NodeContext<'_>, facts: &PodFacts, report: &mut Report) {
    let created = facts.pod.metadata.creation_timestamp.unwrap_or(context.now);
    let is_overdue = seconds_between(created, context.now) > POD_START_SECONDS;
    if !check_dependencies(context, facts, report) && is_overdue {
        run_chain(report, "pod", |chain| {
            stuck::check_state(chain, context, facts)
        });
    }
}

/// Whether the pod still needs its node. A terminated pod does not, with two exceptions: the pod is
/// being deleted, so its volumes must be unmounted, or it failed before any container ran, so the
/// node may be the cause.
fn depends_on_node(pod: &Pod) -> bool {
    let has_run_a_container = pod.container_statuses().any(|status| {
        status
            .last_termination()
            .is_some_and(|exit| exit.started_at.is_some())
    });
    !pod.has_terminated() || pod.is_being_deleted() || !has_run_a_container
}

fn check_node(context: &NodeContext<'_>, pod: &Pod, report: &mut Report) -> NodeState {
    if !context.has_node() {
        return NodeState::Ready;
    }
    let mut chain_name = format!("node {}", context.node.name);
    if !pod.is_scheduled() {
        chain_name += ", the closest match for the pod";
    }
    if run_chain(report, &chain_name, |chain| {
        readiness::check(chain, context)
    }) {
        return NodeState::Down;
    }

    let mut state = NodeState::Ready;
    for taint in taints::startup_taints(context) {
        if pod.is_scheduled() || pod.spec.tolerates(taint) {
            continue;
        }
        state = NodeState::Tainted;
        run_chain(report, &chain_name, |_| {
            taints::fail_on_startup_taint(context, taint)
        });

        if let Some(driver) = taints::awaited_driver(context, taint)
            && context.node.listed_driver(driver).is_none()
        {
            run_chain(report, format!("CSI driver {driver}"), |chain| {
                csi::check_installed(chain, context, driver, None)?;
                csi::check_links_up_to_registration(chain, context, driver).map(drop)
            });
        }
    }
    state
}

/// Checks each volume, device resource and ResourceClaim of the pod. Returns whether any is broken.
fn check_dependencies(context: &NodeContext<'_>, facts: &PodFacts, report: &mut Report) -> bool {
    let pod = &facts.pod;
    let mut is_broken = false;
    for volume in &facts.volumes {
        is_broken |= run_chain(report, format!("volume {}", volume.name), |chain| {
            volume::check(chain, context, facts, volume)
        });
    }
    if context.has_node() && pod.status.extended_resource_claim_status.is_none() {
        for (resource, requested) in pod.spec.peak_device_counts() {
            is_broken |= run_chain(report, format!("resource {resource}"), |chain| {
                device::check_request(chain, context, pod, resource, requested)
            });
        }
    }
    for claim in &facts.claims {
        is_broken |= run_chain(report, format!("claim {}", claim.name_in_pod), |chain| {
            dra::check_claim(chain, context, facts, claim)
        });
    }
    is_broken
}
