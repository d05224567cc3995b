//! Compares the CSI drivers that a node has, or that its pods need, with the node's CSINode.
//!
//! Codes: `missing-from-csinode`, `csinode-out-of-date`, `orphaned-csinode-entry`.

use std::collections::BTreeSet;

use nodeplug_wire::proto::registration::CSI_PLUGIN;
use nodeplug_wire::rules;

use super::instance::{Instance, Presence};
use super::{RespondingPlugin, topology};
use crate::doctor::facts::host::NodeInfo;
use crate::doctor::facts::objects::{CsiNodeDriver, Node};
use crate::doctor::facts::{Log, NodeContext, NodeFacts, RegistrationState, listed_drivers};
use crate::doctor::report::{Finding, Report};
use crate::doctor::rules::volume;
use crate::doctor::shell::quote;
use crate::survey::Source;

/// Since this minor version, the kubelet retries a failed registration.
const RETRIES_SINCE_MINOR: u32 = 36;

/// Returns a finding if the node's CSINode does not list the driver.
pub(crate) fn check_listed(node: &NodeFacts, driver: &Instance<'_>) -> Option<Finding> {
    let name = driver.name;
    if node.csinode.is_err() || node.listed_driver(name).is_some() {
        return None;
    }

    let users_clause = volume::needed_by_clause(
        node,
        |source| matches!(source, Source::Csi(used) if used == name),
    );
    let mut message = format!(
        "the node is missing {name}{users_clause}: the CSINode does not list the driver{}",
        driver.presence_sentence()
    );
    if driver.is_running() {
        message = format!("{message}. {}", why_not_listed(node, driver));
    }
    // If nothing is known about the driver's process, the finding is about the node that lacks it.
    let subject = match driver.presence {
        Presence::NotSearched { node } => node,
        _ => name,
    };
    Some(
        Finding::error(
            "missing-from-csinode",
            subject,
            message,
            driver.fix_for_registration(),
        )
        .with_plugin(name),
    )
}

