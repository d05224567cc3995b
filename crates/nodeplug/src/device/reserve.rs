//! Choosing the devices for a request, and keeping them from others while the plugin is called.

use std::collections::HashSet;

use tokio::time::Instant;

use super::endpoint::Endpoint;
use super::error::Error;
use super::inventory::SharedInventory;
use super::resource::{Availability, Resource};

/// The size limit of an owner's name, in bytes.
const MAX_OWNER: usize = 1024;

/// A valid request for devices.
#[derive(Debug)]
pub(super) struct Request {
    pub(super) resource: String,
    pub(super) owner: String,
    pub(super) count: usize,
}

impl Request {
    pub(super) fn new(resource: &str, owner: &str, count: usize) -> Result<Self, Error> {
        if owner.is_empty() || owner.len() > MAX_OWNER || owner.contains(char::is_control) {
            return Err(Error::InvalidRequest(
                "an owner's name has 1 to 1024 bytes, and no control character",
            ));
        }
        if count == 0 {
            return Err(Error::InvalidRequest("the count must be at least 1"));
        }
        Ok(Self {
            resource: resource.to_owned(),
            owner: owner.to_owned(),
            count,
        })
    }
}

/// Devices that have an owner in the inventory, but are in no allocation yet.
#[derive(Debug)]
pub(super) struct Reservation {
    /// The instance that listed them.
    pub(super) endpoint: Endpoint,
    pub(super) device_ids: Vec<String>,
}

/// Healthy devices with no owner, enough for a request.
struct Candidates {
    /// The instance that listed them.
    endpoint: Endpoint,
    device_ids: Vec<String>,
}

/// Chooses devices and marks them as the owner's. Calls for one resource must not overlap.
pub(super) async fn reserve(
    inventory: &SharedInventory,
    request: &Request,
) -> Result<Reservation, Error> {
    let mut free = candidates(inventory, request)?;
    let mut preferred = Vec::new();
    if free.endpoint.has_preferences() {
        preferred = free
            .endpoint
            .preferred_devices(free.device_ids, request.count)
            .await?;
        // The devices' health, or the instance that serves, may have changed during that call.
        free = candidates(inventory, request)?;
    }

    let chosen = choose(&preferred, &free.device_ids, request.count);
    // A merge on another thread may have allocated one of them just now. It keeps its owner, and
    // the ledger then finds this reservation overtaken.
    inventory.edit(|inventory| {
        inventory
            .holdings
            .reserve(&request.resource, &chosen, &request.owner);
    });
    Ok(Reservation {
        endpoint: free.endpoint,
        device_ids: chosen,
    })
}

fn candidates(inventory: &SharedInventory, request: &Request) -> Result<Candidates, Error> {
    let name = &request.resource;
    let Some(resource) = inventory.lock().resource(name, Instant::now()) else {
        return Err(Error::UnknownResource(name.clone()));
    };
    match resource.availability() {
        Availability::Ready => {}
        Availability::Awaited => return Err(Error::Awaited(name.clone())),
        Availability::Offline => return Err(Error::Offline(name.clone())),
    }
    let Some(endpoint) = inventory.lock().endpoint(name) else {
        return Err(Error::Offline(name.clone()));
    };

    // A list can be very long, so all of it is copied only for a plugin that wants to choose.
    let limit = if endpoint.has_preferences() {
        usize::MAX
    } else {
        request.count
    };
    let free = resource.free().take(limit);
    let device_ids: Vec<_> = free.map(|device| device.id().to_owned()).collect();
    if device_ids.len() < request.count {
        return Err(too_few(&resource, request.count, device_ids.len()));
    }
    Ok(Candidates {
        endpoint,
        device_ids,
    })
}

fn too_few(resource: &Resource, wanted: usize, free: usize) -> Error {
    let devices = resource.devices().iter();
    let owned = devices
        .filter(|device| resource.owner(device.id()).is_some())
        .count();
    Error::TooFew {
        resource: resource.name().to_owned(),
        wanted,
        free,
        unhealthy: resource.capacity().saturating_sub(owned + free),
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
