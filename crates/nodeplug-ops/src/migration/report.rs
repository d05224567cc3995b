//! Determines the migration state of each plugin, and which pods are at risk.

use std::collections::BTreeSet;

use nodeplug_kube::migration::{Controller, InTreePlugin, MigrationState, RemovedPlugin, Stage};
use serde::Serialize;

use super::upgrade::Upgrade;
use crate::survey::{Source, Survey, VolumeUse};

/// The migration state of a cluster.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report<'a> {
    /// Every migratable plugin.
    pub plugins: Vec<PluginReport<'a>>,
    /// The removed plugins that at least one volume uses.
    pub removed_plugins: Vec<RemovedPluginReport<'a>>,
    /// The volumes that were attached before their plugin was migrated.
    pub undrained: Vec<UndrainedVolume<'a>>,
    /// What a later release would break, if the user asked about one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub upgrade: Option<Upgrade<'a>>,
}

/// The report for a migratable plugin.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PluginReport<'a> {
    /// The plugin's full name.
    pub plugin: &'static str,
    /// The CSI driver that replaces the plugin.
    pub driver: &'static str,
    /// The plugin's migration stage in the attach/detach controller: `off`, `on` or `complete`.
    pub controller: &'static str,
    /// The plugin's state on each node.
    pub nodes: NodesByState<'a>,
    /// The number of the plugin's PersistentVolumes.
    pub volumes: usize,
    /// The names of the volumes that appear in `pods_at_risk`.
    pub volumes_at_risk: BTreeSet<&'a str>,
    /// The pods whose volumes of this plugin might fail to attach or mount.
    pub pods_at_risk: Vec<Risk<'a>>,
    /// Whether any PersistentVolume or pod has a volume of this plugin.
    #[serde(skip)]
    pub is_used: bool,
}

/// The report for a plugin that is removed in this release or a later one.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct RemovedPluginReport<'a> {
    /// The plugin's full name.
    pub plugin: &'static str,
    /// The first release without the plugin, such as `1.31`.
    pub removed_in: String,
    /// The number of the plugin's PersistentVolumes.
    pub volumes: usize,
    /// The pods that use the plugin. The list is empty while the cluster's release still has the
    /// plugin.
    pub pods_at_risk: Vec<Risk<'a>>,
    /// What to do about the volumes.
    pub advice: String,
    #[serde(skip)]
    is_used: bool,
}

/// A volume that a Node's status lists under its in-tree name, although its plugin is migrated on
/// that node.
#[derive(Serialize)]
pub struct UndrainedVolume<'a> {
    /// The node's name.
    pub node: &'a str,
    /// The volume's unique name in the Node's status.
    pub volume: &'a str,
}

/// Node names, grouped by the migration state of one plugin on each node.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct NodesByState<'a> {
    /// The nodes that use the in-tree plugin.
    pub in_tree: Vec<&'a str>,
    /// The nodes that use CSI and have the driver.
    pub migrated: Vec<&'a str>,
    /// The nodes that use CSI but do not have the driver.
    pub driver_missing: Vec<&'a str>,
    /// The nodes that have no CSINode yet.
    pub unknown: Vec<&'a str>,
}

/// A pod's volume that might fail to attach or mount on the pod's node.
#[derive(Serialize)]
pub struct Risk<'a> {
    /// The pod, as `namespace/name`.
    pub pod: &'a str,
    /// The pod's node.
    pub node: &'a str,
    /// The PersistentVolume's name, or `namespace/pod:volume` for an inline volume.
    pub volume: &'a str,
    /// How the volume is handled on that node: `driver-missing`, `untranslatable`, `removed` or
    /// `unknown`.
    pub route: &'static str,
}

impl<'a> Report<'a> {
    /// Analyzes a survey. `controller` holds the migration settings of the cluster's attach/detach
    /// controller.
    pub fn new(controller: &Controller, survey: &'a Survey) -> Self {
        let plugins = InTreePlugin::ALL
            .iter()
            .map(|&plugin| PluginReport::new(plugin, controller, survey))
            .collect();
        let removed = RemovedPlugin::ALL
            .iter()
            .map(|&plugin| RemovedPluginReport::new(plugin, controller, survey));

        let mut undrained = Vec::new();
        for (node, facts) in &survey.nodes {
            for volume in &facts.in_tree_volumes {
                if controller
                    .plugin_of_stranded_volume(volume, facts.csinode.as_ref())
                    .is_some()
                {
                    undrained.push(UndrainedVolume { node, volume });
                }
            }
        }

        Self {
            plugins,
            removed_plugins: removed.filter(|plugin| plugin.is_used).collect(),
            undrained,
            upgrade: None,
        }
    }

