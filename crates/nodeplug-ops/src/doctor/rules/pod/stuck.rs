//! Finds the pods in a cluster that are waiting for their volumes on nodes that seem healthy.
//!
//! Code: `pod-stuck`.

use std::collections::{BTreeSet, HashMap, HashSet};

use k8s_openapi::jiff::Timestamp;

use super::advice::examine_pod_command;
use crate::doctor::facts::objects::{POD_START_SECONDS, seconds};
use crate::doctor::facts::remote::NodeFacts;
use crate::doctor::report::{Finding, Report};

/// `waiting` maps each pod to the time when it started waiting. Call this after the node checks,
/// because it ignores the nodes that already have an error.
pub(crate) fn check(
    nodes: &[NodeFacts],
    waiting: &HashMap<String, Timestamp>,
    now: Timestamp,
    report: &mut Report,
) {
    let is_late = |pod: &str| {
        let since = waiting.get(pod);
        since.is_some_and(|&since| seconds(since, now) > POD_START_SECONDS)
    };

    let mut explained = HashSet::new();
    for finding in report.findings() {
        if finding.is_error() {
            explained.extend(finding.nodes());
        }
    }
    let mut late_pods = BTreeSet::new();
    for node in nodes.iter().filter(|node| !explained.contains(&node.name)) {
        let pods = node.uses.iter().flatten().map(|used| used.pod.as_str());
        late_pods.extend(pods.filter(|pod| is_late(pod)));
    }

    let Some(&first) = late_pods.first() else {
        return;
    };
    let others = match late_pods.len() - 1 {
        0 => String::new(),
        count => format!(". The same is true of {count} more"),
    };
    let message = format!(
        "the pod uses a plugin's volume, and has been waiting to start for over a minute{others}"
    );
    let finding = Finding::warning(
        "pod-stuck",
        first,
        message,
        "Examine the pod to find the cause:",
    );
    report.add(
        finding
            .with_command(examine_pod_command(first))
            .with_evidence(late_pods.iter().skip(1)),
    );
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::survey::{Source, VolumeUse};

    /// Checks a node whose pod `shop/web` has waited since `time`. It is 12:00 now.
    fn check_pod(time: &str, mut report: Report) -> Vec<String> {
        let at = |time: &str| format!("2026-01-01T{time}Z").parse().unwrap();
        let mut node = NodeFacts::empty("n");
        node.uses = Ok(vec![VolumeUse {
            pod: "shop/web".into(),
            node: "n".into(),
            volume: "v".into(),
            source: Source::Csi("d".into()),
        }]);
        let waiting = HashMap::from([("shop/web".to_owned(), at(time))]);

        check(&[node], &waiting, at("12:00:00"), &mut report);
        report.summary()
    }

    #[test]
    fn a_pod_is_stuck_after_a_minute() {
        assert_eq!(check_pod("11:59:30", Report::empty()), [""; 0]);
        assert_eq!(
            check_pod("11:58:00", Report::empty()),
            ["pod-stuck shop/web"]
        );
    }

    #[test]
    fn a_pod_on_a_node_with_a_known_cause_is_not_reported_again() {
        let mut report = Report::empty();
        report.add(Finding::error("driver-crashes", "d", "", "").on_nodes(["n"]));

        assert_eq!(check_pod("11:58:00", report), ["driver-crashes d"]);
    }
}
