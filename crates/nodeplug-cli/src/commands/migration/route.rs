//! `nodeplug migration route`: says which way one PersistentVolume goes on one node, and why.

use std::process::ExitCode;

use anyhow::bail;
use k8s_openapi::api::core::v1::{Node, PersistentVolume, PersistentVolumeClaim};
use k8s_openapi::api::storage::v1::CSINode;
use kube::{Api, Client};
use nodeplug_kube::cluster;
use nodeplug_kube::migration::{
    self, Controller, InTreePlugin, RemovedPlugin, Route, Stage, Volume,
};
use nodeplug_wire::text::printable;
use serde::Serialize;
use serde_json::json;

use super::controller::ControllerArgs;
use crate::flags::NamespacedName;
use crate::flags::cluster::{Access, could_not_look, get};
use crate::terminal::exit::CouldNotLook;
use crate::terminal::output::{BAD, GOOD, Output, paint, paragraph};

const NOT_MIGRATABLE: &str = "not-migratable";
// The routes on which a pod cannot count on its volume.
const DRIVER_MISSING: &str = "driver-missing";
const REMOVED: &str = "removed";
const UNKNOWN: &str = "unknown";

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// The node on which the volume is to be used
    #[arg(long, value_name = "NAME")]
    node: String,
    /// The PersistentVolume
    #[arg(long, value_name = "NAME", required_unless_present = "claim")]
    pv: Option<String>,
    /// The claim, in place of its PersistentVolume
    #[arg(long, value_name = "NAMESPACE/NAME", conflicts_with = "pv")]
    claim: Option<NamespacedName>,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    access: Access,
    #[command(flatten)]
    controller: ControllerArgs,
}

/// What the command prints. Keys may be added, never removed.
#[derive(Serialize)]
struct Answer {
    route: &'static str,
    driver: Option<&'static str>,
    reason: String,
}

impl Answer {
    fn new(route: &'static str, plugin: Option<InTreePlugin>, reason: &str) -> Self {
        Self {
            route,
            driver: plugin.map(InTreePlugin::driver),
            reason: printable(reason),
        }
    }

    fn is_usable(&self) -> bool {
        ![DRIVER_MISSING, REMOVED, UNKNOWN].contains(&self.route)
    }

    fn render(&self) -> String {
        let style = if self.is_usable() { GOOD } else { BAD };
        paragraph(&format!("{}: ", paint(style, self.route)), &self.reason)
    }
}

pub(crate) async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let answer = decide(&args).await?;
    args.output.print(&answer, Answer::render)?;
    if answer.is_usable() {
        Ok(ExitCode::SUCCESS)
    } else {
        Ok(ExitCode::FAILURE)
    }
}

async fn decide(args: &Args) -> anyhow::Result<Answer> {
    let client = args.access.client().await?;
    let name = match &args.claim {
        Some(claim) => volume_of(&client, claim).await?,
        None => args.pv.clone().unwrap_or_default(),
    };
    let (controller, volume, csinode) = tokio::try_join!(
        args.controller.resolve(&client),
        get::<PersistentVolume>(&client, &name),
        get::<CSINode>(&client, &args.node)
    )?;
    let Some(volume) = volume else {
        bail!(CouldNotLook(format!("there is no PersistentVolume {name}")));
    };
    let route = migration::route(Volume::Persistent(&volume), &controller, csinode.as_ref());

    // A mistyped name has no CSINode either, and must not get the answer for a real node.
    if csinode.is_none()
        && let Some(plugin) = plugin_without_csinode(&route)
        && get::<Node>(&client, &args.node).await?.is_none()
    {
        let reason = format!("there is no Node {}", args.node);
        return Ok(Answer::new(UNKNOWN, Some(plugin), &reason));
    }
    if route == Route::NotMigratable
        && let Some(plugin) = RemovedPlugin::of(&json!(volume.spec))
    {
        let (release, way_out) = (plugin.removed_in(), plugin.way_out());
        let reason = format!(
            "{plugin} is used as it is, until 1.{release} drops it; before that, {way_out}"
        );
        return Ok(Answer::new(NOT_MIGRATABLE, None, &reason));
    }
    Ok(explain(route, &controller, &args.node))
}

/// The name of the PersistentVolume that a claim is bound to.
async fn volume_of(client: &Client, claim: &NamespacedName) -> anyhow::Result<String> {
    let claims = Api::<PersistentVolumeClaim>::namespaced(client.clone(), &claim.namespace);
    let found = cluster::request("read the claim", claims.get_opt(&claim.name)).await;
    let Some(object) = found.map_err(could_not_look)? else {
        bail!(CouldNotLook(format!("there is no claim {claim}")));
    };
    match object.spec.and_then(|spec| spec.volume_name) {
        Some(name) if !name.is_empty() => Ok(name),
        _ => bail!(CouldNotLook(format!(
            "the claim {claim} is not bound, so it has no route yet"
        ))),
    }
}

/// The plugin of a route, if a sound volume can take that route on a node that has no CSINode.
fn plugin_without_csinode(route: &Route) -> Option<InTreePlugin> {
    match route {
        Route::InTree(plugin) | Route::DriverMissing(plugin, _) | Route::NotKnownYet(plugin) => {
            Some(*plugin)
        }
        _ => None,
    }
}

fn explain(route: Route, controller: &Controller, node: &str) -> Answer {
    // Who made the choice. `lists` is the verb for where that is the node's annotation.
    let cause = |plugin: InTreePlugin, lists: &str| match controller.stage(plugin) {
        Stage::Off => format!("migration of {plugin} is off in the controller"),
        Stage::Complete => format!("migration of {plugin} is complete in the controller"),
        _ => format!("{node} {lists} {plugin} as migrated"),
    };

    match route {
        Route::NotMigratable => {
            let reason = "no translator knows this type of volume; it is used as it is";
            Answer::new(NOT_MIGRATABLE, None, reason)
        }
        Route::Removed(plugin) => {
            let (release, way_out) = (plugin.removed_in(), plugin.way_out());
            let reason =
                format!("{plugin} is gone from 1.{release}, and nothing mounts it; {way_out}");
            Answer::new(REMOVED, None, &reason)
        }
        Route::InTree(plugin) => {
            Answer::new("in-tree", Some(plugin), &cause(plugin, "does not list"))
        }
        Route::Csi(plugin, _) => {
            let cause = cause(plugin, "lists");
            let reason = format!("{cause}, and the node has {}", plugin.driver());
            Answer::new("csi", Some(plugin), &reason)
        }
        Route::DriverMissing(plugin, _) => {
            let cause = cause(plugin, "lists");
            let reason = format!("{cause}; install {} on {node} and retry", plugin.driver());
            Answer::new(DRIVER_MISSING, Some(plugin), &reason)
        }
        Route::NotKnownYet(plugin) => {
            let reason = format!("{node} has no CSINode yet; retry once its kubelet runs");
            Answer::new(UNKNOWN, Some(plugin), &reason)
        }
        Route::Untranslatable(plugin, error) => {
            let reason = format!("the volume cannot be translated: {error}");
            Answer::new(UNKNOWN, Some(plugin), &reason)
        }
        _ => Answer::new(UNKNOWN, None, "this version cannot name the route"),
    }
}
