//! Checks a device resource: whether the node has allocatable devices, and if not, the state of the
//! device plugin.
//!
//! Codes: `not-enough-devices`, `devices-unhealthy`.

pub(super) mod allocatable;
pub(super) mod dra;
pub(super) mod resource_name;

use nodeplug_wire::proto::registration::DEVICE_PLUGIN;

use super::chain::{Chain, ChainResult, fail_link};
use super::kubectl;
use super::plugin::driver_pod::DriverPod;
use super::plugin::instance::{Instance, Presence};
use super::plugin::{directories, placement, registration};
use crate::doctor::facts::objects::Pod;
use crate::doctor::facts::{NodeContext, PluginKind, PodFacts, Stage};
use crate::doctor::report::{Finding, Fix, Stall};

const LINK: &str = "devices";
/// The number of seconds for which the kubelet keeps a resource's capacity after its plugin exits.
const CAPACITY_EXPIRY_SECONDS: i64 = 300;

/// Checks a resource on the node. Returns the number of allocatable devices.
pub(crate) fn check_resource(
    chain: &mut Chain<'_>,
    context: &NodeContext<'_>,
    resource: &str,
) -> ChainResult<u64> {
    let Some(node) = chain.require(LINK, &context.node.node)? else {
        return Ok(0);
    };
    let allocatable = node.allocatable(resource);
    if allocatable > 0 {
        // Allocatable devices prove that the plugin is registered, because the kubelet sets the
        // allocatable count to zero as soon as it loses its connection to the plugin.
        chain.pass_link(
            LINK,
            format!("{} has {allocatable} allocatable", node.name()),
        );
        chain.report.add_healthy_once(DEVICE_PLUGIN, resource, "");
        return Ok(allocatable);
    }

    let Some(workload) = placement::select_workload(context, context.device_workloads(resource))
    else {
        chain.ok_or_record_skipped(&context.installed.daemonsets);
        chain.ok_or_record_skipped(&context.node.pods);
        let plugin = Instance::new(resource, Presence::NotFound { node: node.name() });
        return fail_link(LINK, allocatable::no_devices_finding(node, &plugin));
    };

    let plugin = DriverPod::check_until_running(chain, context, workload, resource)?;
    // If the resource has capacity, the kubelet has found this plugin or one that ran before it.
    // After this plugin has run for `CAPACITY_EXPIRY_SECONDS`, any earlier plugin's capacity has
    // expired. Remaining capacity then proves that this plugin's paths are right.
    if node.capacity(resource) == 0 || plugin.uptime() < CAPACITY_EXPIRY_SECONDS {
        match workload.spec.kind() {
            Some(PluginKind::SelfRegistering) => directories::check_registry(&plugin, false)?,
            _ => directories::check_device_plugins(&plugin)?,
        }
    }
    registration::check_not_refused(&plugin)?;
    plugin.report_running(chain);

    fail_link(
        LINK,
        allocatable::no_devices_finding(node, &plugin.instance()),
    )
}

