use std::collections::BTreeMap;

use k8s_openapi::api::storage::v1::CSINode;
use kube::ResourceExt;

use super::{InTreePlugin, MIGRATED_PLUGINS};

/// How far the attach/detach controller has migrated a plugin.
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

/// How one plugin stands on one node.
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

/// The migration settings of the attach/detach controller.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Controller(BTreeMap<InTreePlugin, Stage>);

impl Controller {
    /// The settings of Kubernetes 1.`minor` with its default feature gates.
    pub fn of_release(minor: u32) -> Self {
        let stage = |plugin: InTreePlugin| match minor {
            36.. => Stage::Complete,
            31.. if plugin != InTreePlugin::Portworx => Stage::Complete,
            _ if minor >= plugin.migrated_by_default_from() => Stage::On,
            _ => Stage::Off,
        };
        Self(
            InTreePlugin::ALL
                .iter()
                .map(|&plugin| (plugin, stage(plugin)))
                .collect(),
        )
    }

    /// Changes the stage of one plugin.
    #[must_use]
    pub fn with(mut self, plugin: InTreePlugin, stage: Stage) -> Self {
        self.0.insert(plugin, stage);
        self
    }

    /// The stage of one plugin.
    pub fn stage(&self, plugin: InTreePlugin) -> Stage {
        self.0.get(&plugin).copied().unwrap_or(Stage::Off)
    }

    /// How a plugin stands on the node with this CSINode, or with none.
    ///
    /// Where migration is complete the controller does not wait for a CSINode, so a node with none lacks the driver.
    pub fn standing(&self, plugin: InTreePlugin, csinode: Option<&CSINode>) -> Standing {
        // Like Kubernetes, this does not trim the names.
        let lists = |node: &CSINode| {
            node.annotations()
                .get(MIGRATED_PLUGINS)
                .is_some_and(|list| list.split(',').any(|name| name == plugin.name()))
        };
        let has_driver = |node: &CSINode| {
            node.spec
                .drivers
                .iter()
                .any(|driver| driver.name == plugin.driver())
        };
        match (self.stage(plugin), csinode) {
            (Stage::Off, _) => Standing::InTree,
            (Stage::On, None) => Standing::NotKnownYet,
            (Stage::On, Some(node)) if !lists(node) => Standing::InTree,
            (_, Some(node)) if has_driver(node) => Standing::Migrated,
            _ => Standing::DriverMissing,
        }
    }
}
