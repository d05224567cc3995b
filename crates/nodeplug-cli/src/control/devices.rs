//! The requests and answers of the `device` commands.

use std::time::Duration;

use nodeplug::device::{Allocation, Availability, Resource};
use serde::{Deserialize, Serialize};

/// Every resource that a host knows of.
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

/// The devices of one resource that one owner has.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct AllocationRow {
    pub(crate) owner: String,
    pub(crate) device_ids: Vec<String>,
}

impl ResourceRow {
    /// Describes a resource, with those of `all_allocations` that are its own.
    pub(crate) fn new(resource: &Resource, all_allocations: &[Allocation]) -> Self {
        // The last list of a plugin that is gone says nothing about its devices' health.
        let is_ready = resource.availability() == Availability::Ready;
        let devices = resource.devices().iter().map(|device| DeviceRow {
            id: device.id().into(),
            healthy: is_ready && device.is_healthy(),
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
    /// How long to wait for the resource's plugin, if it is not there.
    pub(crate) wait: Duration,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Allocated {
    #[serde(flatten)]
    pub(crate) allocation: Allocation,
    /// What an engine's `--device` takes, if the host keeps CDI devices.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) cdi_name: Option<String>,
}

/// What an owner had before it was released.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Released {
    pub(crate) released: Vec<Allocation>,
}
