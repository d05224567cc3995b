//! Allocates and releases a pod's devices from device plugins.
//!
//! The allocations are stored in the device manager's own state file, not in the pod's record.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use nodeplug::device::{self, Allocation, ExistingAllocation, Request};
use nodeplug_wire::names::check_resource_name;
use tokio::time::timeout;

use super::error::Error;
use super::pod::Pod;
use super::shared::Shared;
use crate::objects::Container;

/// The device manager identifies the holder of an allocation by an owner name. For a container,
/// that name is this prefix followed by `POD_UID/CONTAINER`.
const OWNER_PREFIX: &str = "pod:";
/// How long to wait for the first device list of a plugin that has just registered.
const FIRST_LIST_DEADLINE: Duration = Duration::from_secs(5);

/// The devices of a pod's containers. See [`Pods`](super::Pods) for an example.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Allocations {
    by_container: BTreeMap<String, Vec<Allocation>>,
    agent_resources: BTreeSet<String>,
}

impl Allocations {
    /// Returns a container's allocations, one for each resource.
    pub fn of(&self, container: &str) -> &[Allocation] {
        self.by_container.get(container).map_or(&[], Vec::as_slice)
    }

    /// Returns the [`agent_resources`](crate::NodeBuilder::agent_resources) that the pod requests.
    /// No device plugin offers them, so the agent has to account for them itself.
    pub fn others(&self) -> impl Iterator<Item = &str> {
        self.agent_resources.iter().map(String::as_str)
    }
}

pub(super) struct ContainerRequest {
    container: String,
    owner: String,
    request: Request,
}

pub(super) fn owner_name(uid: &str, container: &str) -> String {
    format!("{OWNER_PREFIX}{uid}/{container}")
}

fn parse_pod_uid(owner: &str) -> Option<&str> {
    let (uid, _) = owner.strip_prefix(OWNER_PREFIX)?.split_once('/')?;
    Some(uid)
}

/// Returns the device requests of the pod's containers, in the order in which the containers start.
pub(super) fn build_requests(
    pod: &Pod,
    mut adjust: impl FnMut(&str, Request) -> Request,
) -> Result<Vec<ContainerRequest>, Error> {
    let mut requests = Vec::new();
    let mut init_container_owners = Vec::new();
    for container in pod.spec().all_containers() {
        let name = container.name.as_str();
        let owner = owner_name(pod.uid(), name);
        for (resource, count) in device_counts(container).map_err(|error| error.context(name))? {
            // `prepare_claims` provides these.
            if pod
                .request_mappings(name)
                .any(|mapping| mapping.resource_name == resource)
            {
                continue;
            }
            let mut request = Request::new(resource, &owner, count).defer_pre_start();
            for init_container_owner in &init_container_owners {
                request = request.reuse(init_container_owner);
            }
            requests.push(ContainerRequest {
                container: name.to_owned(),
                owner: owner.clone(),
                request: adjust(name, request),
            });
        }

        // An init container's devices can be reused after it exits. That does not apply to a
        // sidecar, which is an init container that keeps running.
        if pod.spec().is_regular_init_container(container) {
            init_container_owners.push(owner);
        }
    }
    Ok(requests)
}

/// Returns the quantity of each extended resource in a container's limits.
fn device_counts(container: &Container) -> Result<BTreeMap<&str, usize>, Error> {
    let mut counts = BTreeMap::new();
    for (resource, limit) in &container.resources.limits {
        if check_resource_name(resource).is_err() {
            continue;
        }
        match limit.count().and_then(|count| usize::try_from(count).ok()) {
            Some(0) => {}
            Some(count) => drop(counts.insert(resource.as_str(), count)),
            None => {
                let reason = format!("the limit of {resource} is {limit}, not an integer");
                return Err(Error::invalid(reason));
            }
        }
    }
    Ok(counts)
}

pub(super) async fn allocate(
    shared: &Shared,
    requests: Vec<ContainerRequest>,
) -> Result<Allocations, Error> {
    let manager = &shared.parts.devices;
    let mut new_owners = BTreeSet::from_iter(requests.iter().map(|request| request.owner.clone()));
    for allocation in manager.allocations() {
        new_owners.remove(allocation.owner());
    }

    let result = allocate_each(shared, requests).await;
    if result.is_err() {
        // Release the devices of the containers that had none before this call. Otherwise two pods
        // could each hold some of the devices that the other needs, and neither could start.
        for owner in new_owners {
            // If this fails, the devices are freed later, when the pod is released.
            let _ = manager.release(&owner).await;
        }
    }
    result
}

