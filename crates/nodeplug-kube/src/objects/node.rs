//! A Node.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use nodeplug_wire::names;
use serde::{Deserialize, Serialize};

use super::meta::{Condition, Metadata, null_as_default};
use super::quantity::Quantity;
use super::version::minor_version;

/// A Node.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct Node {
    /// The standard metadata.
    pub metadata: Metadata,
    /// The desired state.
    pub spec: NodeSpec,
    /// The state that the kubelet and the controllers report.
    pub status: NodeStatus,
}

/// A Node's `spec`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct NodeSpec {
    /// The node's taints.
    #[serde(deserialize_with = "null_as_default")]
    pub taints: Vec<Taint>,
}

/// A taint, which keeps pods that do not tolerate it off a node.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct Taint {
    /// The taint's key.
    pub key: String,
    /// The taint's value, which is often empty.
    pub value: String,
    /// `NoSchedule`, `PreferNoSchedule` or `NoExecute`.
    pub effect: String,
}

/// A Node's `status`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct NodeStatus {
    /// The total quantity of each resource.
    #[serde(deserialize_with = "null_as_default")]
    pub capacity: BTreeMap<String, Quantity>,
    /// The quantity of each resource that pods may use.
    #[serde(deserialize_with = "null_as_default")]
    pub allocatable: BTreeMap<String, Quantity>,
    /// The node's conditions, such as `Ready`.
    pub conditions: Vec<Condition>,
    /// The kubelet's description of the machine.
    pub node_info: NodeInfo,
    /// The unique names of the attachable volumes that the node uses.
    #[serde(deserialize_with = "null_as_default")]
    pub volumes_in_use: BTreeSet<String>,
    /// The volumes that the attach/detach controller has attached.
    #[serde(deserialize_with = "null_as_default")]
    pub volumes_attached: Vec<AttachedVolume>,
}

/// A Node's `status.nodeInfo`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct NodeInfo {
    /// The kernel's ID for the current boot.
    #[serde(rename = "bootID")]
    pub boot_id: String,
    /// The kubelet's version, such as `v1.34.1`.
    pub kubelet_version: String,
}

/// An entry in a Node's `status.volumesAttached`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct AttachedVolume {
    /// The volume's unique name, as `plugin/volume`.
    pub name: String,
    /// The volume's device on the node, if its plugin reports one.
    pub device_path: String,
}

impl Node {
    /// Returns the node's name.
    pub fn name(&self) -> &str {
        &self.metadata.name
    }

    /// Returns the kubelet's minor version: 34 for 1.34.
    pub fn kubelet_minor_version(&self) -> Option<u32> {
        minor_version(&self.status.node_info.kubelet_version)
    }

    /// Returns the `Ready` condition, or `None` if no kubelet has ever reported the node's status.
    pub fn ready_condition(&self) -> Option<&Condition> {
        Condition::find(&self.status.conditions, "Ready")
    }

    /// Returns whether the node has a `Ready` condition that is not true.
    pub fn is_known_not_ready(&self) -> bool {
        self.ready_condition().is_some_and(|ready| !ready.is_true())
    }

    /// Returns whether the node's capacity lists the resource, even with a count of zero.
    pub fn has_resource(&self, resource: &str) -> bool {
        self.status.capacity.contains_key(resource)
    }

    /// Returns the resources that a device plugin may provide. The resource of a plugin that has
    /// exited stays in the list, with a count of zero.
    pub fn extended_resources(&self) -> impl Iterator<Item = &str> {
        let resources = self.status.capacity.keys().map(String::as_str);
        resources.filter(|name| names::check_resource_name(name).is_ok())
    }

    /// Returns the node's capacity of a countable resource, or zero if it is not listed.
    pub fn capacity(&self, resource: &str) -> u64 {
        self.status
            .capacity
            .get(resource)
            .and_then(Quantity::count)
            .unwrap_or(0)
    }

    /// Returns the allocatable count of a resource, or zero if it is not listed.
    pub fn allocatable(&self, resource: &str) -> u64 {
        self.status
            .allocatable
            .get(resource)
            .and_then(Quantity::count)
            .unwrap_or(0)
    }

    /// Returns the volumes that are attached to the node or in use on it, each as `plugin/volume`.
    pub fn attached_or_in_use_volumes(&self) -> BTreeSet<&str> {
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
    /// Returns whether the key follows one of the naming conventions for startup taints. A startup
    /// taint keeps pods off a new node until a component, such as a driver, is ready.
    pub fn is_startup_taint(&self) -> bool {
        const PREFIXES: [&str; 3] = [
            "startup-taint.cluster-autoscaler.kubernetes.io/",
            "ignore-taint.cluster-autoscaler.kubernetes.io/",
            "readiness.k8s.io/",
        ];
        let has_prefix = PREFIXES.iter().any(|prefix| self.key.starts_with(prefix));
        let has_not_ready_suffix = self.key.ends_with("not-ready") && !self.is_condition_taint();
        self.effect != "PreferNoSchedule" && (has_prefix || has_not_ready_suffix)
    }

    /// Returns whether Kubernetes adds and removes this taint according to the node's conditions.
    pub fn is_condition_taint(&self) -> bool {
        self.key.starts_with("node.kubernetes.io/")
    }

    /// Returns the driver that the taint waits for, if the key has the form
    /// `DRIVER/agent-not-ready`.
    pub fn awaited_driver(&self) -> Option<&str> {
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