    /// Returns whether any pod is at risk.
    pub fn has_risks(&self) -> bool {
        let migratable = self.plugins.iter().map(|plugin| &plugin.pods_at_risk);
        let removed = self
            .removed_plugins
            .iter()
            .map(|plugin| &plugin.pods_at_risk);
        migratable.chain(removed).any(|risks| !risks.is_empty())
    }
}

impl<'a> Risk<'a> {
    fn new(used: &'a VolumeUse, route: &'static str) -> Self {
        Self {
            pod: &used.pod,
            node: &used.node,
            volume: &used.volume,
            route,
        }
    }
}

impl<'a> RemovedPluginReport<'a> {
    pub(super) fn new(plugin: RemovedPlugin, controller: &Controller, survey: &'a Survey) -> Self {
        let uses = survey
            .uses
            .iter()
            .filter(|used| used.source == Source::Removed(plugin));
        let mut pods_at_risk: Vec<_> = uses.map(|used| Risk::new(used, "removed")).collect();
        let volumes = survey.removed_volumes.get(&plugin).copied().unwrap_or(0);
        let is_used = volumes > 0 || !pods_at_risk.is_empty();
        if !controller.has_removed(plugin) {
            pods_at_risk.clear();
        }

        Self {
            plugin: plugin.name(),
            removed_in: format!("1.{}", plugin.removed_in()),
            volumes,
            pods_at_risk,
            advice: plugin.advice(),
            is_used,
        }
    }
}

impl<'a> PluginReport<'a> {
    pub(super) fn new(plugin: InTreePlugin, controller: &Controller, survey: &'a Survey) -> Self {
        let mut nodes = NodesByState::default();
        for (name, node) in &survey.nodes {
            match controller.migration_state(plugin, node.csinode.as_ref()) {
                MigrationState::InTree => nodes.in_tree.push(name),
                MigrationState::Migrated => nodes.migrated.push(name),
                MigrationState::DriverMissing => nodes.driver_missing.push(name),
                _ => nodes.unknown.push(name),
            }
        }

        let volumes = survey.in_tree_volumes.get(&plugin).copied().unwrap_or(0);
        let mut is_used = volumes > 0;
        let mut pods_at_risk = Vec::new();
        for used in &survey.uses {
            if used.source.migratable_plugin() != Some(plugin) {
                continue;
            }
            is_used = true;
            let state = controller.migration_state(plugin, survey.csinode(&used.node));
            if let Some(route) = route_if_at_risk(state, &used.source) {
                pods_at_risk.push(Risk::new(used, route));
            }
        }

        Self {
            plugin: plugin.name(),
            driver: plugin.driver(),
            controller: match controller.stage(plugin) {
                Stage::Off => "off",
                Stage::Complete => "complete",
                _ => "on",
            },
            nodes,
            volumes,
            is_used,
            volumes_at_risk: pods_at_risk.iter().map(|risk| risk.volume).collect(),
            pods_at_risk,
        }
    }
}

/// Returns the route of an in-tree volume, which is how a node handles the volume. Returns `None`
/// if that route does not put the pod at risk.
fn route_if_at_risk(state: MigrationState, source: &Source) -> Option<&'static str> {
    match (state, source) {
        // A volume that stays in-tree needs no translation.
        (MigrationState::InTree, _) => None,
        (_, Source::Untranslatable(_)) => Some("untranslatable"),
        (MigrationState::Migrated, _) => None,
        (MigrationState::DriverMissing, _) => Some("driver-missing"),
        _ => Some("unknown"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_valid_volume_is_at_risk_if_its_driver_is_missing_or_unknown() {
        let route = |state| route_if_at_risk(state, &Source::InTree(InTreePlugin::AwsEbs));
        assert_eq!(route(MigrationState::InTree), None);
        assert_eq!(route(MigrationState::Migrated), None);
        assert_eq!(route(MigrationState::DriverMissing), Some("driver-missing"));
        assert_eq!(route(MigrationState::NotKnownYet), Some("unknown"));
    }

    #[test]
    fn an_untranslatable_volume_is_at_risk_unless_it_stays_in_tree() {
        let route = |state| route_if_at_risk(state, &Source::Untranslatable(InTreePlugin::AwsEbs));
        assert_eq!(route(MigrationState::InTree), None);
        assert_eq!(route(MigrationState::Migrated), Some("untranslatable"));
        assert_eq!(route(MigrationState::DriverMissing), Some("untranslatable"));
    }
}
