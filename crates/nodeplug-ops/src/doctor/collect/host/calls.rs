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
use super::sockets::{Place, Socket};
use crate::doctor::facts::Unread;
use crate::doctor::facts::host::{
    Api, EndpointProbe, Failure, Handshake, Hung, NodeInfo, Probe, REGISTRY, SocketFacts,
    UnwatchedSocket,
};

/// Each call has a deadline of 2 s. No plugin gets more than two consecutive calls.
const CALLER: Caller<'_> = Caller::within(Duration::from_secs(2));

/// What a socket turned out to be.
pub(super) enum Probed {
    /// A socket in one of the kubelet's directories, and the file metadata of its plugin's
    /// endpoint.
    Watched(SocketFacts, Option<fs::Metadata>),
    /// A plugin's socket in another directory. For a device plugin, this includes the socket's
    /// file ID.
    Unwatched(UnwatchedSocket, Option<FileId>),
    /// A socket in another directory that we may not call.
    Inaccessible(Unread),
    /// Not a socket, not a plugin's socket, or a socket that belongs to another host.
    Unrelated,
}

pub(super) async fn probe(socket: Socket) -> Result<Probed, Hung> {
    let resolved = reach(&socket.view, &socket.path).await?;
    if socket.is_symlink {
        let target = disk::metadata(&resolved).await;
        if !target.is_ok_and(|target| target.file_type().is_socket()) {
            return Ok(Probed::Unrelated);
        }
    }

    let (probe, endpoint) = match socket.place {
        Place::Registry => probe_registration(&socket, &resolved).await,
        Place::DevicePlugins => {
            let (response, file) = tokio::join!(
                CALLER.probe_endpoint(DEVICE_PLUGIN, &resolved),
                disk::metadata(&resolved),
            );
            let response = response.map(drop).map_err(Failure::from);
            (Probe::DevicePlugin(response), file.ok())
        }
        Place::Unwatched | Place::InContainer => {
            return Ok(probe_unwatched(socket, &resolved).await);
        }
    };
    let facts = SocketFacts {
        path: socket.path,
        probe,
        is_connected: None,
    };
    Ok(Probed::Watched(facts, endpoint))
}

/// Resolves a path of `view` to a path that we can open.
pub(super) async fn reach(view: &Arc<HostRoot>, path: &Path) -> Result<PathBuf, Hung> {
    view.reach(path)
        .await
        .map_err(|error| Hung::new(path, error))
}

async fn probe_registration(socket: &Socket, resolved: &Path) -> (Probe, Option<fs::Metadata>) {
    let caller = Caller::within(KUBELET_GET_INFO_DEADLINE);
    let info = match caller.get_info(resolved).await {
        Ok(info) => info,
        Err(failure) => return (Probe::Registration(Err(failure.into())), None),
    };
    let mut result = Box::new(Handshake {
        info,
        ..Handshake::default()
    });
    // The later calls depend on the type.
    if handshake::check_type(&result.info).is_err() {
        return (Probe::Registration(Ok(result)), None);
    }

    // These two calls run concurrently, so that a slow plugin costs one deadline and not two.
    let authority = handshake::kubelet_authority(&socket.path);
    let (response_to_kubelet, (endpoint, file)) = tokio::join!(
        CALLER.with_authority(&authority).get_info(resolved),
        probe_endpoint(socket, &result.info),
    );
    result.failure_as_kubelet = response_to_kubelet.err().map(Failure::from);
    result.endpoint = endpoint;
    (Probe::Registration(Ok(result)), file)
}

async fn probe_endpoint(
    socket: &Socket,
    info: &PluginInfo,
) -> (EndpointProbe, Option<fs::Metadata>) {
    let endpoint = handshake::endpoint(info, &socket.path);
    if !endpoint.is_absolute() {
        return (EndpointProbe::NotCalled, None);
    }
    let resolved = match reach(&socket.view, endpoint).await {
        Ok(resolved) => resolved,
        Err(hung) => return (EndpointProbe::Hung(hung), None),
    };

    let driver_name = async {
        if info.r#type != CSI_PLUGIN {
            return None;
        }
        // The kubelet never makes this call, so a failure is not a problem.
        CALLER.driver_name(&resolved).await.ok()
    };
    let (file, response, driver_name) = tokio::join!(
        disk::metadata(&resolved),
        CALLER.probe_endpoint(&info.r#type, &resolved),
        driver_name,
    );
    let response = response
        .map(|info| info.map(NodeInfo::from))
        .map_err(Failure::from);
    (
        EndpointProbe::Called {
            response,
            driver_name,
        },
        file.ok(),
    )
}

/// Finds out which API a socket outside the kubelet's directories serves. Most such sockets are CSI
/// endpoints, which are meant to be outside those directories.
async fn probe_unwatched(socket: Socket, resolved: &Path) -> Probed {
    let (info, device_options) = tokio::join!(
        CALLER.get_info(resolved),
        CALLER.probe_endpoint(DEVICE_PLUGIN, resolved),
    );
    let (api, file) = match (info, device_options) {
        (Ok(info), _) => (Api::Registration(info), None),
        (Err(_), Ok(_)) => (Api::DevicePlugin, disk::metadata(resolved).await.ok()),
        (Err(failure), Err(_)) if failure.kind == CallFailureKind::Inaccessible => {
            return Probed::Inaccessible(Unread::optional(socket.path.display(), failure));
        }
        (Err(_), Err(_)) => return Probed::Unrelated,
    };
    if has_another_host(resolved).await {
        return Probed::Unrelated;
    }
    let facts = UnwatchedSocket {
        path: socket.path,
        is_in_container: socket.place == Place::InContainer,
        api,
    };
    Probed::Unwatched(facts, file.as_ref().map(FileId::of))
}

/// Whether a second kubelet, or `nodeplug run`, serves the directory of `socket`.
async fn has_another_host(socket: &Path) -> bool {
    let mut sockets_of_hosts = vec![socket.with_file_name(KUBELET_SOCKET)];
    if let Some(registry) = socket.ancestors().find(|dir| dir.ends_with(REGISTRY)) {
        sockets_of_hosts.push(registry.with_file_name(CONTROL_SOCKET));
        sockets_of_hosts.push(registry.with_file_name(POD_RESOURCES).join(KUBELET_SOCKET));
    }

    for socket in sockets_of_hosts {
        if nodeplug_wire::connect(&socket).await.is_ok() {
            return true;
        }
    }
    false
}
