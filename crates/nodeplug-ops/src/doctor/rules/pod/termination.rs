//! Explains a pod that is stuck Terminating.
//!
//! The kubelet stops the containers, unprepares the DRA claims, unmounts the volumes, and only then
//! deletes the pod. The API server then waits for the pod's finalizers.
//!
//! Code: `unmount-stuck`.

use super::stuck;
use crate::doctor::facts::objects::{Event, seconds_since};
use crate::doctor::facts::{NodeContext, PodFacts, Stage};
use crate::doctor::report::{Finding, Fix, Stall, format_age};
use crate::doctor::rules::kubectl;
use crate::doctor::rules::node::readiness;

/// Returns a clause such as "the pod has been stuck Terminating for 12m".
fn describe(context: &NodeContext<'_>, facts: &PodFacts) -> String {
    let seconds = seconds_since(facts.pod.metadata.deletion_requested_at(), context.now);
    format!(
        "the pod has been stuck Terminating for {}",
        format_age(seconds)
    )
}

/// Whether the kubelet has done its part. Its final deletion sets the grace period to zero.
fn is_done_on_node(facts: &PodFacts) -> bool {
    facts
        .pod
        .metadata
        .deletion_grace_period_seconds
        .unwrap_or(0)
        == 0
        && !facts.pod.metadata.finalizers.is_empty()
}

/// Returns the finding for a cause that has nothing to do with the node's plugins.
pub(super) fn check_finalizers_and_node(
    context: &NodeContext<'_>,
    facts: &PodFacts,
) -> Option<Finding> {
    let (metadata, state) = (&facts.pod.metadata, describe(context, facts));
    if is_done_on_node(facts) {
        let message = format!(
            "{state}, because it has the finalizer {}",
            metadata.finalizers.join(", ")
        );
        let advice = "Start the controller that owns the finalizer. Removing the finalizer yourself skips that controller's cleanup.";
        let stall = Stall::new(
            Stage::Termination,
            metadata.deletion_requested_at(),
            context.now,
        );
        let finding = Finding::error(stuck::CODE, metadata.full_name(), message, advice);
        return Some(
            finding
                .with_group_key(&metadata.finalizers.join(" "))
                .with_stall(stall.waiting_for("the finalizer's controller")),
        );
    }
    let node = context
        .node
        .known_node()
        .filter(|node| node.is_known_not_ready())?;
    let message = format!(
        "the Node is NotReady, so its kubelet cannot stop pods or unmount volumes, and {state}"
    );
    let finding = Finding::error(
        "node-not-ready",
        node.name(),
        message,
        readiness::fix_for_down_node(node.name()),
    );
    Some(finding.with_evidence(node.ready_condition().map(|it| &it.message)))
}

/// Returns the finding for a pod whose node and plugins show no problem.
pub(super) fn finding(context: &NodeContext<'_>, facts: &PodFacts, events: &[Event]) -> Finding {
    let (pod, state) = (&facts.pod, describe(context, facts));
    let read_log = |advice: &str| {
        let advice = format!(
            "{advice} The error is only in the kubelet's log, so run this on {}:",
            pod.spec.node_name
        );
        Fix::with_command(advice, kubectl::kubelet_log(pod))
    };

    let failed_kill =
        Event::latest_of(events, &["FailedKillPod"]).filter(|it| it.is_recent(context.now));
    let volumes = Vec::from_iter(facts.volumes.iter().map(|volume| match volume.csi() {
        Some(csi) => format!("{} (driver {})", csi.name, csi.driver),
        None => volume.name_in_events().to_owned(),
    }));
    if failed_kill.is_some()
        || !pod.has_no_running_container()
        || (volumes.is_empty() && facts.claims.is_empty())
    {
        let mut message = format!("{state}: the kubelet has not finished stopping it");
        if !volumes.is_empty() {
            message += &format!(
                ". A process cannot be killed while it waits for a hung volume, and the pod uses {}",
                volumes.join(", ")
            );
        }
        let finding = Finding::error(
            stuck::CODE,
            pod.metadata.full_name(),
            message,
            read_log("Find the step that fails."),
        );
        return finding
            .with_evidence(failed_kill.map(|it| &it.message))
            .with_group_key(&pod.spec.node_name);
    }

    let claims = facts
        .claims
        .iter()
        .filter_map(|it| it.claim.as_ref().ok()?.as_ref()?.allocated_drivers());
    let dra_drivers = Vec::from_iter(claims.flatten());
    let mut steps = Vec::new();
    if !volumes.is_empty() {
        steps.push(format!("unmounted {}", volumes.join(", ")));
    }
    if !dra_drivers.is_empty() {
        steps.push(format!(
            "had {} unprepare its devices",
            dra_drivers.join(", ")
        ));
    }
    let subject = facts
        .csi_drivers()
        .chain(dra_drivers)
        .next()
        .map_or(pod.metadata.full_name(), String::from);
    let message = format!(
        "{state}: its containers have stopped, but the kubelet has not {}",
        steps.join(", or has not ")
    );
    let fix = read_log(
        "Fix the error that the driver returns, because deleting the pod with --force would leave the volume mounted and attached.",
    );
    let stall = Stall::new(
        Stage::Unmount,
        pod.metadata.deletion_requested_at(),
        context.now,
    );
    Finding::error("unmount-stuck", subject, message, fix)
        .with_evidence([format!("the pod is {}", pod.metadata.full_name())])
        .with_stall(stall)
}
