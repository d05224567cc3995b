use std::collections::BTreeMap;

use nodeplug_wire::proto::device::ContainerAllocateResponse;
use serde::{Deserialize, Serialize};

/// Devices that one owner has, and what a container needs in order to use them. The plugin's strings are unchecked.
///
/// Its serialised form may gain keys.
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
}

impl Allocation {
    pub(super) fn new(
        resource: &str,
        owner: &str,
        device_ids: Vec<String>,
        reply: ContainerAllocateResponse,
    ) -> Self {
        let mounts = reply.mounts.into_iter().map(|m| Mount {
            container_path: m.container_path,
            host_path: m.host_path,
            read_only: m.read_only,
        });
        let devices = reply.devices.into_iter().map(|d| DeviceNode {
            container_path: d.container_path,
            host_path: d.host_path,
            permissions: d.permissions,
        });
        Self {
            resource: resource.into(),
            owner: owner.into(),
            device_ids,
            envs: reply.envs,
            mounts: mounts.collect(),
            devices: devices.collect(),
            annotations: reply.annotations,
            cdi_devices: reply
                .cdi_devices
                .into_iter()
                .map(|device| device.name)
                .collect(),
        }
    }

    pub(super) fn key(&self) -> (String, String) {
        (self.owner.clone(), self.resource.clone())
    }

    /// The resource's name.
    pub fn resource(&self) -> &str {
        &self.resource
    }

    /// Who has the devices.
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

    /// Device files to give the container.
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

/// A path to mount into a container.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Mount {
    pub(super) container_path: String,
    pub(super) host_path: String,
    pub(super) read_only: bool,
}

impl Mount {
    /// Where it appears in the container.
    pub fn container_path(&self) -> &str {
        &self.container_path
    }

    /// Where it is on the host.
    pub fn host_path(&self) -> &str {
        &self.host_path
    }

    /// Whether to mount it read-only.
    pub fn is_read_only(&self) -> bool {
        self.read_only
    }
}

/// A device file to give a container.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DeviceNode {
    pub(super) container_path: String,
    pub(super) host_path: String,
    pub(super) permissions: String,
}

impl DeviceNode {
    /// Its path in the container.
    pub fn container_path(&self) -> &str {
        &self.container_path
    }

    /// Its path on the host.
    pub fn host_path(&self) -> &str {
        &self.host_path
    }

    /// Its cgroup permissions: letters from `rwm`.
    pub fn permissions(&self) -> &str {
        &self.permissions
    }
}
