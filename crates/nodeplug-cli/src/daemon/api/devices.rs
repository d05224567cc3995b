//! The handlers for the `device` commands.

use std::time::Duration;

use axum::Json;
use axum::extract::State;
use nodeplug::device::{Allocation, Error};
use nodeplug_util::text::with_causes;

use super::error::ApiError;
use crate::control::devices::{AllocateRequest, Allocated, Inventory, Released, ResourceRow};
use crate::daemon::agent::Agent;

/// How long `device list` waits for an unusable allocation file to be read again.
const RECHECK_DEADLINE: Duration = Duration::from_millis(500);

pub(super) async fn list(State(agent): State<Agent>) -> Json<Inventory> {
    // The user may have just repaired the allocation file, so read it again. If it is still
    // unusable, the response includes the warning.
    if agent.node.devices().warning().is_some() {
        let _ = tokio::time::timeout(RECHECK_DEADLINE, agent.node.devices().sync()).await;
    }
    let warnings = Vec::from_iter(agent.node.devices().warning());

    let allocations = agent.node.devices().allocations();
    let resources = agent.node.devices().resources();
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
) -> Result<Json<Allocated>, ApiError> {
    let allocation = allocate_or_wait_for_plugin(&agent, request).await?;
    let mut cdi_name = None;
    if let Some(cdi) = &agent.cdi {
        let name = cdi.ensure_file(&allocation).await;
        cdi_name = Some(name.map_err(|error| cdi_update_error("allocated", &error))?);
    }
    Ok(Json(Allocated {
        allocation,
        cdi_name,
    }))
}

async fn allocate_or_wait_for_plugin(
    agent: &Agent,
    request: AllocateRequest,
) -> Result<Allocation, Error> {
    let AllocateRequest {
        resource,
        owner,
        count,
        wait,
    } = request;

    // Try before waiting, because if the owner already has this allocation, the request succeeds
    // even without the plugin.
    match agent
        .node
        .devices()
        .allocate(&resource, &owner, count)
        .await
    {
        Ok(allocation) => return Ok(allocation),
        Err(Error::Awaited(_) | Error::Offline(_) | Error::UnknownResource(_)) => {}
        Err(error) => return Err(error),
    }

    // If the plugin does not become ready in time, the second attempt returns the reason.
    let _ = tokio::time::timeout(wait, agent.node.devices().wait_for(&resource)).await;
    agent
        .node
        .devices()
        .allocate(&resource, &owner, count)
        .await
}

pub(super) async fn release(
    State(agent): State<Agent>,
    Json(owner): Json<String>,
) -> Result<Json<Released>, ApiError> {
    let released = agent.node.devices().release(&owner).await?;
    if let Some(cdi) = &agent.cdi {
        let removed = cdi.remove_files(&released).await;
        removed.map_err(|error| cdi_update_error("released", &error))?;
    }
    Ok(Json(Released { released }))
}

fn cdi_update_error(completed_action: &str, error: &anyhow::Error) -> ApiError {
    let reason = with_causes(error.as_ref());
    ApiError(format!(
        "the devices are {completed_action}, but the host {reason}; fix that error, and repeat the command"
    ))
}
