//! Snapshots of a resource and its devices.

use std::collections::HashSet;
use std::fmt;
use std::sync::Arc;

use nodeplug_wire::proto::device::{self as wire, HEALTHY, ListAndWatchResponse};

use super::allocation_table::DeviceOwners;

/// Whether a resource's plugin is available. See [`Resource`] for an example.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Availability {
    /// The plugin is reporting its devices.
    Ready,
    /// The plugin has not sent a device list yet, for example after a restart of the host. The
    /// health of its devices is unknown.
    Awaited,
    /// The plugin has been removed or is unreachable. A resource is also offline if it has been
    /// awaited for 5 minutes and one of its devices has an owner.
    Offline,
}

impl fmt::Display for Availability {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Ready => "ready",
            Self::Awaited => "awaited",
            Self::Offline => "offline",
        })
    }
}

/// One device, as its plugin last reported it. See [`Resource`] for an example.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Device {
    id: String,
    is_healthy: bool,
    numa_nodes: Vec<i64>,
}

impl Device {
    fn from_wire(device: wire::Device) -> Self {
        let topology = device.topology.unwrap_or_default();
        Self {
            id: device.id,
            // As with the kubelet, any health other than exactly "Healthy" counts as unhealthy.
            is_healthy: device.health == HEALTHY,
            numa_nodes: topology.nodes.iter().map(|node| node.id).collect(),
        }
    }

    /// The device's ID, exactly as the plugin sent it. It is not escaped, so it is not safe to
    /// print.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// Whether the plugin reports the device as healthy. This is false while the plugin is offline.
    pub fn is_healthy(&self) -> bool {
        self.is_healthy
    }

    /// The NUMA nodes that the device is attached to.
    pub fn numa_nodes(&self) -> &[i64] {
        &self.numa_nodes
    }
}

/// One `ListAndWatch` response, with duplicate IDs removed.
#[derive(Debug, Default)]
pub(super) struct DeviceList {
    devices: Vec<Device>,
    /// Counted once, so that [`Resource::allocatable`] does not have to scan a long list.
    healthy_count: usize,
}

impl DeviceList {
    pub(super) fn without_health(&self) -> Self {
        let unhealthy = |device: &Device| Device {
            is_healthy: false,
            ..device.clone()
        };
        Self {
            devices: self.devices.iter().map(unhealthy).collect(),
            healthy_count: 0,
        }
    }
}

impl From<ListAndWatchResponse> for DeviceList {
    /// If several entries have the same ID, the last one wins.
    fn from(list: ListAndWatchResponse) -> Self {
        let mut seen = HashSet::with_capacity(list.devices.len());
        let mut is_last = vec![false; list.devices.len()];
        for (index, device) in list.devices.iter().enumerate().rev() {
            is_last[index] = seen.insert(device.id.as_str());
        }

        let mut devices = Vec::with_capacity(seen.len());
        for (device, is_last) in list.devices.into_iter().zip(is_last) {
            if is_last {
                devices.push(Device::from_wire(device));
            }
        }
        Self {
            healthy_count: devices.iter().filter(|device| device.is_healthy).count(),
            devices,
        }
    }
}

/// A snapshot of one resource: its devices, their health and their owners. Clones are cheap.
///
/// ```
/// use nodeplug::device::{Availability, Resource};
///
/// fn show(resource: &Resource) {
///     if resource.availability() != Availability::Ready {
///         println!("{} is {}", resource.name(), resource.availability());
///         return;
///     }
///     for device in resource.devices() {
///         let owner = resource.owner(device.id()).unwrap_or("nobody");
///         println!("{:?} belongs to {owner}; healthy: {}", device.id(), device.is_healthy());
///     }
/// }
/// ```
#[derive(Debug, Clone)]
pub struct Resource {
    pub(super) name: String,
    pub(super) availability: Availability,
    pub(super) list: Arc<DeviceList>,
    /// Maps the ID of each allocated or reserved device to its owner.
    pub(super) owners: DeviceOwners,
}

impl Resource {
    /// The resource's name, such as `example.com/gpu`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Whether the resource's plugin is available.
    pub fn availability(&self) -> Availability {
        self.availability
    }

    /// The devices, in the order that the plugin listed them. They stay listed for 5 minutes after
    /// the resource goes offline.
    pub fn devices(&self) -> &[Device] {
        &self.list.devices
    }

    /// Returns the listed device with this ID.
    pub fn device(&self, id: &str) -> Option<&Device> {
        self.devices().iter().find(|device| device.id == id)
    }

    /// The number of listed devices, healthy or not.
    pub fn capacity(&self) -> usize {
        self.devices().len()
    }

    /// The number of healthy devices, allocated or not. This is 0 unless the resource is ready.
    pub fn allocatable(&self) -> usize {
        self.list.healthy_count
    }

    /// The allocatable devices that have no owner.
    pub fn free(&self) -> impl Iterator<Item = &Device> {
        self.devices()
            .iter()
            .filter(|device| device.is_healthy && !self.owners.contains_key(&device.id))
    }

    /// Returns the owner that a device is allocated to or reserved for. A device that becomes
    /// unhealthy keeps its owner. If several owners [share](super::Request::reuse) the device, this
    /// returns one of them.
    pub fn owner(&self, device_id: &str) -> Option<&str> {
        self.owners.get(device_id).map(|owner| &**owner)
    }
}
