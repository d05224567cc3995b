//! Makes the calls to one socket that the kubelet would make, and records the responses.
//!
//! `doctor` never sends `NotifyRegistrationStatus`, because upstream's registrar exits when it is
//! told that registration failed. `doctor` never opens `ListAndWatch`, because a second stream can
//! take device updates away from the kubelet.

use std::fs;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use nodeplug_util::{FileId, disk};
use nodeplug_wire::client::limits::KUBELET_GET_INFO_DEADLINE;
use nodeplug_wire::handshake::{self, CallFailureKind, Caller};
use nodeplug_wire::proto::device::KUBELET_SOCKET;
use nodeplug_wire::proto::registration::{CSI_PLUGIN, DEVICE_PLUGIN, PluginInfo};

use super::host_root::HostRoot;
use super::kubelet::POD_RESOURCES;
use super::locate::CONTROL_SOCKET;
use super::sockets::{DirKind, Socket};
use crate::doctor::facts::UnreadFact;
use crate::doctor::facts::host::{
    EndpointProbe, FailedCall, Handshake, HungPath, NodeInfo, PluginApi, Probe, REGISTRY_DIR,
    SocketFacts, UnwatchedSocket,
};

/// Makes calls with a deadline of 2 s. The exception is the first `GetInfo` to a socket in the
/// registry, which uses the kubelet's shorter deadline. No plugin gets more than two consecutive
/// calls.
const CALLER: Caller<'_> = Caller::with_deadline(Duration::from_secs(2));

/// What a socket turned out to be.
pub(super) enum ProbeOutcome {
    /// A socket in one of the kubelet's directories, and the file metadata of its plugin's
    /// endpoint.
    Watched(SocketFacts, Option<fs::Metadata>),
    /// A plugin's socket in another directory. For a device plugin, this includes the socket's
    /// file ID.
    Unwatched(UnwatchedSocket, Option<FileId>),
    /// A socket in another directory, to which we cannot connect because of a local error, such as
    /// a lack of permission.
    Inaccessible(UnreadFact),
    /// Not a socket, not a plugin's socket, or a socket that belongs to another host.
    Unrelated,
}

pub(super) async fn probe(socket: Socket) -> Result<ProbeOutcome, HungPath> {
    let resolved = resolve_path(&socket.view, &socket.path).await?;
    if socket.is_symlink {
        let target = disk::metadata(&resolved).await;
        if !target.is_ok_and(|target| target.file_type().is_socket()) {
            return Ok(ProbeOutcome::Unrelated);
        }
    }

    let (probe, endpoint_metadata) = match socket.dir_kind {
        DirKind::Registry => probe_registration(&socket, &resolved).await,
        DirKind::DevicePlugins => {
            let (response, metadata) = tokio::join!(
                CALLER.probe_endpoint(DEVICE_PLUGIN, &resolved),
                disk::metadata(&resolved),
            );
            let response = response.map(drop).map_err(FailedCall::from);
            (Probe::DevicePlugin(response), metadata.ok())
        }
        DirKind::Unwatched | DirKind::InContainer => {
            return Ok(probe_unwatched(socket, &resolved).await);
        }
    };
    let facts = SocketFacts {
        path: socket.path,
        probe,
        is_connected: None,
    };
    Ok(ProbeOutcome::Watched(facts, endpoint_metadata))
}

/// Resolves a path in the file system `view` to a path that this process can open.
pub(super) async fn resolve_path(view: &Arc<HostRoot>, path: &Path) -> Result<PathBuf, HungPath> {
    view.resolve_with_deadline(path)
        .await
        .map_err(|error| HungPath::new(path, error))
}

