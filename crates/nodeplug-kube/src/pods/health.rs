//! The health of a pod's devices, in the shape of a container's `allocatedResourcesStatus`.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::{Stream, StreamExt, stream};
use nodeplug::device::{self, Allocation, Availability};

use super::devices::owner_name;
use super::pod::Pod;
use super::prepared::{self, ClaimUse};
use super::shared::Shared;
use crate::objects::{ResourceHealth, ResourceStatus};

/// The health of the devices of a pod's containers. See
/// [`Pods::watch_device_health`](super::Pods::watch_device_health) for an example.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct DeviceHealth {
    by_container: BTreeMap<String, Vec<ResourceStatus>>,
}

impl DeviceHealth {
    /// Returns a container's `allocatedResourcesStatus`. It serializes to that field's JSON.
    pub fn of(&self, container: &str) -> &[ResourceStatus] {
        self.by_container.get(container).map_or(&[], Vec::as_slice)
    }
}

pub(super) fn current(shared: &Shared, pod: &Pod) -> DeviceHealth {
    let claims = prepared::recorded_claims(shared, pod.uid()).unwrap_or_default();
    let mut by_container = BTreeMap::new();
    for container in pod.spec().all_containers() {
        let allocations = shared
            .parts
            .devices
            .allocations_of(&owner_name(pod.uid(), &container.name));
        let of_plugins = allocations
            .iter()
            .map(|it| allocation_status(&shared.parts.devices, it));
        let of_claims =
            prepared::uses_of(pod, container, &claims).filter_map(|it| claim_status(shared, it));
        by_container.insert(
            container.name.clone(),
            of_plugins.chain(of_claims).collect(),
        );
    }
    DeviceHealth { by_container }
}

/// Yields the current health, and then each change, until the node stops.
pub(super) fn watch(
    shared: Arc<Shared>,
    pod: Pod,
) -> impl Stream<Item = DeviceHealth> + Send + Unpin {
    let stopped = shared.parts.stopped.clone().cancelled_owned();
    let watcher = Watcher {
        devices: shared.parts.devices.watch(),
        dra: shared.parts.dra.health_changes(),
        records: shared.records.subscribe(),
        last: None,
        shared,
        pod,
    };
    let next = async |mut watcher: Watcher| Some((watcher.next().await, watcher));
    stream::unfold(watcher, next).take_until(stopped).boxed()
}

struct Watcher {
    shared: Arc<Shared>,
    pod: Pod,
    devices: device::Watch,
    dra: tokio::sync::watch::Receiver<()>,
    records: tokio::sync::watch::Receiver<()>,
    last: Option<DeviceHealth>,
}

impl Watcher {
    async fn next(&mut self) -> DeviceHealth {
        loop {
            let health = current(&self.shared, &self.pod);
            if self.last.as_ref() != Some(&health) {
                return self.last.insert(health).clone();
            }
            // The senders live as long as `shared`, so these cannot fail.
            tokio::select! {
                () = self.devices.changed() => {}
                _ = self.dra.changed() => {}
                _ = self.records.changed() => {}
            }
        }
    }
}

fn allocation_status(manager: &device::Manager, allocation: &Allocation) -> ResourceStatus {
    let resource = manager
        .resource(allocation.resource())
        .filter(|it| it.availability() == Availability::Ready);
    let health_of = |id: &String| {
        let device = resource.as_ref().and_then(|it| it.device(id));
        resource_health(id.clone(), device.map(device::Device::is_healthy), "")
    };
    ResourceStatus {
        name: allocation.resource().to_owned(),
        resources: allocation.device_ids().iter().map(health_of).collect(),
    }
}

/// Returns `None` for an extended resource's claim, whose status the API server would refuse.
fn claim_status(shared: &Shared, claim_use: ClaimUse<'_>) -> Option<ResourceStatus> {
    let mut name = format!("claim:{}", claim_use.claim.pod_claim_name.as_ref()?);
    if !claim_use.request.is_empty() {
        name = format!("{name}/{}", claim_use.request);
    }
    let mut resources: Vec<ResourceHealth> = Vec::new();
    for device in claim_use.devices() {
        let id = device.cdi_device_ids.first().cloned();
        let id = id.unwrap_or_else(|| format!("{}/{}/{}", device.driver, device.pool, device.name));
        let report = shared
            .parts
            .dra
            .health(&device.driver, &device.pool, &device.name);
        let health = resource_health(
            id,
            report.as_ref().map(|it| it.is_healthy()),
            report.as_ref().map_or("", |it| it.message()),
        );
        // The API server refuses an ID that is listed twice, so report the worse of the two.
        match resources
            .iter_mut()
            .find(|known| known.resource_id == health.resource_id)
        {
            Some(known) if known.health == "Healthy" || health.health == "Unhealthy" => {
                *known = health
            }
            Some(_) => {}
            None => resources.push(health),
        }
    }
    Some(ResourceStatus { name, resources })
}

fn resource_health(resource_id: String, is_healthy: Option<bool>, message: &str) -> ResourceHealth {
    let health = match is_healthy {
        Some(true) => "Healthy",
        Some(false) => "Unhealthy",
        None => "Unknown",
    };
    ResourceHealth {
        resource_id,
        health: health.into(),
        message: (!message.is_empty()).then(|| message.to_owned()),
    }
}
