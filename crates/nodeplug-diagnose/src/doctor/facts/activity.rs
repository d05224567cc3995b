//! What the kubelet is doing: whether it answers, what it watches, and whom it is connected to.
//!
//! The host of a root may also be `nodeplug run`, or a program that has our library built in.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use nodeplug_wire::disk;
use nodeplug_wire::proto::device::KUBELET_SOCKET;
use serde::Deserialize;

use super::connections::{Connections, UnixSockets};
use super::kubelet::POD_RESOURCES;
use super::node::Node;
use super::nodeplug_host::{self, HostedPlugin};
use super::plugin::Plugin;
use super::process::Process;
use crate::handshake::{CallFailureKind, Caller};

const CALLER: Caller<'_> = Caller::within(Duration::from_secs(2));
/// `nodeplug run` leaves this file in its root.
const LOCK_FILE: &str = "nodeplug.lock";
const CHECKPOINT: &str = "kubelet_internal_checkpoint";

#[derive(Debug, Default)]
pub(crate) struct Activity {
    pub(crate) presence: Presence,
    /// That of `kubelet.sock` in the device plugin directory.
    pub(crate) device_socket: Answer,
    /// The inodes that it watches, if we may see that.
    pub(crate) watched: Option<HashSet<u64>>,
    pub(crate) registry_inode: Option<u64>,
    /// `None` if we may not see them.
    pub(crate) connections: Option<Connections>,
    /// The healthy devices of each resource, as the kubelet last wrote them down.
    pub(crate) devices: BTreeMap<String, BTreeSet<String>>,
    /// What `nodeplug run` says of its plugins, if that is the host.
    pub(crate) hosted: Option<Vec<HostedPlugin>>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Presence {
    Running,
    /// It has its socket, and does not answer there.
    Hangs,
    /// A kubelet has run in this root, and none does now.
    KubeletStopped,
    /// The same for `nodeplug run`.
    OwnHostStopped,
    /// The root shows no sign of a host, or none that we may see.
    #[default]
    Unknown,
}

/// How a host's socket takes a connection.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Answer {
    Answers,
    Silent,
    /// It is missing, or nobody listens.
    Absent,
    #[default]
    Unknown,
}

impl Activity {
    pub(crate) async fn of(node: &Node) -> Self {
        let (own_socket, device_socket, hosted, devices, registry_inode, seen) = tokio::join!(
            call(node, node.root.join(POD_RESOURCES).join(KUBELET_SOCKET)),
            call(node, node.device_plugins.join(KUBELET_SOCKET)),
            nodeplug_host::plugins(node),
            read_checkpoint(node),
            inode(node, node.registry()),
            look_into(node.kubelet_process().cloned()),
        );

        // The default directory for device plugins may be that of another root's kubelet.
        let serves_devices =
            device_socket == Answer::Answers && node.device_plugins.starts_with(&node.root);
        let presence = match own_socket {
            Answer::Answers => Presence::Running,
            Answer::Silent => Presence::Hangs,
            _ if node.kubelet_process().is_some() || hosted.is_some() || serves_devices => {
                Presence::Running
            }
            Answer::Absent => traces(node).await,
            Answer::Unknown => Presence::Unknown,
        };
        Self {
            presence,
            device_socket,
            watched: seen.watched,
            registry_inode,
            connections: seen.connections,
            devices,
            hosted,
        }
    }

    /// `None` if we may not see its connections.
    pub(crate) fn is_connected_to(&self, plugin: &Plugin) -> Option<bool> {
        Some(self.connections.as_ref()?.include(plugin.endpoint?.inode))
    }

    /// `None` if we may not see what it watches.
    pub(crate) fn watches_registry(&self) -> Option<bool> {
        Some(self.watched.as_ref()?.contains(&self.registry_inode?))
    }
}

async fn call(node: &Node, socket: impl AsRef<Path>) -> Answer {
    let Ok(socket) = node.view.reach(socket.as_ref()).await else {
        return Answer::Unknown;
    };
    match CALLER.greet(&socket).await.map_err(|failure| failure.kind) {
        Ok(()) => Answer::Answers,
        Err(CallFailureKind::TimedOut) => Answer::Silent,
        // A kubelet that is exiting takes the connection, and hangs up.
        Err(CallFailureKind::Absent | CallFailureKind::NotGrpc) => Answer::Absent,
        Err(_) => Answer::Unknown,
    }
}

/// The inode of one of the kubelet's files, if that is there.
async fn inode(node: &Node, path: impl AsRef<Path>) -> Option<u64> {
    let path = node.view.reach(path.as_ref()).await.ok()?;
    Some(disk::metadata(&path).await.ok()?.ino())
}

/// For a root in which no host answers.
async fn traces(node: &Node) -> Presence {
    if inode(node, node.root.join(POD_RESOURCES)).await.is_some() {
        return Presence::KubeletStopped;
    }
    if inode(node, node.root.join(LOCK_FILE)).await.is_some() && nodeplug_host::is_absent(node).await {
        return Presence::OwnHostStopped;
    }
    Presence::Unknown
}

/// What the kubelet's descriptors show.
#[derive(Default)]
struct Seen {
    watched: Option<HashSet<u64>>,
    connections: Option<Connections>,
}

async fn look_into(kubelet: Option<Process>) -> Seen {
    let look = move || {
        let kubelet = kubelet?;
        let descriptors = kubelet.descriptors().ok()?;
        let sockets = UnixSockets::list().ok();
        Some(Seen {
            watched: Some(kubelet.watched_inodes(&descriptors).into_iter().collect()),
            connections: sockets.and_then(|all| all.connections_of(&descriptors.sockets)),
        })
    };
    disk::spawn(look).await.ok().flatten().unwrap_or_default()
}

#[expect(
    clippy::disallowed_methods,
    reason = "it runs on a thread for the disk"
)]
async fn read_checkpoint(node: &Node) -> BTreeMap<String, BTreeSet<String>> {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Checkpoint {
        data: Data,
    }
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Data {
        registered_devices: BTreeMap<String, BTreeSet<String>>,
    }

    let read = async {
        let file = node
            .view
            .reach(&node.device_plugins.join(CHECKPOINT))
            .await
            .ok()?;
        let text = disk::run(&file.clone(), move || std::fs::read(file))
            .await
            .ok()?
            .ok()?;
        serde_json::from_slice::<Checkpoint>(&text).ok()
    };
    match read.await {
        Some(checkpoint) => checkpoint.data.registered_devices,
        None => BTreeMap::new(),
    }
}
