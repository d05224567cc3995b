//! Runs all the [chains](super::chain) of one pod. If none of them is broken, checks the pod's own
//! status.

pub(crate) mod candidate;
mod container;
pub(super) mod stuck;
mod termination;

use super::chain::{fail_link_if_some, run_chain};
use super::device::{self, dra};
use super::node::{readiness, select_check_for_plugin_pod, taints};
use super::plugin::csi;
use super::volume;
use crate::doctor::facts::objects::Pod;
use crate::doctor::facts::{DraClaim, NodeContext, PodFacts, PodStage, Stage, was_rejected};
use crate::doctor::report::{Report, Stall};

/// The result of checking a pod's node.
#[derive(PartialEq)]
enum NodeState {
    Ready,
    /// A startup taint keeps the pod off the node.
    Tainted,
    /// The node is not ready or its kubelet is down, so further checks would use stale data.
    Down,
}

/// Checks a pod. `report` must have no other findings, because they all get the pod's stage.
pub(crate) fn check(context: &NodeContext<'_>, facts: &PodFacts, report: &mut Report) {
    let pod = &facts.pod;
    let current = PodStage::of(pod, context.now);
    let is_stuck_terminating =
        current.is_some_and(|it| it.stage == Stage::Termination && it.is_overdue(pod, context.now));
    let has_found_cause = if is_stuck_terminating {
        run_chain(report, "pod", |_| {
            fail_link_if_some(
                "deletion",
                termination::check_finalizers_and_node(context, facts),
            )
        })
    } else {
        run_chain(report, "volumes", |_| {
            fail_link_if_some("node affinity", volume::topology::check(facts))
        })
    };

    let has_found_cause = has_found_cause
        || (depends_on_node(pod, is_stuck_terminating)
            && check_node_and_dependencies(context, facts, report));
    if !has_found_cause {
        run_chain(report, "pod", |chain| {
            stuck::check_state(chain, context, facts)
        });
    }
    if let Some(mut current) = current {
        let events = facts.events.as_deref().unwrap_or_default();
        if let (Stage::Mount, Some((Stage::Admission, _))) =
            (current.stage, stuck::agents_failure(events, context.now))
        {
            current.stage = Stage::Admission;
        }
        for finding in report.findings.iter_mut().filter(|it| it.is_error()) {
            finding
                .stall
                .get_or_insert_with(|| Stall::new(current.stage, current.since, context.now));
        }
    }
}

/// Records that the mounts of running pods were not checked. The API server shows nothing of a mount
/// that has died.
pub(crate) fn skip_mounts(report: &mut Report) {
    let reason = "only the node can show whether they still respond; examine a pod or a node with --image, or run doctor on the node";
    report.skip_once("the mounts of running pods", reason);
}

/// Returns whether a cause was found.
fn check_node_and_dependencies(
    context: &NodeContext<'_>,
    facts: &PodFacts,
    report: &mut Report,
) -> bool {
    let node_state = check_node(context, &facts.pod, report);
    if node_state == NodeState::Down {
        return true;
    }
    let mut has_found_cause =
        check_dependencies(context, facts, report) || node_state == NodeState::Tainted;
    if let Some(node_check) = select_check_for_plugin_pod(context, &facts.pod) {
        return node_check.run(context, report) || has_found_cause;
    }
    for volume in &facts.pod.spec.volumes {
        if !facts.volumes.iter().any(|it| it.name == volume.name) {
            has_found_cause |= run_chain(report, format!("volume {}", volume.name), |chain| {
                volume::check_built_in(chain, context, facts, &volume.name)
            });
        }
    }
    has_found_cause
}

/// Whether the pod still needs its node. A terminated pod does not, with two exceptions: the pod is
/// stuck Terminating, so its volumes may still be mounted, or the kubelet has rejected it.
fn depends_on_node(pod: &Pod, is_stuck_terminating: bool) -> bool {
    !pod.has_terminated() || is_stuck_terminating || was_rejected(pod)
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
    let needs_devices =
        !pod.is_being_deleted() && pod.status.extended_resource_claim_status.is_none();
    if context.has_node() && needs_devices {
        for (resource, requested) in pod.spec.peak_device_counts() {
            is_broken |= run_chain(report, format!("resource {resource}"), |chain| {
                device::check_request(chain, context, facts, resource, requested)
            });
        }
    }
    // The claim of a template is deleted as soon as its pod has terminated.
    let is_released = |claim: &&DraClaim| pod.has_terminated() && matches!(claim.claim, Ok(None));
    for claim in facts.claims.iter().filter(|claim| !is_released(claim)) {
        is_broken |= run_chain(report, format!("claim {}", claim.name_in_pod), |chain| {
            dra::check_claim(chain, context, facts, claim)
        });
    }
    is_broken
        | run_chain(report, "devices", |_| {
            fail_link_if_some("health", device::check_allocated_health(context, pod))
        })
}
