//! Answers `volume mount-pod` and `volume unmount-pod`.

use axum::Json;
use axum::extract::State;
use nodeplug_kube::pods::{Error, Pods, Volumes};
use nodeplug_wire::text::printable;

use super::refusal::Refusal;
use super::retry::repeat_while;
use crate::control::pods::{Request, Unmounted};
use crate::daemon::agent::Agent;

pub(super) async fn mount(
    State(agent): State<Agent>,
    Json(request): Json<Request>,
) -> Result<Json<Volumes>, Refusal> {
    let pods = agent.node.pods();
    let mount = async || {
        let pod = pods.fetch(&request.namespace, &request.name).await?;
        pods.mount_volumes(&pod).await
    };
    let can_pass = |result: &Result<Volumes, Error>| {
        let complete = result.clone().and_then(Volumes::complete);
        complete.is_err_and(|error| error.should_retry())
    };
    Ok(Json(repeat_while(request.wait, mount, can_pass).await?))
}

pub(super) async fn unmount(
    State(agent): State<Agent>,
    Json(request): Json<Request>,
) -> Result<Json<Unmounted>, Refusal> {
    let pods = agent.node.pods();
    let pod = format!("{}/{}", request.namespace, request.name);
    let uids = uids_to_unmount(pods, &request);

    let results = uids.iter().map(|uid| {
        let can_pass = |result: &Result<(), Error>| result.as_ref().is_err_and(Error::should_retry);
        repeat_while(request.wait, || pods.unmount_volumes(uid), can_pass)
    });
    for result in futures_util::future::join_all(results).await {
        result.map_err(|error| Refusal(format!("cannot unmount {}: {error}", printable(&pod))))?;
    }
    Ok(Json(Unmounted { pod, uids }))
}

fn uids_to_unmount(pods: &Pods, request: &Request) -> Vec<String> {
    let mut uids = pods.uids_named(&request.namespace, &request.name);
    if let Some(wanted) = &request.uid {
        uids.retain(|uid| uid == wanted);
    }
    uids
}

pub(super) async fn steps(
    State(agent): State<Agent>,
    Json(request): Json<Request>,
) -> Json<Vec<String>> {
    Json(agent.node.pods().steps(&request.namespace, &request.name))
}
