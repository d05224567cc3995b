//! Finds nodes that are missing a driver which similar nodes have.
//!
//! Code: `missing-unlike-peers`.

use std::collections::{BTreeMap, HashMap};

use crate::doctor::facts::{NodeFacts, listed_drivers};
use crate::doctor::report::{Finding, Report};
use crate::doctor::rules::plugin::instance::{Instance, Presence};

/// The nodes of one group are expected to run the same drivers.
#[derive(PartialEq, Eq, Hash)]
struct PeerGroup<'a> {
    os: Option<&'a String>,
    is_control_plane: bool,
}

impl<'a> PeerGroup<'a> {
    fn from_node(node: &'a NodeFacts) -> Self {
        let label = |key| node.known_node()?.metadata.labels.get(key);
        Self {
            os: label("kubernetes.io/os"),
            is_control_plane: label("node-role.kubernetes.io/control-plane").is_some(),
        }
    }
}

/// How many nodes each peer group has, and how many of them have each driver.
pub(crate) struct DriverCounts<'a>(HashMap<PeerGroup<'a>, GroupCounts<'a>>);

#[derive(Default)]
struct GroupCounts<'a> {
    node_count: usize,
    nodes_by_driver: BTreeMap<&'a str, usize>,
}

impl<'a> DriverCounts<'a> {
    pub(crate) fn from_nodes(nodes: impl IntoIterator<Item = &'a NodeFacts>) -> Self {
        let mut groups = HashMap::<_, GroupCounts<'_>>::new();
        for node in nodes {
            let group = groups.entry(PeerGroup::from_node(node)).or_default();
            group.node_count += 1;
            for driver in listed_drivers(node.known_csinode()) {
                *group.nodes_by_driver.entry(&driver.name).or_default() += 1;
            }
        }
        Self(groups)
    }
}

/// Warns about each driver that the node is missing although at least half of its group has it.
pub(crate) fn check<'a>(node: &'a NodeFacts, counts: &DriverCounts<'a>, report: &mut Report) {
    let Some(group) = counts.0.get(&PeerGroup::from_node(node)) else {
        return;
    };
    for (&driver, &nodes_with_driver) in &group.nodes_by_driver {
        let is_common = nodes_with_driver * 2 >= group.node_count;
        let is_missing = node.listed_driver(driver).is_none();
        let mut findings = report.findings.iter();
        let is_reported = findings.any(|finding| finding.plugin.as_deref() == Some(driver));
        if !is_common || !is_missing || is_reported {
            continue;
        }

        let peers = group.node_count - 1;
        let noun = if peers == 1 { "peer" } else { "peers" };
        let message = format!(
            "the node is missing {driver}, unlike {nodes_with_driver} of its {peers} {noun}"
        );
        let fix = Instance::new(driver, Presence::NotSearched { node: &node.name })
            .fix_for_registration();
        let finding = Finding::warning("missing-unlike-peers", &node.name, message, fix);
        report.add(finding.with_plugin(driver));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::doctor::facts::csinode_with_drivers;

    fn node(drivers: &[&str]) -> NodeFacts {
        NodeFacts {
            csinode: Ok(Some(csinode_with_drivers(drivers))),
            ..NodeFacts::empty("n")
        }
    }

    /// Returns the messages about the first of `nodes`.
    fn messages(nodes: &[NodeFacts], already_reported: &[&str]) -> Vec<String> {
        let counts = DriverCounts::from_nodes(nodes);
        let mut report = Report::default();
        for &driver in already_reported {
            report.add(Finding::error("earlier", "n", "", "").with_plugin(driver));
        }
        check(&nodes[0], &counts, &mut report);

        let findings = report.findings[already_reported.len()..].iter();
        findings.map(|finding| finding.message.clone()).collect()
    }

    #[test]
    fn a_driver_is_expected_once_half_of_the_group_has_it() {
        let half = [node(&[]), node(&["d"])];
        assert_eq!(
            messages(&half, &[]),
            ["the node is missing d, unlike 1 of its 1 peer"]
        );

        let a_third = [node(&[]), node(&["d"]), node(&[])];
        assert_eq!(messages(&a_third, &[]), [""; 0]);
    }

    #[test]
    fn the_drivers_of_another_group_are_not_expected() {
        let mut control_plane = node(&[]);
        let object = r#"{"metadata": {"labels": {"node-role.kubernetes.io/control-plane": ""}}}"#;
        control_plane.node = Ok(serde_json::from_str(object).unwrap());
        assert_eq!(messages(&[control_plane, node(&["d"])], &[]), [""; 0]);
    }

    #[test]
    fn a_driver_that_is_already_reported_gets_no_extra_warning() {
        assert_eq!(messages(&[node(&[]), node(&["d"])], &["d"]), [""; 0]);
    }
}
