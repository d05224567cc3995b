//! The control API's handlers for `volume mount-pod` and `volume unmount-pod`.

use std::collections::BTreeSet;

use axum::Json;
use axum::extract::State;
use nodeplug_kube::pods::{self, Error, Pods};
use nodeplug_util::text::printable;

use super::refusal::Refusal;
use super::retry::retry_while;
use crate::control::pods::{Request, Unmounted, Volumes};
use crate::daemon::agent::Agent;

pub(super) async fn mount(
    State(agent): State<Agent>,
    Json(request): Json<Request>,
) -> Result<Json<Volumes>, Refusal> {
    let pods = agent.node.pods();
    let mount = pods.mount_named(&request.namespace, &request.name);
    let is_transient = |result: &Result<pods::Volumes, Error>| {
        let complete = result.clone().and_then(pods::Volumes::complete);
        complete.is_err_and(|error| error.should_retry()) && !mount.is_cancelled()
    };

    let volumes = retry_while(request.wait, || mount.try_once(), is_transient).await?;
    if mount.is_cancelled() {
        let reason =
            "the mount was cancelled because the pod is being unmounted or the host is stopping";
        return Err(Refusal(reason.into()));
    }
    Ok(Json(Volumes::of(&volumes)))
}

pub(super) async fn unmount(
    State(agent): State<Agent>,
    Json(request): Json<Request>,
) -> Result<Json<Unmounted>, Refusal> {
    let pods = agent.node.pods();
    let pod = format!("{}/{}", request.namespace, request.name);
    let cancelled = pods.cancel_mounts(&request.namespace, &request.name, request.uid.as_deref());
    let uids =
        uids_to_unmount(pods, &request, cancelled).map_err(|reason| Refusal(printable(&reason)))?;

    let results = uids.iter().map(|uid| {
        let is_transient =
            |result: &Result<(), Error>| result.as_ref().is_err_and(Error::should_retry);
        retry_while(request.wait, || pods.unmount_volumes(uid), is_transient)
    });
    for result in futures_util::future::join_all(results).await {
        result.map_err(|error| Refusal(format!("cannot unmount {}: {error}", printable(&pod))))?;
    }
    Ok(Json(Unmounted { pod, uids }))
}

/// Returns the UIDs of the pods to unmount. The list is empty only if the pod certainly has no
/// volumes. `cancelled` lists the UIDs of the pods whose mounts were just cancelled. They are
/// needed because such a pod may not have a volume record yet.
fn uids_to_unmount(
    pods: &Pods,
    request: &Request,
    cancelled: Vec<String>,
) -> Result<Vec<String>, String> {
    let pod = format!("{}/{}", request.namespace, request.name);
    let mut named = BTreeSet::from_iter(cancelled);
    named.extend(pods.uids_named(&request.namespace, &request.name));
    let named = Vec::from_iter(named);
    let nameless = Vec::from_iter(pods.nameless_uids());

    match &request.uid {
        Some(uid) if named.contains(uid) || nameless.contains(uid) => Ok(vec![uid.clone()]),
        Some(uid) if !named.is_empty() => Err(format!(
            "{pod} has volumes on this node under the UID {}, and none under {uid}",
            named.join(" and ")
        )),
        None if named.is_empty() && !nameless.is_empty() => Err(format!(
            "no record names {pod}, but the record of {} is damaged or lost; if that is this \
             pod's UID, pass it with --uid",
            nameless.join(" and of ")
        )),
        Some(_) => Ok(Vec::new()),
        None => Ok(named),
    }
}

pub(super) async fn steps(
    State(agent): State<Agent>,
    Json(request): Json<Request>,
) -> Json<Vec<String>> {
    Json(agent.node.pods().steps(&request.namespace, &request.name))
}
