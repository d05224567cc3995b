//! The JSON format of the allocation file. Any change to these types needs a new format version.
//!
//! The types repeat the fields of [`Allocation`], so that `Allocation` can gain fields without
//! changing the file format.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::allocation::{Allocation, DeviceNode, Mount};

/// The version that is written. Version 1 lacks `reuses`, and versions 1 and 2 lack
/// `preStartRequired`. They are read as if those fields were empty and false.
pub(super) const VERSION: u64 = 3;

/// The whole file. An unknown key is an error, because rewriting the file would lose it.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct FileRecord {
    #[serde(rename = "version")]
    _version: u64,
    pub(super) resources: BTreeSet<String>,
    pub(super) allocations: Vec<AllocationRecord>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct AllocationRecord {
    resource: String,
    owner: String,
    device_ids: Vec<String>,
    envs: BTreeMap<String, String>,
    mounts: Vec<MountRecord>,
    devices: Vec<DeviceNodeRecord>,
    annotations: BTreeMap<String, String>,
    cdi_devices: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    reuses: Vec<String>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pre_start_required: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct MountRecord {
    container_path: String,
    host_path: String,
    read_only: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct DeviceNodeRecord {
    container_path: String,
    host_path: String,
    permissions: String,
}

impl From<Allocation> for AllocationRecord {
    fn from(allocation: Allocation) -> Self {
        let mounts = allocation.mounts.into_iter().map(|mount| MountRecord {
            container_path: mount.container_path,
            host_path: mount.host_path,
            read_only: mount.read_only,
        });
        let devices = allocation
            .devices
            .into_iter()
            .map(|device| DeviceNodeRecord {
                container_path: device.container_path,
                host_path: device.host_path,
                permissions: device.permissions,
            });
        Self {
            resource: allocation.resource,
            owner: allocation.owner,
            device_ids: allocation.device_ids,
            envs: allocation.envs,
            mounts: mounts.collect(),
            devices: devices.collect(),
            annotations: allocation.annotations,
            cdi_devices: allocation.cdi_devices,
            reuses: allocation.reuses,
            pre_start_required: allocation.pre_start_required,
        }
    }
}

impl AllocationRecord {
    pub(super) fn into_allocation(self) -> Allocation {
        let mounts = self.mounts.into_iter().map(|mount| Mount {
            container_path: mount.container_path,
            host_path: mount.host_path,
            read_only: mount.read_only,
        });
        let devices = self.devices.into_iter().map(|device| DeviceNode {
            container_path: device.container_path,
            host_path: device.host_path,
            permissions: device.permissions,
        });
        Allocation {
            resource: self.resource,
            owner: self.owner,
            device_ids: self.device_ids,
            envs: self.envs,
            mounts: mounts.collect(),
            devices: devices.collect(),
            annotations: self.annotations,
            cdi_devices: self.cdi_devices,
            reuses: self.reuses,
            pre_start_required: self.pre_start_required,
        }
    }
}
