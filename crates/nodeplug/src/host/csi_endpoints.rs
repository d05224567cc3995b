//! The sockets of CSI drivers that have no registrar.
//!
//! The host does a registrar's work for them: it asks each for its name. From there on, the
//! endpoint goes through the lifecycle like any socket in the registry.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use nodeplug_wire::client::ErrorKind;
use nodeplug_wire::proto::registration::CSI_PLUGIN;

use crate::discovery::{self, Change, Config, Report};
use crate::model::{HandlerError, Info};
use crate::plugin::SharedClient;

/// What every registrar says for its driver.
const VERSION: &str = "1.0.0";
/// For `GetPluginInfo`. The first scan waits for it.
const DEADLINE: Duration = Duration::from_secs(5);

/// Reports on just these sockets, within the limits of the host's own `config`.
pub(super) fn watch(sockets: Vec<PathBuf>, config: &Config) -> BoxStream<'static, Report> {
    if sockets.is_empty() {
        return stream::empty().boxed();
    }

    let dirs = BTreeSet::from_iter(sockets.iter().filter_map(|socket| socket.parent()));
    let mut config = config.clone();
    config.roots = dirs.into_iter().map(PathBuf::from).collect();
    config.walk.max_depth = 0;

    let keep_own = move |mut report: Report| {
        report.changes.retain(|change| {
            let (Change::Found(path, _) | Change::Lost(path)) = change;
            sockets.contains(path)
        });
        report
    };
    discovery::watch(config).map(keep_own).boxed()
}

/// What a registrar would answer to `GetInfo`.
pub(super) async fn get_info(socket: &SharedClient) -> Result<Info, HandlerError> {
    let client = socket.connect().await.map_err(HandlerError::call)?;
    let driver = match client.with_deadline(DEADLINE).get_plugin_info().await {
        Ok(driver) => driver,
        Err(error) if error.kind() == ErrorKind::Unimplemented => {
            return Err(HandlerError::refused(
                "the socket serves no CSI; give the driver's own endpoint",
            ));
        }
        Err(error) => {
            // The next try starts on a fresh connection, in case this one is stuck.
            socket.disconnect();
            return Err(HandlerError::client(error));
        }
    };

    Ok(Info {
        kind: CSI_PLUGIN.into(),
        name: driver.name,
        endpoint: socket.path().to_owned(),
        versions: vec![VERSION.into()],
    })
}