async fn probe_registration(socket: &Socket, resolved: &Path) -> (Probe, Option<fs::Metadata>) {
    let caller = Caller::with_deadline(KUBELET_GET_INFO_DEADLINE);
    let info = match caller.get_info(resolved).await {
        Ok(info) => info,
        Err(failure) => return (Probe::Registration(Err(failure.into())), None),
    };
    let mut result = Box::new(Handshake {
        info,
        ..Handshake::default()
    });
    // The later calls depend on the plugin's type, so stop if the type is not valid.
    if handshake::check_type(&result.info).is_err() {
        return (Probe::Registration(Ok(result)), None);
    }

    // These two calls run concurrently, so that a slow plugin costs one deadline and not two.
    let authority = handshake::kubelet_authority(&socket.path);
    let (response_as_kubelet, (endpoint, metadata)) = tokio::join!(
        CALLER.with_authority(&authority).get_info(resolved),
        probe_endpoint(socket, &result.info),
    );
    result.failure_as_kubelet = response_as_kubelet.err().map(FailedCall::from);
    result.endpoint = endpoint;
    (Probe::Registration(Ok(result)), metadata)
}

async fn probe_endpoint(
    socket: &Socket,
    info: &PluginInfo,
) -> (EndpointProbe, Option<fs::Metadata>) {
    let endpoint = handshake::endpoint_path(info, &socket.path);
    if !endpoint.is_absolute() {
        return (EndpointProbe::NotCalled, None);
    }
    let resolved = match resolve_path(&socket.view, endpoint).await {
        Ok(resolved) => resolved,
        Err(hung) => return (EndpointProbe::Hung(hung), None),
    };

    let driver_name = async {
        if info.r#type != CSI_PLUGIN {
            return None;
        }
        // The kubelet never makes this call, so a failure is not a problem.
        CALLER.get_driver_name(&resolved).await.ok()
    };
    let (metadata, response, driver_name) = tokio::join!(
        disk::metadata(&resolved),
        CALLER.probe_endpoint(&info.r#type, &resolved),
        driver_name,
    );
    let response = response
        .map(|info| info.map(NodeInfo::from))
        .map_err(FailedCall::from);
    (
        EndpointProbe::Called {
            response,
            driver_name,
        },
        metadata.ok(),
    )
}

/// Finds out which API a socket outside the kubelet's directories serves. Most such sockets are CSI
/// endpoints, which are meant to be outside those directories.
async fn probe_unwatched(socket: Socket, resolved: &Path) -> ProbeOutcome {
    let (info, device_options) = tokio::join!(
        CALLER.get_info(resolved),
        CALLER.probe_endpoint(DEVICE_PLUGIN, resolved),
    );
    let (api, metadata) = match (info, device_options) {
        (Ok(info), _) => (PluginApi::Registration(info), None),
        (Err(_), Ok(_)) => (PluginApi::DevicePlugin, disk::metadata(resolved).await.ok()),
        (Err(failure), Err(_)) if failure.kind == CallFailureKind::Inaccessible => {
            return ProbeOutcome::Inaccessible(UnreadFact::optional(
                socket.path.display(),
                failure,
            ));
        }
        (Err(_), Err(_)) => return ProbeOutcome::Unrelated,
    };
    if has_another_host(resolved).await {
        return ProbeOutcome::Unrelated;
    }
    let facts = UnwatchedSocket {
        path: socket.path,
        is_in_container: socket.dir_kind == DirKind::InContainer,
        api,
    };
    ProbeOutcome::Unwatched(facts, metadata.as_ref().map(FileId::from_metadata))
}

/// Whether a second kubelet, or `nodeplug run`, serves the directory of `socket`.
async fn has_another_host(socket: &Path) -> bool {
    let mut host_sockets = vec![socket.with_file_name(KUBELET_SOCKET)];
    if let Some(registry) = socket.ancestors().find(|dir| dir.ends_with(REGISTRY_DIR)) {
        host_sockets.push(registry.with_file_name(CONTROL_SOCKET));
        host_sockets.push(registry.with_file_name(POD_RESOURCES).join(KUBELET_SOCKET));
    }

    for socket in host_sockets {
        if nodeplug_wire::connect(&socket).await.is_ok() {
            return true;
        }
    }
    false
}
