//! Collects facts on the node that `doctor` runs on.
//!
//! The parts of the collection run concurrently under one deadline, so that it finishes within 5 s
//! even if something hangs.

mod activity;
mod connections;
mod engines;
mod flex;
pub(super) mod host_root;
mod inotify;
mod kubelet;
pub(crate) mod locate;
mod mounts;
mod nodeplug_host;
mod pod_mounts;
mod probes;
mod socket_probe;
mod sockets;
mod strays;

use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use nodeplug_util::disk;
use nodeplug_util::procfs::Process;
use nodeplug_util::text::with_causes;
use tokio::time::{Instant, timeout_at};

use super::access::Access;
use super::api::node_objects::{self, NodeObjects, NodeVolumes};
use crate::doctor::error::FailedStep;
use crate::doctor::facts::engines::{EngineFacts, HostedVolumes};
use crate::doctor::facts::host::{
    HostFacts, INACCESSIBLE_PROCESSES_REASON, InotifyResource, InotifyUsage, KubeletConfig,
    KubeletFacts, VERSION,
};
use crate::doctor::facts::{
    InstalledPlugins, NodeFacts, ReadFailure, ReadResult, Scope, Snapshot, UnreadFact,
};
use activity::Activity;
use kubelet::Settings;
use locate::{LocalNode, Overrides};

/// The deadline for the whole collection. It leaves time to find the kubelet, to list the sockets,
/// and to make two consecutive calls that each use their whole deadline.
const DEADLINE: Duration = Duration::from_millis(4500);
const INOTIFY_SUBJECT: &str = "inotify limits";

/// Collects the facts on this node, once. The time spent finding the kubelet counts towards its
/// deadline.
pub(crate) struct Collector {
    node: Arc<LocalNode>,
    deadline: Instant,
}

impl Collector {
    /// Finds the kubelet and its directories.
    pub(crate) async fn start(overrides: Overrides) -> Result<Self, FailedStep> {
        let deadline = Instant::now() + DEADLINE;
        let root = overrides.root.clone();
        let locating = disk::spawn(move || LocalNode::locate(overrides));
        let Ok(located) = timeout_at(deadline, locating).await else {
            return Err(FailedStep::RootHangs { root });
        };
        let node = Arc::new(located.map_err(FailedStep::System)??);
        Ok(Self { node, deadline })
    }

    /// Whether `doctor` runs in a container that has the node's file system in a subdirectory.
    pub(crate) fn is_in_container(&self) -> bool {
        !self.node.host_root.is_our_root()
    }

    /// Collects the facts on the node, and the node's objects in the cluster.
    pub(crate) async fn collect_snapshot(&self, access: &Access, run_flex_init: bool) -> Snapshot {
        let (host, objects) = tokio::join!(
            self.collect_host_facts(run_flex_init),
            self.read_cluster(access)
        );

        let snapshot = build_snapshot(self.node.name.as_deref(), host, objects, Timestamp::now());
        if let Some(recording) = &access.recording {
            recording.describe(None, &snapshot);
        }
        snapshot
    }

    /// Reads the node's objects and its pods' volumes. The error is the reason why the cluster
    /// could not be read.
    async fn read_cluster(
        &self,
        access: &Access,
    ) -> Result<(NodeObjects, ReadResult<NodeVolumes>), String> {
        // Give the requests an earlier deadline than the whole read. Otherwise one slow response
        // would discard the results of the other requests.
        let request_deadline = self.deadline - Duration::from_millis(100);
        let reading = node_objects::read_local_node(&self.node, access, request_deadline);
        match timeout_at(self.deadline, reading).await {
            Ok(read) => read.map_err(|error| with_causes(&error)),
            Err(_) => Err("the API server did not respond in time".into()),
        }
    }

