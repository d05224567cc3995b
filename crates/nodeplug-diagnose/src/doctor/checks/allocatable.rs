//! Finds resources of device plugins of which the Node has none to give to a pod.
//!
//! Code: `no-allocatable-devices`.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1 as core;
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use nodeplug_wire::names;
use nodeplug_wire::proto::registration::DEVICE_PLUGIN;

use crate::doctor::facts::plugin::Plugin;
use crate::doctor::report::Report;

pub(crate) fn check(plugins: &[Plugin], node: &core::Node, report: &mut Report) {
    let status = node.status.clone().unwrap_or_default();
    let capacity = extended_resources(status.capacity.unwrap_or_default());
    let allocatable = extended_resources(status.allocatable.unwrap_or_default());

    let mut expected = capacity.clone();
    for plugin in plugins {
        if plugin.plugin_type != DEVICE_PLUGIN || !plugin.passed_handshake {
            continue;
        }
        // A plugin that is known by its socket's name may be behind any resource, so it is at
        // fault for certain only if the Node has no resource at all.
        let is_resource_name = plugin.name.contains('/');
        if is_resource_name || capacity.is_empty() {
            expected.insert(plugin.name.clone());
        }
    }

    for name in expected.difference(&allocatable) {
        let message = "the Node has none allocatable: the devices are unhealthy, there are none, \
                       or the kubelet has lost the plugin's stream";
        let fix = "Read the device plugin's log, and restart its pod.";
        report.error("no-allocatable-devices", name, message, fix);
    }
}

/// The resources that a device plugin may be behind, and of which there is at least one.
fn extended_resources(counts: BTreeMap<String, Quantity>) -> BTreeSet<String> {
    let mut resources = BTreeSet::new();
    for (name, Quantity(count)) in counts {
        if count != "0" && names::check_resource_name(&name).is_ok() {
            resources.insert(name);
        }
    }
    resources
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn findings(plugin_names: &[&str], status: Value) -> Vec<String> {
        let working = |name: &&str| Plugin {
            plugin_type: DEVICE_PLUGIN.into(),
            name: (*name).into(),
            passed_handshake: true,
            ..Plugin::default()
        };
        let plugins: Vec<_> = plugin_names.iter().map(working).collect();
        let node = serde_json::from_value(json!({"metadata": {}, "status": status})).unwrap();

        let mut report = Report::default();
        check(&plugins, &node, &mut report);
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