/// Returns a sentence on why a running driver is missing from the CSINode.
fn why_not_listed(node: &NodeFacts, driver: &Instance<'_>) -> &'static str {
    if let Some(pod) = driver.pod()
        && pod.registration_state() == Some(RegistrationState::Waiting)
    {
        if pod
            .workload
            .log()
            .is_some_and(Log::has_any_registration_result)
        {
            return "The registrar has recreated its socket, which the kubelet normally notices \
                    within seconds";
        }
        return "The kubelet has not called the registrar. Run doctor with --image to find out why";
    }
    match node.known_node().and_then(Node::kubelet_minor_version) {
        Some(RETRIES_SINCE_MINOR..) => {
            "Either registration failed and the kubelet will retry within 2 minutes, or the \
             CSINode was replaced"
        }
        Some(_) => {
            "Either registration failed, which this kubelet does not retry, or the CSINode was \
             replaced"
        }
        None => {
            "Either registration failed, which kubelets before 1.36 do not retry, or the CSINode \
             was replaced"
        }
    }
}

/// Checks that the CSINode lists each driver that the node's pods use. Drivers for which `report`
/// already has an error are ignored.
pub(crate) fn check_needed(node: &NodeFacts, report: &mut Report) {
    for name in BTreeSet::from_iter(node.used_csi_drivers()) {
        let driver = Instance::new(name, Presence::NotSearched { node: &node.name });
        if let Some(finding) = check_listed(node, &driver)
            && !report.has_error_for(name)
        {
            report.add(finding);
        }
    }
}

/// Checks that each working driver's CSINode entry matches its `NodeGetInfo` response.
pub(crate) fn check_drivers(
    context: &NodeContext<'_>,
    plugins: &[RespondingPlugin],
    report: &mut Report,
) {
    // The finding of a failed handshake already says why a driver is not listed.
    for plugin in plugins.iter().filter(|plugin| plugin.passed_handshake) {
        let Some(info) = &plugin.node_info else {
            continue;
        };
        let mut segments = info.topology.iter();
        let finding = segments
            .find_map(|(key, value)| topology::check(context, &plugin.name, key, value))
            .or_else(|| check_listed(context.node, &plugin.instance()));

        if let Some(finding) = finding {
            report.add(finding);
        } else if let Some(entry) = context.node.listed_driver(&plugin.name) {
            check_entry(info, entry, report);
        }
    }
}

/// Reports each CSINode entry whose driver is not in `plugins`. `plugins` must contain every plugin
/// on the node.
pub(crate) fn check_orphans(node: &NodeFacts, plugins: &[RespondingPlugin], report: &mut Report) {
    for entry in listed_drivers(node.known_csinode()) {
        let is_responding = plugins
            .iter()
            .any(|plugin| plugin.plugin_type == CSI_PLUGIN && plugin.name == entry.name);
        if is_responding {
            continue;
        }

        let message = "the CSINode lists this driver, but the driver does not respond on this \
                       node. Pods that need it will be scheduled here and then get stuck";
        let advice = "Start the driver, or remove its entry from the CSINode:";
        let command = format!("kubectl edit csinode {}", quote(&node.name));
        let finding = Finding::warning("orphaned-csinode-entry", &entry.name, message, advice);
        report.add(finding.with_command(command).with_plugin(&entry.name));
    }
}

/// Compares an entry with the driver's current response. The kubelet writes the entry at
/// registration, and the driver's response may change later.
fn check_entry(info: &NodeInfo, entry: &CsiNodeDriver, report: &mut Report) {
    let mut compare = |field: &str, listed: &str, reported: &str| {
        if listed != reported {
            let message = format!(
                "the CSINode has the {field} {listed}, but the driver now reports {reported}"
            );
            let fix = "Restart the driver's registrar container, so that it registers again.";
            report.add(
                Finding::error("csinode-out-of-date", &entry.name, message, fix)
                    .with_plugin(&entry.name),
            );
        }
    };

    compare("node ID", &entry.node_id, &info.node_id);

    let listed = describe_limit(entry.allocatable.as_ref().and_then(|limit| limit.count));
    let reported = describe_limit(rules::volume_limit(info.max_volumes_per_node));
    compare("volume limit", &listed, &reported);

    let listed = describe_keys(entry.topology_keys.iter());
    let reported = describe_keys(info.topology.keys());
    compare("topology keys", &listed, &reported);
}

fn describe_limit(limit: Option<i32>) -> String {
    match limit {
        Some(count) => count.to_string(),
        None => "none".to_owned(),
    }
}

/// Formats the keys in sorted order, so that equal sets produce equal text.
fn describe_keys<'a>(keys: impl Iterator<Item = &'a String>) -> String {
    let sorted = BTreeSet::from_iter(keys);
    format!("{:?}", Vec::from_iter(sorted))
}

#[cfg(test)]
mod tests {
    use crate::doctor::facts::objects::CsiNode;
    use crate::survey::VolumeUse;
    use k8s_openapi::jiff::Timestamp;
    use serde_json::json;

    use super::*;
    use crate::doctor::facts::{InstalledPlugins, csinode_with_drivers};

    /// Returns a working driver `d`. It matches `csinode_with_drivers(&["d"])` unless `change`
    /// modifies it.
    fn driver(change: impl FnOnce(&mut NodeInfo)) -> RespondingPlugin {
        let mut info = NodeInfo {
            node_id: "id".into(),
            ..NodeInfo::default()
        };
        change(&mut info);
        RespondingPlugin {
            plugin_type: CSI_PLUGIN.into(),
            name: "d".into(),
            node_info: Some(info),
            passed_handshake: true,
            ..RespondingPlugin::default()
        }
    }

    fn set_zone(info: &mut NodeInfo, zone: &str) {
        info.topology.insert("zone".into(), zone.into());
    }

    /// Returns a Node in the zone `east` that has this CSINode.
    fn node(csinode: CsiNode) -> NodeFacts {
        let mut node = Node::default();
        node.metadata.labels.insert("zone".into(), "east".into());
        NodeFacts {
            node: Ok(Some(node)),
            csinode: Ok(Some(csinode)),
            ..NodeFacts::empty("n")
        }
    }

    fn check_with_csinode(driver: RespondingPlugin, csinode: CsiNode) -> Report {
        let (installed, node) = (InstalledPlugins::empty(), node(csinode));
        let context = NodeContext::new(&installed, &node, Timestamp::UNIX_EPOCH, []);
        let mut report = Report::default();
        check_drivers(&context, &[driver], &mut report);
        report
    }

