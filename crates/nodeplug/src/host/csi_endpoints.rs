//! Registers CSI drivers that have no registrar.
//!
//! The host does the registrar's work by asking each driver for its name. After that, the endpoint
//! goes through the same lifecycle as a socket in the registry directory.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use nodeplug_wire::client::Detail;
use nodeplug_wire::proto::registration::CSI_PLUGIN;

use crate::discovery::{self, Change, Config, Report};
use crate::model::{HandlerError, Info};
use crate::plugin::SharedClient;

/// The version that every registrar reports for its driver.
const REGISTRAR_CSI_VERSION: &str = "1.0.0";
/// The deadline for `GetPluginInfo`. It is short, because the registry is not synced until this
/// call has finished.
const GET_PLUGIN_INFO_DEADLINE: Duration = Duration::from_secs(5);

/// Returns a stream of discovery reports that cover only `sockets`. Discovery uses the limits in
/// the host's `config`.
pub(super) fn watch(sockets: Vec<PathBuf>, config: &Config) -> BoxStream<'static, Report> {
    if sockets.is_empty() {
        return stream::empty().boxed();
    }

    let dirs = BTreeSet::from_iter(sockets.iter().filter_map(|socket| socket.parent()));
    let mut config = config.clone();
    config.roots = dirs.into_iter().map(PathBuf::from).collect();
    config.walk.max_depth = 0;

    let keep_configured_sockets = move |mut report: Report| {
        report.changes.retain(|change| {
            let (Change::Found(path, _) | Change::Lost(path)) = change;
            sockets.contains(path)
        });
        report
    };
    discovery::watch(config)
        .map(keep_configured_sockets)
        .boxed()
}

/// Calls `GetPluginInfo`, and builds the reply that a registrar would send to `GetInfo`.
pub(super) async fn get_info(socket: &SharedClient) -> Result<Info, HandlerError> {
    let client = socket
        .connect()
        .await
        .map_err(HandlerError::from_call_error)?;
    let driver = match client
        .with_deadline(GET_PLUGIN_INFO_DEADLINE)
        .get_plugin_info()
        .await
    {
        Ok(driver) => driver,
        Err(error) if error.detail() == Detail::Unimplemented => {
            return Err(HandlerError::refused(
                "the socket does not serve CSI; specify the driver's own endpoint",
            ));
        }
        Err(error) => {
            // Use a new connection for the next attempt, in case this connection is stuck.
            socket.disconnect();
            return Err(HandlerError::from_client_error(error));
        }
    };

    Ok(Info {
        kind: CSI_PLUGIN.into(),
        name: driver.name,
        endpoint: socket.path().to_owned(),
        versions: vec![REGISTRAR_CSI_VERSION.into()],
    })
}