/// Checks `resource`, and that the node has enough free devices for the number that `pod` requests.
pub(crate) fn check_request(
    chain: &mut Chain<'_>,
    context: &NodeContext<'_>,
    facts: &PodFacts,
    resource: &str,
    requested: u64,
) -> ChainResult {
    let pod = &facts.pod;
    // A node that advertises the resource itself serves it with its device plugin, even if a
    // DeviceClass has that name too.
    let is_advertised = context
        .node
        .known_node()
        .is_some_and(|node| node.allocatable(resource) > 0);
    if let Some(class) = facts
        .device_classes
        .iter()
        .flatten()
        .find(|it| it.serves_resource(resource) && !is_advertised)
    {
        return dra::check_extended_resource(chain, context, facts, class, resource);
    }
    let allocatable = check_resource(chain, context, resource)?;
    let pod_has_devices = pod.is_scheduled() && !pod.has_terminated();
    // This node is only the closest match for an unscheduled pod. If the scheduler's message does
    // not mention the resource, another node may have free devices and be unsuitable for a
    // different reason, so a shortage on this node is not reported.
    let scheduler_message = pod.scheduler_message();
    if pod_has_devices
        || scheduler_message.is_some_and(|scheduler_message| !scheduler_message.contains(resource))
    {
        return Ok(());
    }

    let active_pods = chain
        .require("free devices", &context.node.pods)?
        .iter()
        .filter(|other| other.is_scheduled() && !other.has_terminated());
    let holders = Vec::from_iter(
        active_pods
            .filter_map(|other| Some((other, *other.spec.peak_device_counts().get(resource)?))),
    );
    let in_use = holders
        .iter()
        .map(|(_, count)| *count)
        .fold(0, u64::saturating_add);
    if requested <= allocatable.saturating_sub(in_use) {
        return Ok(());
    }
    let node = &context.node.name;
    if let Some(finding) = check_health(context, resource)
        && context
            .node
            .known_node()
            .is_some_and(|it| requested <= it.capacity(resource).saturating_sub(in_use))
    {
        let message = format!(
            "the pod requests {requested} and other pods use {in_use}, but {}",
            finding.message
        );
        return fail_link(
            "free devices",
            Finding::error(finding.code, resource, message, finding.fix)
                .with_evidence(scheduler_message)
                .with_plugin(resource),
        );
    }
    let message = format!(
        "the pod requests {requested}, but {node} has {allocatable} allocatable, of which other pods \
         use {in_use}"
    );
    let finding = Finding::error(
        "not-enough-devices",
        resource,
        message,
        "Request fewer devices, add a node, or stop one of the node's pods:",
    );
    let command = kubectl::list_pods_on_node(node);
    fail_link(
        "free devices",
        finding
            .with_command(command)
            .with_evidence(scheduler_message)
            .with_evidence(holders.iter().map(|(other, count)| {
                format!("the pod {} uses {count}", other.metadata.full_name())
            }))
            .with_plugin(resource),
    )
}

/// Returns a warning if some of the node's devices of this resource are unhealthy. The kubelet counts
/// such a device in the Node's capacity, but not as allocatable.
pub(crate) fn check_health(context: &NodeContext<'_>, resource: &str) -> Option<Finding> {
    let node = context.node.known_node()?;
    let (capacity, allocatable) = (node.capacity(resource), node.allocatable(resource));
    let unhealthy = capacity
        .checked_sub(allocatable)
        .filter(|&count| count > 0 && allocatable > 0)?;
    let verb = if unhealthy == 1 { "is" } else { "are" };
    let message = format!(
        "{unhealthy} of the {capacity} devices on {} {verb} unhealthy",
        node.name()
    );
    let workload = placement::select_workload(context, context.device_workloads(resource));
    let advice = "Find the device in the plugin's log, and reset or replace it. Many plugins mark a device as healthy again only after they are restarted";
    let fix = match workload.and_then(|it| it.pod) {
        Some(pod) => Fix::with_command(
            format!("{advice}:"),
            kubectl::command("logs", "pod", &pod.metadata),
        ),
        None => format!("{advice}.").into(),
    };
    Some(Finding::warning("devices-unhealthy", resource, message, fix).with_plugin(resource))
}

/// Returns a finding if the kubelet reports that one of the pod's own devices is unhealthy.
pub(crate) fn check_allocated_health(context: &NodeContext<'_>, pod: &Pod) -> Option<Finding> {
    let (resource, device) = pod
        .unhealthy_devices()
        .next()
        .filter(|_| !pod.has_terminated())?;
    let message = format!(
        "the device {device} of the pod {} is unhealthy",
        pod.metadata.full_name()
    );
    let fix = Fix::with_command(
        "Kubernetes does not move such a pod. Delete it, so that its replacement gets a healthy device. That loses the data in its emptyDir and ephemeral volumes:",
        kubectl::command("delete", "pod", &pod.metadata),
    );
    Some(
        Finding::error("devices-unhealthy", resource, message, fix).with_stall(Stall::new(
            Stage::Use,
            None,
            context.now,
        )),
    )
}
