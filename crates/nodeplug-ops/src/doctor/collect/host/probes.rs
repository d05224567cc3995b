//! The part of a node's examination that calls every socket, concurrently and under one deadline.

use std::collections::HashSet;
use std::os::unix::fs::FileTypeExt;
use std::sync::Arc;
use std::time::Duration;

use nodeplug_util::{FileId, disk};
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout, timeout_at};

use crate::doctor::checks::advice::INACCESSIBLE_PROCESSES;
use crate::doctor::checks::unwatched::UnwatchedSocket;
use crate::doctor::checks::{device_socket, duplicates, hung, mounts, registration, unwatched};
use crate::doctor::facts::node::Node;
use crate::doctor::facts::plugin::Plugin;
use crate::doctor::facts::sockets::{Listing, Place, Socket};
use crate::doctor::facts::strays::Strays;
use crate::doctor::report::Report;

/// Long enough for the listing, and for two consecutive calls that each use their whole deadline.
const DEADLINE: Duration = Duration::from_millis(4500);
/// The deadline for the search through all processes. It leaves time for one call afterwards.
const SEARCH_DEADLINE: Duration = Duration::from_secs(2);
const STRAYS: &str = "plugins in other directories";

/// The plugins that respond in the directories that the kubelet uses.
#[derive(Default)]
pub(super) struct Plugins {
    pub(super) found: Vec<Plugin>,
    /// Whether `found` is complete, so that a plugin which it does not list is known to be absent.
    pub(super) is_complete: bool,
}

/// The result of calling one socket.
struct Probed {
    report: Report,
    /// Whether the socket's path is on a hung mount, so that it is unknown what is there.
    hangs: bool,
    plugin: Option<Plugin>,
    unwatched: Option<UnwatchedSocket>,
}

impl Default for Probed {
    fn default() -> Self {
        Self {
            report: Report::empty(),
            hangs: false,
            plugin: None,
            unwatched: None,
        }
    }
}

pub(super) async fn run(node: &Arc<Node>, report: &mut Report) -> Plugins {
    let deadline = Instant::now() + DEADLINE;

    let Ok(Ok(listing)) = timeout_at(deadline, Listing::of(node)).await else {
        report.miss_sockets("the sockets", "listing them took too long");
        return Plugins::default();
    };
    mounts::check(&listing, report);
    for dir in &listing.hung {
        hung::report_hang(&dir.path, &dir.error, report);
    }
    for unlisted in &listing.unlisted {
        if unlisted.may_hide_plugins {
            report.miss_sockets(unlisted.dir.display(), &unlisted.reason);
        } else {
            report.skip(unlisted.dir.display(), &unlisted.reason);
        }
    }

    let mut probes = JoinSet::new();
    for socket in listing.sockets {
        probes.spawn(probe(Arc::clone(node), socket));
    }
    for socket in find_strays(node, listing.walked, report).await {
        probes.spawn(probe(Arc::clone(node), socket));
    }

    let mut plugins = Vec::new();
    let mut unwatched_sockets = Vec::new();
    let mut is_hidden = listing.registry_is_partly_hidden || !listing.hung.is_empty();
    while let Ok(Some(joined)) = timeout_at(deadline, probes.join_next()).await {
        // A task fails only if it panics, or if the runtime is shutting down.
        let Ok(probed) = joined else {
            continue;
        };
        report.merge(probed.report);
        is_hidden |= probed.hangs;
        plugins.extend(probed.plugin);
        unwatched_sockets.extend(probed.unwatched);
    }
    if !probes.is_empty() {
        let subject = format!("{} sockets", probes.len());
        report.miss_sockets(subject, "the deadline expired before they were checked");
    }

    unwatched::check(node, &unwatched_sockets, &plugins, report);
    duplicates::check(&plugins, report);

    Plugins {
        found: plugins,
        is_complete: !report.missed_sockets() && !is_hidden,
    }
}

async fn find_strays(
    node: &Arc<Node>,
    walked: HashSet<FileId>,
    report: &mut Report,
) -> Vec<Socket> {
    // Without a kubelet the search proves nothing. A machine may run any number of other plugin
    // hosts, and each plugin may belong to any of them.
    if node.kubelet.is_none() {
        return Vec::new();
    }

    let searched = Arc::clone(node);
    let search = disk::spawn(move || Strays::of(&searched, &walked));
    let Ok(Ok(strays)) = timeout(SEARCH_DEADLINE, search).await else {
        report.skip(
            STRAYS,
            "the search through the node's processes took too long",
        );
        return Vec::new();
    };
    if strays.inaccessible_processes > 0 || !node.shows_all_processes() {
        report.skip(STRAYS, INACCESSIBLE_PROCESSES);
    }
    strays.sockets
}

async fn probe(node: Arc<Node>, socket: Socket) -> Probed {
    let mut probed = Probed::default();
    let path = &socket.path;
    let report = &mut probed.report;

    if socket.is_symlink {
        let Some(target) = hung::reach(&socket.view, path, report).await else {
            probed.hangs = true;
            return probed;
        };
        let target = disk::metadata(&target).await;
        if !target.is_ok_and(|target| target.file_type().is_socket()) {
            return probed;
        }
    }

    match socket.place {
        Place::Registry => probed.plugin = registration::check(&node, path, report).await,
        Place::DevicePlugins => probed.plugin = device_socket::check(&node, path, report).await,
        Place::Unwatched | Place::InContainer => {
            probed.unwatched = unwatched::probe(socket, report).await
        }
    }
    if let Some(plugin) = &probed.plugin {
        report.attribute_to(&plugin.name);
    }
    probed
}
