//! The rules that compare the nodes of a cluster.

pub(crate) mod causes;
mod peers;

use super::plugin::csinode;
use super::volume;
use crate::doctor::facts::{InstalledPlugins, NodeFacts};
use crate::doctor::report::Report;

/// Finds each node that is missing a driver which its pods need, or which similar nodes have.
fn find_missing_drivers(nodes: &[NodeFacts], installed: &InstalledPlugins) -> Report {
    let driver_counts = peers::DriverCounts::from_nodes(nodes);
    let mut report = Report::default();
    for node in nodes {
        // Use a separate report for each node. The checks ignore a driver that already has an
        // error, so an error on one node would hide that the driver is missing on another.
        let mut node_report = Report::default();
        if let Ok(controller) = &installed.controller {
            volume::check_in_tree(node, controller, &mut node_report);
        }
        // Each of these ignores the drivers that an earlier check has reported.
        csinode::check_needed(node, &mut node_report);
        peers::check(node, &driver_counts, &mut node_report);
        report.merge(node_report);
    }
    for finding in &mut report.findings {
        finding.is_about_one_node = true;
    }
    report
}
