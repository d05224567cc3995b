//! What a node's CSINode makes of a plugin's stage.

use k8s_openapi::api::storage::v1::CSINode;
use kube::ResourceExt;

use super::controller::{Controller, MIGRATED_PLUGINS, Stage, Standing};
use super::plugin::InTreePlugin;

impl Controller {
    /// Which way a plugin's volumes go on the node with this CSINode, or with none.
    ///
    /// Where migration is complete the controller does not wait for a CSINode, so a node with none
    /// lacks the driver.
    pub fn standing(&self, plugin: InTreePlugin, csinode: Option<&CSINode>) -> Standing {
        match (self.stage(plugin), csinode) {
            (Stage::Off, _) => Standing::InTree,
            (Stage::On, None) => Standing::NotKnownYet,
            (Stage::On, Some(node)) if !lists_as_migrated(node, plugin) => Standing::InTree,
            (_, Some(node)) if has_driver(node, plugin) => Standing::Migrated,
            // Once CSI is chosen, no release falls back to in-tree for want of the driver.
            _ => Standing::DriverMissing,
        }
    }

    /// The plugin of a name in a Node's `volumesInUse` or `volumesAttached`, if that is an in-tree
    /// name and the plugin is migrated on the node. CSI can neither unmount nor detach such a volume.
    #[doc(hidden)]
    pub fn stranded_by_migration(
        &self,
        name: &str,
        csinode: Option<&CSINode>,
    ) -> Option<InTreePlugin> {
        let plugin = InTreePlugin::find(|plugin| name.starts_with(&format!("{plugin}/")))?;
        let standing = self.standing(plugin, csinode);
        matches!(standing, Standing::Migrated | Standing::DriverMissing).then_some(plugin)
    }
}

fn lists_as_migrated(node: &CSINode, plugin: InTreePlugin) -> bool {
    let Some(list) = node.annotations().get(MIGRATED_PLUGINS) else {
        return false;
    };
    // Like Kubernetes, this does not trim the names.
    list.split(',').any(|name| name == plugin.name())
}

fn has_driver(node: &CSINode, plugin: InTreePlugin) -> bool {
    let drivers = &node.spec.drivers;
    drivers.iter().any(|driver| driver.name == plugin.driver())
}
