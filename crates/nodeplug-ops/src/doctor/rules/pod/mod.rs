//! Runs all the chains of one pod. If none of them is broken, checks the pod's own status.

pub(crate) mod candidate;
pub(super) mod stuck;

use super::chain::follow;
use super::device::{self, dra};
use super::node::{check_for_plugin_pod, readiness, taints};
use super::plugin::csi;
use super::volume;
use crate::doctor::facts::objects::{POD_START_SECONDS, Pod, seconds};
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
    let mut is_explained = false;
    if depends_on_node(&facts.pod) {
        let node = check_node(context, &facts.pod, report);
        if node == NodeState::Down {
            return;
        }
        is_explained = check_dependencies(context, facts, report) || node == NodeState::Tainted;
        if let Some(node_check) = check_for_plugin_pod(context, &facts.pod) {
            is_explained |= node_check.run(context, report);
        }
    }
    if !is_explained {
        follow(report, "pod", |chain| {
            stuck::check_state(chain, context, facts)
        });
    }
}

/// Checks a pod that has not started on a Ready node.
pub(crate) fn check_waiting(context: &NodeContext<'_>, facts: &PodFacts, report: &mut Report) {
    let created = facts.pod.metadata.creation_timestamp.unwrap_or(context.now);
    let is_late = seconds(created, context.now) > POD_START_SECONDS;
    if !check_dependencies(context, facts, report) && is_late {
        follow(report, "pod", |chain| {
            stuck::check_state(chain, context, facts)
        });
    }
}

/// Whether the pod still needs its node. A pod that has run to completion does not, unless it is
/// being deleted and its volumes must be unmounted.
fn depends_on_node(pod: &Pod) -> bool {
    let was_admitted = pod.container_statuses().any(|status| {
        status
            .last_exit()
            .is_some_and(|exit| exit.started_at.is_some())
    });
    !pod.has_terminated() || pod.is_being_deleted() || !was_admitted
}

fn check_node(context: &NodeContext<'_>, pod: &Pod, report: &mut Report) -> NodeState {
    if !context.has_node() {
        return NodeState::Ready;
    }
    let mut of = format!("node {}", context.node.name);
    if !pod.is_scheduled() {
        of += ", the closest match for the pod";
    }
    if follow(report, &of, |chain| readiness::check(chain, context)) {
        return NodeState::Down;
    }

    let mut state = NodeState::Ready;
    for taint in taints::for_start_up(context) {
        if pod.is_scheduled() || pod.spec.tolerates(taint) {
            continue;
        }
        state = NodeState::Tainted;
        follow(report, &of, |_| taints::report(context, taint));

        if let Some(driver) = taints::awaited_driver(context, taint)
            && context.node.listed_driver(driver).is_none()
        {
            follow(report, format!("CSI driver {driver}"), |chain| {
                csi::check_installed(chain, context, driver, None)?;
                csi::follow(chain, context, driver).map(drop)
            });
        }
    }
    state
}

/// Checks each volume, device resource and DRA claim of the pod. Returns whether any is broken.
fn check_dependencies(context: &NodeContext<'_>, facts: &PodFacts, report: &mut Report) -> bool {
    let pod = &facts.pod;
    let mut is_broken = false;
    for volume in &facts.volumes {
        is_broken |= follow(report, format!("volume {}", volume.name), |chain| {
            volume::follow(chain, context, facts, volume)
        });
    }
    if context.has_node() && pod.status.extended_resource_claim_status.is_none() {
        for (resource, wanted) in pod.spec.devices() {
            is_broken |= follow(report, format!("resource {resource}"), |chain| {
                device::follow_request(chain, context, pod, resource, wanted)
            });
        }
    }
    for claim in &facts.claims {
        is_broken |= follow(report, format!("claim {}", claim.reference), |chain| {
            dra::follow_claim(chain, context, facts, claim)
        });
    }
    is_broken
}
