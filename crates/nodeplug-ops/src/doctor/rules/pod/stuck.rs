//! Checks the pod's own status, after the rules for its dependencies have found no cause. A pod
//! that is stuck always gets an error here.
//!
//! Codes: `pod-stuck`, `pod-rejected`.

use k8s_openapi::jiff::Timestamp;

use super::{container, termination};
use crate::doctor::facts::objects::{
    Condition, ContainerStatus, Event, POD_START_SECONDS, Pod, seconds_since,
};
use crate::doctor::facts::{NodeContext, PodFacts, PodStage, Stage, is_failing};
use crate::doctor::report::{Finding, Fix, Severity, Stall};
use crate::doctor::rules::chain::{Chain, ChainResult, fail_link, fail_link_if_some};
use crate::doctor::rules::volume::topology;
use crate::doctor::rules::{known_errors, kubectl};

const LINK: &str = "state";
pub(crate) const CODE: &str = "pod-stuck";
/// After this many seconds a pod is stuck, even if one of its steps still appears to make progress.
pub(crate) const MAX_PROGRESS_SECONDS: i64 = 600;

pub(crate) fn check_state(
    chain: &mut Chain<'_>,
    context: &NodeContext<'_>,
    facts: &PodFacts,
) -> ChainResult {
    let pod = &facts.pod;
    let Some(current) = PodStage::of(pod, context.now) else {
        return check_unstuck(chain, context, facts);
    };
    let events = chain.events(&facts.events);
    let waited = seconds_since(current.since, context.now);
    let is_overdue = current.is_overdue(pod, context.now);
    let is_in_progress = chain.report.has_step_in_progress && waited < MAX_PROGRESS_SECONDS;

    let failing = pod
        .container_statuses()
        .find(|it| is_failing(pod, it, context.now));
    let finding = match (current.stage, failing) {
        (Stage::Admission, _) => Some(rejected_finding(pod)),
        (Stage::Termination, _) if is_overdue => Some(termination::finding(context, facts, events)),
        (Stage::Termination, _) => {
            return chain.stop_as_inconclusive(LINK, "the pod is being deleted");
        }
        (Stage::ContainerStart, Some(status)) => {
            Some(container::check(context, facts, status).unwrap_or_else(|| {
                failing_container_finding(
                    pod,
                    status,
                    Stall::new(current.stage, current.since, context.now),
                )
            }))
        }
        _ if !is_overdue || is_in_progress => None,
        (Stage::Scheduling, _) => unscheduled_finding(facts, waited),
        _ => unstarted_finding(context, facts, current, events),
    };
    match finding {
        Some(finding) => fail_link(LINK, finding),
        None => chain.stop_as_inconclusive(LINK, "the pod has not started yet"),
    }
}

fn check_unstuck(
    chain: &mut Chain<'_>,
    context: &NodeContext<'_>,
    facts: &PodFacts,
) -> ChainResult {
    let pod = &facts.pod;
    if pod.status.phase == "Failed" {
        let mut unstarted = pod
            .container_statuses()
            .filter(|it| it.state.terminated.is_some() && container::start_error(it).is_some());
        fail_link_if_some(
            LINK,
            unstarted.find_map(|status| container::check(context, facts, status)),
        )?;
    }
    match pod.status.phase.as_str() {
        "Running" => chain.pass_link(LINK, "the pod is Running"),
        "Succeeded" => chain.pass_link(LINK, "the pod has completed"),
        "Failed" => chain.warn(
            LINK,
            finding(pod, "the pod has failed").with_evidence([&pod.status.message]),
        ),
        _ => return chain.stop_as_inconclusive(LINK, "the pod has not started yet"),
    }
    Ok(())
}

fn finding(pod: &Pod, message: &str) -> Finding {
    let fix = Fix::with_command(
        "Examine the pod and its events to find the cause:",
        kubectl::command("describe", "pod", &pod.metadata),
    );
    Finding::error(CODE, pod.metadata.full_name(), message, fix)
}

