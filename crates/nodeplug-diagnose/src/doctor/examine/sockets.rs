//! The part of a node's examination that calls every socket, all at once and under one deadline.

use std::sync::Arc;
use std::time::Duration;

use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::{Instant, timeout_at};

use crate::doctor::checks::unwatched::UnwatchedSocket;
use crate::doctor::checks::{device_socket, duplicates, mounts, registration, unwatched};
use crate::doctor::facts::node::Node;
use crate::doctor::facts::plugin::Plugin;
use crate::doctor::facts::sockets::{Listing, Place, Socket};
use crate::doctor::report::Report;

/// Time for the listing, and for two calls in a row that each take their whole deadline.
const DEADLINE: Duration = Duration::from_millis(4500);

/// The plugins that answer where the kubelet looks for them.
#[derive(Default)]
pub(super) struct Plugins {
    pub(super) found: Vec<Plugin>,
    /// Whether a plugin that is not in `found` is known not to be there.
    pub(super) is_complete: bool,
}

/// What the calls to one socket have shown.
#[derive(Default)]
struct Probed {
    report: Report,
    plugin: Option<Plugin>,
    unwatched: Option<UnwatchedSocket>,
}

pub(super) async fn run(node: &Arc<Node>, report: &mut Report) -> Plugins {
    let deadline = Instant::now() + DEADLINE;

    let Some(listing) = list(Arc::clone(node), deadline).await else {
        report.miss_sockets("the sockets", "listing them took too long");
        return Plugins::default();
    };
    mounts::check(&listing, report);
    for unlisted in &listing.unlisted {
        report.skip(unlisted.dir.display(), &unlisted.reason);
    }

    let mut probes = JoinSet::new();
    for socket in listing.sockets {
        probes.spawn(probe(Arc::clone(node), socket));
    }

    let mut plugins = Vec::new();
    let mut unwatched_sockets = Vec::new();
    while let Ok(Some(joined)) = timeout_at(deadline, probes.join_next()).await {
        // A task fails only if it panics, or if the runtime is shutting down.
        let Ok(probed) = joined else {
            continue;
        };
        report.merge(probed.report);
        plugins.extend(probed.plugin);
        unwatched_sockets.extend(probed.unwatched);
    }
    if !probes.is_empty() {
        let subject = format!("{} sockets", probes.len());
        report.miss_sockets(subject, "there was no time left for them");
    }

    unwatched::check_registration_sockets(&node.registry(), &unwatched_sockets, &plugins, report);
    duplicates::check(&plugins, report);

    Plugins {
        found: plugins,
        is_complete: !report.missed_sockets() && !listing.registry_is_partly_hidden,
    }
}

/// Lists the sockets on another thread, since a dead disk blocks without end.
async fn list(node: Arc<Node>, deadline: Instant) -> Option<Listing> {
    let listing = spawn_blocking(move || Listing::of(&node));
    match timeout_at(deadline, listing).await {
        Ok(Ok(listing)) => Some(listing),
        _ => None,
    }
}

async fn probe(node: Arc<Node>, socket: Socket) -> Probed {
    let mut probed = Probed::default();
    let path = &socket.path;
    let report = &mut probed.report;

    match socket.place {
        Place::Registry => probed.plugin = registration::check(&node, path, report).await,
        Place::DevicePlugins => probed.plugin = device_socket::check(&node, path, report).await,
        Place::Unwatched => probed.unwatched = unwatched::get_info(&node, path, report).await,
        Place::UnwatchedDevicePlugins => unwatched::check_device_socket(&node, path, report).await,
    }
    probed
}
