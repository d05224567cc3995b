//! Runs all the chains of one pod. If none of them is broken, checks the pod's own status.
//!
//! Code: `pod-stuck`.

use super::node::check_for_plugin_pod;
use super::{Chain, Outcome, broken, csi, device, dra, follow, kubectl, readiness, taints, volume};
use crate::doctor::facts::objects::{Event, POD_START_SECONDS, Pod, seconds};
use crate::doctor::facts::remote::{NodeContext, PodFacts};
use crate::doctor::report::{Finding, Report};

const LINK: &str = "state";
/// The number of seconds after its grace period within which a deleted pod should be gone.
const TERMINATION_SECONDS: i64 = 30;

/// The result of checking a pod's node.
#[derive(PartialEq)]
enum NodeState {
    Ready,
    /// A start-up taint keeps the pod off the node.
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
        follow(report, "pod", |chain| check_state(chain, context, facts));
    }
}

/// Checks a pod that has not started on a Ready node.
pub(super) fn check_waiting(context: &NodeContext<'_>, facts: &PodFacts, report: &mut Report) {
    let created = facts.pod.metadata.creation_timestamp.unwrap_or(context.now);
    let is_late = seconds(created, context.now) > POD_START_SECONDS;
    if !check_dependencies(context, facts, report) && is_late {
        follow(report, "pod", |chain| check_state(chain, context, facts));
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

fn check_state(chain: &mut Chain<'_>, context: &NodeContext<'_>, facts: &PodFacts) -> Outcome {
    let pod = &facts.pod;
    let stuck = |why: &str, evidence: Option<&str>| {
        let message = format!("{why}, and no plugin problem was found that explains it");
        let finding = Finding::warning(
            "pod-stuck",
            pod.metadata.full_name(),
            message,
            "Check the pod's events:",
        );
        broken(
            LINK,
            finding
                .with_command(kubectl::on("describe", "pod", &pod.metadata))
                .with_evidence(evidence),
        )
    };

    if let Some(deadline) = pod.metadata.deletion_timestamp
        && seconds(deadline, context.now) > TERMINATION_SECONDS
    {
        return stuck("the pod is stuck in Terminating", None);
    }
    if pod.status.phase == "Failed" {
        return stuck(
            "the pod has failed",
            Some(pod.status.message.as_str()).filter(|message| !message.is_empty()),
        );
    }
    if let Some(message) = pod.scheduler_message() {
        return stuck("the pod is not scheduled", Some(message));
    }
    for status in pod
        .container_statuses()
        .filter(|status| !status.is_being_created())
    {
        if let Some(waiting) = &status.state.waiting {
            let message = format!("{}: {}", waiting.reason, waiting.message);
            return stuck(
                &format!("the pod's container {} is not running", status.name),
                Some(&message),
            );
        }
    }

    if pod.is_being_prepared() {
        let events = chain
            .optional(&facts.events)
            .map(Vec::as_slice)
            .unwrap_or_default();
        let failure = Event::latest(events, |event| {
            event.is_warning() && event.reason != "FailedScheduling"
        });
        // An inconclusive chain has already explained the same event more precisely.
        if let Some(event) = failure.filter(|_| !chain.report.is_inconclusive()) {
            return stuck("the pod has not started", Some(&event.message));
        }
    }
    match pod.status.phase.as_str() {
        "Running" => chain.ok(LINK, "the pod is Running"),
        "Succeeded" => chain.ok(LINK, "the pod has completed"),
        _ => return chain.inconclusive(LINK, "the pod has not started yet"),
    }
    Ok(())
}
