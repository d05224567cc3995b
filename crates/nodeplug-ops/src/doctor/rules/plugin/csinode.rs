//! Compares the CSI drivers that respond on a node with the node's CSINode and labels.
//!
//! Codes: `missing-from-csinode`, `csinode-out-of-date`, `orphaned-csinode-entry`.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::storage::v1::{CSINode, CSINodeDriver};
use nodeplug_wire::proto::csi::NodeGetInfoResponse;
use nodeplug_wire::proto::registration::CSI_PLUGIN;
use nodeplug_wire::rules;

use super::advice::why_not_listed;
use super::topology::{self, Collision};
use crate::doctor::facts::cluster::{listed_driver, listed_drivers};
use crate::doctor::facts::objects::Node;
use crate::doctor::facts::plugin::Plugin;
use crate::doctor::report::{Finding, Report};
use crate::doctor::shell::quote;

const REGISTER_AGAIN: &str =
    "Restart the driver's registrar container, so that it registers again.";

/// Checks that each working driver's CSINode entry matches its `NodeGetInfo` response.
pub(crate) fn check_drivers(
    plugins: &[Plugin],
    node: &Node,
    csinode: Option<&CSINode>,
    report: &mut Report,
) {
    for plugin in plugins {
        // The finding of a failed handshake already says why the driver is not listed.
        if !plugin.passed_handshake {
            continue;
        }
        let Some(info) = &plugin.node_info else {
            continue;
        };
        let name = &plugin.name;

        if let Some(collision) = find_collision(info, node) {
            let other_user = topology::other_user(&collision.key, name, csinode);
            report.add(collision.finding(name, node.name(), other_user));
        } else if let Some(entry) = listed_driver(csinode, name) {
            check_entry(info, entry, report);
        } else {
            let message = format!(
                "the driver responds correctly, but the CSINode does not list it. {}",
                why_not_listed(node)
            );
            report.add(
                Finding::error("missing-from-csinode", name, message, REGISTER_AGAIN)
                    .with_plugin(name),
            );
        }
    }
}

/// Finds CSINode entries whose driver is not in `plugins`, which must be the node's complete list.
pub(crate) fn check_orphans(
    plugins: &[Plugin],
    node: &Node,
    csinode: Option<&CSINode>,
    report: &mut Report,
) {
    for entry in listed_drivers(csinode) {
        let answers = plugins
            .iter()
            .any(|plugin| plugin.plugin_type == CSI_PLUGIN && plugin.name == entry.name);
        if answers {
            continue;
        }

        let message = "the CSINode lists this driver, but the driver does not respond on this \
                       node. Pods that need it will be scheduled here and then get stuck";
        let advice = "Start the driver, or remove its entry from the CSINode:";
        let command = format!("kubectl edit csinode {}", quote(node.name()));
        let finding = Finding::warning("orphaned-csinode-entry", &entry.name, message, advice);
        report.add(finding.with_command(command).with_plugin(&entry.name));
    }
}

fn find_collision(info: &NodeGetInfoResponse, node: &Node) -> Option<Collision> {
    for (key, reported) in topology(info) {
        if let Some(label) = node.metadata.labels.get(&key)
            && *label != reported
        {
            return Some(Collision {
                key,
                reported,
                label: label.clone(),
            });
        }
    }
    None
}

/// Compares an entry with the driver's current response. The kubelet writes the entry at
/// registration, and the driver's response may change later.
fn check_entry(info: &NodeGetInfoResponse, entry: &CSINodeDriver, report: &mut Report) {
    let mut compare = |part: &str, listed: &str, reported: &str| {
        if listed != reported {
            let message = format!(
                "the CSINode has the {part} {listed}, but the driver now reports {reported}"
            );
            report.add(
                Finding::error("csinode-out-of-date", &entry.name, message, REGISTER_AGAIN)
                    .with_plugin(&entry.name),
            );
        }
    };

    compare("node ID", &entry.node_id, &info.node_id);

    let listed = describe_limit(entry.allocatable.as_ref().and_then(|limit| limit.count));
    let reported = describe_limit(rules::volume_limit(info.max_volumes_per_node));
    compare("volume limit", &listed, &reported);

    let listed = describe_keys(entry.topology_keys.iter().flatten());
    let reported = describe_keys(topology(info).keys());
    compare("topology keys", &listed, &reported);
}

