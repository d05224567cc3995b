//! The control API's handlers for the `volume` commands.

use std::time::Duration;

use axum::Json;
use axum::extract::{Path, State};
use nodeplug::volume::{self, Error, ErrorKind, MountRequest, Status};

use super::error::ApiError;
use super::retry::retry_while;
use crate::control::volumes::{
    Expand, Mount, Mounted, NoArguments, Remove, Removed, Request, Settings, Unmount, Unmounted,
    VolumeStats, Volumes,
};
use crate::daemon::agent::Agent;

type ApiResult<T> = Result<Json<T>, ApiError>;

pub(super) async fn list(State(agent): State<Agent>) -> Json<Volumes> {
    Json(Volumes {
        volumes: agent.node.volumes().inspect().await,
        warnings: agent.node.volumes().warnings(),
    })
}

pub(super) async fn show(
    State(agent): State<Agent>,
    Path(name): Path<String>,
) -> Json<Option<Status>> {
    Json(agent.node.volumes().get(&name))
}

pub(super) async fn add(
    State(agent): State<Agent>,
    Json(request): Json<Request<Settings>>,
) -> ApiResult<Status> {
    let definition = request.arguments.into_definition();
    let add = || agent.node.volumes().add(&request.name, definition.clone());
    Ok(Json(retry_transient(request.wait, add).await?))
}

pub(super) async fn mount(
    State(agent): State<Agent>,
    Json(request): Json<Request<Mount>>,
) -> ApiResult<Mounted> {
    let Request {
        name,
        wait,
        arguments,
    } = request;
    let mut mount_request = MountRequest::new(arguments.owner).read_only(arguments.read_only);
    if let Some(path) = arguments.target {
        mount_request = mount_request.target(path);
    }

    let mount = retry_transient(wait, || {
        agent.node.volumes().mount(&name, mount_request.clone())
    })
    .await?;
    Ok(Json(Mounted { name, mount }))
}

pub(super) async fn unmount(
    State(agent): State<Agent>,
    Json(request): Json<Request<Unmount>>,
) -> ApiResult<Unmounted> {
    let (name, Unmount { owner, force }) = (request.name, request.arguments);
    let mut other_owners = Vec::new();
    let mut is_unmounting = false;
    if let Some(volume) = agent.node.volumes().get(&name) {
        is_unmounting = volume.state() == volume::State::Unmounting;
        other_owners.extend(volume.mounts().iter().map(|mount| mount.owner().to_owned()));
    }
    // An earlier attempt may have removed the owner's mount without finishing the unstage or the
    // detach. The volume then lists no owner, but this request finishes the unmount, so report that
    // the volume was mounted.
    let was_mounted = other_owners.contains(&owner) || (is_unmounting && other_owners.is_empty());
    other_owners.retain(|other| *other != owner);

    let volumes = agent.node.volumes();
    if force {
        retry_transient(request.wait, || volumes.force_unmount(&name, &owner)).await?;
    } else {
        retry_transient(request.wait, || volumes.unmount(&name, &owner)).await?;
    }
    Ok(Json(Unmounted {
        name,
        owner,
        was_mounted,
        other_owners,
    }))
}

pub(super) async fn expand(
    State(agent): State<Agent>,
    Json(request): Json<Request<Expand>>,
) -> ApiResult<Status> {
    let expand = || {
        agent
            .node
            .volumes()
            .expand(&request.name, request.arguments.size)
    };
    Ok(Json(retry_transient(request.wait, expand).await?))
}

pub(super) async fn stats(
    State(agent): State<Agent>,
    Json(request): Json<Request<NoArguments>>,
) -> ApiResult<VolumeStats> {
    let name = request.name;
    let stats = retry_transient(request.wait, || agent.node.volumes().stats(&name)).await?;
    Ok(Json(VolumeStats { name, stats }))
}

pub(super) async fn remove(
    State(agent): State<Agent>,
    Json(request): Json<Request<Remove>>,
) -> ApiResult<Removed> {
    let (name, Remove { force }) = (request.name, request.arguments);
    let volumes = agent.node.volumes();
    let volume_before_removal = volumes.get(&name);
    let result = if force {
        retry_transient(request.wait, || volumes.force_remove(&name)).await
    } else {
        retry_transient(request.wait, || volumes.remove(&name)).await
    };
    match result {
        // The host's background retry may have removed the volume between two of our attempts.
        Err(error) if error.kind() == ErrorKind::NotFound && volume_before_removal.is_some() => {}
        result => result?,
    }
    // If the driver never returned a handle for the volume, `--force` may have removed only the
    // volume record, without deleting the volume.
    let deleted = volume_before_removal
        .is_some_and(|volume| !volume.is_imported() && (volume.handle().is_some() || !force));
    Ok(Json(Removed { name, deleted }))
}

/// Retries a request after transient failures, for at most `wait`.
async fn retry_transient<T, F>(wait: Duration, request: impl Fn() -> F) -> Result<T, Error>
where
    F: Future<Output = Result<T, Error>>,
{
    retry_while(wait, request, |result| {
        result.as_ref().is_err_and(Error::should_retry)
    })
    .await
}