fn failing_container_finding(pod: &Pod, status: &ContainerStatus, stall: Stall) -> Finding {
    let name = &status.name;
    if let Some(error) = container::start_error(status) {
        let finding = finding(pod, &format!("the pod's container {name} cannot start"));
        let is_about_image = status
            .waiting_reason()
            .is_some_and(|it| it.contains("Image"));
        let key = if is_about_image {
            "image".to_owned()
        } else {
            known_errors::without_names(&error)
        };
        return known_errors::explain_missing_object(
            finding.with_group_key(&key),
            &error,
            &pod.metadata.namespace,
        )
        .with_evidence([error]);
    }
    let exit = status
        .last_termination()
        .map(|it| format!("it exited with status {} ({})", it.exit_code, it.reason));
    let fix = Fix::with_command("Read the container's log:", kubectl::logs(pod, name));
    let finding = Finding::error(
        CODE,
        pod.metadata.full_name(),
        format!("the pod's container {name} keeps exiting"),
        fix,
    );
    let workload = pod
        .metadata
        .controller()
        .map_or(&pod.metadata.name, |owner| &owner.name);
    // The kubelet has started the container, so the fault is the program's own.
    let stall = Stall {
        waits_for: None,
        ..stall
    };
    finding
        .with_evidence(exit)
        .with_stall(stall)
        .with_group_key(&format!(
            "crash of {name} in {}/{workload}",
            pod.metadata.namespace
        ))
}

fn rejected_finding(pod: &Pod) -> Finding {
    let message = format!(
        "the kubelet on {} refused to admit the pod, and never retries that. After a reboot, this happens if the pod is admitted before its device plugin has registered",
        pod.spec.node_name
    );
    let fix = Fix::with_command(
        "Once the node has the devices or the free attachments, delete the pod, and create it again if no controller does:",
        kubectl::command("delete", "pod", &pod.metadata),
    );
    let finding = Finding::error("pod-rejected", pod.metadata.full_name(), message, fix);
    finding
        .with_evidence([format!("{}: {}", pod.status.reason, pod.status.message)])
        .with_group_key(&pod.status.reason)
}

fn unscheduled_finding(facts: &PodFacts, waited: i64) -> Option<Finding> {
    let pod = &facts.pod;
    let Some(message) = pod.scheduler_message() else {
        let message = format!(
            "the scheduler {} has not placed the pod, and has reported no reason",
            pod.spec.scheduler_name
        );
        return (waited > POD_START_SECONDS)
            .then(|| finding(pod, &message).with_group_key(&pod.spec.scheduler_name));
    };
    if Condition::find(&pod.status.conditions, "PodScheduled")
        .is_some_and(|it| it.reason == "SchedulingGated")
    {
        let finding = finding(
            pod,
            "a scheduling gate holds the pod back, which may be intended",
        );
        return Some(
            finding
                .with_severity(Severity::Warning)
                .with_group_key("gate"),
        );
    }
    Some(
        topology::explain_scheduler_message(facts, message).unwrap_or_else(|| {
            let finding = finding(pod, "the scheduler has found no node for the pod");
            finding
                .with_evidence([message])
                .with_group_key(&known_errors::without_names(message))
        }),
    )
}