    /// Collects the facts that need no cluster.
    pub(crate) async fn collect_host_facts(&self, run_flex_init: bool) -> HostFacts {
        let (node, deadline) = (&self.node, self.deadline);
        let mut facts = HostFacts {
            version: VERSION.into(),
            dirs: node.dirs.clone(),
            ..HostFacts::default()
        };

        let node_for_inotify = Arc::clone(node);
        let (mounts, endpoints, volumes, flex, activity, inotify) = tokio::join!(
            timeout_at(deadline, pod_mounts::collect(node)),
            probes::probe_all(node, deadline, &mut facts),
            timeout_at(deadline, collect_volumes_and_engines(node)),
            timeout_at(deadline, flex::collect(node, run_flex_init)),
            timeout_at(deadline, Activity::collect(node)),
            timeout_at(
                deadline,
                disk::spawn(move || count_inotify(&node_for_inotify))
            ),
        );

        let activity = activity.unwrap_or_else(|_| {
            let unread = UnreadFact::required("the kubelet's state", "examining it took too long");
            facts.unread.push(unread);
            Activity::default()
        });
        for (socket, endpoint) in facts.sockets.iter_mut().zip(endpoints) {
            socket.is_connected = endpoint.and_then(|file| activity.is_connected_to(file.ino()));
        }
        match mounts {
            Ok(Ok(broken)) => facts.broken_mounts = broken,
            Ok(Err(unread)) => facts.unread.push(unread),
            Err(_) => facts.unread.push(UnreadFact::optional(
                pod_mounts::SUBJECT,
                "listing them took too long",
            )),
        }
        match flex {
            Ok(flex) => flex.add_to(&mut facts, &activity),
            Err(_) => {
                let what = "the Flexvolume drivers";
                facts
                    .unread
                    .push(UnreadFact::required(what, "examining them took too long"));
            }
        }
        match inotify {
            Ok(Ok((usage, unread))) => {
                facts.inotify = usage;
                facts.unread.extend(unread);
            }
            _ => facts.unread.push(UnreadFact::optional(
                INOTIFY_SUBJECT,
                "counting took too long",
            )),
        }

        facts.kubelet = node.kubelet.as_ref().map(|kubelet| KubeletFacts {
            watches_registry: activity
                .registry_inode
                .and_then(|inode| activity.watches(inode)),
            device_socket: activity.device_socket,
            config: kubelet.settings.as_ref().map(config_from_settings),
        });
        facts.state = activity.host_state;
        facts.devices = activity.healthy_devices;
        facts.hosted = activity.hosted_plugins;
        if let Ok(Some((volumes, engines, unread))) = volumes {
            (facts.volumes, facts.engines) = (Some(volumes), engines);
            facts.unread.extend(unread);
        } else if facts.hosted.is_some() {
            let unread =
                UnreadFact::required("the host's volumes", "the host did not list them in time");
            facts.unread.push(unread);
        }
        facts
    }
}

/// Combines the facts of the local node with its objects in the cluster, or with the reason why those
/// could not be read.
pub(crate) fn build_snapshot(
    name: Option<&str>,
    host: HostFacts,
    objects: Result<(NodeObjects, ReadResult<NodeVolumes>), String>,
    now: Timestamp,
) -> Snapshot {
    fn not_read<T>(what: &str) -> ReadResult<T> {
        Err(ReadFailure {
            what: what.into(),
            reason: "doctor reads this only through the API server".into(),
        })
    }
    // A host that serves only Docker or Podman has no cluster, so nothing is skipped.
    let expects_cluster = !host.is_nodeplug_root() || name.is_some();
    let mut node = NodeFacts {
        lease: not_read("the node's Lease"),
        pods: not_read("the node's pods"),
        slices: not_read("the node's ResourceSlices"),
        host: Some(Box::new(host)),
        ..NodeFacts::empty(name.unwrap_or_default())
    };

    let mut unread = Vec::new();
    let volumes = match objects {
        Ok((objects, volumes)) => {
            node.node = Ok(Some(objects.node));
            node.csinode = Ok(objects.csinode);
            if let Err(failure) = &volumes {
                let what = "the volumes of this node's pods";
                unread.push(UnreadFact::optional(what, &failure.reason));
            }
            volumes
        }
        Err(reason) => {
            let what = "the cluster".to_owned();
            if expects_cluster {
                unread.push(UnreadFact::optional(&what, &reason));
            }
            let failure = ReadFailure { what, reason };
            node.node = Err(failure.clone());
            node.csinode = Err(failure.clone());
            Err(failure)
        }
    };
    let (controller, uses) = match volumes {
        Ok(volumes) => (Ok(volumes.controller), Ok(volumes.uses)),
        Err(failure) => (Err(failure.clone()), Err(failure)),
    };
    node.volume_uses = uses;

    Snapshot {
        now,
        installed: InstalledPlugins {
            daemonsets: not_read("the DaemonSets"),
            csidrivers: not_read("the CSIDrivers"),
            minor_version: not_read("the server's version"),
            controller,
        },
        scope: Scope::Host { node },
        unread,
    }
}

