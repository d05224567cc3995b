//! A pod's devices from device plugins. The device manager's own file remembers them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use nodeplug::device::{self, Allocation, Request};
use nodeplug_wire::names::check_resource_name;
use serde_json::Value;
use tokio::time::timeout;

use super::error::Error;
use super::json::text;
use super::pod::Pod;
use super::shared::Shared;

/// A container's owner name is this, the pod's UID, `/` and the container's name.
const OWNER_PREFIX: &str = "pod:";
/// How long a plugin that has just registered may take to list its devices.
const FIRST_LIST_DEADLINE: Duration = Duration::from_secs(5);
/// Kubernetes writes 1000 as `1k`.
const SUFFIXES: [(&str, usize); 5] = [
    ("Ki", 1 << 10),
    ("Mi", 1 << 20),
    ("k", 1_000),
    ("M", 1_000_000),
    ("", 1),
];

/// The devices of a pod's containers. See [`Pods`](super::Pods) for an example.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Allocations {
    by_container: BTreeMap<String, Vec<Allocation>>,
    others: BTreeSet<String>,
}

impl Allocations {
    /// What a container has, with one allocation for each resource.
    pub fn of(&self, container: &str) -> &[Allocation] {
        self.by_container.get(container).map_or(&[], Vec::as_slice)
    }

    /// Those of the [`agent_resources`](crate::NodeBuilder::agent_resources) that the pod asks for.
    /// No device plugin offers them, so the agent has to count them.
    pub fn others(&self) -> impl Iterator<Item = &str> {
        self.others.iter().map(String::as_str)
    }
}

pub(super) struct ContainerRequest {
    container: String,
    owner: String,
    request: Request,
}

fn owner_of(uid: &str, container: &str) -> String {
    format!("{OWNER_PREFIX}{uid}/{container}")
}

fn uid_of(owner: &str) -> Option<&str> {
    let (uid, _) = owner.strip_prefix(OWNER_PREFIX)?.split_once('/')?;
    Some(uid)
}

/// In the order in which the containers start.
pub(super) fn requests_of(
    pod: &Pod,
    mut adjust: impl FnMut(&str, Request) -> Request,
) -> Result<Vec<ContainerRequest>, Error> {
    let mut requests = Vec::new();
    let mut ended_owners = Vec::new();
    for (index, container) in pod.containers().enumerate() {
        let name = text(&container["name"]);
        let owner = owner_of(pod.uid(), name);
        for (resource, count) in counts_of(container).map_err(|error| error.about(name))? {
            let mut request = Request::new(resource, &owner, count).defer_pre_start();
            for ended in &ended_owners {
                request = request.reuse(ended);
            }
            requests.push(ContainerRequest {
                container: name.to_owned(),
                owner: owner.clone(),
                request: adjust(name, request),
            });
        }

        // A sidecar is an init container that keeps running.
        if index < pod.init_containers().len() && container["restartPolicy"] != "Always" {
            ended_owners.push(owner);
        }
    }
    Ok(requests)
}

/// How many of each extended resource a container's limits ask for.
fn counts_of(container: &Value) -> Result<BTreeMap<&str, usize>, Error> {
    let limits = container["resources"]["limits"].as_object();
    let mut counts = BTreeMap::new();
    for (resource, limit) in limits.into_iter().flatten() {
        if check_resource_name(resource).is_err() {
            continue;
        }
        match count_of(limit) {
            Some(0) => {}
            Some(count) => drop(counts.insert(resource.as_str(), count)),
            None => {
                let reason = format!("its limit of {resource} is {limit}, and no whole number");
                return Err(Error::permanent(reason));
            }
        }
    }
    Ok(counts)
}

fn count_of(quantity: &Value) -> Option<usize> {
    let Some(quantity) = quantity.as_str() else {
        return quantity.as_u64()?.try_into().ok();
    };
    for (suffix, factor) in SUFFIXES {
        if let Some(digits) = quantity.strip_suffix(suffix) {
            return digits.parse::<usize>().ok()?.checked_mul(factor);
        }
    }
    None
}

pub(super) async fn allocate(
    shared: &Shared,
    requests: Vec<ContainerRequest>,
) -> Result<Allocations, Error> {
    let manager = &shared.parts.devices;
    let mut new_owners = BTreeSet::from_iter(requests.iter().map(|one| one.owner.clone()));
    for allocation in manager.allocations() {
        new_owners.remove(allocation.owner());
    }

    let result = allocate_each(shared, requests).await;
    if result.is_err() {
        // Pods that each held a part of what they need would wait for each other for ever.
        for owner in new_owners {
            // What cannot be given back goes with the pod.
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
                let of_container = allocations.by_container.entry(container);
                of_container.or_default().push(allocation);
            }
            Ok(None) => drop(allocations.others.insert(resource)),
            Err(error) => return Err(error.about(format!("container {container}"))),
        }
    }
    Ok(allocations)
}

/// `None` if the resource is the agent's own.
async fn allocate_one(shared: &Shared, request: Request) -> Result<Option<Allocation>, Error> {
    let manager = &shared.parts.devices;
    shared
        .look_for(device::PLUGIN_TYPE, request.resource())
        .await?;

    let mut result = manager.allocate_with(request.clone()).await;
    if let Err(device::Error::Awaited(resource)) = &result {
        // If the list does not come, the second try says so.
        let _ = timeout(FIRST_LIST_DEADLINE, manager.wait_for(resource)).await;
        result = manager.allocate_with(request).await;
    }
    match result {
        Ok(allocation) => Ok(Some(allocation)),
        Err(device::Error::UnknownResource(name)) => {
            if shared.settings.agent_resources.contains(&name) {
                return Ok(None);
            }
            Err(Error::retryable(format!(
                "no device plugin offers {name} on this node; start its plugin, correct the name, \
                 or declare it with NodeBuilder::agent_resources"
            )))
        }
        Err(error) => Err(Error::of_device(error)),
    }
}

pub(super) async fn pre_start(shared: &Shared, pod: &Pod, container: &str) -> Result<(), Error> {
    let owner = owner_of(pod.uid(), container);
    let result = shared.parts.devices.pre_start(&owner).await;
    result.map_err(|error| Error::of_device(error).about(format!("container {container}")))
}

pub(super) async fn release(shared: &Shared, uid: &str) -> Result<(), Error> {
    let manager = &shared.parts.devices;
    for allocation in manager.allocations() {
        if uid_of(allocation.owner()) == Some(uid) {
            let released = manager.release(allocation.owner()).await;
            released.map_err(Error::of_device)?;
        }
    }
    Ok(())
}

pub(super) fn uids(shared: &Shared) -> BTreeSet<String> {
    let allocations = shared.parts.devices.allocations();
    let uids = allocations.iter().filter_map(|one| uid_of(one.owner()));
    uids.map(String::from).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_count_is_read_in_each_form_that_kubernetes_gives_it() {
        let counts = [
            json!("2"),
            json!(2),
            json!("1k"),
            json!("2Ki"),
            json!("500m"),
        ];
        assert_eq!(
            counts.map(|count| count_of(&count)),
            [Some(2), Some(2), Some(1000), Some(2048), None]
        );
    }
}
