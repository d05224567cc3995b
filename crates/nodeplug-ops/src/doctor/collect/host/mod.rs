//! Examines the node that `doctor` runs on.
//!
//! The parts of the examination run concurrently, each under a deadline, so that it finishes within
//! 5 s even if something hangs. The plugins that were found are then compared with the node's
//! objects in the cluster.

use std::sync::Arc;
use std::time::Duration;

use nodeplug_util::disk;
use nodeplug_util::text::with_causes;
use tokio::time::timeout;

use super::sockets::{self, Plugins};
use crate::doctor::checks::{allocatable, csinode, evidence, flex, inotify, kubelet, volumes};
use crate::doctor::facts::access::Access;
use crate::doctor::facts::activity::{Activity, HostState};
use crate::doctor::facts::cluster::{self, NodeObjects, NodeVolumes};
use crate::doctor::facts::node::Node;
use crate::doctor::facts::reader::Read;
use crate::doctor::facts::resource_name;
use crate::doctor::report::Report;
use crate::survey::Source;

/// The deadline for each part of the examination, except for the sockets, which have their own.
const DEADLINE: Duration = Duration::from_secs(4);

pub(crate) async fn run(node: Node, access: &Access, run_flex_init: bool) -> Report {
    let mut report = Report::of_node(&node.root, &node.root_on_host, node.name.as_deref());
    let node = Arc::new(node);

    let mut flex_report = Report::empty();
    let (mut plugins, flex_drivers, activity, inotify_report, read) = tokio::join!(
        sockets::run(&node, &mut report),
        flex::check(&node, run_flex_init, &mut flex_report),
        timeout(DEADLINE, Activity::of(&node)),
        check_inotify(Arc::clone(&node)),
        read_cluster(&node, access),
    );
    report.merge(flex_report);
    report.merge(inotify_report);
    plugins.found.extend(flex_drivers);
    let activity = activity.unwrap_or_default();
    resource_name::fill_in(&mut plugins.found, &activity);

    let (objects, node_volumes) = match read {
        Ok((objects, node_volumes)) => (Some(objects), node_volumes),
        Err(reason) => {
            report.skip("the cluster", reason);
            (None, None)
        }
    };
    check_registrations(&node, &activity, &plugins, objects.as_ref(), &mut report);
    if let (Some(objects), Some(node_volumes)) = (&objects, node_volumes) {
        check_volumes(objects, node_volumes, &mut report);
    }

    report.sort();
    report
}

async fn check_inotify(node: Arc<Node>) -> Report {
    let counting = disk::spawn(move || inotify::check(&node));
    if let Ok(Ok(report)) = timeout(DEADLINE, counting).await {
        return report;
    }

    let mut report = Report::empty();
    report.skip(inotify::SUBJECT, "counting took too long");
    report
}

/// Reads the node's objects and its pods' volumes. The error is the reason for skipping the cluster
/// checks. In a debug pod no volumes are returned, because the `doctor` that created the pod checks
/// them.
async fn read_cluster(
    node: &Node,
    access: &Access,
) -> Result<(NodeObjects, Option<Read<NodeVolumes>>), String> {
    if let Some(given) = &access.given_objects {
        let objects = serde_json::from_str(given);
        return Ok((
            objects.map_err(|_| "the Node and the CSINode were not passed to the debug pod")?,
            None,
        ));
    }
    // The requests time out first, so that one slow response does not discard the other results.
    let requests_end = tokio::time::Instant::now() + DEADLINE - Duration::from_millis(100);
    match timeout(DEADLINE, cluster::read_for(node, access, requests_end)).await {
        Ok(Ok((objects, volumes))) => Ok((objects, Some(volumes))),
        Ok(Err(error)) => Err(with_causes(&error)),
        Err(_) => Err(format!(
            "the API server did not respond within {DEADLINE:?}"
        )),
    }
}

/// Call this last, because it ignores the drivers that already have an error.
fn check_volumes(objects: &NodeObjects, read: Read<NodeVolumes>, report: &mut Report) {
    let (node, csinode) = (&objects.node, objects.csinode.as_ref());
    match read {
        Ok(NodeVolumes {
            controller,
            mut uses,
        }) => {
            volumes::check_migrated(node.name(), csinode, &uses, &controller, report);
            volumes::check_drained(node, csinode, &controller, report);

            uses.retain(
                |used| !matches!(&used.source, Source::Csi(driver) if report.has_error_for(driver)),
            );
            volumes::check_csi(node.name(), csinode, &uses, report);
        }
        Err(unread) => report.skip("the volumes of this node's pods", unread.reason),
    }
}

/// Compares the responding plugins with their state in the kubelet and in the cluster.
fn check_registrations(
    node: &Node,
    activity: &Activity,
    plugins: &Plugins,
    objects: Option<&NodeObjects>,
    report: &mut Report,
) {
    let found = &plugins.found;
    kubelet::check(node, activity, found, report);
    if let Some(settings) = node.settings() {
        let release = objects.and_then(|objects| objects.node.kubelet_release());
        kubelet::check_types(settings, release, found, report);
    }

    // If the kubelet is down, that explains every difference, so the comparison is skipped.
    if let Some(NodeObjects { node, csinode }) = objects
        && matches!(activity.host_state, HostState::Running | HostState::Unknown)
    {
        csinode::check_drivers(found, node, csinode.as_ref(), report);
        if plugins.is_complete {
            csinode::check_orphans(found, node, csinode.as_ref(), report);
        }
        allocatable::check(found, activity, node, report);
    }
    evidence::check(found, activity, objects, report);
}
