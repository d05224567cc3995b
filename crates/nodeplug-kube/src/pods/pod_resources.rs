//! Serves the PodResources API, from which GPU exporters and CNI plugins learn a pod's devices.

use std::convert::Infallible;
use std::future::pending;
use std::path::Path;
use std::sync::Arc;

use nodeplug::device::Device;
use nodeplug_util::text::with_causes;
use nodeplug_util::{disk, lock};
use nodeplug_wire::proto::pod_resources::pod_resources_lister_server::{
    PodResourcesLister, PodResourcesListerServer,
};
use nodeplug_wire::proto::pod_resources::{
    AllocatableResourcesRequest, AllocatableResourcesResponse, CdiDevice, ClaimResource,
    ContainerDevices, ContainerResources, DynamicResource, GetPodResourcesRequest,
    GetPodResourcesResponse, ListPodResourcesRequest, ListPodResourcesResponse, NumaNode,
    PodResources, SOCKET, TopologyInfo,
};
use nodeplug_wire::tonic::{self, Request, Response, Status};
use nodeplug_wire::{Listener, is_listening};

use super::devices::owner_name;
use super::pod::Pod;
use super::prepared;
use super::record::PreparedClaim;
use super::shared::Shared;
use crate::objects::Container;

/// Serves the socket. If that is not possible, the node keeps running, and has a warning.
pub(super) async fn serve(shared: &Arc<Shared>) -> Infallible {
    if !shared.settings.serves_pod_resources {
        return pending().await;
    }
    let socket = shared.settings.root.join(SOCKET);
    let path = socket.clone();
    let runtime = tokio::runtime::Handle::current();
    let binding = disk::spawn(move || {
        let _context = runtime.enter();
        bind(&path)
    });
    match binding.await.unwrap_or_else(|error| Err(error.to_string())) {
        Ok(listener) => {
            listener
                .serve(PodResourcesListerServer::new(Service(shared.clone())))
                .await
        }
        Err(reason) => {
            let warning = format!(
                "cannot serve the PodResources API on {}: {reason}; fix that, and restart",
                socket.display()
            );
            tracing::warn!("{warning}");
            let _ = shared.pod_resources_warning.set(warning);
            pending().await
        }
    }
}

#[expect(clippy::disallowed_methods, reason = "this runs on a blocking thread")]
fn bind(socket: &Path) -> Result<Listener, String> {
    if is_listening(socket) {
        return Err("another program is serving it".into());
    }
    disk::create_dir_all(socket.parent().unwrap_or(socket)).map_err(|error| error.to_string())?;
    Listener::bind_blocking(socket).map_err(|error| with_causes(&error))
}

struct Service(Arc<Shared>);

#[tonic::async_trait]
impl PodResourcesLister for Service {
    async fn list(
        &self,
        _: Request<ListPodResourcesRequest>,
    ) -> Result<Response<ListPodResourcesResponse>, Status> {
        let pods = Vec::from_iter(lock(&self.0.admitted_pods).values().cloned());
        let pod_resources = pods.iter().map(|pod| self.describe(pod)).collect();
        Ok(Response::new(ListPodResourcesResponse { pod_resources }))
    }

    async fn get(
        &self,
        request: Request<GetPodResourcesRequest>,
    ) -> Result<Response<GetPodResourcesResponse>, Status> {
        let GetPodResourcesRequest {
            pod_name,
            pod_namespace,
        } = request.into_inner();
        let pod = lock(&self.0.admitted_pods)
            .get(&(pod_namespace.clone(), pod_name.clone()))
            .cloned();
        // Clients may depend on the kubelet's status code and message.
        let pod = pod.ok_or_else(|| {
            Status::unknown(format!(
                "pod {pod_name} in namespace {pod_namespace} not found"
            ))
        })?;
        Ok(Response::new(GetPodResourcesResponse {
            pod_resources: Some(self.describe(&pod)),
        }))
    }

    async fn get_allocatable_resources(
        &self,
        _: Request<AllocatableResourcesRequest>,
    ) -> Result<Response<AllocatableResourcesResponse>, Status> {
        let mut devices = Vec::new();
        for resource in self.0.parts.devices.resources() {
            for device in resource
                .devices()
                .iter()
                .filter(|device| device.is_healthy())
            {
                devices.extend(device_entries(
                    resource.name(),
                    device.id(),
                    device.numa_nodes(),
                ));
            }
        }
        Ok(Response::new(AllocatableResourcesResponse { devices }))
    }
}

impl Service {
    fn describe(&self, pod: &Pod) -> PodResources {
        let claims = prepared::recorded_claims(&self.0, pod.uid()).unwrap_or_default();
        let containers = pod
            .spec()
            .all_containers()
            .filter(|it| !pod.spec().is_regular_init_container(it));
        let describe = |container: &Container| ContainerResources {
            name: container.name.clone(),
            devices: self.plugin_devices(pod, container),
            dynamic_resources: dynamic_resources(pod, container, &claims),
        };
        PodResources {
            name: pod.name().to_owned(),
            namespace: pod.namespace().to_owned(),
            containers: containers.map(describe).collect(),
        }
    }

    fn plugin_devices(&self, pod: &Pod, container: &Container) -> Vec<ContainerDevices> {
        let (manager, mut devices) = (&self.0.parts.devices, Vec::new());
        for allocation in manager.allocations_of(&owner_name(pod.uid(), &container.name)) {
            let resource = manager.resource(allocation.resource());
            for id in allocation.device_ids() {
                let device = resource.as_ref().and_then(|resource| resource.device(id));
                devices.extend(device_entries(
                    allocation.resource(),
                    id,
                    device.map_or(&[], Device::numa_nodes),
                ));
            }
        }
        devices
    }
}

/// As with the kubelet, a device has one entry for each of its NUMA nodes.
fn device_entries(resource: &str, id: &str, numa_nodes: &[i64]) -> Vec<ContainerDevices> {
    let entry = |topology: Option<TopologyInfo>| ContainerDevices {
        resource_name: resource.to_owned(),
        device_ids: vec![id.to_owned()],
        topology,
    };
    if numa_nodes.is_empty() {
        return vec![entry(None)];
    }
    numa_nodes
        .iter()
        .map(|&id| {
            entry(Some(TopologyInfo {
                nodes: vec![NumaNode { id }],
            }))
        })
        .collect()
}

/// Lists each claim of the container once, with the devices that the container gets from it.
fn dynamic_resources(
    pod: &Pod,
    container: &Container,
    claims: &[PreparedClaim],
) -> Vec<DynamicResource> {
    let mut resources = Vec::new();
    for claim in claims {
        let uses = Vec::from_iter(prepared::uses_of(
            pod,
            container,
            std::slice::from_ref(claim),
        ));
        if uses.is_empty() {
            continue;
        }
        let devices = claim.devices.iter().filter(|device| {
            uses.iter()
                .any(|it| it.devices().any(|used| used == *device))
        });
        let claim_resources = devices.map(|device| ClaimResource {
            cdi_devices: device
                .cdi_device_ids
                .iter()
                .map(|name| CdiDevice { name: name.clone() })
                .collect(),
            driver_name: device.driver.clone(),
            pool_name: device.pool.clone(),
            device_name: device.name.clone(),
            share_id: device.share_id.clone(),
        });
        resources.push(DynamicResource {
            claim_name: claim.name.clone(),
            claim_namespace: pod.namespace().to_owned(),
            claim_resources: claim_resources.collect(),
        });
    }
    resources
}
