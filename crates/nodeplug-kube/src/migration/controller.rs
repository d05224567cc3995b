//! The settings by which the attach/detach controller chooses between an in-tree plugin and its CSI
//! driver.

use std::collections::BTreeMap;

use super::plugin::InTreePlugin;
use super::removed::RemovedPlugin;

/// The CSINode annotation that lists the plugins that are migrated on the node.
pub const MIGRATED_PLUGINS: &str = "storage.alpha.kubernetes.io/migrated-plugins";

/// How far a plugin's migration has progressed in the attach/detach controller.
///
/// See [`Controller`] for an example.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stage {
    /// Migration is off. The in-tree plugin is used, regardless of any node's CSINode.
    Off,
    /// Migration is on. Each node's CSINode determines whether that node uses CSI.
    On,
    /// Migration is complete. CSI is used on every node.
    Complete,
}

/// The migration state of one in-tree plugin on one node.
///
/// See [`Controller`] for an example.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum MigrationState {
    /// The plugin's volumes use the in-tree plugin.
    InTree,
    /// The plugin's volumes use CSI, and the driver is installed on the node.
    Migrated,
    /// The plugin's volumes use CSI, but the driver is not installed on the node.
    DriverMissing,
    /// The state depends on the node's CSINode, which does not exist yet.
    NotKnownYet,
}

/// The migration settings of the attach/detach controller, with a [`Stage`] for each plugin.
///
/// The API server does not expose the controller's feature gates. Start from the defaults of the
/// controller's release, and then apply the changes that the cluster's administrator has made.
///
/// ```
/// use nodeplug_kube::migration::{Controller, InTreePlugin, Stage, MigrationState};
///
/// let controller = Controller::for_release(34).with_stage(InTreePlugin::Portworx, Stage::Off);
/// assert_eq!(controller.stage(InTreePlugin::AwsEbs), Stage::Complete);
///
/// // On a node that has no CSINode:
/// assert_eq!(controller.standing(InTreePlugin::Portworx, None), MigrationState::InTree);
/// assert_eq!(controller.standing(InTreePlugin::AwsEbs, None), MigrationState::DriverMissing);
/// ```
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Controller {
    release: u32,
    stages: BTreeMap<InTreePlugin, Stage>,
}

impl Controller {
    /// Returns the settings of Kubernetes 1.`minor` with its default feature gates.
    pub fn for_release(minor: u32) -> Self {
        let stages = InTreePlugin::ALL
            .iter()
            .map(|&plugin| (plugin, default_stage(plugin, minor)))
            .collect();
        Self {
            release: minor,
            stages,
        }
    }

    /// Returns the minor release whose defaults these settings are based on.
    pub fn release(&self) -> u32 {
        self.release
    }

    /// Returns whether this plugin has been removed from the controller's release.
    pub fn has_removed(&self, plugin: RemovedPlugin) -> bool {
        self.release >= plugin.removed_in()
    }

    /// Changes the stage of one plugin.
    #[must_use]
    pub fn with_stage(mut self, plugin: InTreePlugin, stage: Stage) -> Self {
        self.stages.insert(plugin, stage);
        self
    }

    /// Returns the stage of one plugin.
    pub fn stage(&self, plugin: InTreePlugin) -> Stage {
        self.stages.get(&plugin).copied().unwrap_or(Stage::Off)
    }
}

fn default_stage(plugin: InTreePlugin, minor: u32) -> Stage {
    // Before the release given here, a migration is complete only if the administrator has enabled
    // a feature gate that is off by default.
    let first_complete_release = match plugin {
        InTreePlugin::Portworx => 36,
        _ => 31,
    };
    if minor >= first_complete_release {
        Stage::Complete
    } else if minor >= plugin.migrated_by_default_from() {
        Stage::On
    } else {
        Stage::Off
    }
}
