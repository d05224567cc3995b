//! The host's own calls on a plugin's sockets.

use std::time::Duration;

use nodeplug_wire::Connection;
use nodeplug_wire::proto::registration::registration_client::RegistrationClient;
use nodeplug_wire::proto::registration::{InfoRequest, RegistrationStatus};

use crate::call::{MAX_REPLY, call};
use crate::lifecycle::{Cause, Info, Verdict};
use crate::plugin::{Link, expect_greeting};
use crate::{HandlerError, Plugin};

/// Twice the kubelet's, since thousands of handshakes may share one core.
const GET_INFO_DEADLINE: Duration = Duration::from_secs(2);
const NOTIFY_DEADLINE: Duration = Duration::from_secs(5);

async fn client(socket: &Link) -> Result<RegistrationClient<Connection>, HandlerError> {
    Ok(RegistrationClient::new(socket.connect().await?).max_decoding_message_size(MAX_REPLY))
}

pub(super) async fn identify(socket: &Link) -> Result<Info, HandlerError> {
    let info = call("GetInfo", GET_INFO_DEADLINE, client(socket).await?.get_info(InfoRequest {})).await;
    let info = info.map_err(|error| {
        socket.disconnect();
        if error.is_unimplemented() {
            HandlerError::passing("the socket serves no registration API").with_cause(Cause::NotAPlugin)
        } else {
            HandlerError::passing(error)
        }
    })?;
    let endpoint = if info.endpoint.is_empty() { socket.path().to_owned() } else { info.endpoint.into() };
    Ok(Info { kind: info.r#type, name: info.name, endpoint, versions: info.supported_versions })
}

pub(super) async fn notify(socket: &Link, verdict: Verdict) -> Result<(), HandlerError> {
    let status = RegistrationStatus { plugin_registered: verdict.is_ok(), error: verdict.err().unwrap_or_default() };
    let mut client = client(socket).await?;
    let reply = call("NotifyRegistrationStatus", NOTIFY_DEADLINE, client.notify_registration_status(status)).await;
    reply.map(drop).map_err(HandlerError::passing)
}

/// Connects to the registration socket and the endpoint, where no connection stands already.
pub(super) async fn probe(socket: &Link, endpoint: Option<&Plugin>) -> Result<Vec<Connection>, HandlerError> {
    let mut connections = vec![expect_greeting(socket.connect().await?, socket.path()).await?];
    if let Some(plugin) = endpoint {
        connections.push(expect_greeting(plugin.dial_endpoint().await?, plugin.endpoint()).await?);
    }
    Ok(connections)
}

/// Returns when either connection ends, or with an error when the handler gives the plugin up. Holding the
/// connections costs no wake-up.
pub(super) async fn monitor(socket: &Link, endpoint: Option<&Plugin>) -> Result<(), HandlerError> {
    tokio::select! {
        biased;
        Some(error) = async { Some(endpoint?.failed().await) } => Err(error),
        () = disconnection(socket, endpoint) => Ok(()),
    }
}

async fn disconnection(socket: &Link, endpoint: Option<&Plugin>) {
    if let Ok(connections) = probe(socket, endpoint).await {
        futures_util::future::select_all(connections.iter().map(|connection| Box::pin(connection.closed()))).await;
    }
}
