//! The control API's handlers for `volume mount-pod` and `volume unmount-pod`.

use std::collections::BTreeSet;

use axum::Json;
use axum::extract::State;
use nodeplug_kube::pods::{self, Error, Pods};
use nodeplug_util::text::printable;

use super::error::ApiError;
use crate::control::pods::{Request, Unmounted, Volumes};
use crate::daemon::agent::Agent;
use crate::daemon::retry::retry_while;

pub(super) async fn mount(
    State(agent): State<Agent>,
    Json(request): Json<Request>,
) -> Result<Json<Volumes>, ApiError> {
    let pods = agent.node.pods();
    let pod_mount = pods.request_mount_by_name(&request.namespace, &request.name);
    let is_transient = |result: &Result<pods::Volumes, Error>| {
        let complete = result.clone().and_then(pods::Volumes::complete);
        complete.is_err_and(|error| error.should_retry()) && !pod_mount.is_cancelled()
    };

    let volumes = retry_while(request.wait, || pod_mount.try_once(), is_transient).await?;
    if pod_mount.is_cancelled() {
        let reason =
            "the mount was cancelled because the pod is being unmounted or the host is stopping";
        return Err(ApiError(reason.into()));
    }
    Ok(Json(Volumes::new(&volumes)))
}

pub(super) async fn unmount(
    State(agent): State<Agent>,
    Json(request): Json<Request>,
) -> Result<Json<Unmounted>, ApiError> {
    let pods = agent.node.pods();
    let pod = format!("{}/{}", request.namespace, request.name);
    let cancelled_uids =
        pods.cancel_mounts(&request.namespace, &request.name, request.uid.as_deref());
    let uids = uids_to_unmount(pods, &request, cancelled_uids)
        .map_err(|reason| ApiError(printable(&reason)))?;

    let unmounts = uids.iter().map(|uid| {
        let is_transient =
            |result: &Result<(), Error>| result.as_ref().is_err_and(Error::should_retry);
        retry_while(request.wait, || pods.unmount_volumes(uid), is_transient)
    });
    for result in futures_util::future::join_all(unmounts).await {
        result.map_err(|error| ApiError(format!("cannot unmount {}: {error}", printable(&pod))))?;
    }
    Ok(Json(Unmounted { pod, uids }))
}

/// Returns the UIDs of the pods to unmount. The list is empty only if the pod certainly has no
/// volumes. `cancelled_uids` lists the pods whose mounts were just cancelled. It is needed because
/// a pod whose mount was still in progress may have no volumes in its pod record yet, or no pod
/// record at all.
fn uids_to_unmount(
    pods: &Pods,
    request: &Request,
    cancelled_uids: Vec<String>,
) -> Result<Vec<String>, String> {
    let pod = format!("{}/{}", request.namespace, request.name);
    let mut named_uids = BTreeSet::from_iter(cancelled_uids);
    named_uids.extend(pods.uids_by_name(&request.namespace, &request.name));
    let named_uids = Vec::from_iter(named_uids);
    let nameless_uids = Vec::from_iter(pods.uids_with_unknown_names());

    match &request.uid {
        Some(uid) if named_uids.contains(uid) || nameless_uids.contains(uid) => {
            Ok(vec![uid.clone()])
        }
        Some(uid) if !named_uids.is_empty() => Err(format!(
            "{pod} has volumes on this node under the UID {}, and none under {uid}",
            named_uids.join(" and ")
        )),
        None if named_uids.is_empty() && !nameless_uids.is_empty() => Err(format!(
            "no record contains the name {pod}, but the record of {} is damaged or lost; if that \
             is this pod's UID, pass it with --uid",
            nameless_uids.join(" and of ")
        )),
        Some(_) => Ok(Vec::new()),
        None => Ok(named_uids),
    }
}

pub(super) async fn steps(
    State(agent): State<Agent>,
    Json(request): Json<Request>,
) -> Json<Vec<String>> {
    Json(
        agent
            .node
            .pods()
            .pending_steps(&request.namespace, &request.name),
    )
}
