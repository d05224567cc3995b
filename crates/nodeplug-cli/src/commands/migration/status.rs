//! `nodeplug migration status`: how far each plugin is migrated, and which pods are at risk.

use std::collections::BTreeSet;
use std::process::ExitCode;

use nodeplug_kube::migration::{Controller, InTreePlugin, Stage, Standing};
use nodeplug_kube::survey::{Source, Survey};
use serde::Serialize;

use super::controller::ControllerArgs;
use crate::flags::cluster::{Access, could_not_look};
use crate::terminal::output::{self, BAD, GOOD, Output, paint, paragraph};
use crate::terminal::spinner;

/// How many pods at risk the text shows for each plugin. JSON has them all.
const RISKS_SHOWN: usize = 20;

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    access: Access,
    #[command(flatten)]
    controller: ControllerArgs,
}

pub(crate) async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let client = args.access.client().await?;
    let survey = async {
        let progress = spinner::objects_read();
        let survey = Survey::take(&client, &progress).await;
        survey.map_err(could_not_look)
    };
    let (controller, survey) = tokio::try_join!(args.controller.resolve(&client), survey)?;

    let report = Report::new(&controller, &survey);
    args.output.print(&report, render)?;

    if report.has_risks() {
        Ok(ExitCode::FAILURE)
    } else {
        Ok(ExitCode::SUCCESS)
    }
}

/// The command's JSON. Keys may be added, but never removed.
#[derive(Serialize)]
struct Report<'a> {
    plugins: Vec<PluginReport<'a>>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct PluginReport<'a> {
    plugin: &'static str,
    driver: &'static str,
    controller: &'static str,
    nodes: Nodes<'a>,
    volumes: usize,
    volumes_at_risk: BTreeSet<&'a str>,
    pods_at_risk: Vec<Risk<'a>>,
}

/// The names of the nodes, by how one plugin's volumes are handled on them.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct Nodes<'a> {
    in_tree: Vec<&'a str>,
    migrated: Vec<&'a str>,
    driver_missing: Vec<&'a str>,
    unknown: Vec<&'a str>,
}

/// A pod's volume that may not be attached or mounted on the pod's node.
#[derive(Serialize)]
struct Risk<'a> {
    pod: &'a str,
    node: &'a str,
    volume: &'a str,
    route: &'static str,
}

impl<'a> Report<'a> {
    fn new(controller: &Controller, survey: &'a Survey) -> Self {
        let plugins = InTreePlugin::ALL
            .iter()
            .map(|&plugin| PluginReport::new(plugin, controller, survey))
            .collect();
        Self { plugins }
    }

    fn has_risks(&self) -> bool {
        self.plugins
            .iter()
            .any(|plugin| !plugin.pods_at_risk.is_empty())
    }
}

impl<'a> PluginReport<'a> {
    fn new(plugin: InTreePlugin, controller: &Controller, survey: &'a Survey) -> Self {
        let mut nodes = Nodes::default();
        for (name, node) in &survey.nodes {
            match controller.standing(plugin, node.csinode.as_ref()) {
                Standing::InTree => nodes.in_tree.push(name),
                Standing::Migrated => nodes.migrated.push(name),
                Standing::DriverMissing => nodes.driver_missing.push(name),
                _ => nodes.unknown.push(name),
            }
        }

        let mut pods_at_risk = Vec::new();
        for used in &survey.uses {
            if used.source.plugin() != Some(plugin) {
                continue;
            }
            let standing = controller.standing(plugin, survey.csinode(&used.node));
            if let Some(route) = risky_route(standing, &used.source) {
                pods_at_risk.push(Risk {
                    pod: &used.pod,
                    node: &used.node,
                    volume: &used.volume,
                    route,
                });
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
            volumes: survey.in_tree_volumes.get(&plugin).copied().unwrap_or(0),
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

fn render(report: &Report<'_>) -> String {
    let mut text = render_counts(&report.plugins);

    if !report.has_risks() {
        let verdict = paint(GOOD, "No pod is at risk.");
        let remark = "The columns count nodes, and a driver that no pod needs may be missing.";
        text += "\n";
        text += &paragraph("", &format!("{verdict} {remark}"));
    }
    for plugin in &report.plugins {
        if !plugin.pods_at_risk.is_empty() {
            text += "\n";
            text += &render_risks(plugin);
        }
    }
    text
}

fn render_counts(plugins: &[PluginReport<'_>]) -> String {
    let header = [
        "PLUGIN",
        "CONTROLLER",
        "IN-TREE",
        "MIGRATED",
        "NO DRIVER",
        "UNKNOWN",
        "PVS",
    ];
    let rows = plugins.iter().map(|row| {
        [
            row.plugin.trim_start_matches("kubernetes.io/").to_owned(),
            row.controller.to_owned(),
            row.nodes.in_tree.len().to_string(),
            row.nodes.migrated.len().to_string(),
            row.nodes.driver_missing.len().to_string(),
            row.nodes.unknown.len().to_string(),
            row.volumes.to_string(),
        ]
    });
    output::table(header, rows)
}

fn render_risks(plugin: &PluginReport<'_>) -> String {
    let heading = format!(
        "{} These need {}, and `nodeplug migration route` says what is in the way:",
        paint(BAD, "At risk."),
        plugin.driver
    );
    let mut text = paragraph("", &heading);

    let risks = &plugin.pods_at_risk;
    let rows = risks
        .iter()
        .take(RISKS_SHOWN)
        .map(|risk| [risk.pod, risk.node, risk.volume, risk.route].map(String::from));
    text += &output::table(["POD", "NODE", "VOLUME", "ROUTE"], rows);

    if risks.len() > RISKS_SHOWN {
        let hidden = risks.len() - RISKS_SHOWN;
        text += &format!("and {hidden} more, which -o json lists\n");
    }
    text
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