    fn check(driver: RespondingPlugin, listed: &[&str]) -> Report {
        check_with_csinode(driver, csinode_with_drivers(listed))
    }

    #[test]
    fn the_message_says_that_the_kubelet_retries_since_1_36() {
        let reason_for = |version: &str| {
            let object = json!({"status": {"nodeInfo": {"kubeletVersion": version}}});
            let mut node = NodeFacts::empty("n");
            node.node = Ok(serde_json::from_value(object).unwrap());
            why_not_listed(&node, &driver(|_| {}).instance())
        };
        assert!(reason_for("v1.35.2").contains("does not retry"));
        assert!(reason_for("v1.36.0").contains("will retry"));
    }

    #[test]
    fn a_needed_driver_is_reported_once_and_counts_each_pod_once() {
        let used = |pod: &str, driver: &str| VolumeUse {
            pod: pod.into(),
            node: "n".into(),
            volume: "v".into(),
            source: Source::Csi(driver.into()),
        };
        let mut node = node(csinode_with_drivers(&["here"]));
        node.volume_uses = Ok(vec![
            used("b", "d"),
            used("a", "d"),
            used("a", "d"),
            used("c", "here"),
        ]);

        let mut report = Report::default();
        check_needed(&node, &mut report);

        assert_eq!(report.finding_summaries(), ["missing-from-csinode n"]);
        assert_eq!(
            report.findings[0].message,
            "the node is missing d, which 2 pods need, such as a: the CSINode does not list the \
             driver"
        );
    }

    #[test]
    fn a_driver_that_matches_its_entry_has_no_finding() {
        assert!(check(driver(|_| {}), &["d"]).is_clean());
    }

    #[test]
    fn a_working_driver_must_be_listed() {
        let report = check(driver(|_| {}), &["other"]);
        assert_eq!(report.finding_summaries(), ["missing-from-csinode d"]);
    }

    #[test]
    fn a_driver_that_failed_its_handshake_is_not_reported_again() {
        let mut failed = driver(|_| {});
        failed.passed_handshake = false;
        assert!(check(failed, &[]).is_clean());
    }

    #[test]
    fn a_topology_collision_explains_a_missing_entry() {
        let report = check(driver(|info| set_zone(info, "west")), &[]);
        assert_eq!(report.finding_summaries(), ["topology-collision d"]);
    }

    #[test]
    fn relabeling_is_suggested_only_if_no_other_driver_uses_the_key() {
        let fix_when_other_driver_uses = |key: &str| {
            let mut csinode = csinode_with_drivers(&["other"]);
            csinode.spec.drivers[0].topology_keys = vec![key.into()];
            let report = check_with_csinode(driver(|info| set_zone(info, "west")), csinode);
            report.findings[0].fix.clone()
        };

        assert!(
            fix_when_other_driver_uses("rack")
                .command
                .unwrap()
                .ends_with("zone=west --overwrite")
        );
        assert!(
            fix_when_other_driver_uses("zone")
                .advice
                .starts_with("Do not change the label, because other")
        );
    }

    #[test]
    fn each_outdated_field_of_an_entry_is_reported() {
        let changed = driver(|info| {
            info.node_id = "new".into();
            info.max_volumes_per_node = 5;
            set_zone(info, "east");
        });
        let report = check(changed, &["d"]);

        let messages: Vec<_> = report.findings.iter().map(|f| f.message.as_str()).collect();
        let expected = [
            "the CSINode has the node ID id, but the driver now reports new",
            "the CSINode has the volume limit none, but the driver now reports 5",
            r#"the CSINode has the topology keys [], but the driver now reports ["zone"]"#,
        ];
        assert_eq!(messages, expected);
    }

    #[test]
    fn an_entry_whose_driver_does_not_respond_is_orphaned() {
        let node = node(csinode_with_drivers(&["d", "gone"]));

        let mut report = Report::default();
        check_orphans(&node, &[driver(|_| {})], &mut report);
        assert_eq!(report.finding_summaries(), ["orphaned-csinode-entry gone"]);
    }
}
