//! The handlers for the `dra` commands.

use axum::Json;
use axum::extract::State;
use nodeplug::dra;

use super::error::ApiError;
use crate::control::dra::{Claims, PreparedDevice};
use crate::daemon::agent::Agent;

pub(super) async fn prepare(
    State(agent): State<Agent>,
    Json(mut request): Json<Claims>,
) -> Result<Json<Claims>, ApiError> {
    wait_for_driver_or_first_scan(&agent, &request.driver).await;
    let claims = to_dra_claims(&request);
    let results = agent.node.dra().prepare(&request.driver, &claims).await?;

    for (claim, result) in request.claims.iter_mut().zip(results) {
        match result {
            Ok(devices) => claim.devices = devices.iter().map(PreparedDevice::from).collect(),
            Err(error) => claim.error = Some(error.to_string()),
        }
    }
    Ok(Json(request))
}

pub(super) async fn unprepare(
    State(agent): State<Agent>,
    Json(mut request): Json<Claims>,
) -> Result<Json<Claims>, ApiError> {
    wait_for_driver_or_first_scan(&agent, &request.driver).await;
    let claims = to_dra_claims(&request);
    let results = agent.node.dra().unprepare(&request.driver, &claims).await?;

    for (claim, result) in request.claims.iter_mut().zip(results) {
        match result {
            Ok(()) => claim.devices.clear(),
            Err(error) => claim.error = Some(error.to_string()),
        }
    }
    Ok(Json(request))
}

/// Waits until the driver is active or the first scan is done, so that a host that has just started
/// does not report the driver as missing.
async fn wait_for_driver_or_first_scan(agent: &Agent, driver: &str) {
    agent.node.registry().active(dra::PLUGIN_TYPE, driver).await;
}

fn to_dra_claims(request: &Claims) -> Vec<dra::Claim> {
    request
        .claims
        .iter()
        .map(|claim| dra::Claim::new(&claim.namespace, &claim.name, &claim.uid))
        .collect()
}
