//! Queries the control API of `nodeplug run` for its plugins and volumes, if `nodeplug run` is the plugin host
//! in the examined root directory.

use std::io;
use std::time::Duration;

use futures_util::future::join_all;
use http::Request;
use http_body_util::{BodyExt, Empty, Limited};
use hyper::body::Bytes;
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use nodeplug_wire::handshake::Caller;
use nodeplug_wire::proto::registration::CSI_PLUGIN;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::net::UnixStream;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use super::locate::{CONTROL_SOCKET, LocalNode};
use crate::doctor::facts::engines::HostedVolumes;
use crate::doctor::facts::host::{FailedCall, HostState, HostedPlugin, REGISTRY_DIR};

const DEADLINE: Duration = Duration::from_secs(2);
const MAX_RESPONSE_BYTES: usize = 64 << 20;

#[derive(Deserialize)]
struct Status {
    plugins: Vec<HostedPlugin>,
    warnings: Vec<String>,
}

/// Returns the plugins of `nodeplug run`, or `None` if it is not running or does not respond.
pub(super) async fn fetch_plugins(node: &LocalNode) -> Option<Vec<HostedPlugin>> {
    let mut status: Status = timeout(DEADLINE, get(node, "/status")).await.ok()??;
    join_all(
        status
            .plugins
            .iter_mut()
            .map(|plugin| probe_csi_endpoint(node, plugin)),
    )
    .await;
    Some(status.plugins)
}

/// Calls a driver that has no socket in the registry, where the other probes would have found it.
async fn probe_csi_endpoint(node: &LocalNode, plugin: &mut HostedPlugin) {
    let is_registered_driver =
        plugin.state == "registered" && plugin.plugin_type.as_deref() == Some(CSI_PLUGIN);
    if is_registered_driver
        && !plugin.path.iter().any(|part| part == REGISTRY_DIR)
        && let Ok(socket) = node.kubelet_view.resolve_with_deadline(&plugin.path).await
    {
        let response = Caller::with_deadline(DEADLINE)
            .get_driver_name(&socket)
            .await;
        plugin.endpoint_probe = Some(response.map(drop).map_err(FailedCall::from));
    }
}

/// Returns the volumes and the warnings of `nodeplug run`, or `None` if it is not running. This has no deadline.
pub(super) async fn fetch_volumes(node: &LocalNode) -> Option<HostedVolumes> {
    let (status, volumes) = tokio::join!(
        get::<Status>(node, "/status"),
        get::<HostedVolumes>(node, "/volumes")
    );
    let mut volumes = volumes?;
    for warning in status?.warnings {
        if !volumes.warnings.contains(&warning) {
            volumes.warnings.push(warning);
        }
    }
    Some(volumes)
}

/// Returns the state of a `nodeplug run` that has not answered.
pub(super) async fn state_without_answer(node: &LocalNode) -> HostState {
    use io::ErrorKind::{ConnectionRefused, NotFound};
    match connect(node).await.map_err(|error| error.kind()) {
        Ok(_) => HostState::NodeplugHangs,
        Err(NotFound | ConnectionRefused) => HostState::NodeplugStopped,
        Err(_) => HostState::Unknown,
    }
}

async fn connect(node: &LocalNode) -> io::Result<UnixStream> {
    let socket = node
        .kubelet_view
        .resolve_with_deadline(&node.dirs.root.join(CONTROL_SOCKET))
        .await?;
    nodeplug_wire::connect(&socket).await
}

async fn get<T: DeserializeOwned>(node: &LocalNode, route: &str) -> Option<T> {
    let stream = connect(node).await.ok()?;
    let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await.ok()?;
    let _connection = AbortOnDropHandle::new(tokio::spawn(connection));

    let request = Request::get(route).body(Empty::<Bytes>::new()).ok()?;
    let response = sender.send_request(request).await.ok()?;
    let body = Limited::new(response.into_body(), MAX_RESPONSE_BYTES)
        .collect()
        .await
        .ok()?;
    serde_json::from_slice(&body.to_bytes()).ok()
}
