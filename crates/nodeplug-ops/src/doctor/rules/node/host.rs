//! Runs the rules that need the facts from the node itself.

use super::{engines, file_system, hosted_volumes, inotify, kubelet};
use crate::doctor::facts::NodeContext;
use crate::doctor::facts::host::HostState;
use crate::doctor::report::Report;
use crate::doctor::rules::device::{allocatable, resource_name};
use crate::doctor::rules::plugin::{csinode, directories, duplicates, flex, health, sockets};

/// Runs the rules. Does nothing if no facts were collected on the node itself.
pub(crate) fn check(context: &NodeContext<'_>, report: &mut Report) {
    let node = context.node;
    let Some(host) = &node.host else {
        return;
    };
    report.set_root(&host.dirs.root, &host.dirs.root_on_host);
    report.is_nodeplug_root = host.is_nodeplug_root();
    for unread in &host.unread {
        if unread.is_required {
            report.record_missed_sockets(&unread.what, &unread.reason);
        } else {
            report.skip(&unread.what, &unread.reason);
        }
    }
    file_system::check(host, report);
    inotify::check(&host.inotify, report);

    let plugins = host
        .sockets
        .iter()
        .filter_map(|socket| sockets::check(socket, report));
    let mut plugins = Vec::from_iter(plugins);
    directories::check_sockets(context, &host.unwatched, &plugins, report);
    duplicates::check(&plugins, report);
    plugins.extend(flex::check(host, report));
    resource_name::resolve(&mut plugins, host);
    kubelet::check(context, host, &plugins, report);

    // Compare the plugins with the CSINode and the Node, unless the kubelet is down, which would
    // explain every difference.
    if let Some(object) = node.known_node()
        && matches!(host.state, HostState::Running | HostState::Unknown)
    {
        csinode::check_drivers(context, &plugins, report);
        // A CSINode entry can be reported as orphaned only if every socket has been seen.
        if !report.missed_sockets && !host.may_hide_sockets {
            csinode::check_orphans(node, &plugins, report);
        }
        allocatable::check_plugins(&plugins, host, object, report);
    }
    health::check(&plugins, host, node, report);

    if let (Some(volumes), Some(plugins)) = (&host.volumes, &host.hosted) {
        hosted_volumes::check(volumes, plugins, report);
        hosted_volumes::check_warnings(volumes, host, report);
        engines::check(volumes, &host.engines, report);
    }
}
