//! Finds pods that are not running, although no other rule has found a problem.
//!
//! Code: `pod-stuck`.

use std::collections::{BTreeSet, HashMap, HashSet};

use k8s_openapi::jiff::Timestamp;

use crate::doctor::facts::objects::{Event, POD_START_SECONDS, Pod, seconds_between};
use crate::doctor::facts::{NodeContext, NodeFacts, PodFacts};
use crate::doctor::report::{Finding, Fix, Report};
use crate::doctor::rules::chain::{Chain, ChainResult, fail_link};
use crate::doctor::rules::kubectl;
use crate::doctor::shell::quote;

const LINK: &str = "state";
/// How many seconds a deleted pod may remain after its grace period before it counts as stuck.
const TERMINATION_TIMEOUT_SECONDS: i64 = 30;

/// Returns the finding for the pod `name`. `examined_pod` is the pod's object if its dependencies
/// have been checked. Otherwise the fix suggests running `doctor` on the pod.
fn stuck_finding(name: &str, examined_pod: Option<&Pod>, why: &str) -> Finding {
    let message = format!("{why}, and no plugin problem was found that explains it");
    let command = match examined_pod {
        Some(pod) => kubectl::command("describe", "pod", &pod.metadata),
        None => format!("nodeplug doctor --pod {}", quote(name)),
    };
    let fix = Fix::with_command("Examine the pod and its events to find the cause:", command);
    Finding::warning("pod-stuck", name, message, fix)
}

/// Checks the status of a pod whose chains are not broken.
pub(crate) fn check_state(
    chain: &mut Chain<'_>,
    context: &NodeContext<'_>,
    facts: &PodFacts,
) -> ChainResult {
    let pod = &facts.pod;
    let fail_as_stuck = |why: &str, evidence: Option<&str>| {
        let finding = stuck_finding(&pod.metadata.full_name(), Some(pod), why);
        fail_link(LINK, finding.with_evidence(evidence))
    };

    if let Some(deadline) = pod.metadata.deletion_timestamp
        && seconds_between(deadline, context.now) > TERMINATION_TIMEOUT_SECONDS
    {
        return fail_as_stuck("the pod is stuck in Terminating", None);
    }
    if pod.status.phase == "Failed" {
        return fail_as_stuck(
            "the pod has failed",
            Some(pod.status.message.as_str()).filter(|message| !message.is_empty()),
        );
    }
    if let Some(message) = pod.scheduler_message() {
        return fail_as_stuck("the pod is not scheduled", Some(message));
    }
    for status in pod
        .container_statuses()
        .filter(|status| !status.is_being_created())
    {
        if let Some(waiting) = &status.state.waiting {
            let message = format!("{}: {}", waiting.reason, waiting.message);
            return fail_as_stuck(
                &format!("the pod's container {} is not running", status.name),
                Some(&message),
            );
        }
    }

    if pod.is_being_prepared() {
        let events = chain
            .ok_or_record_skipped(&facts.events)
            .map(Vec::as_slice)
            .unwrap_or_default();
        let failure = Event::latest(events, |event| {
            event.is_warning() && event.reason != "FailedScheduling"
        });
        // If the report is inconclusive, an earlier chain may have explained this event already,
        // for example as a mount that the kubelet has not retried yet. Do not report the pod as
        // stuck in that case.
        if let Some(event) = failure.filter(|_| !chain.report.is_inconclusive()) {
            return fail_as_stuck("the pod has not started", Some(&event.message));
        }
    }
    match pod.status.phase.as_str() {
        "Running" => chain.pass_link(LINK, "the pod is Running"),
        "Succeeded" => chain.pass_link(LINK, "the pod has completed"),
        _ => return chain.stop_as_inconclusive(LINK, "the pod has not started yet"),
    }
    Ok(())
}

/// Finds the pods in a cluster that are waiting for their volumes on nodes that seem healthy.
///
/// `waiting_since` maps each pod to the time when it started waiting. Call this after the node
/// checks, because it ignores the nodes that already have an error.
pub(crate) fn check_waiting_pods(
    nodes: &[NodeFacts],
    waiting_since: &HashMap<String, Timestamp>,
    now: Timestamp,
    report: &mut Report,
) {
    let is_overdue = |pod: &str| {
        let since = waiting_since.get(pod);
        since.is_some_and(|&since| seconds_between(since, now) > POD_START_SECONDS)
    };

    let mut nodes_with_errors = HashSet::new();
    for finding in &report.findings {
        if finding.is_error() {
            nodes_with_errors.extend(&finding.nodes);
            nodes_with_errors.extend(finding.is_missing_driver().then_some(&finding.subject));
        }
    }
    let mut overdue_pods = BTreeSet::new();
    for node in nodes
        .iter()
        .filter(|node| !nodes_with_errors.contains(&node.name))
    {
        let pods = node
            .volume_uses
            .iter()
            .flatten()
            .map(|used| used.pod.as_str());
        overdue_pods.extend(pods.filter(|pod| is_overdue(pod)));
    }

    let Some(&first) = overdue_pods.first() else {
        return;
    };
    let why = match overdue_pods.len() - 1 {
        0 => "the pod has a plugin's volume and has been waiting to start for over a minute".into(),
        count => format!(
            "the pod and {count} more have a plugin's volume and have been waiting to start for \
             over a minute"
        ),
    };
    report.add(stuck_finding(first, None, &why).with_evidence(overdue_pods.iter().skip(1)));
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::survey::{Source, VolumeUse};

    /// Checks a node whose pod `shop/web` has waited since `time`. It is 12:00 now.
    fn check_pod(time: &str, mut report: Report) -> Vec<String> {
        let at = |time: &str| format!("2026-01-01T{time}Z").parse().unwrap();
        let mut node = NodeFacts::empty("n");
        node.volume_uses = Ok(vec![VolumeUse {
            pod: "shop/web".into(),
            node: "n".into(),
            volume: "v".into(),
            source: Source::Csi("d".into()),
        }]);
        let waiting = HashMap::from([("shop/web".to_owned(), at(time))]);

        check_waiting_pods(&[node], &waiting, at("12:00:00"), &mut report);
        report.finding_summaries()
    }

    #[test]
    fn a_pod_is_stuck_after_a_minute() {
        assert_eq!(check_pod("11:59:30", Report::default()), [""; 0]);
        assert_eq!(
            check_pod("11:58:00", Report::default()),
            ["pod-stuck shop/web"]
        );
    }

    #[test]
    fn a_pod_on_a_node_with_a_known_cause_is_not_reported_again() {
        let mut report = Report::default();
        report.add(Finding::error("driver-crashes", "d", "", "").with_nodes(["n"]));

        assert_eq!(check_pod("11:58:00", report), ["driver-crashes d"]);
    }
}
