//! Finds device plugin resources for which the Node has no allocatable devices.
//!
//! Code: `no-allocatable-devices`.

use std::collections::BTreeSet;

use nodeplug_wire::proto::registration::DEVICE_PLUGIN;

use crate::doctor::facts::activity::Activity;
use crate::doctor::facts::objects::Node;
use crate::doctor::facts::plugin::Plugin;
use crate::doctor::report::{Finding, Report};

pub(crate) fn check(plugins: &[Plugin], activity: &Activity, node: &Node, report: &mut Report) {
    let resources = node.extended_resources();
    let mut expected: BTreeSet<&str> = resources.filter(|name| node.capacity(name) > 0).collect();
    let has_devices = !expected.is_empty();

    for plugin in plugins {
        if plugin.plugin_type != DEVICE_PLUGIN || !plugin.passed_handshake {
            continue;
        }
        // A plugin may offer several resources, and find no devices for one of them.
        let has_found_none = has_devices
            && node.has_resource(&plugin.name)
            && node.capacity(&plugin.name) == 0
            && activity.is_connected_to(plugin) == Some(true);
        if has_found_none || is_node_status_behind(plugin, activity) {
            expected.remove(plugin.name.as_str());
        } else if !plugin.is_known_by_socket() || !has_devices {
            // A plugin whose resource name is unknown may provide any resource. So it has certainly
            // failed only if the Node has no devices at all.
            expected.insert(&plugin.name);
        }
    }

    for name in expected {
        if node.allocatable(name) > 0 {
            continue;
        }
        let message = "the Node has no allocatable devices of this resource: the devices are \
                       unhealthy, the plugin found none, or the kubelet has lost the plugin's \
                       ListAndWatch stream";
        let fix = "Check the device plugin's log, and restart its pod.";
        report.add(Finding::error("no-allocatable-devices", name, message, fix).with_plugin(name));
    }
}

/// Whether the kubelet has healthy devices from the plugin, so that the Node's status is merely
/// behind. The kubelet updates that status only every 10 s.
fn is_node_status_behind(plugin: &Plugin, activity: &Activity) -> bool {
    let has_healthy_devices = match activity.devices.get(&plugin.name) {
        Some(devices) => !devices.is_empty(),
        None => {
            plugin.is_known_by_socket()
                && activity.devices.values().any(|devices| !devices.is_empty())
        }
    };
    has_healthy_devices && activity.is_connected_to(plugin) == Some(true)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn findings(plugin_names: &[&str], status: Value) -> Vec<String> {
        let working = |name: &&str| Plugin {
            plugin_type: DEVICE_PLUGIN.into(),
            socket: name.into(),
            name: (*name).into(),
            passed_handshake: true,
            ..Plugin::default()
        };
        let plugins: Vec<_> = plugin_names.iter().map(working).collect();
        let node = serde_json::from_value(json!({"metadata": {}, "status": status})).unwrap();

        let mut report = Report::empty();
        check(&plugins, &Activity::default(), &node, &mut report);
        report.summary()
    }

    #[test]
    fn capacity_with_nothing_allocatable_is_reported_for_devices_only() {
        let status = json!({
            "capacity": {"cpu": "2", "a.com/gpu": "4"},
            "allocatable": {"cpu": "0", "a.com/gpu": "0"},
        });
        assert_eq!(findings(&[], status), ["no-allocatable-devices a.com/gpu"]);
    }

    #[test]
    fn a_plugin_whose_resource_the_node_lacks_is_reported() {
        let status = json!({"capacity": {"a.com/gpu": "4"}, "allocatable": {"a.com/gpu": "4"}});
        let found = findings(&["a.com/gpu", "a.com/nic"], status);
        assert_eq!(found, ["no-allocatable-devices a.com/nic"]);
    }

    #[test]
    fn a_plugin_known_by_its_socket_is_reported_only_if_the_node_has_no_devices() {
        let status = json!({"capacity": {"a.com/gpu": "4"}, "allocatable": {"a.com/gpu": "4"}});
        assert_eq!(findings(&["gpu.sock"], status), [""; 0]);

        let found = findings(&["gpu.sock"], json!({}));
        assert_eq!(found, ["no-allocatable-devices gpu.sock"]);
    }
}
