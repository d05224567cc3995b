//! The requests and responses of the `device` commands.

use std::time::Duration;

use nodeplug::device::{Allocation, Resource};
use serde::{Deserialize, Serialize};

/// All device resources that a host knows about.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Inventory {
    pub(crate) resources: Vec<ResourceRow>,
    pub(crate) warnings: Vec<String>,
}

/// A [`Resource`] as JSON, with its allocations.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct ResourceRow {
    pub(crate) name: String,
    pub(crate) state: String,
    pub(crate) capacity: usize,
    pub(crate) allocatable: usize,
    pub(crate) free: usize,
    pub(crate) devices: Vec<DeviceRow>,
    pub(crate) allocations: Vec<AllocationRow>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct DeviceRow {
    id: String,
    healthy: bool,
    owner: Option<String>,
    numa_nodes: Vec<i64>,
}

/// The devices of one resource that are allocated to one owner.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct AllocationRow {
    pub(crate) owner: String,
    pub(crate) device_ids: Vec<String>,
}

impl ResourceRow {
    /// Describes a resource, with the entries of `all_allocations` that belong to it.
    pub(crate) fn new(resource: &Resource, all_allocations: &[Allocation]) -> Self {
        // Once a plugin is offline, its last device list no longer shows the devices' health.

        let devices = resource.devices().iter().map(|device| DeviceRow {
            id: device.id().into(),
            healthy: device.is_healthy(),
            owner: resource.owner(device.id()).map(Into::into),
            numa_nodes: device.numa_nodes().into(),
        });

        let mut allocations = Vec::new();
        for allocation in all_allocations {
            if allocation.resource() == resource.name() {
                allocations.push(AllocationRow {
                    owner: allocation.owner().into(),
                    device_ids: allocation.device_ids().into(),
                });
            }
        }

        Self {
            name: resource.name().into(),
            state: resource.availability().to_string(),
            capacity: resource.capacity(),
            allocatable: resource.allocatable(),
            free: resource.free().count(),
            devices: devices.collect(),
            allocations,
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct AllocateRequest {
    pub(crate) resource: String,
    pub(crate) owner: String,
    pub(crate) count: usize,
    /// How long to wait for the resource's plugin, if it is not ready.
    pub(crate) wait: Duration,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Allocated {
    #[serde(flatten)]
    pub(crate) allocation: Allocation,
    /// The name to pass to a container engine's `--device`, if the host writes CDI files.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) cdi_name: Option<String>,
}

/// The allocations that an owner had before its devices were released.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Released {
    pub(crate) released: Vec<Allocation>,
}
