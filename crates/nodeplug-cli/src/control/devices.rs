//! The requests and answers of `device` and `dra`. Keys may be added, never removed.

use std::time::Duration;

use axum::Json;
use axum::extract::State;
use http::StatusCode;
use nodeplug::device::{Allocation, Availability, Resource};
use nodeplug::dra;
use nodeplug_wire::text::with_causes;
use serde::{Deserialize, Serialize};

use crate::daemon::agent::Agent;

type Answer<T> = Result<Json<T>, (StatusCode, String)>;

fn answer<T>(result: Result<T, impl std::error::Error + 'static>) -> Answer<T> {
    result
        .map(Json)
        .map_err(|error| (StatusCode::CONFLICT, with_causes(&error)))
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Inventory {
    pub(crate) resources: Vec<ResourceRow>,
    pub(crate) warnings: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct ResourceRow {
    pub(crate) name: String,
    pub(crate) state: String,
    pub(crate) capacity: usize,
    pub(crate) allocatable: usize,
    pub(crate) free: usize,
    pub(crate) devices: Vec<DeviceRow>,
    pub(crate) allocations: Vec<Holding>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct DeviceRow {
    id: String,
    healthy: bool,
    owner: Option<String>,
    numa_nodes: Vec<i64>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Holding {
    pub(crate) owner: String,
    pub(crate) device_ids: Vec<String>,
}

pub(super) async fn list(State(agent): State<Agent>) -> Json<Inventory> {
    let (warnings, allocations) = (
        Vec::from_iter(agent.devices.warning()),
        agent.devices.allocations(),
    );
    let row = |resource: &Resource| {
        let devices = resource.devices().iter().map(|device| DeviceRow {
            id: device.id().into(),
            healthy: device.is_healthy() && resource.availability() == Availability::Ready,
            owner: resource.owner(device.id()).map(Into::into),
            numa_nodes: device.numa_nodes().into(),
        });
        let held = allocations
            .iter()
            .filter(|allocation| allocation.resource() == resource.name());
        ResourceRow {
            name: resource.name().into(),
            state: resource.availability().to_string(),
            capacity: resource.capacity(),
            allocatable: resource.allocatable(),
            free: resource.free().count(),
            devices: devices.collect(),
            allocations: held
                .map(|held| Holding {
                    owner: held.owner().into(),
                    device_ids: held.device_ids().into(),
                })
                .collect(),
        }
    };
    Json(Inventory {
        resources: agent.devices.resources().iter().map(row).collect(),
        warnings,
    })
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct AllocateRequest {
    pub(crate) resource: String,
    pub(crate) owner: String,
    pub(crate) count: usize,
    pub(crate) wait: Duration,
}

pub(super) async fn allocate(
    State(agent): State<Agent>,
    Json(request): Json<AllocateRequest>,
) -> Answer<Allocation> {
    use nodeplug::device::Error::{Awaited, Offline, UnknownResource};
    let allocate = || {
        agent
            .devices
            .allocate(&request.resource, &request.owner, request.count)
    };
    let result = allocate().await;
    if !matches!(result, Err(Awaited(_) | Offline(_) | UnknownResource(_))) {
        return answer(result);
    }
    // If the wait is in vain, the second try says why.
    let _ = tokio::time::timeout(request.wait, agent.devices.wait_for(&request.resource)).await;
    answer(allocate().await)
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Released {
    pub(crate) released: Vec<Allocation>,
}

pub(super) async fn release(
    State(agent): State<Agent>,
    Json(owner): Json<String>,
) -> Answer<Released> {
    answer(
        agent
            .devices
            .release(&owner)
            .await
            .map(|released| Released { released }),
    )
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Claims {
    pub(crate) driver: String,
    pub(crate) claims: Vec<ClaimRow>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct ClaimRow {
    pub(crate) namespace: String,
    pub(crate) name: String,
    pub(crate) uid: String,
    pub(crate) devices: Vec<PreparedDevice>,
    pub(crate) error: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct PreparedDevice {
    request_names: Vec<String>,
    pub(crate) pool_name: String,
    pub(crate) device_name: String,
    pub(crate) cdi_device_ids: Vec<String>,
    share_id: Option<String>,
}

impl Claims {
    /// Waits for the first scan, so that a driver is not called absent too early.
    async fn resolve(&self, agent: &Agent) -> Vec<dra::Claim> {
        agent.registry.active(dra::PLUGIN_TYPE, &self.driver).await;
        self.claims
            .iter()
            .map(|claim| dra::Claim::new(&claim.namespace, &claim.name, &claim.uid))
            .collect()
    }

    fn with(
        mut self,
        results: impl IntoIterator<Item = Result<Vec<dra::Device>, dra::ClaimError>>,
    ) -> Self {
        let row = |device: &dra::Device| PreparedDevice {
            request_names: device.request_names().into(),
            pool_name: device.pool_name().into(),
            device_name: device.device_name().into(),
            cdi_device_ids: device.cdi_device_ids().into(),
            share_id: device.share_id().map(Into::into),
        };
        for (claim, result) in self.claims.iter_mut().zip(results) {
            match result {
                Ok(devices) => claim.devices = devices.iter().map(row).collect(),
                Err(error) => claim.error = Some(error.to_string()),
            }
        }
        self
    }
}

pub(super) async fn prepare(
    State(agent): State<Agent>,
    Json(request): Json<Claims>,
) -> Answer<Claims> {
    let results = agent
        .dra
        .prepare(&request.driver, &request.resolve(&agent).await)
        .await;
    answer(results.map(|results| request.with(results)))
}

pub(super) async fn unprepare(
    State(agent): State<Agent>,
    Json(request): Json<Claims>,
) -> Answer<Claims> {
    let results = agent
        .dra
        .unprepare(&request.driver, &request.resolve(&agent).await)
        .await;
    answer(results.map(|results| {
        request.with(
            results
                .into_iter()
                .map(|result| result.map(|()| Vec::new())),
        )
    }))
}
