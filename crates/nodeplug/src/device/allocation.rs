//! The devices that are allocated to one owner, with the plugin's response to `Allocate`.

use std::collections::BTreeMap;

use nodeplug_wire::proto::device::ContainerAllocateResponse;
use serde::{Deserialize, Serialize};

/// The devices that are allocated to one owner, and the settings that a container needs in order to
/// use them.
///
/// The strings from the plugin are not validated. Later releases may add keys to the serialised
/// form.
///
/// ```
/// use nodeplug::device::Allocation;
///
/// fn podman_flags(allocation: &Allocation) -> Vec<String> {
///     let mut flags = Vec::new();
///     for (name, value) in allocation.envs() {
///         flags.push(format!("--env={name}={value}"));
///     }
///     for mount in allocation.mounts() {
///         let mode = if mount.is_read_only() { "ro" } else { "rw" };
///         let paths = format!("{}:{}", mount.host_path(), mount.container_path());
///         flags.push(format!("--volume={paths}:{mode}"));
///     }
///     for node in allocation.devices() {
///         let paths = format!("{}:{}", node.host_path(), node.container_path());
///         flags.push(format!("--device={paths}:{}", node.permissions()));
///     }
///     flags
/// }
/// ```
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Allocation {
    pub(super) resource: String,
    pub(super) owner: String,
    pub(super) device_ids: Vec<String>,
    pub(super) envs: BTreeMap<String, String>,
    pub(super) mounts: Vec<Mount>,
    pub(super) devices: Vec<DeviceNode>,
    pub(super) annotations: BTreeMap<String, String>,
    pub(super) cdi_devices: Vec<String>,
    /// The other owners whose devices this allocation reuses.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) reuses: Vec<String>,
    /// Whether the plugin required `PreStartContainer` when it allocated the devices.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) pre_start_required: bool,
}

/// Identifies an allocation: an owner has at most one allocation of each resource. Keys are ordered
/// by owner first.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct AllocationKey {
    pub(super) owner: String,
    pub(super) resource: String,
}

impl Allocation {
    pub(super) fn new(
        resource: &str,
        owner: &str,
        device_ids: Vec<String>,
        reply: ContainerAllocateResponse,
    ) -> Self {
        let mounts = reply.mounts.into_iter().map(|mount| Mount {
            container_path: mount.container_path,
            host_path: mount.host_path,
            read_only: mount.read_only,
        });
        let devices = reply.devices.into_iter().map(|device| DeviceNode {
            container_path: device.container_path,
            host_path: device.host_path,
            permissions: device.permissions,
        });
        let cdi_devices = reply.cdi_devices.into_iter().map(|device| device.name);
        Self {
            resource: resource.into(),
            owner: owner.into(),
            device_ids,
            envs: reply.envs,
            mounts: mounts.collect(),
            devices: devices.collect(),
            annotations: reply.annotations,
            cdi_devices: cdi_devices.collect(),
            reuses: Vec::new(),
            pre_start_required: false,
        }
    }

    pub(super) fn key(&self) -> AllocationKey {
        AllocationKey {
            owner: self.owner.clone(),
            resource: self.resource.clone(),
        }
    }

    /// Whether the two allocations are allowed to contain the same device, because one reuses the
    /// devices of the other.
    pub(super) fn may_share_with(&self, other: &Self) -> bool {
        self.owner != other.owner
            && (self.reuses.contains(&other.owner) || other.reuses.contains(&self.owner))
    }

    /// The resource's name.
    pub fn resource(&self) -> &str {
        &self.resource
    }

    /// The owner that the devices are allocated to.
    pub fn owner(&self) -> &str {
        &self.owner
    }

    /// The devices' IDs.
    pub fn device_ids(&self) -> &[String] {
        &self.device_ids
    }

    /// Environment variables for the container.
    pub fn envs(&self) -> &BTreeMap<String, String> {
        &self.envs
    }

    /// Paths to mount into the container.
    pub fn mounts(&self) -> &[Mount] {
        &self.mounts
    }

    /// Device nodes to expose in the container.
    pub fn devices(&self) -> &[DeviceNode] {
        &self.devices
    }

    /// Annotations for the container runtime.
    pub fn annotations(&self) -> &BTreeMap<String, String> {
        &self.annotations
    }

    /// Fully qualified names of CDI devices.
    pub fn cdi_devices(&self) -> &[String] {
        &self.cdi_devices
    }
}

/// A path to mount into a container. See [`Allocation`] for an example.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Mount {
    pub(super) container_path: String,
    pub(super) host_path: String,
    pub(super) read_only: bool,
}

impl Mount {
    /// The mount point in the container.
    pub fn container_path(&self) -> &str {
        &self.container_path
    }

    /// The source path on the host.
    pub fn host_path(&self) -> &str {
        &self.host_path
    }

    /// Whether the mount is read-only.
    pub fn is_read_only(&self) -> bool {
        self.read_only
    }
}

/// A device node to expose in a container. See [`Allocation`] for an example.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DeviceNode {
    pub(super) container_path: String,
    pub(super) host_path: String,
    pub(super) permissions: String,
}

impl DeviceNode {
    /// The device's path in the container.
    pub fn container_path(&self) -> &str {
        &self.container_path
    }

    /// The device's path on the host.
    pub fn host_path(&self) -> &str {
        &self.host_path
    }

    /// The device's cgroup permissions, as a combination of the letters `r`, `w` and `m`.
    pub fn permissions(&self) -> &str {
        &self.permissions
    }
}