async fn collect_volumes_and_engines(
    node: &LocalNode,
) -> Option<(HostedVolumes, Vec<EngineFacts>, Vec<UnreadFact>)> {
    let volumes = nodeplug_host::fetch_volumes(node).await?;
    if volumes.engine_sockets.as_ref().is_none_or(Vec::is_empty) {
        return Some((volumes, Vec::new(), Vec::new()));
    }
    let host_root = Arc::clone(&node.host_root);
    let collecting = disk::spawn(move || {
        let (engines, unread) = engines::collect(&host_root, &volumes);
        (volumes, engines, unread)
    });
    collecting.await.ok()
}

fn config_from_settings(settings: &Settings) -> KubeletConfig {
    let unread = settings.unread.iter();
    KubeletConfig {
        feature_gates: settings.feature_gates.clone(),
        unread: unread
            .map(|(file, error)| (file.display().to_string(), error.clone()))
            .collect(),
    }
}

/// Counts the inotify usage of the kubelet's user. Also returns the reason if the count is missing
/// or incomplete. This blocks.
fn count_inotify(node: &LocalNode) -> (Vec<InotifyUsage>, Option<UnreadFact>) {
    let our_uid = rustix::process::geteuid();
    let kubelet_uid = node.kubelet_process().and_then(Process::uid);
    let kubelet_uid = kubelet_uid.unwrap_or(our_uid.as_raw());
    if !our_uid.is_root() && our_uid.as_raw() != kubelet_uid {
        let reason = "only root can count the kubelet's watches";
        return (
            Vec::new(),
            Some(UnreadFact::optional(INOTIFY_SUBJECT, reason)),
        );
    }

    let usage = inotify::Usage::count_for_user(&node.host_root, kubelet_uid);
    // A partial count is still returned, because even that may exceed a limit.
    let is_partial = usage.inaccessible_processes > 0 || !node.are_all_processes_visible();
    let unread = is_partial.then(|| {
        let reason = format!("the count is incomplete, because {INACCESSIBLE_PROCESSES_REASON}");
        UnreadFact::optional(INOTIFY_SUBJECT, reason)
    });
    let counts = [
        (InotifyResource::Watches, usage.watches),
        (InotifyResource::Instances, usage.instances),
    ];
    let counts = counts.map(|(resource, used)| InotifyUsage {
        resource,
        used,
        limit: inotify::read_limit(resource.name()),
    });
    (counts.into(), unread)
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixListener;

    use super::*;
    use crate::doctor::collect::host::host_root::fake::FakeHost;

    #[tokio::test]
    async fn the_time_spent_finding_the_kubelet_counts_towards_the_deadline() {
        let host = FakeHost::new();
        let _silent = UnixListener::bind(host.path("/k/plugins_registry/a")).unwrap();
        let overrides = Overrides {
            host_root: Some(host.root().path().into()),
            root: Some("/k".into()),
            ..Overrides::default()
        };
        let mut collector = Collector::start(overrides).await.unwrap();
        collector.deadline = Instant::now();

        let facts = collector.collect_host_facts(false).await;

        assert!(facts.sockets.is_empty());
        assert!(facts.unread.iter().any(|unread| unread.is_required));
    }

    #[tokio::test]
    async fn a_kubelet_that_could_not_be_examined_in_time_makes_the_facts_inconclusive() {
        let host = FakeHost::new();
        host.write_file("/d/plugins_registry/.keep", "");
        let _silent = UnixListener::bind(host.path("/d/kubelet.sock")).unwrap();
        let overrides = Overrides {
            host_root: Some(host.root().path().into()),
            root: Some("/d".into()),
            device_plugins: Some("/d".into()),
            ..Overrides::default()
        };
        let mut collector = Collector::start(overrides).await.unwrap();
        collector.deadline = Instant::now() - DEADLINE;

        let facts = collector.collect_host_facts(false).await;

        let mut required = facts.unread.iter().filter(|unread| unread.is_required);
        assert!(required.any(|unread| unread.what == "the kubelet's state"));
    }
}
