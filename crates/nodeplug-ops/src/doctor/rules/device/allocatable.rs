//! Finds device plugin resources for which the Node has no allocatable devices.
//!
//! Code: `no-allocatable-devices`.

use std::collections::BTreeSet;

use nodeplug_util::spelling;
use nodeplug_wire::proto::registration::DEVICE_PLUGIN;

use crate::doctor::facts::Log;
use crate::doctor::facts::host::HostFacts;
use crate::doctor::facts::objects::Node;
use crate::doctor::report::{Finding, Fix, Report};
use crate::doctor::rules::plugin::RespondingPlugin;
use crate::doctor::rules::plugin::instance::{Instance, Presence};
use crate::doctor::shell::quote;

/// Returns the finding for a resource of which the Node has no allocatable devices.
pub(crate) fn no_devices_finding(node: &Node, plugin: &Instance<'_>) -> Finding {
    let resource = plugin.name;
    let why = match node.capacity(resource) {
        0 if !node.has_resource(resource) => {
            "no plugin has ever registered the resource on this node".to_owned()
        }
        0 => "the plugin has found no devices, or is not registered".to_owned(),
        count => format!(
            "all {count} devices are unhealthy, or the kubelet has lost the plugin's ListAndWatch \
             stream"
        ),
    };
    let available_resources = node
        .extended_resources()
        .filter(|name| node.allocatable(name) > 0);
    let similar_name = spelling::closest_match(resource, available_resources)
        .filter(|_| !node.has_resource(resource));

    let message = format!(
        "{} has no allocatable devices of this resource: {why}{}{}",
        node.name(),
        plugin.presence_sentence(),
        spelling::did_you_mean(similar_name)
    );
    let fix = match plugin.presence {
        Presence::NotFound { .. } if !node.has_resource(resource) => Fix::with_command(
            "Install or start the device plugin, or correct the resource name. To list the node's \
             resources:",
            format!(
                "kubectl get node {} -o jsonpath='{{.status.allocatable}}'",
                quote(node.name())
            ),
        ),
        _ => plugin.fix_for_registration(),
    };
    let log = plugin.pod().and_then(|pod| pod.workload.log());
    plugin
        .error("no-allocatable-devices", message, fix)
        .with_log(log.map(Log::error_lines).unwrap_or_default())
}

/// Checks each resource that has capacity on the Node, and each resource whose plugin responds.
pub(crate) fn check_plugins(
    plugins: &[RespondingPlugin],
    host: &HostFacts,
    node: &Node,
    report: &mut Report,
) {
    let resources = node.extended_resources();
    let mut expected: BTreeSet<&str> = resources.filter(|name| node.capacity(name) > 0).collect();
    let has_devices = !expected.is_empty();

    for plugin in plugins {
        if plugin.plugin_type != DEVICE_PLUGIN || !plugin.passed_handshake {
            continue;
        }
        // A plugin may offer several resources, and find no devices for one of them. That is not
        // reported if the kubelet uses the plugin and another resource has capacity.
        let found_no_devices = has_devices
            && node.has_resource(&plugin.name)
            && node.capacity(&plugin.name) == 0
            && plugin.is_used_by_kubelet == Some(true);
        if found_no_devices || is_node_status_behind(plugin, host) {
            expected.remove(plugin.name.as_str());
        } else if !plugin.has_unknown_resource() || !has_devices {
            // A plugin whose resource name is unknown may be the provider of any resource that has
            // capacity. Such a plugin is therefore reported only if the Node has no devices at all.
            expected.insert(&plugin.name);
        }
    }

    for name in expected {
        if node.allocatable(name) > 0 {
            continue;
        }
        let plugin = plugins
            .iter()
            .find(|plugin| plugin.plugin_type == DEVICE_PLUGIN && plugin.name == name);
        let instance = match plugin {
            Some(plugin) => plugin.instance(),
            None => Instance::new(name, Presence::NotSearched { node: node.name() }),
        };
        report.add(no_devices_finding(node, &instance));
    }
}

/// Whether the kubelet has healthy devices from the plugin, in which case the Node's status is
/// merely out of date. The kubelet updates that status only every 10 s.
fn is_node_status_behind(plugin: &RespondingPlugin, host: &HostFacts) -> bool {
    let has_healthy_devices = match host.devices.get(&plugin.name) {
        Some(devices) => !devices.is_empty(),
        None => {
            plugin.has_unknown_resource()
                && host.devices.values().any(|devices| !devices.is_empty())
        }
    };
    has_healthy_devices && plugin.is_used_by_kubelet == Some(true)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn findings(plugin_names: &[&str], status: Value) -> Vec<String> {
        let working_plugin = |name: &&str| RespondingPlugin {
            plugin_type: DEVICE_PLUGIN.into(),
            socket: name.into(),
            name: (*name).into(),
            passed_handshake: true,
            ..RespondingPlugin::default()
        };
        let plugins: Vec<_> = plugin_names.iter().map(working_plugin).collect();
        let node = serde_json::from_value(json!({"metadata": {}, "status": status})).unwrap();

        let mut report = Report::default();
        check_plugins(&plugins, &HostFacts::default(), &node, &mut report);
        report.finding_summaries()
    }

    #[test]
    fn zero_allocatable_is_reported_for_a_device_resource_but_not_for_cpu() {
        let status = json!({
            "capacity": {"cpu": "2", "a.com/gpu": "4"},
            "allocatable": {"cpu": "0", "a.com/gpu": "0"},
        });
        assert_eq!(findings(&[], status), ["no-allocatable-devices a.com/gpu"]);
    }

    #[test]
    fn a_plugin_is_reported_if_the_node_lacks_its_resource() {
        let status = json!({"capacity": {"a.com/gpu": "4"}, "allocatable": {"a.com/gpu": "4"}});
        let found = findings(&["a.com/gpu", "a.com/nic"], status);
        assert_eq!(found, ["no-allocatable-devices a.com/nic"]);
    }

    #[test]
    fn a_plugin_with_an_unknown_resource_is_reported_only_if_the_node_has_no_devices() {
        let status = json!({"capacity": {"a.com/gpu": "4"}, "allocatable": {"a.com/gpu": "4"}});
        assert_eq!(findings(&["gpu.sock"], status), [""; 0]);

        let found = findings(&["gpu.sock"], json!({}));
        assert_eq!(found, ["no-allocatable-devices gpu.sock"]);
    }

    #[test]
    fn a_resource_that_the_node_never_had_may_be_misspelled() {
        let plugin = Instance::new("a.com/gup", Presence::NotFound { node: "n" });

        let finding = no_devices_finding(&Node::default(), &plugin);

        assert!(finding.message.contains("has ever registered"));
        assert!(
            json!(finding)
                .to_string()
                .contains("correct the resource name")
        );
    }
}
