//! The two calls of the registration protocol: `GetInfo` and `NotifyRegistrationStatus`.

use nodeplug_wire::client::ErrorKind;
use nodeplug_wire::proto::registration::{PluginInfo, RegistrationStatus};

use crate::model::{Cause, HandlerError, Info, Verdict};
use crate::plugin::{CallError, SharedClient};

/// Asks a socket what it is.
pub(super) async fn get_info(socket: &SharedClient) -> Result<Info, HandlerError> {
    let info = match call_get_info(socket).await {
        Ok(info) => info,
        Err(error) => {
            // The next try starts on a fresh connection, in case this one is stuck.
            socket.disconnect();
            return Err(classify_get_info_error(error));
        }
    };

    // As with the kubelet, a plugin that names no endpoint serves on its registration socket.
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

/// Tells a socket that is no plugin, such as a driver's own endpoint, from a plugin that failed.
fn classify_get_info_error(error: CallError) -> HandlerError {
    match error.client_kind() {
        ErrorKind::WrongSocketType => HandlerError::new(Cause::NotAPlugin, error),
        ErrorKind::Unimplemented => {
            HandlerError::new(Cause::NotAPlugin, "the socket serves no registration API")
        }
        _ => HandlerError::call(error),
    }
}

/// Tells a plugin how its registration went.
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
