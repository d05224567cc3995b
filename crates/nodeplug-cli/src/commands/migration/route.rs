//! `nodeplug migration route`: shows whether a PersistentVolume uses its in-tree plugin or CSI on a
//! node, and why. That choice is called the volume's route.

use std::process::ExitCode;

use anyhow::bail;
use k8s_openapi::api::core::v1::PersistentVolume;
use nodeplug_kube::api::{Client, paths};
use nodeplug_kube::migration::{Controller, InTreePlugin, RemovedPlugin, Route, Stage, Volume};
use nodeplug_kube::objects::{CsiNode, Node, PersistentVolumeClaim};
use nodeplug_util::text::printable;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;

use super::controller::ControllerArgs;
use crate::flags::NamespacedName;
use crate::flags::cluster::{ClusterArgs, to_inconclusive};
use crate::terminal::exit::InconclusiveError;
use crate::terminal::output::{ERROR, Output, SUCCESS, paint, paragraph};

const NOT_MIGRATABLE: &str = "not-migratable";
// The routes on which a pod's volume may be unusable.
const DRIVER_MISSING: &str = "driver-missing";
const REMOVED: &str = "removed";
const UNKNOWN: &str = "unknown";

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// The node on which the volume will be used
    #[arg(long, value_name = "NAME")]
    node: String,
    /// The PersistentVolume to check
    #[arg(long, value_name = "NAME", required_unless_present = "claim")]
    pv: Option<String>,
    /// Check the PersistentVolume that this claim is bound to
    #[arg(long, value_name = "NAMESPACE/NAME", conflicts_with = "pv")]
    claim: Option<NamespacedName>,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    access: ClusterArgs,
    #[command(flatten)]
    controller: ControllerArgs,
}

/// The command's output. JSON keys may be added, but never removed.
#[derive(Serialize)]
struct RouteReport {
    route: &'static str,
    driver: Option<&'static str>,
    reason: String,
}

impl RouteReport {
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
        let style = if self.is_usable() { SUCCESS } else { ERROR };
        paragraph(&format!("{}: ", paint(style, self.route)), &self.reason)
    }
}

pub(crate) async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let report = determine_route(&args).await?;
    args.output.print(&report, RouteReport::render)?;
    if report.is_usable() {
        Ok(ExitCode::SUCCESS)
    } else {
        Ok(ExitCode::FAILURE)
    }
}

async fn determine_route(args: &Args) -> anyhow::Result<RouteReport> {
    let client = args.access.connect().await?;
    let name = match &args.claim {
        Some(claim) => get_bound_volume_name(&client, claim).await?,
        None => args.pv.clone().unwrap_or_default(),
    };
    let (controller, volume, csinode) = tokio::try_join!(
        args.controller.resolve(&client),
        get::<PersistentVolume>(&client, paths::PERSISTENT_VOLUMES, &name),
        get::<CsiNode>(&client, paths::CSINODES, &args.node)
    )?;
    let Some(volume) = volume else {
        bail!(InconclusiveError(format!(
            "there is no PersistentVolume {name}"
        )));
    };
    let route = controller.route(Volume::Persistent(&volume), csinode.as_ref());

    // The CSINode is also missing if the user mistyped the node's name, so check that the Node
    // exists before reporting a route.
    if csinode.is_none()
        && let Some(plugin) = plugin_if_csinode_may_be_missing(&route)
        && get::<Node>(&client, paths::NODES, &args.node)
            .await?
            .is_none()
    {
        let reason = format!("there is no Node {}", args.node);
        return Ok(RouteReport::new(UNKNOWN, Some(plugin), &reason));
    }
    if route == Route::NotMigratable
        && let Some(plugin) = RemovedPlugin::find_in_sources(&json!(volume.spec))
    {
        let (release, advice) = (plugin.removed_in(), plugin.advice());
        let reason = format!(
            "{plugin} is used unchanged until 1.{release} removes it; before upgrading, {advice}"
        );
        return Ok(RouteReport::new(NOT_MIGRATABLE, None, &reason));
    }
    Ok(explain(route, &controller, &args.node))
}

/// Returns the name of the PersistentVolume that a PersistentVolumeClaim is bound to.
async fn get_bound_volume_name(client: &Client, claim: &NamespacedName) -> anyhow::Result<String> {
    let claims = paths::in_namespace(&claim.namespace, "persistentvolumeclaims");
    let Some(object) = get::<PersistentVolumeClaim>(client, &claims, &claim.name).await? else {
        bail!(InconclusiveError(format!("there is no claim {claim}")));
    };
    if object.spec.volume_name.is_empty() {
        bail!(InconclusiveError(format!(
            "the claim {claim} is not bound, so it has no route yet"
        )));
    }
    Ok(object.spec.volume_name)
}

/// Reads an object, or returns `None` if it does not exist.
async fn get<T: DeserializeOwned>(
    client: &Client,
    collection: &str,
    name: &str,
) -> anyhow::Result<Option<T>> {
    client
        .get_named(collection, name)
        .await
        .map_err(to_inconclusive)
}

/// Returns the route's plugin if the route is one that a valid volume gets when the node has no
/// CSINode. Such a route may be the result of a mistyped node name.
fn plugin_if_csinode_may_be_missing(route: &Route) -> Option<InTreePlugin> {
    match route {
        Route::InTree(plugin) | Route::DriverMissing(plugin, _) | Route::NotKnownYet(plugin) => {
            Some(*plugin)
        }
        _ => None,
    }
}

fn explain(route: Route, controller: &Controller, node: &str) -> RouteReport {
    // Describes the setting that determined the route. If that setting is the CSINode's annotation
    // of migrated plugins, the description uses `verb`, which is "lists" or "does not list".
    let cause = |plugin: InTreePlugin, verb: &str| match controller.stage(plugin) {
        Stage::Off => format!("migration of {plugin} is off in the controller"),
        Stage::Complete => format!("migration of {plugin} is complete in the controller"),
        _ => format!("{node} {verb} {plugin} as migrated"),
    };

    match route {
        Route::NotMigratable => {
            let reason = "this volume type has no CSI translation; it is used unchanged";
            RouteReport::new(NOT_MIGRATABLE, None, reason)
        }
        Route::Removed(plugin) => {
            let (release, advice) = (plugin.removed_in(), plugin.advice());
            let reason =
                format!("{plugin} was removed in 1.{release}, so nothing mounts it; {advice}");
            RouteReport::new(REMOVED, None, &reason)
        }
        Route::InTree(plugin) => {
            RouteReport::new("in-tree", Some(plugin), &cause(plugin, "does not list"))
        }
        Route::Csi(plugin, _) => {
            let cause = cause(plugin, "lists");
            let reason = format!("{cause}, and the node has {}", plugin.driver());
            RouteReport::new("csi", Some(plugin), &reason)
        }
        Route::DriverMissing(plugin, _) => {
            let cause = cause(plugin, "lists");
            let reason = format!("{cause}; install {} on {node} and retry", plugin.driver());
            RouteReport::new(DRIVER_MISSING, Some(plugin), &reason)
        }
        Route::NotKnownYet(plugin) => {
            let reason = format!("{node} has no CSINode yet; retry once its kubelet is running");
            RouteReport::new(UNKNOWN, Some(plugin), &reason)
        }
        Route::Untranslatable(plugin, error) => {
            let reason = format!("the volume cannot be translated: {error}");
            RouteReport::new(UNKNOWN, Some(plugin), &reason)
        }
        _ => RouteReport::new(
            UNKNOWN,
            None,
            "this version of nodeplug does not recognize the route",
        ),
    }
}