/// Explains a scheduled pod whose containers have not been created.
fn unstarted_finding(
    context: &NodeContext<'_>,
    facts: &PodFacts,
    current: PodStage,
    events: &[Event],
) -> Option<Finding> {
    let pod = &facts.pod;
    let stall = |stage| Stall::new(stage, current.since, context.now);
    let waited = seconds_since(current.since, context.now);
    let pull = Event::latest_of(events, &["Pulling", "Pulled"]).filter(|it| it.reason == "Pulling");
    let warning = Event::latest(events, |it| {
        it.is_warning()
            && it.reason != "FailedScheduling"
            && it.time() >= pull.and_then(Event::time)
    });

    if let Some((stage, event)) = agents_failure(events, context.now) {
        let message = match stage {
            Stage::Admission => "the node cannot allocate the pod's devices",
            _ => "the node cannot prepare one of the pod's containers",
        };
        let finding = finding(pod, message).with_evidence([&event.message]);
        return Some(
            finding
                .with_stall(stall(stage))
                .with_group_key(&known_errors::without_names(&event.message)),
        );
    }

    let (stage, message, evidence) = match (warning, pull) {
        (Some(event), _)
            if ["FailedCreatePodSandBox", "NetworkNotReady"].contains(&event.reason.as_str()) =>
        {
            (
                Stage::Sandbox,
                "the container runtime cannot create the pod's sandbox".to_owned(),
                Some(event),
            )
        }
        (Some(event), _)
            if event.message.starts_with("Startup probe") && waited < MAX_PROGRESS_SECONDS =>
        {
            return None;
        }
        (None, Some(event))
            if seconds_since(event.first_time(), context.now) < MAX_PROGRESS_SECONDS =>
        {
            return None;
        }
        (Some(event), _)
            if known_errors::is_transient(&event.message) && waited <= POD_START_SECONDS =>
        {
            return None;
        }
        (None, Some(event)) => (
            Stage::ContainerStart,
            "the node is still pulling the pod's image".to_owned(),
            Some(event),
        ),
        (None, None) if waited <= POD_START_SECONDS => return None,
        _ if pod.status.start_time.is_none() => (
            Stage::Admission,
            format!(
                "the kubelet on {} has not accepted the pod",
                pod.spec.node_name
            ),
            warning,
        ),
        _ if current.stage == Stage::Mount => {
            (Stage::Mount, describe_wait_for_volumes(facts), warning)
        }
        _ => (
            current.stage,
            "the kubelet has not created the pod's containers".to_owned(),
            warning,
        ),
    };
    let key = evidence
        .map(|it| known_errors::without_names(&it.message))
        .unwrap_or_default();
    let mut finding = finding(pod, &message).with_evidence(evidence.map(|it| &it.message));
    if evidence.is_none() {
        let advice = format!(
            "The pod has no event about this. Look for it in the kubelet's log on {}:",
            pod.spec.node_name
        );
        finding.fix = Fix::with_command(advice, kubectl::kubelet_log(pod));
    }
    Some(finding.with_stall(stall(stage)).with_group_key(&key))
}

/// Returns a current failure that only an event shows. A kubelet also writes these failures to the pod's
/// status, but a node agent that is built on nodeplug may not.
pub(super) fn agents_failure(events: &[Event], now: Timestamp) -> Option<(Stage, &Event)> {
    let event = Event::latest_of(
        events,
        &[
            "UnexpectedAdmissionError",
            "Failed",
            "Pulling",
            "Pulled",
            "Created",
            "Started",
        ],
    )?;
    let stage = match event.reason.as_str() {
        "UnexpectedAdmissionError" => Stage::Admission,
        "Failed" => Stage::ContainerStart,
        _ => return None,
    };
    event.is_recent(now).then_some((stage, event))
}

fn describe_wait_for_volumes(facts: &PodFacts) -> String {
    let names = Vec::from_iter(facts.volumes.iter().map(|it| it.name_in_events()));
    if names.is_empty() {
        return "the kubelet has not finished setting up the pod's volumes and its sandbox"
            .to_owned();
    }
    let mut message = format!(
        "the kubelet has not finished setting up the pod, and may be waiting for a mount of {} that hangs",
        names.join(", ")
    );
    let security = &facts.pod.spec.security_context;
    if security.fs_group.is_some() && security.fs_group_change_policy != "OnRootMismatch" {
        message += ". The pod also sets fsGroup without fsGroupChangePolicy: OnRootMismatch, so the kubelet first changes the owner of every file, which can take hours";
    }
    message
}