fn topology(info: &NodeGetInfoResponse) -> BTreeMap<String, String> {
    let topology = info.accessible_topology.clone().unwrap_or_default();
    topology.segments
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
    use super::*;
    use crate::doctor::facts::cluster::csinode_with;

    /// Returns a working driver `d`. It matches `csinode_with(&["d"])` unless `change` modifies it.
    fn driver(change: impl FnOnce(&mut NodeGetInfoResponse)) -> Plugin {
        let mut info = NodeGetInfoResponse {
            node_id: "id".into(),
            ..NodeGetInfoResponse::default()
        };
        change(&mut info);
        Plugin {
            plugin_type: CSI_PLUGIN.into(),
            name: "d".into(),
            node_info: Some(info),
            passed_handshake: true,
            ..Plugin::default()
        }
    }

    fn set_zone(info: &mut NodeGetInfoResponse, zone: &str) {
        let topology = info.accessible_topology.get_or_insert_default();
        topology.segments.insert("zone".into(), zone.into());
    }

    /// Checks a driver on a Node in the zone `east`, whose CSINode lists `listed`.
    fn check(driver: Plugin, listed: &[&str]) -> Report {
        let mut node = Node::default();
        node.metadata.labels.insert("zone".into(), "east".into());
        let mut report = Report::empty();
        check_drivers(&[driver], &node, Some(&csinode_with(listed)), &mut report);
        report
    }

    #[test]
    fn a_driver_that_matches_its_entry_has_no_finding() {
        assert!(check(driver(|_| {}), &["d"]).is_clean());
    }

    #[test]
    fn a_working_driver_must_be_listed() {
        let report = check(driver(|_| {}), &["other"]);
        assert_eq!(report.summary(), ["missing-from-csinode d"]);
    }

    #[test]
    fn a_driver_that_failed_its_handshake_is_not_reported_again() {
        let mut failed = driver(|_| {});
        failed.passed_handshake = false;
        assert!(check(failed, &[]).is_clean());
    }

    #[test]
    fn a_collision_explains_a_missing_entry() {
        let report = check(driver(|info| set_zone(info, "west")), &[]);
        assert_eq!(report.summary(), ["topology-collision d"]);
    }

    #[test]
    fn relabeling_is_suggested_only_if_no_other_driver_uses_the_key() {
        let mut node = Node::default();
        node.metadata.labels.insert("zone".into(), "east".into());
        let fix_beside = |key: &str| {
            let mut csinode = csinode_with(&["other"]);
            csinode.spec.drivers[0].topology_keys = Some(vec![key.into()]);
            let mut report = Report::empty();
            check_drivers(
                &[driver(|info| set_zone(info, "west"))],
                &node,
                Some(&csinode),
                &mut report,
            );
            report.findings()[0].fix().to_owned()
        };

        assert!(fix_beside("rack").ends_with("zone=west --overwrite"));
        assert!(fix_beside("zone").starts_with("Do not change the label, because other"));
    }

    #[test]
    fn each_part_that_has_changed_is_a_finding() {
        let changed = driver(|info| {
            info.node_id = "new".into();
            info.max_volumes_per_node = 5;
            set_zone(info, "east");
        });
        let report = check(changed, &["d"]);

        let messages: Vec<_> = report.findings().iter().map(|f| f.message()).collect();
        let expected = [
            "the CSINode has the node ID id, but the driver now reports new",
            "the CSINode has the volume limit none, but the driver now reports 5",
            r#"the CSINode has the topology keys [], but the driver now reports ["zone"]"#,
        ];
        assert_eq!(messages, expected);
    }

    #[test]
    fn an_entry_whose_driver_does_not_respond_is_orphaned() {
        let csinode = csinode_with(&["d", "gone"]);
        let node = Node::default();

        let mut report = Report::empty();
        check_orphans(&[driver(|_| {})], &node, Some(&csinode), &mut report);
        assert_eq!(report.summary(), ["orphaned-csinode-entry gone"]);
    }
}
