//! The examination of the node that we run on.
//!
//! Its parts run side by side, each under a deadline, so that the whole ends within 5 s whatever
//! hangs. Then the plugins that were found are compared with what the cluster says.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use kube::ResourceExt;
use nodeplug_wire::disk;
use nodeplug_wire::text::with_causes;
use tokio::time::timeout;

use super::sockets::{self, Plugins};
use crate::doctor::checks::{allocatable, csinode, flex, inotify, volumes};
use crate::doctor::facts::cluster::{Access, NodeObjects};
use crate::doctor::facts::node::Node;
use crate::doctor::facts::plugin::Plugin;
use crate::doctor::report::Report;

/// For counting inotify watches, and for reading from the API server.
const DEADLINE: Duration = Duration::from_secs(4);

pub(crate) async fn run(node: Node, access: &Access, run_flex_init: bool) -> Report {
    let mut report = Report::of_node(node.root.display(), node.name.clone());
    let node = Arc::new(node);

    let (plugins, flex_report, inotify_report, objects) = tokio::join!(
        sockets::run(&node, &mut report),
        flex::check(&node, run_flex_init),
        check_inotify(Arc::clone(&node)),
        read_cluster(&node, access),
    );
    report.merge(flex_report);
    report.merge(inotify_report);

    match objects {
        Ok(objects) => compare_with_cluster(&plugins, &objects, &mut report),
        Err(reason) => report.skip("the cluster", reason),
    }

    list_healthy(&plugins.found, &mut report);
    report.sort();
    report
}

async fn check_inotify(node: Arc<Node>) -> Report {
    let counting = disk::spawn(move || inotify::check(&node));
    if let Ok(Ok(report)) = timeout(DEADLINE, counting).await {
        return report;
    }

    let mut report = Report::default();
    report.skip(inotify::SUBJECT, "counting took too long");
    report
}

/// The error is the reason for which the cluster is skipped.
async fn read_cluster(node: &Node, access: &Access) -> Result<NodeObjects, String> {
    match timeout(DEADLINE, NodeObjects::read(node, access)).await {
        Ok(Ok(objects)) => Ok(objects),
        Ok(Err(error)) => Err(with_causes(&error)),
        Err(_) => Err(format!("the API server gave no answer within {DEADLINE:?}")),
    }
}

fn compare_with_cluster(plugins: &Plugins, objects: &NodeObjects, report: &mut Report) {
    let node = &objects.node;
    let csinode = objects.csinode.as_ref();

    csinode::check_drivers(&plugins.found, node, csinode, report);
    if plugins.is_complete {
        csinode::check_orphans(&plugins.found, node, csinode, report);
    }
    allocatable::check(&plugins.found, node, report);

    match &objects.volumes {
        Ok(read) => {
            let name = node.name_any();
            volumes::check_migrated(&name, csinode, &read.uses, &read.controller, report);
        }
        Err(error) => report.skip("the volumes of this node's pods", with_causes(error)),
    }
}

/// Lists the plugins that passed their handshake, and that no later check has named.
fn list_healthy(plugins: &[Plugin], report: &mut Report) {
    let subjects: HashSet<String> = report
        .findings()
        .iter()
        .map(|finding| finding.subject().to_owned())
        .collect();

    for plugin in plugins {
        if plugin.passed_handshake && !subjects.contains(&plugin.name) {
            report.add_healthy(&plugin.plugin_type, &plugin.name, plugin.socket.display());
        }
    }
}
