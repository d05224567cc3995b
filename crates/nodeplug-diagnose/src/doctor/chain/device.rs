//! The chain of a device resource: whether the node has any, and if not, what its plugin is doing.
//!
//! Codes: `no-allocatable-devices`, `not-enough-devices`.

use nodeplug_wire::proto::registration::DEVICE_PLUGIN;

use super::driver_pod::DriverPod;
use super::{Chain, Outcome, broken, paths, placement, registration, spelling};
use crate::doctor::facts::objects::{Node, Pod};
use crate::doctor::facts::remote::{Kind, Log, Scene};
use crate::doctor::report::Finding;
use crate::doctor::shell::quote;

const LINK: &str = "devices";
const CODE: &str = "no-allocatable-devices";
/// For how many seconds the kubelet keeps the capacity of a plugin that has gone.
const CAPACITY_OUTLASTS_PLUGIN: i64 = 300;

/// Follows a resource on the scene's node. Gives how many of it are allocatable.
pub(super) fn follow(chain: &mut Chain<'_>, scene: &Scene<'_>, resource: &str) -> Outcome<u64> {
    let Some(node) = chain.need(LINK, &scene.node.node)? else {
        return Ok(0);
    };
    let allocatable = node.allocatable(resource);
    if allocatable > 0 {
        // The kubelet takes the count back as soon as it loses the plugin.
        chain.sound(
            LINK,
            format!("{} has {allocatable} allocatable", node.name()),
        );
        chain.report.add_healthy_once(DEVICE_PLUGIN, resource, "");
        return Ok(allocatable);
    }

    let working = node
        .extended_resources()
        .filter(|name| node.allocatable(name) > 0);
    let nearest = spelling::nearest(resource, working).filter(|_| !node.has_resource(resource));
    let Some(workload) = placement::nearest(scene, scene.serving(resource)) else {
        chain.want(&scene.installed.daemonsets);
        chain.want(&scene.node.pods);
        return broken(LINK, no_plugin(node, resource, nearest));
    };

    let plugin = DriverPod::follow(chain, scene, workload, resource)?;
    // A kubelet that knows the resource has found its plugin, or one that ran before it.
    if node.capacity(resource) == 0 || plugin.uptime() < CAPACITY_OUTLASTS_PLUGIN {
        match workload.spec.kind() {
            Some(Kind::SelfRegistering) => paths::check_registry(&plugin, false)?,
            _ => paths::check_device_plugins(&plugin)?,
        }
    }
    registration::check_not_refused(&plugin)?;
    plugin.runs(chain);

    let why = match node.capacity(resource) {
        0 => "it has found no devices, or is not registered".to_owned(),
        count => format!("all {count} devices are unhealthy, or the kubelet has lost its stream"),
    };
    let message = format!(
        "{} has none allocatable. The pod {} runs, but {why}{}",
        node.name(),
        plugin.name(),
        spelling::suggestion(nearest)
    );
    let last_words = workload.log().map(Log::last_words).unwrap_or_default();
    let finding = plugin.error(
        CODE,
        message,
        "A new plugin shows within 10 s. Otherwise mend what its log names, and restart it:",
    );
    broken(
        LINK,
        finding.with_command(plugin.restart()).quoting(last_words),
    )
}

fn no_plugin(node: &Node, resource: &str, nearest: Option<&str>) -> Finding {
    let state = if node.has_resource(resource) {
        "has none allocatable"
    } else {
        "has never had this resource"
    };
    let message = format!(
        "{} {state}, and no device plugin for it was found{}",
        node.name(),
        spelling::suggestion(nearest)
    );
    let advice = "Install or start its device plugin, or correct the name. The node's resources:";
    let command = format!(
        "kubectl get node {} -o jsonpath='{{.status.allocatable}}'",
        quote(node.name())
    );
    Finding::error(CODE, resource, message, advice)
        .with_command(command)
        .about(resource)
}

/// Follows a resource of which `pod` asks for `wanted`.
pub(super) fn follow_request(
    chain: &mut Chain<'_>,
    scene: &Scene<'_>,
    pod: &Pod,
    resource: &str,
    wanted: u64,
) -> Outcome {
    let allocatable = follow(chain, scene, resource)?;
    let has_them = pod.is_scheduled() && !pod.has_ended();
    // Another node may have them free, and lack something else.
    let words = pod.schedulers_words();
    if has_them || words.is_some_and(|words| !words.contains(resource)) {
        return Ok(());
    }

    let others = chain
        .need("free devices", &scene.node.pods)?
        .iter()
        .filter(|other| other.is_scheduled() && !other.has_ended());
    let held = others
        .filter_map(|other| other.spec.devices().get(resource).copied())
        .fold(0, u64::saturating_add);
    if wanted <= allocatable.saturating_sub(held) {
        return Ok(());
    }
    let node = &scene.node.name;
    let message = format!(
        "the pod asks for {wanted}. {node} has {allocatable}, of which other pods hold {held}"
    );
    let finding = Finding::error(
        "not-enough-devices",
        resource,
        message,
        "Ask for fewer, add a node, or stop one of the node's pods:",
    );
    let command = format!(
        "kubectl get pods -A --field-selector {}",
        quote(format!("spec.nodeName={node}"))
    );
    broken(
        "free devices",
        finding.with_command(command).quoting(words).about(resource),
    )
}
