use std::process::ExitCode;

use anyhow::Context;
use k8s_openapi::api::core::v1::{Node, PersistentVolume};
use k8s_openapi::api::storage::v1::CSINode;
use nodeplug_kube::migration::{Controller, InTreePlugin, Route, Stage, Volume, route};
use nodeplug_wire::text::printable;
use serde::Serialize;

use super::ControllerArgs;
use crate::flags::cluster::{Access, get};
use crate::terminal::exit::CouldNotLook;
use crate::terminal::output::{BAD, GOOD, Output, paint, paragraph};

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// The node on which the volume is to be used
    #[arg(long, value_name = "NAME")]
    node: String,
    /// The PersistentVolume
    #[arg(long, value_name = "NAME")]
    pv: String,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    access: Access,
    #[command(flatten)]
    controller: ControllerArgs,
}

#[derive(Serialize)]
struct Answer {
    route: &'static str,
    driver: Option<&'static str>,
    reason: String,
}

pub(crate) async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let client = args.access.client().await?;
    let (controller, volume, csinode) = tokio::try_join!(
        args.controller.resolve(&client),
        get::<PersistentVolume>(&client, &args.pv),
        get::<CSINode>(&client, &args.node)
    )?;
    let volume = volume
        .with_context(|| CouldNotLook(format!("there is no PersistentVolume {}", args.pv)))?;
    let answer = match route(Volume::Persistent(&volume), &controller, csinode.as_ref()) {
        Route::InTree(plugin) | Route::DriverMissing(plugin, _) | Route::NotKnownYet(plugin)
            if csinode.is_none() && get::<Node>(&client, &args.node).await?.is_none() =>
        {
            Answer {
                route: "unknown",
                driver: Some(plugin.driver()),
                reason: format!("there is no Node {}", args.node),
            }
        }
        route => explain(route, &controller, &args.node),
    };
    let is_usable = !["driver-missing", "unknown"].contains(&answer.route);
    let label = paint(if is_usable { GOOD } else { BAD }, answer.route) + ": ";
    args.output
        .print(&answer, |answer| paragraph(&label, &answer.reason))?;
    Ok(if is_usable {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}

fn explain(route: Route, controller: &Controller, node: &str) -> Answer {
    let why = |plugin: InTreePlugin, lists: &str| match controller.stage(plugin) {
        Stage::Off => format!("migration of {plugin} is off in the controller"),
        Stage::Complete => format!("migration of {plugin} is complete in the controller"),
        _ => format!("{node} {lists} {plugin} as migrated"),
    };
    let (route, plugin, reason) = match route {
        Route::NotMigratable => (
            "not-migratable",
            None,
            "no translator knows this type of volume; it is used as it is".into(),
        ),
        Route::InTree(plugin) => ("in-tree", Some(plugin), why(plugin, "does not list")),
        Route::Csi(plugin, _) => (
            "csi",
            Some(plugin),
            format!(
                "{}, and the node has {}",
                why(plugin, "lists"),
                plugin.driver()
            ),
        ),
        Route::DriverMissing(plugin, _) => (
            "driver-missing",
            Some(plugin),
            format!(
                "{}; install {} on {node} and retry",
                why(plugin, "lists"),
                plugin.driver()
            ),
        ),
        Route::NotKnownYet(plugin) => (
            "unknown",
            Some(plugin),
            format!("{node} has no CSINode yet; retry once its kubelet runs"),
        ),
        Route::Untranslatable(plugin, error) => (
            "unknown",
            Some(plugin),
            format!("the volume cannot be translated: {error}"),
        ),
        _ => ("unknown", None, "this version cannot name the route".into()),
    };
    Answer {
        route,
        driver: plugin.map(InTreePlugin::driver),
        reason: printable(&reason),
    }
}
