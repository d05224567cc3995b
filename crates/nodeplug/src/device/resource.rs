use std::collections::{HashMap, HashSet};
use std::fmt;
use std::sync::Arc;

use nodeplug_wire::proto::device::{HEALTHY, ListAndWatchResponse};

/// Whether a resource's plugin is there.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Availability {
    /// Its plugin reports its devices.
    Ready,
    /// Its plugin has not reported yet, as after a restart of the host. Nothing is known of its health.
    Awaited,
    /// Its plugin is removed or unreachable, or has been awaited for 5 minutes.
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

/// One device, as its plugin last reported it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Device {
    id: String,
    healthy: bool,
    numa_nodes: Vec<i64>,
}

impl Device {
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

#[derive(Debug, Default)]
pub(super) struct DeviceList {
    devices: Vec<Device>,
    healthy: usize,
}

impl From<ListAndWatchResponse> for DeviceList {
    /// Of several entries with one ID, the last counts.
    fn from(list: ListAndWatchResponse) -> Self {
        let mut seen = HashSet::with_capacity(list.devices.len());
        let mut is_last: Vec<_> = list
            .devices
            .iter()
            .rev()
            .map(|device| seen.insert(device.id.as_str()))
            .collect();
        let devices = list
            .devices
            .into_iter()
            .filter(|_| is_last.pop() == Some(true))
            .map(|device| Device {
                id: device.id,
                healthy: device.health == HEALTHY,
                numa_nodes: device
                    .topology
                    .unwrap_or_default()
                    .nodes
                    .into_iter()
                    .map(|node| node.id)
                    .collect(),
            });
        let devices: Vec<_> = devices.collect();
        Self {
            healthy: devices.iter().filter(|device| device.healthy).count(),
            devices,
        }
    }
}

/// One resource at one moment. Clones are cheap.
#[derive(Debug, Clone)]
pub struct Resource {
    pub(super) name: String,
    pub(super) availability: Availability,
    pub(super) list: Arc<DeviceList>,
    pub(super) owners: Arc<HashMap<String, Arc<str>>>,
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

    /// Its devices, in the plugin's order. They stay listed for 5 minutes after the resource goes offline.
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
            self.list.healthy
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
    pub fn owner(&self, device_id: &str) -> Option<&str> {
        self.owners.get(device_id).map(|owner| &**owner)
    }
}
