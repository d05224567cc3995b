//! What `migration status` has found. Its JSON keys may be added to, but never removed.

use std::collections::BTreeSet;

use nodeplug_kube::migration::{Controller, InTreePlugin, RemovedPlugin, Stage, Standing};
use nodeplug_kube::survey::{Source, Survey, VolumeUse};
use serde::Serialize;

use super::upgrade::Upgrade;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Report<'a> {
    pub(super) plugins: Vec<PluginReport<'a>>,
    /// Only those that a volume uses.
    pub(super) removed_plugins: Vec<RemovedReport<'a>>,
    pub(super) undrained: Vec<Undrained<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) upgrade: Option<Upgrade<'a>>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct PluginReport<'a> {
    pub(super) plugin: &'static str,
    pub(super) driver: &'static str,
    pub(super) controller: &'static str,
    pub(super) nodes: Nodes<'a>,
    pub(super) volumes: usize,
    pub(super) volumes_at_risk: BTreeSet<&'a str>,
    pub(super) pods_at_risk: Vec<Risk<'a>>,
    /// Whether a PersistentVolume or a pod has such a volume.
    #[serde(skip)]
    pub(super) is_used: bool,
}

/// A plugin that this release or a later one does not have.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct RemovedReport<'a> {
    pub(super) plugin: &'static str,
    pub(super) removed_in: String,
    pub(super) volumes: usize,
    /// Empty while the cluster's release still has the plugin.
    pub(super) pods_at_risk: Vec<Risk<'a>>,
    pub(super) advice: String,
    #[serde(skip)]
    is_used: bool,
}

/// A volume that a node has under its in-tree name, though its plugin is migrated there.
#[derive(Serialize)]
pub(super) struct Undrained<'a> {
    pub(super) node: &'a str,
    pub(super) volume: &'a str,
}

/// The names of the nodes, by how one plugin's volumes are handled on them.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Nodes<'a> {
    pub(super) in_tree: Vec<&'a str>,
    pub(super) migrated: Vec<&'a str>,
    pub(super) driver_missing: Vec<&'a str>,
    pub(super) unknown: Vec<&'a str>,
}

/// A pod's volume that may not be attached or mounted on the pod's node.
#[derive(Serialize)]
pub(super) struct Risk<'a> {
    pub(super) pod: &'a str,
    pub(super) node: &'a str,
    pub(super) volume: &'a str,
    pub(super) route: &'static str,
}

impl<'a> Report<'a> {
    pub(super) fn new(controller: &Controller, survey: &'a Survey) -> Self {
        let plugins = InTreePlugin::ALL
            .iter()
            .map(|&plugin| PluginReport::new(plugin, controller, survey))
            .collect();
        let removed = RemovedPlugin::ALL
            .iter()
            .map(|&plugin| RemovedReport::new(plugin, controller, survey));

        let mut undrained = Vec::new();
        for (node, facts) in &survey.nodes {
            for volume in &facts.in_tree_volumes {
                if controller
                    .stranded_by_migration(volume, facts.csinode.as_ref())
                    .is_some()
                {
                    undrained.push(Undrained { node, volume });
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

    pub(super) fn has_risks(&self) -> bool {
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

impl<'a> RemovedReport<'a> {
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
            advice: plugin.way_out(),
            is_used,
        }
    }
}

impl<'a> PluginReport<'a> {
    pub(super) fn new(plugin: InTreePlugin, controller: &Controller, survey: &'a Survey) -> Self {
        let mut nodes = Nodes::default();
        for (name, node) in &survey.nodes {
            match controller.standing(plugin, node.csinode.as_ref()) {
                Standing::InTree => nodes.in_tree.push(name),
                Standing::Migrated => nodes.migrated.push(name),
                Standing::DriverMissing => nodes.driver_missing.push(name),
                _ => nodes.unknown.push(name),
            }
        }

        let volumes = survey.in_tree_volumes.get(&plugin).copied().unwrap_or(0);
        let mut is_used = volumes > 0;
        let mut pods_at_risk = Vec::new();
        for used in &survey.uses {
            if used.source.plugin() != Some(plugin) {
                continue;
            }
            is_used = true;
            let standing = controller.standing(plugin, survey.csinode(&used.node));
            if let Some(route) = risky_route(standing, &used.source) {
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

/// The route of an in-tree volume on a node, if that route puts its pod at risk.
fn risky_route(standing: Standing, source: &Source) -> Option<&'static str> {
    match (standing, source) {
        // A volume that stays in-tree needs no translation.
        (Standing::InTree, _) => None,
        (_, Source::Untranslatable(_)) => Some("untranslatable"),
        (Standing::Migrated, _) => None,
        (Standing::DriverMissing, _) => Some("driver-missing"),
        _ => Some("unknown"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sound_volume_is_at_risk_where_no_driver_is_known_to_serve_it() {
        let route = |standing| risky_route(standing, &Source::InTree(InTreePlugin::AwsEbs));
        assert_eq!(route(Standing::InTree), None);
        assert_eq!(route(Standing::Migrated), None);
        assert_eq!(route(Standing::DriverMissing), Some("driver-missing"));
        assert_eq!(route(Standing::NotKnownYet), Some("unknown"));
    }

    #[test]
    fn an_untranslatable_volume_is_at_risk_unless_it_stays_in_tree() {
        let route = |standing| risky_route(standing, &Source::Untranslatable(InTreePlugin::AwsEbs));
        assert_eq!(route(Standing::InTree), None);
        assert_eq!(route(Standing::Migrated), Some("untranslatable"));
        assert_eq!(route(Standing::DriverMissing), Some("untranslatable"));
    }
}
