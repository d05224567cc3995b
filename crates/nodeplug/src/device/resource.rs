//! A resource and its devices at one moment.

use std::collections::HashSet;
use std::fmt;
use std::sync::Arc;

use nodeplug_wire::proto::device::{self as wire, HEALTHY, ListAndWatchResponse};

use super::holdings::Owners;

/// Whether a resource's plugin is there. See [`Resource`] for an example.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Availability {
    /// Its plugin reports its devices.
    Ready,
    /// Its plugin has not reported yet, as after a restart of the host. Nothing is known of its
    /// health.
    Awaited,
    /// Its plugin is removed or unreachable, or has been awaited for 5 minutes while a device
    /// has an owner.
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
    healthy: bool,
    numa_nodes: Vec<i64>,
}

impl Device {
    fn from_wire(device: wire::Device) -> Self {
        let topology = device.topology.unwrap_or_default();
        Self {
            id: device.id,
            // As with the kubelet, only this exact string is healthy.
            healthy: device.health == HEALTHY,
            numa_nodes: topology.nodes.iter().map(|node| node.id).collect(),
        }
    }

    /// Its ID, exactly as the plugin gave it and so not safe to print.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// Whether the plugin calls it healthy.
    pub fn is_healthy(&self) -> bool {
        self.healthy
    }

    /// The NUMA nodes that it is close to.
    pub fn numa_nodes(&self) -> &[i64] {
        &self.numa_nodes
    }
}

/// One message of `ListAndWatch`, with each ID once.
#[derive(Debug, Default)]
pub(super) struct DeviceList {
    devices: Vec<Device>,
    /// Counted once, so that [`Resource::allocatable`] need not go through a long list.
    healthy_count: usize,
}

impl From<ListAndWatchResponse> for DeviceList {
    /// Of several entries with one ID, the last counts.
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
            healthy_count: devices.iter().filter(|device| device.healthy).count(),
            devices,
        }
    }
}

/// One resource at one moment: its devices, their health and their owners. Clones are cheap.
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
///         println!("{:?} is with {owner}; healthy: {}", device.id(), device.is_healthy());
///     }
/// }
/// ```
#[derive(Debug, Clone)]
pub struct Resource {
    pub(super) name: String,
    pub(super) availability: Availability,
    pub(super) list: Arc<DeviceList>,
    /// The owner of each device that has one, by the device's ID.
    pub(super) owners: Owners,
}

impl Resource {
    /// Its name, such as `example.com/gpu`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Whether its plugin is there.
    pub fn availability(&self) -> Availability {
        self.availability
    }

    /// Its devices, in the plugin's order. They stay listed for 5 minutes after the resource goes
    /// offline.
    pub fn devices(&self) -> &[Device] {
        &self.list.devices
    }

    /// How many devices are listed, healthy or not.
    pub fn capacity(&self) -> usize {
        self.devices().len()
    }

    /// How many are healthy, allocated or not. This is 0 unless the resource is ready.
    pub fn allocatable(&self) -> usize {
        if self.availability == Availability::Ready {
            self.list.healthy_count
        } else {
            0
        }
    }

    /// The allocatable devices that have no owner.
    pub fn free(&self) -> impl Iterator<Item = &Device> {
        let devices = if self.availability == Availability::Ready {
            self.devices()
        } else {
            &[]
        };
        devices
            .iter()
            .filter(|device| device.healthy && !self.owners.contains_key(&device.id))
    }

    /// Who has a device, or is being given it. A device that turns unhealthy stays with its owner.
    /// Of several that [share](super::Request::reuse) it, this gives one.
    pub fn owner(&self, device_id: &str) -> Option<&str> {
        self.owners.get(device_id).map(|owner| &**owner)
    }
}
