//! Questions to a plugin that change nothing, and the kubelet's verdict on the answers. `doctor` and `check` share them.

use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;

use nodeplug_wire::call::{CallError, MAX_REPLY};
use nodeplug_wire::proto::csi::node_client::NodeClient;
use nodeplug_wire::proto::csi::{NodeGetInfoRequest, NodeGetInfoResponse};
use nodeplug_wire::proto::device::Empty;
use nodeplug_wire::proto::device::device_plugin_client::DevicePluginClient;
use nodeplug_wire::proto::registration::registration_client::RegistrationClient;
use nodeplug_wire::proto::registration::{
    CSI_PLUGIN, DEVICE_PLUGIN, DRA_PLUGIN, PluginInfo, probe_request,
};
use nodeplug_wire::text::with_causes;
use nodeplug_wire::{Connection, DialError, names, rules};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC};
use rustix::io::Errno;
use tonic::{Response, Status};

/// The kubelet's own.
pub(crate) const GET_INFO_DEADLINE: Duration = Duration::from_secs(1);
/// What gRPC-Go leaves unescaped in an authority.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'_')
    .remove(b'.')
    .remove(b'~')
    .remove(b':')
    .remove(b'@')
    .remove(b'+');

/// Why a question got no answer. The text says it in full.
#[derive(Debug, thiserror::Error)]
#[error("{text}")]
pub(crate) struct Fault {
    pub(crate) kind: FaultKind,
    pub(crate) text: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum FaultKind {
    /// The socket is missing, or nobody listens.
    Dead,
    /// The obstacle is on our side.
    CannotLook,
    Hangs,
    Unimplemented,
    /// It reset the call, hung up, or speaks something else.
    NotGrpc,
    /// It answered with an error.
    Failed,
}

impl From<DialError> for Fault {
    fn from(error: DialError) -> Self {
        let kind = match (
            error.io_error().kind(),
            Errno::from_io_error(error.io_error()),
        ) {
            (ErrorKind::NotFound | ErrorKind::NotADirectory | ErrorKind::ConnectionRefused, _) => {
                FaultKind::Dead
            }
            (ErrorKind::WouldBlock, _) => FaultKind::Hangs,
            (_, None | Some(Errno::PROTOTYPE)) => FaultKind::NotGrpc,
            _ => FaultKind::CannotLook,
        };
        Self {
            kind,
            text: with_causes(&error),
        }
    }
}

pub(crate) async fn call<T>(
    method: &'static str,
    deadline: Duration,
    reply: impl Future<Output = Result<Response<T>, Status>>,
) -> Result<T, Fault> {
    nodeplug_wire::call::call(method, deadline, reply)
        .await
        .map_err(|error| {
            let kind = match &error {
                CallError::TimedOut { .. } => FaultKind::Hangs,
                CallError::Failed { status, .. }
                    if std::error::Error::source(&**status).is_some() =>
                {
                    FaultKind::NotGrpc
                }
                _ if error.is_unimplemented() => FaultKind::Unimplemented,
                _ => FaultKind::Failed,
            };
            Fault {
                kind,
                text: error.to_string(),
            }
        })
}

/// The `:authority` that kubelets from 1.29 send to the registration socket at this path. Older ones send the path.
pub(crate) fn kubelet_authority(path: &Path) -> String {
    percent_encoding::percent_encode(path.as_os_str().as_bytes(), ESCAPED).to_string()
}

pub(crate) async fn get_info(
    socket: &Path,
    authority: Option<&str>,
    deadline: Duration,
) -> Result<PluginInfo, Fault> {
    let mut client = RegistrationClient::new(dial(socket, authority).await?)
        .max_decoding_message_size(MAX_REPLY);
    call("GetInfo", deadline, client.get_info(probe_request())).await
}

pub(crate) async fn dial(socket: &Path, authority: Option<&str>) -> Result<Connection, DialError> {
    match authority {
        Some(authority) => Connection::dial_as(socket, authority).await,
        None => Connection::dial(socket).await,
    }
}

/// Makes the kubelet's first call to an endpoint, and gives what a CSI driver says of the node.
pub(crate) async fn ask_endpoint(
    kind: &str,
    endpoint: &Path,
    authority: Option<&str>,
    deadline: Duration,
) -> Result<Option<NodeGetInfoResponse>, Fault> {
    let connection = dial(endpoint, authority).await?;
    match kind {
        CSI_PLUGIN => {
            let mut client = NodeClient::new(connection).max_decoding_message_size(MAX_REPLY);
            call(
                "NodeGetInfo",
                deadline,
                client.node_get_info(NodeGetInfoRequest {}),
            )
            .await
            .map(Some)
        }
        DEVICE_PLUGIN => {
            let mut client =
                DevicePluginClient::new(connection).max_decoding_message_size(MAX_REPLY);
            call(
                "GetDevicePluginOptions",
                deadline,
                client.get_device_plugin_options(Empty {}),
            )
            .await
            .map(|_| None)
        }
        _ => match tokio::time::timeout(deadline, connection.speaks_http2()).await {
            Ok(true) => Ok(None),
            Ok(false) => Err(Fault {
                kind: FaultKind::NotGrpc,
                text: "the endpoint does not speak gRPC".into(),
            }),
            Err(_) => Err(Fault {
                kind: FaultKind::Hangs,
                text: format!("the endpoint said nothing within {deadline:?}"),
            }),
        },
    }
}

pub(crate) fn check_type(info: &PluginInfo) -> Result<(), String> {
    let is_known = [CSI_PLUGIN, DEVICE_PLUGIN, DRA_PLUGIN].contains(&info.r#type.as_str());
    is_known.then_some(()).ok_or_else(|| {
        format!(
            "its type is {:?}, and the kubelet takes only {CSI_PLUGIN}, {DEVICE_PLUGIN} and {DRA_PLUGIN}",
            info.r#type
        )
    })
}

pub(crate) fn check_name(info: &PluginInfo) -> Result<(), String> {
    let check = if info.r#type == DEVICE_PLUGIN {
        names::check_resource_name
    } else {
        names::check_driver_name
    };
    check(&info.name).map_err(|error| error.to_string())
}

pub(crate) fn choose_version(info: &PluginInfo) -> Result<&str, String> {
    match info.r#type.as_str() {
        CSI_PLUGIN => rules::csi_version(&info.supported_versions),
        DEVICE_PLUGIN => rules::device_version(&info.supported_versions),
        _ => rules::dra_version(&info.supported_versions),
    }
}
