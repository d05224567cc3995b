//! The device counts that the Node should show, with zero for those that nothing stands behind.
//!
//! An administrator can advertise a resource by a patch of the Node's status, and such a count must
//! stay. The Node's `managedFields` tell it from one that we or a kubelet wrote for a plugin.

use std::collections::BTreeSet;

use nodeplug_wire::names::check_resource_name;
use serde_json::Value;

use super::target::{DeviceCount, DeviceCounts};

/// The name under which the API server records our writes.
pub(in crate::publish) const FIELD_MANAGER: &str = "nodeplug";
const KUBELETS_FIELD_MANAGER: &str = "kubelet";

/// As with the kubelet, a resource that has gone keeps its key.
const NONE: DeviceCount = DeviceCount {
    capacity: 0,
    allocatable: 0,
};

/// What the host says of its devices.
#[derive(Debug, Default)]
pub(super) struct Devices {
    /// `None` if the publisher has no device manager, and so no say about any count.
    counts: Option<DeviceCounts>,
    /// Resources that the host has forgotten, until the Node has none of them.
    departed: BTreeSet<String>,
}

impl Devices {
    /// The resources in `counts` that have had no capacity so far.
    pub(super) fn newcomers<'a>(&self, counts: &'a DeviceCounts) -> Vec<&'a str> {
        let mut names = Vec::new();
        for (name, count) in counts {
            let before = self.counts.as_ref().and_then(|counts| counts.get(name));
            if count.capacity > 0 && before.unwrap_or(&NONE).capacity == 0 {
                names.push(name.as_str());
            }
        }
        names
    }

    /// Takes new counts, and says whether any differs.
    pub(super) fn set(&mut self, counts: DeviceCounts) -> bool {
        let before = self.counts.take().unwrap_or_default();
        let has_changed = before != counts;
        self.departed.extend(before.into_keys());
        self.departed.retain(|name| !counts.contains_key(name));
        self.counts = Some(counts);
        has_changed
    }

    /// The counts to write to this Node. Those from before our start stay during the grace, in
    /// which their plugins may come back.
    pub(super) fn wanted(&mut self, node: &Value, is_grace_over: bool) -> DeviceCounts {
        let Some(mut wanted) = self.counts.clone() else {
            return DeviceCounts::new();
        };

        self.departed.retain(|name| is_advertised(node, name));
        for name in &self.departed {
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

/// Only the capacity tells, since a kubelet copies everybody's into `allocatable`.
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
    // The kubelet's own resources, such as `cpu`, have names that no device plugin may have.
    ours.retain(|name| {
        check_resource_name(name).is_ok() && !others.contains(name) && is_advertised(node, name)
    });
    ours
}
