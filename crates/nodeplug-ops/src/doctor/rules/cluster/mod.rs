//! The rules that compare the nodes of a cluster.

pub(crate) mod causes;
mod peers;

use super::plugin::csinode;
use super::volume;
use crate::doctor::facts::{Installed, NodeFacts};
use crate::doctor::report::Report;

/// Finds each node that is missing a driver which its pods need, or which similar nodes have.
fn check_drivers(nodes: &[NodeFacts], installed: &Installed) -> Report {
    let driver_counts = peers::DriverCounts::of(nodes);
    let mut report = Report::default();
    for node in nodes {
        // A driver's error on one node must not hide that it is missing on another.
        let mut part = Report::default();
        if let Ok(controller) = &installed.controller {
            volume::check_in_tree(node, controller, &mut part);
        }
        // Each of these ignores the drivers that an earlier check has reported.
        csinode::check_needed(node, &mut part);
        peers::check(node, &driver_counts, &mut part);
        report.merge(part);
    }
    for finding in &mut report.findings {
        finding.is_about_one_node = true;
    }
    report
}
