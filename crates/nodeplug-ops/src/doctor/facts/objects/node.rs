//! A Node, and its Lease.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use k8s_openapi::jiff::Timestamp;
use nodeplug_kube::cluster::minor_release;
use nodeplug_wire::names;
use serde::{Deserialize, Serialize};

use super::meta::{Condition, Metadata, seconds};

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Node {
    pub(crate) metadata: Metadata,
    pub(crate) spec: NodeSpec,
    pub(crate) status: NodeStatus,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct NodeSpec {
    pub(crate) taints: Vec<Taint>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Taint {
    pub(crate) key: String,
    pub(crate) value: String,
    pub(crate) effect: String,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct NodeStatus {
    capacity: BTreeMap<String, String>,
    allocatable: BTreeMap<String, String>,
    conditions: Vec<Condition>,
    pub(crate) node_info: NodeInfo,
    volumes_in_use: Vec<String>,
    volumes_attached: Vec<AttachedVolume>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct NodeInfo {
    #[serde(rename = "bootID")]
    pub(crate) boot_id: String,
    kubelet_version: String,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
struct AttachedVolume {
    name: String,
}

/// A kubelet renews its Lease every 10 s.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub(crate) struct Lease {
    pub(crate) metadata: Metadata,
    spec: LeaseSpec,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct LeaseSpec {
    renew_time: Option<Timestamp>,
    lease_duration_seconds: i64,
}

impl Lease {
    /// Returns the seconds since the last renewal, if the kubelet has missed two renewals.
    pub(crate) fn age_if_stale(&self, now: Timestamp) -> Option<i64> {
        let age = seconds(self.spec.renew_time?, now);
        // A renewal is due after a quarter of the duration.
        (age > self.spec.lease_duration_seconds / 8 * 5).then_some(age)
    }
}

impl Node {
    pub(crate) fn name(&self) -> &str {
        &self.metadata.name
    }

    /// Returns the kubelet's minor version: 34 for 1.34.
    pub(crate) fn kubelet_release(&self) -> Option<u32> {
        minor_release(&self.status.node_info.kubelet_version)
    }

    /// Returns the `Ready` condition, or `None` if no kubelet has ever reported the node's status.
    pub(crate) fn readiness(&self) -> Option<&Condition> {
        Condition::find(&self.status.conditions, "Ready")
    }

    pub(crate) fn is_known_not_ready(&self) -> bool {
        self.readiness().is_some_and(|ready| !ready.is_true())
    }

    pub(crate) fn has_resource(&self, resource: &str) -> bool {
        self.status.capacity.contains_key(resource)
    }

    /// Returns the resources that a device plugin may provide. The resource of a plugin that has
    /// exited stays in the list, with a count of zero.
    pub(crate) fn extended_resources(&self) -> impl Iterator<Item = &str> {
        let resources = self.status.capacity.keys().map(String::as_str);
        resources.filter(|name| names::check_resource_name(name).is_ok())
    }

    pub(crate) fn capacity(&self, resource: &str) -> u64 {
        self.status
            .capacity
            .get(resource)
            .map_or(0, |text| count(text))
    }

    pub(crate) fn allocatable(&self, resource: &str) -> u64 {
        self.status
            .allocatable
            .get(resource)
            .map_or(0, |text| count(text))
    }

    /// Returns the volumes that are attached to the node or in use on it, each as `plugin/volume`.
    pub(crate) fn volumes(&self) -> BTreeSet<&str> {
        let attached = self
            .status
            .volumes_attached
            .iter()
            .map(|volume| &volume.name);
        attached
            .chain(&self.status.volumes_in_use)
            .map(String::as_str)
            .collect()
    }
}

impl Taint {
    /// Whether the key follows one of the naming conventions for start-up taints.
    pub(crate) fn is_for_start_up(&self) -> bool {
        const PREFIXES: [&str; 3] = [
            "startup-taint.cluster-autoscaler.kubernetes.io/",
            "ignore-taint.cluster-autoscaler.kubernetes.io/",
            "readiness.k8s.io/",
        ];
        let has_prefix = PREFIXES.iter().any(|prefix| self.key.starts_with(prefix));
        let is_named_so = self.key.ends_with("not-ready") && !self.is_for_condition();
        self.effect != "PreferNoSchedule" && (has_prefix || is_named_so)
    }

    /// Whether Kubernetes adds and removes this taint according to the node's conditions.
    pub(crate) fn is_for_condition(&self) -> bool {
        self.key.starts_with("node.kubernetes.io/")
    }

    /// Returns the driver that the taint waits for, if the key has the form
    /// `DRIVER/agent-not-ready`.
    pub(crate) fn awaited_driver(&self) -> Option<&str> {
        self.key.strip_suffix("/agent-not-ready")
    }
}

impl fmt::Display for Taint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.value.as_str() {
            "" => write!(f, "{}:{}", self.key, self.effect),
            value => write!(f, "{}={value}:{}", self.key, self.effect),
        }
    }
}

/// Parses a quantity that is a whole number. The API server writes 1,000 devices as `1k`.
pub(super) fn count(quantity: &str) -> u64 {
    let end = quantity.find(|c: char| !c.is_ascii_digit());
    let (digits, suffix) = quantity.split_at(end.unwrap_or(quantity.len()));
    let factor = match suffix {
        "" => 1,
        "k" => 1000,
        "M" => 1_000_000,
        "G" => 1_000_000_000,
        "Ki" => 1 << 10,
        "Mi" => 1 << 20,
        "Gi" => 1 << 30,
        _ => match suffix.strip_prefix('e').map(str::parse) {
            Some(Ok(exponent)) => 10_u64.saturating_pow(exponent),
            // Every other suffix is larger than any real count of devices.
            _ => u64::MAX,
        },
    };
    digits.parse::<u64>().unwrap_or(0).saturating_mul(factor)
}

#[cfg(test)]
mod tests {
    use super::count;

    #[test]
    fn a_count_may_have_a_suffix() {
        let counts = ["0", "12", "1k", "2Ki", "1e3", "", "x"].map(count);
        assert_eq!(counts, [0, 12, 1000, 2048, 1000, 0, 0]);
    }
}
