//! Chooses the devices for a request, and reserves them so that no other request takes them while
//! `Allocate` runs.

use std::collections::HashSet;

use tokio::time::Instant;

use super::endpoint::Endpoint;
use super::error::Error;
use super::inventory::SharedInventory;
use super::request::Request;
use super::resource::{Device, Resource};

/// Devices that have an owner in the inventory, but are not part of an allocation yet.
#[derive(Debug)]
pub(super) struct Reservation {
    /// The plugin instance that listed the devices.
    pub(super) endpoint: Endpoint,
    pub(super) device_ids: Vec<String>,
    /// The other owners that share some of the devices.
    pub(super) shared_with: Vec<String>,
}

/// The healthy devices that a request can use. There are enough of them to satisfy it.
struct Candidates {
    /// The plugin instance that listed the devices.
    endpoint: Endpoint,
    /// The devices that are always chosen.
    required: Vec<String>,
    /// The devices from which the remainder is chosen.
    optional: Vec<String>,
}

/// Chooses devices and reserves them for the owner. Calls for the same resource must not overlap.
pub(super) async fn reserve(
    inventory: &SharedInventory,
    request: &Request,
) -> Result<Reservation, Error> {
    let mut candidates = find_candidates(inventory, request)?;
    let mut preferred = Vec::new();
    if candidates.endpoint.supports_preferred_allocation()
        && candidates.required.len() < request.count
    {
        let mut available = candidates.required.clone();
        available.extend(candidates.optional);
        preferred = candidates
            .endpoint
            .preferred_devices(available, candidates.required, request.count)
            .await?;
        // The devices' health, or the serving instance, may have changed during that call.
        candidates = find_candidates(inventory, request)?;
    }

    let mut chosen = candidates.required;
    let still_needed = request.count - chosen.len();
    chosen.extend(choose_preferred_first(
        &preferred,
        &candidates.optional,
        still_needed,
    ));

    // Another thread may have just merged an allocation file that assigns one of the chosen
    // devices. That device keeps its owner, and `Store::commit` later reports this reservation as
    // superseded.
    let shared_with =
        inventory.edit(|inventory| inventory.reserve_devices(request, &chosen, Instant::now()));
    Ok(Reservation {
        endpoint: candidates.endpoint,
        device_ids: chosen,
        shared_with,
    })
}

/// Finds the candidates in the kubelet's order of priority: devices to reuse, then devices on the
/// preferred NUMA nodes, then any others.
fn find_candidates(inventory: &SharedInventory, request: &Request) -> Result<Candidates, Error> {
    let (resource, endpoint, reusable) = {
        let inventory = inventory.lock();
        let (resource, endpoint) = inventory.ready_resource(&request.resource, Instant::now())?;
        (
            resource,
            endpoint,
            inventory.allocations.reusable_devices(request),
        )
    };

    let mut required = Vec::new();
    if !reusable.is_empty() {
        let devices = resource.devices().iter().filter(|device| {
            reusable.contains(device.id()) && device.is_healthy() && request.allows(device)
        });
        required = collect_ids(devices.take(request.count));
    }
    let still_needed = request.count - required.len();

    // A device list can be very long, so scan all of it only if there is a choice to make.
    let has_choice = endpoint.supports_preferred_allocation() || !request.numa_nodes.is_empty();
    let limit = if has_choice { usize::MAX } else { still_needed };
    let free = resource.free().filter(|device| request.allows(device));
    let (on_preferred_numa, on_other_numa): (Vec<_>, Vec<_>) = free
        .take(limit)
        .partition(|device| request.is_on_preferred_numa_node(device));
    if on_preferred_numa.len() + on_other_numa.len() < still_needed {
        let available_count = required.len() + on_preferred_numa.len() + on_other_numa.len();
        return Err(too_few_devices_error(&resource, request, available_count));
    }

    let optional = if on_preferred_numa.len() > still_needed {
        collect_ids(on_preferred_numa)
    } else {
        required.extend(collect_ids(on_preferred_numa));
        collect_ids(on_other_numa)
    };
    Ok(Candidates {
        endpoint,
        required,
        optional,
    })
}

fn collect_ids<'a>(devices: impl IntoIterator<Item = &'a Device>) -> Vec<String> {
    let devices = devices.into_iter();
    devices.map(|device| device.id().to_owned()).collect()
}

fn too_few_devices_error(resource: &Resource, request: &Request, free: usize) -> Error {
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

/// Chooses `count` of the `free` devices, starting with the `preferred` ones.
///
/// As with the kubelet, a preferred ID that is repeated or not free is skipped. If too few devices
/// are preferred, other free devices make up the count.
fn choose_preferred_first(preferred: &[String], free: &[String], count: usize) -> Vec<String> {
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
