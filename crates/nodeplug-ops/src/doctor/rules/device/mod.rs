//! Checks a device resource: whether the node has allocatable devices, and if not, the state of the
//! device plugin.
//!
//! Codes: `no-allocatable-devices`, `not-enough-devices`.

use nodeplug_wire::proto::registration::DEVICE_PLUGIN;

use super::driver_pod::DriverPod;
use super::{Chain, Outcome, broken, paths, placement, registration, spelling};
use crate::doctor::facts::objects::{Node, Pod};
use crate::doctor::facts::remote::{Kind, Log, NodeContext};
use crate::doctor::report::Finding;
use crate::doctor::shell::quote;

const LINK: &str = "devices";
const CODE: &str = "no-allocatable-devices";
/// The number of seconds for which the kubelet keeps a resource's capacity after its plugin exits.
const CAPACITY_EXPIRY_SECONDS: i64 = 300;

/// Checks a resource on the node. Returns the number of allocatable devices.
pub(super) fn follow(
    chain: &mut Chain<'_>,
    context: &NodeContext<'_>,
    resource: &str,
) -> Outcome<u64> {
    let Some(node) = chain.require(LINK, &context.node.node)? else {
        return Ok(0);
    };
    let allocatable = node.allocatable(resource);
    if allocatable > 0 {
        // This proves that the plugin is registered: the kubelet resets the count as soon as it
        // loses the plugin.
        chain.ok(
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
    let Some(workload) = placement::nearest(context, context.serving(resource)) else {
        chain.optional(&context.installed.daemonsets);
        chain.optional(&context.node.pods);
        return broken(LINK, no_plugin(node, resource, nearest));
    };

    let plugin = DriverPod::follow(chain, context, workload, resource)?;
    // If the resource has capacity, the kubelet has found this plugin or one that ran before it.
    // Once the earlier plugin's capacity must have expired, the paths are known to be right.
    if node.capacity(resource) == 0 || plugin.uptime() < CAPACITY_EXPIRY_SECONDS {
        match workload.spec.kind() {
            Some(Kind::SelfRegistering) => paths::check_registry(&plugin, false)?,
            _ => paths::check_device_plugins(&plugin)?,
        }
    }
    registration::check_not_refused(&plugin)?;
    plugin.report_running(chain);

    let why = match node.capacity(resource) {
        0 => "it has found no devices, or is not registered".to_owned(),
        count => format!(
            "all {count} devices are unhealthy, or the kubelet has lost the plugin's ListAndWatch \
             stream"
        ),
    };
    let message = format!(
        "{} has no allocatable devices of this resource. The plugin's pod {} is running, but \
         {why}{}",
        node.name(),
        plugin.name(),
        spelling::suggestion(nearest)
    );
    let error_lines = workload.log().map(Log::error_lines).unwrap_or_default();
    let finding = plugin.error(
        CODE,
        message,
        "A plugin that has just started appears within 10 s. Otherwise, fix the error in the \
         plugin's log, and restart its pod:",
    );
    broken(
        LINK,
        finding
            .with_command(plugin.restart_command())
            .with_evidence(error_lines),
    )
}

fn no_plugin(node: &Node, resource: &str, nearest: Option<&str>) -> Finding {
    let state = if node.has_resource(resource) {
        "has no allocatable devices of this resource"
    } else {
        "has never had this resource"
    };
    let message = format!(
        "{} {state}, and no device plugin for it was found{}",
        node.name(),
        spelling::suggestion(nearest)
    );
    let advice = "Install or start the device plugin, or correct the resource name. To list the \
                  node's resources:";
    let command = format!(
        "kubectl get node {} -o jsonpath='{{.status.allocatable}}'",
        quote(node.name())
    );
    Finding::error(CODE, resource, message, advice)
        .with_command(command)
        .with_plugin(resource)
}

/// Checks a resource of which `pod` requests `wanted` devices.
pub(super) fn follow_request(
    chain: &mut Chain<'_>,
    context: &NodeContext<'_>,
    pod: &Pod,
    resource: &str,
    wanted: u64,
) -> Outcome {
    let allocatable = follow(chain, context, resource)?;
    let has_devices = pod.is_scheduled() && !pod.has_terminated();
    // If the scheduler does not mention the resource, another node may have free devices and be
    // unsuitable for a different reason.
    let scheduler_message = pod.scheduler_message();
    if has_devices
        || scheduler_message.is_some_and(|scheduler_message| !scheduler_message.contains(resource))
    {
        return Ok(());
    }

    let others = chain
        .require("free devices", &context.node.pods)?
        .iter()
        .filter(|other| other.is_scheduled() && !other.has_terminated());
    let held = others
        .filter_map(|other| other.spec.devices().get(resource).copied())
        .fold(0, u64::saturating_add);
    if wanted <= allocatable.saturating_sub(held) {
        return Ok(());
    }
    let node = &context.node.name;
    let message = format!(
        "the pod requests {wanted}, but {node} has {allocatable} allocatable, of which other pods \
         use {held}"
    );
    let finding = Finding::error(
        "not-enough-devices",
        resource,
        message,
        "Request fewer devices, add a node, or stop one of the node's pods:",
    );
    let command = format!(
        "kubectl get pods -A --field-selector {}",
        quote(format!("spec.nodeName={node}"))
    );
    broken(
        "free devices",
        finding
            .with_command(command)
            .with_evidence(scheduler_message)
            .with_plugin(resource),
    )
}
