//! The kubelet's current activity: whether it responds, which directories it watches, and which
//! sockets it is connected to.
//!
//! The plugin host in a root directory may also be `nodeplug run`, or a program that embeds the
//! nodeplug library.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use nodeplug_util::disk;
use nodeplug_util::procfs::Process;
use nodeplug_wire::handshake::{CallFailureKind, Caller};
use nodeplug_wire::proto::device::KUBELET_SOCKET;
use serde::Deserialize;

use super::connections::{Connections, UnixSockets};
use super::kubelet::POD_RESOURCES;
use super::locate::LocalNode;
use super::nodeplug_host;
use crate::doctor::facts::host::{HostState, HostedPlugin, SocketState};

const CALLER: Caller<'_> = Caller::with_deadline(Duration::from_secs(2));
/// `nodeplug run` creates this file in its root directory, and the file remains after it exits.
const LOCK_FILE: &str = "nodeplug.lock";
const CHECKPOINT_FILE: &str = "kubelet_internal_checkpoint";

#[derive(Debug, Default)]
pub(crate) struct Activity {
    pub(crate) host_state: HostState,
    /// The state of `kubelet.sock` in the device plugin directory.
    pub(crate) device_socket: SocketState,
    /// The inodes that the kubelet watches with inotify. `None` if we lack permission to see them.
    pub(crate) watched_inodes: Option<HashSet<u64>>,
    pub(crate) registry_inode: Option<u64>,
    /// The kubelet's socket connections. `None` if we cannot see them.
    pub(crate) connections: Option<Connections>,
    /// The healthy devices of each resource, according to the kubelet's checkpoint file.
    pub(crate) healthy_devices: BTreeMap<String, BTreeSet<String>>,
    /// The plugins that `nodeplug run` reports, if it is the host.
    pub(crate) hosted_plugins: Option<Vec<HostedPlugin>>,
}

impl Activity {
    pub(crate) async fn collect(node: &LocalNode) -> Self {
        let (pod_resources_socket, device_socket, hosted, devices, registry_inode, process_info) = tokio::join!(
            probe_socket(
                node,
                node.dirs.root.join(POD_RESOURCES).join(KUBELET_SOCKET)
            ),
            probe_socket(node, node.dirs.device_plugins.join(KUBELET_SOCKET)),
            nodeplug_host::fetch_plugins(node),
            read_checkpoint(node),
            read_inode(node, node.registry()),
            inspect_process(node.kubelet_process().cloned()),
        );

        // A response on the device plugins' `kubelet.sock` shows that the host is running only if
        // the socket is inside the root directory. The default device plugin directory may belong
        // to a kubelet that has a different root.
        let serves_devices = device_socket == SocketState::Responsive
            && node.dirs.device_plugins.starts_with(&node.dirs.root);
        let host_state = match pod_resources_socket {
            SocketState::Responsive => HostState::Running,
            SocketState::Unresponsive => HostState::Hangs,
            _ if node.kubelet_process().is_some() || hosted.is_some() || serves_devices => {
                HostState::Running
            }
            SocketState::Absent => state_from_files(node).await,
            SocketState::Unknown => HostState::Unknown,
        };
        Self {
            host_state,
            device_socket,
            watched_inodes: process_info.watched_inodes,
            registry_inode,
            connections: process_info.connections,
            healthy_devices: devices,
            hosted_plugins: hosted,
        }
    }

    /// Whether the kubelet is connected to the socket file with this inode. `None` if we cannot see
    /// its connections.
    pub(crate) fn is_connected_to(&self, inode: u64) -> Option<bool> {
        Some(self.connections.as_ref()?.contains(inode))
    }

    /// Whether the kubelet watches the directory with this inode. `None` if we cannot see its
    /// watches.
    pub(crate) fn watches(&self, inode: u64) -> Option<bool> {
        Some(self.watched_inodes.as_ref()?.contains(&inode))
    }
}

async fn probe_socket(node: &LocalNode, socket: impl AsRef<Path>) -> SocketState {
    let Ok(socket) = node
        .kubelet_view
        .resolve_with_deadline(socket.as_ref())
        .await
    else {
        return SocketState::Unknown;
    };
    match CALLER
        .check_grpc_server(&socket)
        .await
        .map_err(|failure| failure.kind)
    {
        Ok(()) => SocketState::Responsive,
        Err(CallFailureKind::TimedOut) => SocketState::Unresponsive,
        // A kubelet that is exiting accepts the connection and then closes it.
        Err(CallFailureKind::Absent | CallFailureKind::NotGrpc) => SocketState::Absent,
        Err(_) => SocketState::Unknown,
    }
}

/// Returns the inode of a path in the kubelet's file system, if the path exists.
async fn read_inode(node: &LocalNode, path: impl AsRef<Path>) -> Option<u64> {
    let path = node
        .kubelet_view
        .resolve_with_deadline(path.as_ref())
        .await
        .ok()?;
    Some(disk::metadata(&path).await.ok()?.ino())
}

/// Infers the host's state from the files that are left in the root directory. This is used when no
/// host responds.
async fn state_from_files(node: &LocalNode) -> HostState {
    if read_inode(node, node.dirs.root.join(POD_RESOURCES))
        .await
        .is_some()
    {
        return HostState::KubeletStopped;
    }
    if read_inode(node, node.dirs.root.join(LOCK_FILE))
        .await
        .is_some()
    {
        return nodeplug_host::state_without_answer(node).await;
    }
    HostState::Unknown
}

/// The watches and connections that the kubelet's file descriptors reveal.
#[derive(Default)]
struct ProcessInfo {
    watched_inodes: Option<HashSet<u64>>,
    connections: Option<Connections>,
}

async fn inspect_process(kubelet: Option<Process>) -> ProcessInfo {
    let inspect = move || {
        let kubelet = kubelet?;
        let descriptors = kubelet.descriptors().ok()?;
        let sockets = UnixSockets::list().ok();
        Some(ProcessInfo {
            watched_inodes: Some(kubelet.watched_inodes(&descriptors).into_iter().collect()),
            connections: sockets
                .and_then(|all| all.process_connections(&descriptors.socket_inodes)),
        })
    };
    disk::spawn(inspect)
        .await
        .ok()
        .flatten()
        .unwrap_or_default()
}

#[expect(clippy::disallowed_methods, reason = "this runs on a blocking thread")]
async fn read_checkpoint(node: &LocalNode) -> BTreeMap<String, BTreeSet<String>> {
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
            .kubelet_view
            .resolve_with_deadline(&node.dirs.device_plugins.join(CHECKPOINT_FILE))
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hidden_connections_are_not_mistaken_for_no_connection() {
        let mut activity = Activity::default();
        assert_eq!(activity.is_connected_to(7), None);

        activity.connections = Some(Connections::from_inodes(&[7]));
        assert_eq!(activity.is_connected_to(7), Some(true));
        assert_eq!(activity.is_connected_to(8), Some(false));
    }
}
