//! Choosing the devices for a request, and keeping them from others while the plugin is called.

use std::collections::{BTreeSet, HashSet};

use tokio::time::Instant;

use super::endpoint::Endpoint;
use super::error::Error;
use super::inventory::SharedInventory;
use super::request::Request;
use super::resource::{Device, Resource};

/// Devices that have an owner in the inventory, but are in no allocation yet.
#[derive(Debug)]
pub(super) struct Reservation {
    /// The instance that listed them.
    pub(super) endpoint: Endpoint,
    pub(super) device_ids: Vec<String>,
    /// The other owners that have some of them.
    pub(super) shared_with: Vec<String>,
}

/// Healthy devices, enough for a request.
struct Candidates {
    /// The instance that listed them.
    endpoint: Endpoint,
    /// These are taken in any case.
    certain: Vec<String>,
    /// The rest is chosen among these.
    optional: Vec<String>,
}

/// Chooses devices and marks them as the owner's. Calls for one resource must not overlap.
pub(super) async fn reserve(
    inventory: &SharedInventory,
    request: &Request,
) -> Result<Reservation, Error> {
    let mut found = candidates(inventory, request)?;
    let mut preferred = Vec::new();
    if found.endpoint.has_preferences() && found.certain.len() < request.count {
        let mut available = found.certain.clone();
        available.extend(found.optional);
        preferred = found
            .endpoint
            .preferred_devices(available, found.certain, request.count)
            .await?;
        // The devices' health, or the instance that serves, may have changed during that call.
        found = candidates(inventory, request)?;
    }

    let mut chosen = found.certain;
    let lacking = request.count - chosen.len();
    chosen.extend(choose(&preferred, &found.optional, lacking));

    // A merge on another thread may have allocated one of them just now. It keeps its owner, and
    // the ledger then finds this reservation overtaken.
    let mut shared_with = BTreeSet::new();
    inventory.edit(|inventory| {
        for id in &chosen {
            shared_with.extend(inventory.holdings.reserve(request, id));
        }
    });
    Ok(Reservation {
        endpoint: found.endpoint,
        device_ids: chosen,
        shared_with: shared_with.into_iter().collect(),
    })
}

/// In the kubelet's order: devices to reuse, then those on the preferred NUMA nodes, then any.
fn candidates(inventory: &SharedInventory, request: &Request) -> Result<Candidates, Error> {
    let (resource, endpoint, reusable) = {
        let inventory = inventory.lock();
        let (resource, endpoint) = inventory.ready(&request.resource, Instant::now())?;
        (resource, endpoint, inventory.holdings.reusable(request))
    };

    let mut certain = Vec::new();
    if !reusable.is_empty() {
        let devices = resource.devices().iter().filter(|device| {
            reusable.contains(device.id()) && device.is_healthy() && request.allows(device)
        });
        certain = ids_of(devices.take(request.count));
    }
    let lacking = request.count - certain.len();

    // A list can be very long, so all of it is gone through only if there is a choice to make.
    let has_choice = endpoint.has_preferences() || !request.numa_nodes.is_empty();
    let limit = if has_choice { usize::MAX } else { lacking };
    let free = resource.free().filter(|device| request.allows(device));
    let (near, far): (Vec<_>, Vec<_>) = free.take(limit).partition(|one| request.is_near(one));
    if near.len() + far.len() < lacking {
        let to_be_had = certain.len() + near.len() + far.len();
        return Err(too_few(&resource, request, to_be_had));
    }

    let optional = if near.len() > lacking {
        ids_of(near)
    } else {
        certain.extend(ids_of(near));
        ids_of(far)
    };
    Ok(Candidates {
        endpoint,
        certain,
        optional,
    })
}

fn ids_of<'a>(devices: impl IntoIterator<Item = &'a Device>) -> Vec<String> {
    let devices = devices.into_iter();
    devices.map(|device| device.id().to_owned()).collect()
}

fn too_few(resource: &Resource, request: &Request, free: usize) -> Error {
    let (mut owned, mut unhealthy) = (0, 0);
    for device in resource.devices() {
        if !request.allows(device) {
            continue;
        }
        if resource.owner(device.id()).is_some() {
            owned += 1;
        } else if !device.is_healthy() {
            unhealthy += 1;
        }
    }
    Error::TooFew {
        resource: resource.name().to_owned(),
        wanted: request.count,
        free,
        unhealthy,
        owned,
    }
}

/// Takes `count` of the `free` devices, the `preferred` ones first.
///
/// As with the kubelet, a preferred ID that is repeated or not free is passed over, and a short
/// preference is topped up.
fn choose(preferred: &[String], free: &[String], count: usize) -> Vec<String> {
    let mut remaining: HashSet<&String> = free.iter().collect();
    let mut chosen = Vec::new();
    for id in preferred.iter().chain(free) {
        if chosen.len() == count {
            break;
        }
        if remaining.remove(id) {
            chosen.push(id.clone());
        }
    }
    chosen
}
