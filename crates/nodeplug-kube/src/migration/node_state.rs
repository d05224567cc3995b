//! Combines a plugin's stage with a node's CSINode to get the plugin's migration state on that
//! node.

use k8s_openapi::api::storage::v1::CSINode;

use super::controller::{Controller, MIGRATED_PLUGINS, MigrationState, Stage};
use super::plugin::InTreePlugin;
use crate::objects::CsiNode;

impl Controller {
    /// Like [`migration_state`](Self::migration_state), but takes k8s-openapi's CSINode type.
    pub fn standing(&self, plugin: InTreePlugin, csinode: Option<&CSINode>) -> MigrationState {
        self.migration_state(plugin, csinode.and_then(from_k8s_openapi).as_ref())
    }

    /// Returns the migration state of a plugin on a node. `csinode` is the node's CSINode, or
    /// `None` if it has none.
    ///
    /// When migration is complete, the controller does not wait for a CSINode. A node without one
    /// is then treated as not having the driver.
    pub fn migration_state(
        &self,
        plugin: InTreePlugin,
        csinode: Option<&CsiNode>,
    ) -> MigrationState {
        match (self.stage(plugin), csinode) {
            (Stage::Off, _) => MigrationState::InTree,
            (Stage::On, None) => MigrationState::NotKnownYet,
            (Stage::On, Some(node)) if !lists_as_migrated(node, plugin) => MigrationState::InTree,
            (_, Some(node)) if has_driver(node, plugin) => MigrationState::Migrated,
            // The volume must use CSI even though the driver is missing. No Kubernetes release
            // falls back to the in-tree plugin in that case.
            _ => MigrationState::DriverMissing,
        }
    }

    /// Returns the volume's plugin if the volume is stranded, and `None` otherwise. `name` is an
    /// entry in the Node's `volumesInUse` or `volumesAttached`.
    ///
    /// A volume is stranded if the Node still lists it under its in-tree name, although its plugin
    /// is migrated on that node. CSI can neither unmount nor detach a stranded volume.
    pub fn plugin_of_stranded_volume(
        &self,
        name: &str,
        csinode: Option<&CsiNode>,
    ) -> Option<InTreePlugin> {
        let plugin = InTreePlugin::find(|plugin| name.starts_with(&format!("{plugin}/")))?;
        let state = self.migration_state(plugin, csinode);
        matches!(
            state,
            MigrationState::Migrated | MigrationState::DriverMissing
        )
        .then_some(plugin)
    }
}

/// Converts k8s-openapi's type. This cannot fail, because both types have the same JSON form.
pub(super) fn from_k8s_openapi(csinode: &CSINode) -> Option<CsiNode> {
    serde_json::from_value(serde_json::json!(csinode)).ok()
}

fn lists_as_migrated(node: &CsiNode, plugin: InTreePlugin) -> bool {
    let Some(list) = node.metadata.annotations.get(MIGRATED_PLUGINS) else {
        return false;
    };
    // Like Kubernetes, this does not trim the names.
    list.split(',').any(|name| name == plugin.name())
}

fn has_driver(node: &CsiNode, plugin: InTreePlugin) -> bool {
    let drivers = &node.spec.drivers;
    drivers.iter().any(|driver| driver.name == plugin.driver())
}
