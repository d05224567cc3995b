//! The response that `status` prints and `wait` watches.

use std::collections::BTreeMap;

use nodeplug::{PluginStatus, csi};
use nodeplug_util::text::printable;
use serde::{Deserialize, Serialize};

/// All plugins that a host knows about.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Status {
    pub(crate) plugins: Vec<PluginRow>,
    pub(crate) warnings: Vec<String>,
    /// Whether the first scan is done. Until then, a plugin that is not listed may still exist.
    pub(crate) synced: bool,
}

/// A [`PluginStatus`] as JSON.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct PluginRow {
    #[serde(rename = "type")]
    pub(crate) kind: Option<String>,
    pub(crate) name: Option<String>,
    pub(crate) path: String,
    pub(crate) endpoint: Option<String>,
    pub(crate) versions: Vec<String>,
    pub(crate) state: String,
    pub(crate) active: bool,
    /// When the plugin entered its current state, in RFC 3339 format.
    pub(crate) since: String,
    pub(crate) error: Option<String>,
    /// The capabilities of a Flexvolume driver. It is `None` for other plugin types.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) capabilities: Option<serde_json::Value>,
    /// This is set only for the active instance of a CSI driver.
    #[serde(flatten)]
    pub(crate) node_info: Option<CsiNodeInfo>,
}

/// A CSI driver's response to `NodeGetInfo`.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct CsiNodeInfo {
    pub(crate) node_id: String,
    pub(crate) topology: BTreeMap<String, String>,
    pub(crate) max_volumes: Option<i32>,
}

impl From<csi::Driver> for CsiNodeInfo {
    fn from(driver: csi::Driver) -> Self {
        Self {
            node_id: printable(driver.node_id()),
            // The topology segments have been validated as labels, so they are safe to print.
            topology: driver.topology().clone(),
            max_volumes: driver.max_volumes(),
        }
    }
}

impl From<&PluginStatus> for PluginRow {
    fn from(plugin: &PluginStatus) -> Self {
        let capabilities = match plugin.capabilities() {
            Some(capabilities) => serde_json::to_value(capabilities).ok(),
            None => None,
        };
        Self {
            kind: plugin.kind().map(Into::into),
            name: plugin.name().map(Into::into),
            path: printable(&plugin.path().to_string_lossy()),
            endpoint: plugin.endpoint().map(Into::into),
            versions: plugin.versions().to_vec(),
            state: plugin.state().to_string(),
            active: plugin.is_active(),
            since: humantime::format_rfc3339_millis(plugin.since()).to_string(),
            error: plugin.error().map(Into::into),
            capabilities,
            node_info: None,
        }
    }
}
