//! What `status` prints. Keys may be added, never removed.

use nodeplug::PluginStatus;
use nodeplug_wire::text::printable;
use serde::{Deserialize, Serialize};

use crate::daemon::agent::Agent;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Status {
    pub(crate) plugins: Vec<PluginRow>,
    pub(crate) warnings: Vec<String>,
    pub(crate) synced: bool,
}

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
    pub(crate) since: String,
    pub(crate) error: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) capabilities: Option<serde_json::Value>,
}

impl Status {
    pub(super) fn of(agent: &Agent) -> Self {
        let snapshot = agent.registry.snapshot();
        let plugins = snapshot.plugins().iter().map(PluginRow::from).collect();
        Self {
            plugins,
            warnings: agent.warnings(&snapshot),
            synced: snapshot.is_synced(),
        }
    }
}

impl From<&PluginStatus> for PluginRow {
    fn from(plugin: &PluginStatus) -> Self {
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
            capabilities: plugin
                .capabilities()
                .and_then(|capabilities| serde_json::to_value(capabilities).ok()),
        }
    }
}
