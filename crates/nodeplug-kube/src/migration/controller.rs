//! How the attach/detach controller chooses between an in-tree plugin and its CSI driver.

use std::collections::BTreeMap;

use super::plugin::InTreePlugin;
use super::removed::RemovedPlugin;

/// The CSINode annotation that lists the plugins which are migrated on that node.
pub const MIGRATED_PLUGINS: &str = "storage.alpha.kubernetes.io/migrated-plugins";

/// How far the attach/detach controller has migrated a plugin.
///
/// See [`Controller`] for an example.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stage {
    /// In-tree, whatever a node says.
    Off,
    /// Each node's CSINode decides.
    On,
    /// CSI on every node.
    Complete,
}

/// Which way the volumes of one plugin go on one node.
///
/// See [`Controller`] for an example.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Standing {
    /// Its volumes go through the in-tree plugin.
    InTree,
    /// Its volumes go through CSI, and the driver is there.
    Migrated,
    /// Its volumes go through CSI, but the driver is not there.
    DriverMissing,
    /// The node decides, and has no CSINode yet.
    NotKnownYet,
}

/// The migration settings of the attach/detach controller: a [`Stage`] for each plugin.
///
/// The API server does not show the controller's feature gates. Start from the defaults of its
/// release, and add what the cluster's administrator has changed.
///
/// ```
/// use nodeplug_kube::migration::{Controller, InTreePlugin, Stage, Standing};
///
/// let controller = Controller::of_release(34).with(InTreePlugin::Portworx, Stage::Off);
/// assert_eq!(controller.stage(InTreePlugin::AwsEbs), Stage::Complete);
///
/// // On a node that has no CSINode:
/// assert_eq!(controller.standing(InTreePlugin::Portworx, None), Standing::InTree);
/// assert_eq!(controller.standing(InTreePlugin::AwsEbs, None), Standing::DriverMissing);
/// ```
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Controller {
    release: u32,
    stages: BTreeMap<InTreePlugin, Stage>,
}

impl Controller {
    /// The settings of Kubernetes 1.`minor` with its default feature gates.
    pub fn of_release(minor: u32) -> Self {
        let stages = InTreePlugin::ALL
            .iter()
            .map(|&plugin| (plugin, default_stage(plugin, minor)))
            .collect();
        Self {
            release: minor,
            stages,
        }
    }

    /// The minor release whose defaults these settings start from.
    #[doc(hidden)]
    pub fn release(&self) -> u32 {
        self.release
    }

    /// Whether its release no longer has this plugin.
    pub fn has_removed(&self, plugin: RemovedPlugin) -> bool {
        self.release >= plugin.removed_in()
    }

    /// Changes the stage of one plugin.
    #[must_use]
    pub fn with(mut self, plugin: InTreePlugin, stage: Stage) -> Self {
        self.stages.insert(plugin, stage);
        self
    }

    /// The stage of one plugin.
    pub fn stage(&self, plugin: InTreePlugin) -> Stage {
        self.stages.get(&plugin).copied().unwrap_or(Stage::Off)
    }
}

fn default_stage(plugin: InTreePlugin, minor: u32) -> Stage {
    // Before these releases, a migration is complete only through a gate that is off by default.
    let complete_from = match plugin {
        InTreePlugin::Portworx => 36,
        _ => 31,
    };
    if minor >= complete_from {
        Stage::Complete
    } else if minor >= plugin.migrated_by_default_from() {
        Stage::On
    } else {
        Stage::Off
    }
}
