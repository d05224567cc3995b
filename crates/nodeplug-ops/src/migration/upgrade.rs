//! Determines what would break once the control plane and every kubelet run a later release.

use std::collections::{BTreeMap, BTreeSet};

use nodeplug_kube::migration::{Controller, InTreePlugin, MigrationState, RemovedPlugin, Stage};
use serde::Serialize;

use super::report::{PluginReport, RemovedPluginReport, Risk};
use crate::survey::Survey;

/// What an upgrade to a later release would break.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Upgrade<'a> {
    /// The release, such as `1.31`.
    pub to: String,
    /// What would break, with one entry for each plugin and cause.
    pub breaks: Vec<Breakage<'a>>,
    /// For each driver that a volume would need, the nodes that do not have it. A drain may move a
    /// pod to one of those nodes.
    pub nodes_without_driver: BTreeMap<&'static str, Vec<&'a str>>,
}

/// The objects of one plugin that would stop working.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Breakage<'a> {
    /// The plugin's full name.
    pub plugin: &'static str,
    /// The cause: `driver-missing`, `untranslatable` or `removed`.
    pub route: &'static str,
    /// The driver to install first, if one would help.
    pub install: Option<&'static str>,
    /// The nodes that do not have that driver, although their pods need it.
    pub nodes: BTreeSet<&'a str>,
    /// The pods whose volumes could not be mounted.
    pub pods: Vec<Risk<'a>>,
    /// The number of PersistentVolumes that no node could mount, whether or not a pod uses them.
    pub volumes: usize,
    /// The StorageClasses that could no longer provision volumes.
    pub storage_classes: Vec<String>,
    /// What to do before the upgrade.
    pub advice: String,
}

/// The provisioner of each StorageClass, keyed by class name.
type ProvisionerByClass = BTreeMap<String, String>;

impl<'a> Upgrade<'a> {
    /// Analyzes an upgrade to the minor release `release`. `classes` maps the name of each
    /// StorageClass to its provisioner.
    pub fn new(release: u32, survey: &'a Survey, classes: &ProvisionerByClass) -> Self {
        let mut controller = Controller::for_release(release);
        let mut breaks = Vec::new();
        let mut nodes_without_driver = BTreeMap::new();

        for &plugin in InTreePlugin::ALL {
            if controller.stage(plugin) != Stage::Off {
                // Treat the migration as complete. A kubelet of the new release lists the plugin as
                // migrated, even if the current kubelet does not.
                controller = controller.with_stage(plugin, Stage::Complete);
                let report = PluginReport::new(plugin, &controller, survey);
                if report.is_used && !report.nodes.driver_missing.is_empty() {
                    nodes_without_driver
                        .insert(plugin.driver(), report.nodes.driver_missing.clone());
                }
                breaks.extend(migrated_plugin_breakages(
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
                breaks.push(removed_plugin_breakage(
                    plugin,
                    &controller,
                    survey,
                    classes,
                ));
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

fn migrated_plugin_breakages<'a>(
    plugin: InTreePlugin,
    report: PluginReport<'a>,
    controller: &Controller,
    survey: &'a Survey,
    classes: &ProvisionerByClass,
) -> [Breakage<'a>; 2] {
    let is_untranslatable = |risk: &Risk<'_>| risk.route == "untranslatable";
    let (untranslatable_pods, translatable_pods): (Vec<_>, Vec<_>) =
        report.pods_at_risk.into_iter().partition(is_untranslatable);

    let untranslatable_volumes = survey
        .untranslatable_volumes
        .get(&plugin)
        .copied()
        .unwrap_or(0);

    let lacks_driver = |node: &&str| {
        controller.migration_state(plugin, survey.csinode(node)) != MigrationState::Migrated
    };
    let nodes = translatable_pods
        .iter()
        .chain(&untranslatable_pods)
        .map(|risk| risk.node)
        .filter(lacks_driver);
    let mut driver_missing = Breakage {
        plugin: plugin.name(),
        route: "driver-missing",
        install: Some(plugin.driver()),
        nodes: nodes.collect(),
        pods: translatable_pods,
        volumes: 0,
        storage_classes: Vec::new(),
        advice: format!("install {} first", plugin.driver()),
    };
    if report.nodes.migrated.is_empty() {
        // An untranslatable volume is counted once, under the cause that a driver does not fix.
        driver_missing.volumes = report.volumes - untranslatable_volumes;
        driver_missing.storage_classes = classes_with_provisioner(plugin.name(), classes);
    }

    let untranslatable = Breakage {
        plugin: plugin.name(),
        route: "untranslatable",
        install: None,
        nodes: BTreeSet::new(),
        pods: untranslatable_pods,
        volumes: untranslatable_volumes,
        storage_classes: Vec::new(),
        advice: "run `nodeplug migration translate` to see which field to correct".into(),
    };
    [driver_missing, untranslatable]
}

fn removed_plugin_breakage<'a>(
    plugin: RemovedPlugin,
    controller: &Controller,
    survey: &'a Survey,
    classes: &ProvisionerByClass,
) -> Breakage<'a> {
    let report = RemovedPluginReport::new(plugin, controller, survey);
    Breakage {
        plugin: plugin.name(),
        route: "removed",
        install: plugin.replacement_driver(),
        nodes: BTreeSet::new(),
        pods: report.pods_at_risk,
        volumes: report.volumes,
        storage_classes: classes_with_provisioner(plugin.name(), classes),
        advice: format!(
            "it is removed in 1.{}, so {}",
            plugin.removed_in(),
            plugin.advice()
        ),
    }
}

fn classes_with_provisioner(provisioner: &str, classes: &ProvisionerByClass) -> Vec<String> {
    let matching = classes
        .iter()
        .filter(|(_, class_provisioner)| *class_provisioner == provisioner);
    matching.map(|(name, _)| name.clone()).collect()
}
