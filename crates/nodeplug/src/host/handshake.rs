//! The host's own calls on a plugin's sockets.

use std::time::Duration;

use nodeplug_wire::client::{Client, ErrorKind};
use nodeplug_wire::proto::registration::{PluginInfo, RegistrationStatus};
use tokio::sync::Semaphore;
use tokio::time::sleep;

use crate::model::{CallError, Cause, HandlerError, Info, Verdict};
use crate::plugin::{Plugin, SharedClient};

const POLL_PERIOD: Duration = Duration::from_secs(2);

pub(super) async fn identify(socket: &SharedClient) -> Result<Info, HandlerError> {
    let info = call_get_info(socket).await.map_err(|error| {
        // The next try starts on a fresh connection, in case this one is stuck.
        socket.disconnect();
        match error.client_kind() {
            ErrorKind::WrongSocketType => HandlerError::new(Cause::NotAPlugin, error),
            ErrorKind::Unimplemented => {
                HandlerError::new(Cause::NotAPlugin, "the socket serves no registration API")
            }
            _ => HandlerError::call(error),
        }
    })?;
    let endpoint = if info.endpoint.is_empty() {
        socket.path().to_owned()
    } else {
        info.endpoint.into()
    };
    Ok(Info {
        kind: info.r#type,
        name: info.name,
        endpoint,
        versions: info.supported_versions,
    })
}

async fn call_get_info(socket: &SharedClient) -> Result<PluginInfo, CallError> {
    let client = socket.connect().await?;
    client.get_info().await.map_err(CallError::client)
}

pub(super) async fn notify(socket: &SharedClient, verdict: Verdict) -> Result<(), HandlerError> {
    let status = RegistrationStatus {
        plugin_registered: verdict.is_ok(),
        error: verdict.err().unwrap_or_default(),
    };
    let client = socket.connect().await.map_err(HandlerError::call)?;
    client
        .notify_registration_status(status)
        .await
        .map_err(HandlerError::client)
}

/// Connects to the registration socket and the endpoint, where no connection stands already.
pub(super) async fn probe(
    socket: &SharedClient,
    endpoint: Option<&Plugin>,
) -> Result<Vec<Client>, HandlerError> {
    let client = socket.connect().await.map_err(HandlerError::call)?;
    client.expect_grpc().await.map_err(HandlerError::client)?;
    let mut clients = vec![client];
    if let Some(plugin) = endpoint {
        let client = plugin
            .connect_endpoint()
            .await
            .map_err(HandlerError::call)?;
        client.expect_grpc().await.map_err(HandlerError::client)?;
        clients.push(client);
    }
    Ok(clients)
}

/// Returns when either connection ends, or with an error when the handler gives the plugin up. Holding the
/// connections costs no wake-up.
///
/// Where `descriptors` has none to spare for them, it closes them and returns after a while, which leads to a probe.
pub(super) async fn monitor(
    socket: &SharedClient,
    endpoint: Option<&Plugin>,
    descriptors: &Semaphore,
) -> Result<(), HandlerError> {
    let needed = 1 + u32::from(endpoint.is_some_and(|plugin| plugin.endpoint() != socket.path()));
    let held = descriptors.try_acquire_many(needed);
    let poll = async {
        // The plugin's notice goes over the same connection first.
        sleep(POLL_PERIOD / 50).await;
        socket.disconnect();
        endpoint.inspect(|plugin| plugin.disconnect_endpoint());
        sleep(POLL_PERIOD).await;
    };
    tokio::select! {
        biased;
        Some(error) = async { Some(endpoint?.revoked().await) } => Err(error),
        () = disconnection(socket, endpoint), if held.is_ok() => Ok(()),
        () = poll, if held.is_err() => Ok(()),
    }
}

async fn disconnection(socket: &SharedClient, endpoint: Option<&Plugin>) {
    if let Ok(connections) = probe(socket, endpoint).await {
        futures_util::future::select_all(
            connections
                .iter()
                .map(|connection| Box::pin(connection.closed())),
        )
        .await;
    }
}
