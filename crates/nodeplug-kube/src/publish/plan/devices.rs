//! Computes the device counts for the Node's status, with zero for resources whose plugin is gone.
//!
//! An administrator can advertise an extended resource by patching the Node's status, and that
//! count must be kept. The Node's `managedFields` distinguish it from a count that nodeplug or a
//! kubelet wrote for a device plugin.

use std::collections::BTreeSet;

use nodeplug_wire::names::check_resource_name;
use serde_json::Value;

use super::target::{DeviceCount, DeviceCounts};

/// The field manager name under which the API server records the publisher's writes.
pub(in crate::publish) const FIELD_MANAGER: &str = "nodeplug";
const KUBELETS_FIELD_MANAGER: &str = "kubelet";

/// The count of a removed resource. Like the kubelet, the publisher keeps its key in the status.
const NONE: DeviceCount = DeviceCount {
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
            if count.capacity > 0 && before.unwrap_or(&NONE).capacity == 0 {
                names.push(name.as_str());
            }
        }
        names
    }

    /// Stores new counts, and returns whether any has changed.
    pub(super) fn set(&mut self, counts: DeviceCounts) -> bool {
        let before = self.counts.take().unwrap_or_default();
        let has_changed = before != counts;
        self.removed.extend(before.into_keys());
        self.removed.retain(|name| !counts.contains_key(name));
        self.counts = Some(counts);
        has_changed
    }

    /// Returns the counts to write to the Node. Counts from before the publisher started are left
    /// alone during the grace period, because their plugins may register again.
    pub(super) fn wanted(&mut self, node: &Value, is_grace_over: bool) -> DeviceCounts {
        let Some(mut wanted) = self.counts.clone() else {
            return DeviceCounts::new();
        };

        self.removed.retain(|name| is_advertised(node, name));
        for name in &self.removed {
            wanted.insert(name.clone(), NONE);
        }
        if is_grace_over {
            for name in written_for_plugins(node) {
                wanted.entry(name.into()).or_insert(NONE);
            }
        }
        wanted
    }
}

fn is_advertised(node: &Value, name: &str) -> bool {
    let capacity = &node["status"]["capacity"][name];
    !capacity.is_null() && capacity != "0"
}

/// Returns the advertised resources that nodeplug or a kubelet wrote for a device plugin.
///
/// Only the manager of `capacity` is meaningful, because a kubelet copies every resource into
/// `allocatable`, no matter who advertised it.
fn written_for_plugins(node: &Value) -> Vec<&str> {
    let mut ours = Vec::new();
    let mut others = BTreeSet::new();
    for entry in node["metadata"]["managedFields"]
        .as_array()
        .into_iter()
        .flatten()
    {
        let Some(fields) = entry["fieldsV1"]["f:status"]["f:capacity"].as_object() else {
            continue;
        };
        let names = fields.keys().filter_map(|key| key.strip_prefix("f:"));
        if entry["manager"] == FIELD_MANAGER || entry["manager"] == KUBELETS_FIELD_MANAGER {
            ours.extend(names);
        } else {
            others.extend(names);
        }
    }
    // Skip the kubelet's own resources, such as `cpu`. Their names are invalid for a device plugin.
    ours.retain(|name| {
        check_resource_name(name).is_ok() && !others.contains(name) && is_advertised(node, name)
    });
    ours
}