async fn allocate_each(
    shared: &Shared,
    requests: Vec<ContainerRequest>,
) -> Result<Allocations, Error> {
    let mut allocations = Allocations::default();
    for ContainerRequest {
        container, request, ..
    } in requests
    {
        let resource = request.resource().to_owned();
        match allocate_one(shared, request).await {
            Ok(Some(allocation)) => {
                let container_entry = allocations.by_container.entry(container);
                container_entry.or_default().push(allocation);
            }
            Ok(None) => drop(allocations.agent_resources.insert(resource)),
            Err(error) => return Err(error.context(format!("container {container}"))),
        }
    }
    Ok(allocations)
}

/// Allocates the devices for one request. Returns `None` if the resource is one of the
/// `agent_resources`, which the node agent manages itself.
async fn allocate_one(shared: &Shared, request: Request) -> Result<Option<Allocation>, Error> {
    let manager = &shared.parts.devices;
    shared
        .wait_for_discovery(device::PLUGIN_TYPE, request.resource())
        .await?;

    let mut result = manager.allocate_with(request.clone()).await;
    if let Err(device::Error::Awaited(resource)) = &result {
        // If the device list does not arrive in time, the second attempt returns the error.
        let _ = timeout(FIRST_LIST_DEADLINE, manager.wait_for(resource)).await;
        result = manager.allocate_with(request).await;
    }
    match result {
        Ok(allocation) => Ok(Some(allocation)),
        Err(device::Error::UnknownResource(name)) => {
            if shared.settings.agent_resources.contains(&name) {
                return Ok(None);
            }
            Err(Error::plugin_absent(format!(
                "no device plugin offers {name} on this node; start its plugin, correct the name, \
                 or declare it with NodeBuilder::agent_resources"
            )))
        }
        Err(error) => Err(Error::from_device(error)),
    }
}

/// Records the allocations that the pod's containers already have.
pub(super) async fn adopt(
    shared: &Shared,
    pod: &Pod,
    existing: Vec<(String, ExistingAllocation)>,
) -> Result<(), Error> {
    for (container, allocation) in &existing {
        let (resource, count) = (allocation.resource(), allocation.device_ids().len());
        let limit = device_counts(pod.container(container)?)?
            .remove(resource)
            .unwrap_or(0);
        if limit != count {
            return Err(Error::invalid(format!(
                "the container {container} has a limit of {limit} for {resource}, but its allocation lists {count} devices"
            )));
        }
    }

    // An init container's allocation has to exist before a later container can share its devices.
    let mut init_container_owners = Vec::new();
    for container in pod.spec().all_containers() {
        let owner = owner_name(pod.uid(), &container.name);
        for (name, allocation) in existing.iter().filter(|(name, _)| *name == container.name) {
            let result = shared
                .parts
                .devices
                .adopt(&owner, allocation.clone(), &init_container_owners)
                .await;
            result
                .map_err(|error| Error::from_device(error).context(format!("container {name}")))?;
        }
        if pod.spec().is_regular_init_container(container) {
            init_container_owners.push(owner);
        }
    }
    Ok(())
}

pub(super) async fn pre_start(shared: &Shared, pod: &Pod, container: &str) -> Result<(), Error> {
    let owner = owner_name(pod.uid(), container);
    let result = shared.parts.devices.pre_start(&owner).await;
    result.map_err(|error| Error::from_device(error).context(format!("container {container}")))
}

pub(super) async fn release(shared: &Shared, uid: &str) -> Result<(), Error> {
    let manager = &shared.parts.devices;
    for allocation in manager.allocations() {
        if parse_pod_uid(allocation.owner()) == Some(uid) {
            let released = manager.release(allocation.owner()).await;
            released.map_err(Error::from_device)?;
        }
    }
    Ok(())
}

pub(super) fn pod_uids(shared: &Shared) -> BTreeSet<String> {
    let allocations = shared.parts.devices.allocations();
    let uids = allocations
        .iter()
        .filter_map(|allocation| parse_pod_uid(allocation.owner()));
    uids.map(String::from).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn parse_limit(limit: &Value) -> Option<usize> {
        let container = json!({"resources": {"limits": {"example.com/gpu": limit}}});
        let container = serde_json::from_value(container).unwrap();
        device_counts(&container).ok()?.into_values().next()
    }

    #[test]
    fn counts_are_parsed_from_each_kubernetes_quantity_format() {
        let counts = [
            json!("2"),
            json!(2),
            json!("1k"),
            json!("2Ki"),
            json!("1e3"),
            json!("500m"),
        ];
        assert_eq!(
            counts.map(|count| parse_limit(&count)),
            [Some(2), Some(2), Some(1000), Some(2048), Some(1000), None]
        );
    }
}
