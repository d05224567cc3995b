//! Finds every socket that may belong to a plugin, and calls them all concurrently.

use std::collections::HashSet;
use std::fs;
use std::sync::Arc;
use std::time::Duration;

use nodeplug_util::{FileId, disk};
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout_at};

use super::locate::LocalNode;
use super::socket_probe::{self, ProbeOutcome};
use super::sockets::{Listing, SKIPPED_MOUNT_REASON, Socket};
use super::strays::Strays;
use crate::doctor::facts::UnreadFact;
use crate::doctor::facts::host::{HostFacts, INACCESSIBLE_PROCESSES_REASON};

/// The deadline for the search through all processes. It leaves time for one call afterwards.
const SEARCH_DEADLINE: Duration = Duration::from_secs(2);
const STRAYS_SUBJECT: &str = "plugins in other directories";

/// Adds the sockets and their responses to `facts`. Returns one item for each entry of
/// `facts.sockets`, in the same order: the file metadata of that plugin's endpoint.
pub(super) async fn probe_all(
    node: &Arc<LocalNode>,
    deadline: Instant,
    facts: &mut HostFacts,
) -> Vec<Option<fs::Metadata>> {
    let Ok(Ok(listing)) = timeout_at(deadline, Listing::collect(node)).await else {
        facts.unread.push(UnreadFact::required(
            "the sockets",
            "listing them took too long",
        ));
        return Vec::new();
    };
    facts.may_hide_sockets = listing.registry_is_partly_hidden || !listing.hung.is_empty();
    facts.hung = listing.hung;
    for mount in listing.mounts_in_registry {
        facts
            .unread
            .push(UnreadFact::optional(mount.display(), SKIPPED_MOUNT_REASON));
        facts.mounts_in_registry.push(mount.display().to_string());
    }
    for unlisted in listing.unlisted {
        facts.unread.push(UnreadFact {
            what: unlisted.dir.display().to_string(),
            reason: unlisted.reason,
            is_required: unlisted.may_hide_plugins,
        });
    }

    let mut probes = JoinSet::new();
    for socket in listing.sockets {
        probes.spawn(socket_probe::probe(socket));
    }
    for socket in find_strays(node, listing.walked_dirs, deadline, facts).await {
        probes.spawn(socket_probe::probe(socket));
    }

    let mut endpoints = Vec::new();
    let mut unwatched = Vec::new();
    while let Ok(Some(joined)) = timeout_at(deadline, probes.join_next()).await {
        match joined {
            Ok(Ok(ProbeOutcome::Watched(socket, endpoint))) => {
                facts.sockets.push(socket);
                endpoints.push(endpoint);
            }
            Ok(Ok(ProbeOutcome::Unwatched(socket, file))) => unwatched.push((socket, file)),
            Ok(Ok(ProbeOutcome::Inaccessible(unread))) => facts.unread.push(unread),
            Ok(Err(hung)) => {
                facts.hung.push(hung);
                facts.may_hide_sockets = true;
            }
            Ok(Ok(ProbeOutcome::Unrelated)) => {}
            Err(panic) => {
                facts
                    .unread
                    .push(UnreadFact::required("a socket", panic.to_string()));
                facts.may_hide_sockets = true;
            }
        }
    }
    if !probes.is_empty() {
        let what = format!("{} sockets", probes.len());
        facts.unread.push(UnreadFact::required(
            what,
            "the deadline expired before they were checked",
        ));
    }

    // A device plugin that has a socket in the registry may have its endpoint anywhere, so do not
    // report that endpoint as being in the wrong directory.
    let endpoint_ids: HashSet<FileId> = endpoints
        .iter()
        .flatten()
        .map(FileId::from_metadata)
        .collect();
    for (socket, file) in unwatched {
        if !file.is_some_and(|file| endpoint_ids.contains(&file)) {
            facts.unwatched.push(socket);
        }
    }
    endpoints
}

/// Searches the node's processes for strays: plugin sockets outside all known directories.
async fn find_strays(
    node: &Arc<LocalNode>,
    walked: HashSet<FileId>,
    deadline: Instant,
    facts: &mut HostFacts,
) -> Vec<Socket> {
    // Search only on a kubelet's node, where a plugin can be assumed to be meant for that kubelet.
    // A machine without a kubelet may run any number of plugin hosts, and a socket elsewhere may
    // belong to any of them.
    if node.kubelet.is_none() {
        return Vec::new();
    }

    let node_to_search = Arc::clone(node);
    let search = disk::spawn(move || Strays::find(&node_to_search, &walked));
    let Ok(Ok(strays)) = timeout_at(deadline.min(Instant::now() + SEARCH_DEADLINE), search).await
    else {
        facts.unread.push(UnreadFact::optional(
            STRAYS_SUBJECT,
            "the search through the node's processes took too long",
        ));
        return Vec::new();
    };
    if strays.inaccessible_processes > 0 || !node.are_all_processes_visible() {
        facts.unread.push(UnreadFact::optional(
            STRAYS_SUBJECT,
            INACCESSIBLE_PROCESSES_REASON,
        ));
    }
    strays.sockets
}
