//! Determines what would break once the control plane and every kubelet run a later release.

use std::collections::{BTreeMap, BTreeSet};

use nodeplug_kube::migration::{Controller, InTreePlugin, MigrationState, RemovedPlugin, Stage};
use serde::Serialize;

use super::report::{PluginReport, RemovedReport, Risk};
use crate::survey::Survey;

/// What an upgrade to a later release would break.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Upgrade<'a> {
    /// The release, such as `1.31`.
    pub to: String,
    /// What would break, with one entry for each plugin and cause.
    pub breaks: Vec<Break<'a>>,
    /// For each driver that a volume would need, the nodes that do not have it. A drain may move a
    /// pod to one of those nodes.
    pub nodes_without_driver: BTreeMap<&'static str, Vec<&'a str>>,
}

/// The objects of one plugin that would stop working.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Break<'a> {
    /// The plugin's full name.
    pub plugin: &'static str,
    /// One of `driver-missing`, `untranslatable` and `removed`.
    pub route: &'static str,
    /// The driver to install first, if one would help.
    pub install: Option<&'static str>,
    /// The nodes that do not have that driver, although their pods need it.
    pub nodes: BTreeSet<&'a str>,
    /// The pods whose volumes could not be mounted.
    pub pods: Vec<Risk<'a>>,
    /// How many PersistentVolumes no node could mount, whether or not a pod uses them.
    pub volumes: usize,
    /// The StorageClasses that could no longer provision volumes.
    pub storage_classes: Vec<String>,
    /// What to do before the upgrade.
    pub advice: String,
}

/// The provisioner of each StorageClass, keyed by class name.
type Classes = BTreeMap<String, String>;

impl<'a> Upgrade<'a> {
    /// Analyzes an upgrade to the minor release `release`. `classes` maps the name of each
    /// StorageClass to its provisioner.
    pub fn new(release: u32, survey: &'a Survey, classes: &Classes) -> Self {
        let mut controller = Controller::of_release(release);
        let mut breaks = Vec::new();
        let mut nodes_without_driver = BTreeMap::new();

        for &plugin in InTreePlugin::ALL {
            if controller.stage(plugin) != Stage::Off {
                // A kubelet of that release lists the plugin as migrated, even if the current one
                // does not.
                controller = controller.with(plugin, Stage::Complete);
                let report = PluginReport::new(plugin, &controller, survey);
                if report.is_used && !report.nodes.driver_missing.is_empty() {
                    nodes_without_driver
                        .insert(plugin.driver(), report.nodes.driver_missing.clone());
                }
                breaks.extend(migrated_plugin_breaks(
                    plugin,
                    report,
                    &controller,
                    survey,
                    classes,
                ));
            }
        }
        for &plugin in RemovedPlugin::ALL {
            if controller.has_removed(plugin) {
                breaks.push(removed_plugin_break(plugin, &controller, survey, classes));
            }
        }

        breaks.retain(|breakage| {
            !breakage.pods.is_empty()
                || breakage.volumes > 0
                || !breakage.storage_classes.is_empty()
        });
        Self {
            to: format!("1.{release}"),
            breaks,
            nodes_without_driver,
        }
    }

    /// Returns whether any pod, volume or StorageClass would stop working.
    pub fn breaks_anything(&self) -> bool {
        !self.breaks.is_empty()
    }
}

fn migrated_plugin_breaks<'a>(
    plugin: InTreePlugin,
    report: PluginReport<'a>,
    controller: &Controller,
    survey: &'a Survey,
    classes: &Classes,
) -> [Break<'a>; 2] {
    let is_untranslatable = |risk: &Risk<'_>| risk.route == "untranslatable";
    let (malformed, valid): (Vec<_>, Vec<_>) =
        report.pods_at_risk.into_iter().partition(is_untranslatable);

    let lacks_driver = |node: &&str| {
        controller.migration_state(plugin, survey.csinode(node)) != MigrationState::Migrated
    };
    let nodes = valid
        .iter()
        .chain(&malformed)
        .map(|risk| risk.node)
        .filter(lacks_driver);
    let mut missing = Break {
        plugin: plugin.name(),
        route: "driver-missing",
        install: Some(plugin.driver()),
        nodes: nodes.collect(),
        pods: valid,
        volumes: 0,
        storage_classes: Vec::new(),
        advice: format!("install {} first", plugin.driver()),
    };
    if report.nodes.migrated.is_empty() {
        missing.volumes = report.volumes;
        missing.storage_classes = classes_of(plugin.name(), classes);
    }

    let untranslatable = Break {
        plugin: plugin.name(),
        route: "untranslatable",
        install: None,
        nodes: BTreeSet::new(),
        pods: malformed,
        volumes: survey
            .untranslatable_volumes
            .get(&plugin)
            .copied()
            .unwrap_or(0),
        storage_classes: Vec::new(),
        advice: "run `nodeplug migration translate` to see which field to correct".into(),
    };
    [missing, untranslatable]
}

fn removed_plugin_break<'a>(
    plugin: RemovedPlugin,
    controller: &Controller,
    survey: &'a Survey,
    classes: &Classes,
) -> Break<'a> {
    let report = RemovedReport::new(plugin, controller, survey);
    Break {
        plugin: plugin.name(),
        route: "removed",
        install: plugin.successor(),
        nodes: BTreeSet::new(),
        pods: report.pods_at_risk,
        volumes: report.volumes,
        storage_classes: classes_of(plugin.name(), classes),
        advice: format!(
            "it is removed in 1.{}, so {}",
            plugin.removed_in(),
            plugin.advice()
        ),
    }
}

fn classes_of(provisioner: &str, classes: &Classes) -> Vec<String> {
    let matching = classes.iter().filter(|(_, one)| *one == provisioner);
    matching.map(|(name, _)| name.clone()).collect()
}
