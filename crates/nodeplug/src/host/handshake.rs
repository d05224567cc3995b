//! The two calls of the registration protocol: `GetInfo` and `NotifyRegistrationStatus`.

use nodeplug_wire::client::Detail;
use nodeplug_wire::proto::registration::{self, PluginInfo};

use crate::model::{FailureKind, HandlerError, Info, RegistrationStatus};
use crate::plugin::{CallError, SharedClient};

/// Calls `GetInfo` on a registration socket.
pub(super) async fn get_info(socket: &SharedClient) -> Result<Info, HandlerError> {
    let info = match call_get_info(socket).await {
        Ok(info) => info,
        Err(error) => {
            // Use a new connection for the next attempt, in case this connection is stuck.
            socket.disconnect();
            return Err(classify_get_info_error(error));
        }
    };

    // As in the kubelet, an empty endpoint means that the plugin serves on its registration socket.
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
    client
        .get_info()
        .await
        .map_err(CallError::from_client_error)
}

/// Distinguishes a plugin that failed from a socket that is not a registration socket at all, such
/// as a driver's own endpoint.
fn classify_get_info_error(error: CallError) -> HandlerError {
    match error.detail() {
        Detail::WrongSocketType => HandlerError::new(FailureKind::NotAPlugin, error),
        Detail::Unimplemented => HandlerError::new(
            FailureKind::NotAPlugin,
            "the socket does not serve the registration API",
        ),
        _ => HandlerError::from_call_error(error),
    }
}

/// Calls `NotifyRegistrationStatus` to report the result of registration to a plugin.
pub(super) async fn notify(
    socket: &SharedClient,
    status: RegistrationStatus,
) -> Result<(), HandlerError> {
    let message = registration::RegistrationStatus {
        plugin_registered: status.is_ok(),
        error: status.err().unwrap_or_default(),
    };
    let client = socket
        .connect()
        .await
        .map_err(HandlerError::from_call_error)?;
    client
        .notify_registration_status(message)
        .await
        .map_err(HandlerError::from_client_error)
}
