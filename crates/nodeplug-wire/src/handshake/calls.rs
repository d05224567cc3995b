//! The read-only calls of the registration handshake.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;

use crate::client::{Client, Detail};
use crate::proto::csi::NodeGetInfoResponse;
use crate::proto::registration::{CSI_PLUGIN, DEVICE_PLUGIN, PluginInfo};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};

use super::failure::{CallFailure, CallFailureKind};

/// The bytes that gRPC-Go escapes in an `:authority`.
const ESCAPED_IN_AUTHORITY: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'_')
    .remove(b'.')
    .remove(b'~')
    .remove(b':')
    .remove(b'@')
    .remove(b'+');

/// The settings for calls to a plugin. Like the kubelet, a `Caller` opens a new connection for each
/// call.
#[derive(Debug, Clone, Copy)]
pub struct Caller<'a> {
    deadline: Duration,
    authority: Option<&'a str>,
}

impl<'a> Caller<'a> {
    /// Creates a caller that applies `deadline` to each call, and sends an `:authority` that every
    /// server accepts.
    pub const fn with_deadline(deadline: Duration) -> Self {
        Self {
            deadline,
            authority: None,
        }
    }

    /// Sends this `:authority` instead of the default, to test whether the plugin accepts it.
    pub fn with_authority(mut self, authority: &'a str) -> Self {
        self.authority = Some(authority);
        self
    }

    /// Calls `GetInfo` on a registration socket.
    pub async fn get_info(self, socket: &Path) -> Result<PluginInfo, CallFailure> {
        let client = self.connect(socket).await?;
        Ok(client.get_info_as_probe().await?)
    }

    /// Calls `GetPluginInfo` on a CSI driver's endpoint, and returns the driver's name.
    pub async fn get_driver_name(self, endpoint: &Path) -> Result<String, CallFailure> {
        let client = self.connect(endpoint).await?;
        Ok(client.get_plugin_info().await?.name)
    }

    /// Makes the first call that the kubelet would make to the endpoint of this type of plugin. For
    /// a CSI driver, returns the `NodeGetInfo` response.
    pub async fn probe_endpoint(
        self,
        plugin_type: &str,
        endpoint: &Path,
    ) -> Result<Option<NodeGetInfoResponse>, CallFailure> {
        let client = self.connect(endpoint).await?;
        match plugin_type {
            CSI_PLUGIN => Ok(Some(client.node_get_info().await?)),
            DEVICE_PLUGIN => {
                client.get_device_plugin_options().await?;
                Ok(None)
            }
            // The DRA API has no read-only call, so only check that the server speaks gRPC.
            _ => {
                self.check_speaks_grpc(&client).await?;
                Ok(None)
            }
        }
    }

    /// Checks that a gRPC server responds at `socket`, without calling any method.
    pub async fn check_grpc_server(self, socket: &Path) -> Result<(), CallFailure> {
        self.check_speaks_grpc(&self.connect(socket).await?).await
    }

    async fn connect(self, socket: &Path) -> Result<Client, CallFailure> {
        let client = match self.authority {
            Some(authority) => Client::connect_with_authority(socket, authority).await?,
            None => Client::connect(socket).await?,
        };
        Ok(client.with_deadline(self.deadline))
    }

    async fn check_speaks_grpc(self, client: &Client) -> Result<(), CallFailure> {
        match client.check_speaks_grpc().await {
            Ok(()) => Ok(()),
            Err(error) if error.detail() == Detail::TimedOut => Err(CallFailure {
                kind: CallFailureKind::TimedOut,
                message: format!("the endpoint did not respond within {:?}", self.deadline),
            }),
            Err(_) => Err(CallFailure {
                kind: CallFailureKind::NotGrpc,
                message: "the endpoint does not speak gRPC".into(),
            }),
        }
    }
}

/// Returns the `:authority` that kubelets 1.29 and later send to the registration socket at `path`.
/// Older kubelets send the path unescaped.
pub fn kubelet_authority(path: &Path) -> String {
    percent_encode(path.as_os_str().as_bytes(), ESCAPED_IN_AUTHORITY).to_string()
}

/// Returns the path at which the kubelet calls a plugin: the endpoint in `info`, or the
/// registration `socket` if `info` has no endpoint.
pub fn endpoint_path<'a>(info: &'a PluginInfo, socket: &'a Path) -> &'a Path {
    if info.endpoint.is_empty() {
        socket
    } else {
        Path::new(&info.endpoint)
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixListener;

    use crate::proto::registration::DRA_PLUGIN;

    use super::*;

    const CALLER: Caller<'_> = Caller::with_deadline(Duration::from_millis(50));

    #[test]
    fn the_kubelets_authority_escapes_slashes_and_spaces_but_not_unreserved_characters() {
        let authority = kubelet_authority(Path::new("/a b/x-1_2.sock"));
        assert_eq!(authority, "%2Fa%20b%2Fx-1_2.sock");
    }

    #[tokio::test]
    async fn a_socket_without_a_listener_is_absent() {
        let dir = tempfile::tempdir().unwrap();
        let socket = dir.path().join("a.sock");
        drop(UnixListener::bind(&socket).unwrap());

        let failure = CALLER.get_info(&socket).await.unwrap_err();
        assert_eq!(failure.kind, CallFailureKind::Absent);
    }

    #[tokio::test]
    async fn a_silent_dra_endpoint_times_out() {
        let dir = tempfile::tempdir().unwrap();
        let socket = dir.path().join("a.sock");
        let _listener = UnixListener::bind(&socket).unwrap();

        let failure = CALLER
            .probe_endpoint(DRA_PLUGIN, &socket)
            .await
            .unwrap_err();
        assert_eq!(failure.kind, CallFailureKind::TimedOut);
        assert_eq!(failure.message, "the endpoint did not respond within 50ms");
    }
}
