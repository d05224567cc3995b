use std::collections::BTreeSet;
use std::process::ExitCode;

use nodeplug_kube::migration::{Controller, InTreePlugin, Stage, Standing};
use nodeplug_kube::survey::{Source, Survey};
use serde::Serialize;

use super::controller::ControllerArgs;
use crate::flags::cluster::{Access, could_not_look};
use crate::terminal::output::{self, BAD, GOOD, Output, paint, paragraph};
use crate::terminal::spinner;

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

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct Nodes<'a> {
    in_tree: Vec<&'a str>,
    migrated: Vec<&'a str>,
    driver_missing: Vec<&'a str>,
    unknown: Vec<&'a str>,
}

#[derive(Serialize)]
struct Risk<'a> {
    pod: &'a str,
    node: &'a str,
    volume: &'a str,
    route: &'static str,
}

pub(crate) async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let client = args.access.client().await?;
    let survey = async {
        Survey::take(&client, &spinner::objects_read())
            .await
            .map_err(could_not_look)
    };
    let (controller, survey) = tokio::try_join!(args.controller.resolve(&client), survey)?;
    let report = Report {
        plugins: InTreePlugin::ALL
            .iter()
            .map(|&plugin| report(plugin, &controller, &survey))
            .collect(),
    };
    args.output.print(&report, render)?;
    Ok(ExitCode::from(u8::from(
        report
            .plugins
            .iter()
            .any(|plugin| !plugin.pods_at_risk.is_empty()),
    )))
}

fn report<'a>(
    plugin: InTreePlugin,
    controller: &Controller,
    survey: &'a Survey,
) -> PluginReport<'a> {
    let standing =
        |node: &str| controller.standing(plugin, survey.nodes.get(node).and_then(Option::as_ref));
    let mut nodes = Nodes::default();
    for node in survey.nodes.keys() {
        match standing(node) {
            Standing::InTree => &mut nodes.in_tree,
            Standing::Migrated => &mut nodes.migrated,
            Standing::DriverMissing => &mut nodes.driver_missing,
            _ => &mut nodes.unknown,
        }
        .push(node);
    }
    let uses = survey
        .uses
        .iter()
        .filter(|used| used.source.plugin() == Some(plugin));
    let risks = uses.filter_map(|used| {
        let route = match standing(&used.node) {
            Standing::InTree => return None,
            _ if used.source == Source::Malformed(plugin) => "untranslatable",
            Standing::Migrated => return None,
            Standing::DriverMissing => "driver-missing",
            _ => "unknown",
        };
        Some(Risk {
            pod: &used.pod,
            node: &used.node,
            volume: &used.volume,
            route,
        })
    });
    let pods_at_risk: Vec<_> = risks.collect();
    PluginReport {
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

fn render(report: &Report<'_>) -> String {
    let rows = report.plugins.iter().map(
        |PluginReport {
             plugin,
             controller,
             nodes,
             volumes,
             ..
         }| {
            let [a, b, c, d] = [
                &nodes.in_tree,
                &nodes.migrated,
                &nodes.driver_missing,
                &nodes.unknown,
            ]
            .map(|nodes| nodes.len().to_string());
            [
                plugin.trim_start_matches("kubernetes.io/").into(),
                (*controller).into(),
                a,
                b,
                c,
                d,
                volumes.to_string(),
            ]
        },
    );
    let mut text = output::table(
        [
            "PLUGIN",
            "CONTROLLER",
            "IN-TREE",
            "MIGRATED",
            "NO DRIVER",
            "UNKNOWN",
            "PVS",
        ],
        rows,
    );
    let endangered: Vec<_> = report
        .plugins
        .iter()
        .filter(|plugin| !plugin.pods_at_risk.is_empty())
        .collect();
    if endangered.is_empty() {
        let remark = "The columns count nodes, and a driver that no pod needs may be missing.";
        text += &format!(
            "\n{}",
            paragraph(
                "",
                &format!("{} {remark}", paint(GOOD, "No pod is at risk."))
            )
        );
    }
    for PluginReport {
        driver,
        pods_at_risk: risks,
        ..
    } in endangered
    {
        text += &format!(
            "\n{}",
            paragraph(
                "",
                &format!(
                    "{} These need {driver}, and `nodeplug migration route` says what is in the way:",
                    paint(BAD, "At risk.")
                )
            )
        );
        let rows = risks
            .iter()
            .take(RISKS_SHOWN)
            .map(|risk| [risk.pod, risk.node, risk.volume, risk.route].map(Into::into));
        text += &output::table(["POD", "NODE", "VOLUME", "ROUTE"], rows);
        if risks.len() > RISKS_SHOWN {
            text += &format!(
                "and {} more, which -o json lists\n",
                risks.len() - RISKS_SHOWN
            );
        }
    }
    text
}
