//! Answers the `device` commands.

use axum::Json;
use axum::extract::State;
use nodeplug::device::{Allocation, Error};

use super::refusal::Refusal;
use crate::control::devices::{AllocateRequest, Inventory, Released, ResourceRow};
use crate::daemon::agent::Agent;

pub(super) async fn list(State(agent): State<Agent>) -> Json<Inventory> {
    // This comes first, since it reads an allocation file again that could not be used.
    let warnings = Vec::from_iter(agent.devices.warning());

    let allocations = agent.devices.allocations();
    let resources = agent.devices.resources();
    let resources = resources
        .iter()
        .map(|resource| ResourceRow::new(resource, &allocations))
        .collect();
    Json(Inventory {
        resources,
        warnings,
    })
}

pub(super) async fn allocate(
    State(agent): State<Agent>,
    Json(request): Json<AllocateRequest>,
) -> Result<Json<Allocation>, Refusal> {
    let AllocateRequest {
        resource,
        owner,
        count,
        wait,
    } = request;

    // An owner that asks again gets its answer without the plugin, so the wait does not come first.
    match agent.devices.allocate(&resource, &owner, count).await {
        Ok(allocation) => return Ok(Json(allocation)),
        Err(Error::Awaited(_) | Error::Offline(_) | Error::UnknownResource(_)) => {}
        Err(error) => return Err(error.into()),
    }

    // If the plugin does not come in time, the second try says why.
    let _ = tokio::time::timeout(wait, agent.devices.wait_for(&resource)).await;
    let allocation = agent.devices.allocate(&resource, &owner, count).await?;
    Ok(Json(allocation))
}

pub(super) async fn release(
    State(agent): State<Agent>,
    Json(owner): Json<String>,
) -> Result<Json<Released>, Refusal> {
    let released = agent.devices.release(&owner).await?;
    Ok(Json(Released { released }))
}
