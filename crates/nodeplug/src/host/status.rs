//! Converts the lifecycle's view of a socket into its registry entry.

use std::time::SystemTime;

use nodeplug_util::text::printable;

use crate::lifecycle::View;
use crate::model::Generation;
use crate::registry::PluginStatus;

/// Limits the versions in an entry. A plugin can list thousands, and every snapshot would copy
/// them.
const MAX_VERSIONS_SHOWN: usize = 32;

/// Builds the registry entry, escaping every string that came from the plugin.
pub(super) fn plugin_status(generation: Generation, view: &View<'_>) -> PluginStatus {
    let mut status = PluginStatus {
        generation,
        path: view.path.to_owned(),
        kind: None,
        name: None,
        endpoint: None,
        versions: Vec::new(),
        state: view.state,
        active: view.active,
        since: SystemTime::now(),
        error: view.error.map(printable),
        capabilities: None,
    };
    if let Some(info) = view.info {
        status.kind = Some(printable(&info.kind));
        status.name = Some(printable(&info.name));
        status.endpoint = Some(printable(&info.endpoint.to_string_lossy()));
        for version in info.versions.iter().take(MAX_VERSIONS_SHOWN) {
            status.versions.push(printable(version));
        }
    }
    status
}
