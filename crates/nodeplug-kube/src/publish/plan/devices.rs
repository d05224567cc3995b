//! Computes the device counts for the Node's status, with zero for resources whose plugin is gone.
//!
//! An administrator can advertise an extended resource by patching the Node's status, and that
//! count must be kept. The Node's `managedFields` show whether a count was written by an
//! administrator, or by nodeplug or a kubelet on behalf of a device plugin.

use std::collections::{BTreeMap, BTreeSet};

use nodeplug_wire::names::check_resource_name;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;

use super::objects::Objects;
use super::target::{DeviceCount, DeviceCounts};
use crate::objects::Node;

/// The field manager name under which the API server records the publisher's writes.
pub(in crate::publish) const FIELD_MANAGER: &str = "nodeplug";
const KUBELETS_FIELD_MANAGER: &str = "kubelet";

/// The count of a removed resource. Like the kubelet, the publisher keeps its key in the status.
const ZERO_COUNT: DeviceCount = DeviceCount {
    capacity: 0,
    allocatable: 0,
};

/// The device counts that the host has reported.
#[derive(Debug, Default)]
pub(super) struct Devices {
    /// `None` if the publisher has no device manager, in which case it changes no count.
    counts: Option<DeviceCounts>,
    /// Resources that the host no longer has. Each is kept here until its capacity on the Node is
    /// zero or absent.
    removed: BTreeSet<String>,
}

impl Devices {
    /// Returns the resources in `counts` whose capacity was zero or unknown and is now positive.
    pub(super) fn newly_available<'a>(&self, counts: &'a DeviceCounts) -> Vec<&'a str> {
        let mut names = Vec::new();
        for (name, count) in counts {
            let before = self.counts.as_ref().and_then(|counts| counts.get(name));
            if count.capacity > 0 && before.unwrap_or(&ZERO_COUNT).capacity == 0 {
                names.push(name.as_str());
            }
        }
        names
    }

    /// Stores new counts, and returns whether any has changed.
    pub(super) fn set_counts(&mut self, counts: DeviceCounts) -> bool {
        let before = self.counts.take().unwrap_or_default();
        let has_changed = before != counts;
        self.removed.extend(before.into_keys());
        self.removed.retain(|name| !counts.contains_key(name));
        self.counts = Some(counts);
        has_changed
    }

    /// Returns the counts to write to the Node. Counts from before the publisher started are left
    /// unchanged during the orphan grace period, because their plugins may register again.
    pub(super) fn compute_wanted_counts(
        &mut self,
        objects: &Objects,
        is_grace_over: bool,
    ) -> DeviceCounts {
        let Some(mut wanted) = self.counts.clone() else {
            return DeviceCounts::new();
        };

        let node = &objects.node;
        self.removed.retain(|name| is_advertised(node, name));
        for name in &self.removed {
            wanted.insert(name.clone(), ZERO_COUNT);
        }
        if is_grace_over {
            for name in &objects.device_plugin_resources {
                if is_advertised(node, name) {
                    wanted.entry(name.clone()).or_insert(ZERO_COUNT);
                }
            }
        }
        wanted
    }
}

fn is_advertised(node: &Node, name: &str) -> bool {
    let capacity = node.status.capacity.get(name);
    capacity.is_some_and(|capacity| capacity.as_str() != "0")
}

/// An entry in the Node's `managedFields`, with only the part about `status.capacity`.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ManagedFields {
    manager: String,
    fields_v1: NodeFields,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct NodeFields {
    #[serde(rename = "f:status")]
    status: StatusFields,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct StatusFields {
    #[serde(rename = "f:capacity")]
    capacity: BTreeMap<String, IgnoredAny>,
}

/// Returns the device plugin resources whose capacity on the Node was written by nodeplug or a
/// kubelet.
///
/// Only the field manager of `capacity` is meaningful, because a kubelet copies every resource into
/// `allocatable`, no matter who advertised it.
pub(super) fn parse_device_plugin_resources(node: &Value) -> serde_json::Result<Vec<String>> {
    let entries = Option::<Vec<ManagedFields>>::deserialize(&node["metadata"]["managedFields"])?;
    let mut plugin_resources = Vec::new();
    let mut foreign_resources = BTreeSet::new();
    for entry in entries.iter().flatten() {
        let keys = entry.fields_v1.status.capacity.keys();
        let names = keys.filter_map(|key| key.strip_prefix("f:"));
        if entry.manager == FIELD_MANAGER || entry.manager == KUBELETS_FIELD_MANAGER {
            plugin_resources.extend(names);
        } else {
            foreign_resources.extend(names);
        }
    }
    // Skip the kubelet's own resources, such as `cpu`. Their names are invalid for a device plugin.
    plugin_resources
        .retain(|name| check_resource_name(name).is_ok() && !foreign_resources.contains(name));
    Ok(plugin_resources.into_iter().map(String::from).collect())
}
