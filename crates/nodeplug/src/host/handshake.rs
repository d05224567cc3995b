//! The host's own calls on a plugin's sockets.

use std::time::Duration;

use nodeplug_wire::Connection;
use nodeplug_wire::call::{MAX_REPLY, call};
use nodeplug_wire::proto::registration::registration_client::RegistrationClient;
use nodeplug_wire::proto::registration::{InfoRequest, RegistrationStatus};
use tokio::sync::Semaphore;
use tokio::time::sleep;

use crate::model::{Cause, Info, Verdict};
use crate::plugin::{Link, expect_greeting};
use crate::{HandlerError, Plugin};

/// Twice the kubelet's, since thousands of handshakes may share one core.
const GET_INFO_DEADLINE: Duration = Duration::from_secs(2);
const NOTIFY_DEADLINE: Duration = Duration::from_secs(5);
const POLL_PERIOD: Duration = Duration::from_secs(2);

async fn client(socket: &Link) -> Result<RegistrationClient<Connection>, HandlerError> {
    Ok(RegistrationClient::new(socket.connect().await?).max_decoding_message_size(MAX_REPLY))
}

pub(super) async fn identify(socket: &Link) -> Result<Info, HandlerError> {
    let info = call(
        "GetInfo",
        GET_INFO_DEADLINE,
        client(socket).await?.get_info(InfoRequest {}),
    )
    .await;
    let info = info.map_err(|error| {
        socket.disconnect();
        if error.is_unimplemented() {
            HandlerError::passing("the socket serves no registration API")
                .with_cause(Cause::NotAPlugin)
        } else {
            HandlerError::passing(error)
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

pub(super) async fn notify(socket: &Link, verdict: Verdict) -> Result<(), HandlerError> {
    let status = RegistrationStatus {
        plugin_registered: verdict.is_ok(),
        error: verdict.err().unwrap_or_default(),
    };
    let mut client = client(socket).await?;
    let reply = call(
        "NotifyRegistrationStatus",
        NOTIFY_DEADLINE,
        client.notify_registration_status(status),
    )
    .await;
    reply.map(drop).map_err(HandlerError::passing)
}

/// Connects to the registration socket and the endpoint, where no connection stands already.
pub(super) async fn probe(
    socket: &Link,
    endpoint: Option<&Plugin>,
) -> Result<Vec<Connection>, HandlerError> {
    let mut connections = vec![expect_greeting(socket.connect().await?, socket.path()).await?];
    if let Some(plugin) = endpoint {
        connections.push(expect_greeting(plugin.dial_endpoint().await?, plugin.endpoint()).await?);
    }
    Ok(connections)
}

/// Returns when either connection ends, or with an error when the handler gives the plugin up. Holding the
/// connections costs no wake-up.
///
/// Where `descriptors` has none to spare for them, it closes them and returns after a while, which leads to a probe.
pub(super) async fn monitor(
    socket: &Link,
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
        Some(error) = async { Some(endpoint?.failed().await) } => Err(error),
        () = disconnection(socket, endpoint), if held.is_ok() => Ok(()),
        () = poll, if held.is_err() => Ok(()),
    }
}

async fn disconnection(socket: &Link, endpoint: Option<&Plugin>) {
    if let Ok(connections) = probe(socket, endpoint).await {
        futures_util::future::select_all(
            connections
                .iter()
                .map(|connection| Box::pin(connection.closed())),
        )
        .await;
    }
}
