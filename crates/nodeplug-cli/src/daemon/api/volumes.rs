//! The control API's handlers for the `volume` commands.

use std::time::Duration;

use axum::extract::{Path, State};
use axum::{Extension, Json};
use nodeplug::csi::Driver;
use nodeplug::volume::{self, Error, ErrorKind, MountRequest, Removal, RemoveRequest, Status};
use nodeplug_util::text::printable;

use super::error::ApiError;
use crate::control::volumes::{
    Added, Expand, Inspected, ListRequest, Mount, Mounted, NoArguments, Remove, Removed, Request,
    Settings, UnknownVolume, Unmount, Unmounted, Update, VolumeStats, Volumes,
};
use crate::daemon::agent::Agent;
use crate::daemon::caller::Caller;
use crate::daemon::retry::retry_transient;
use crate::daemon::volumes;

pub(super) type ApiResult<T> = Result<Json<T>, ApiError>;

/// How long `list` and `inspect` wait for the drivers to report usage.
const USAGE_WAIT: Duration = Duration::from_secs(1);

pub(super) async fn list(State(agent): State<Agent>) -> Json<Volumes> {
    let (volumes, (), class_warnings) = tokio::join!(
        agent.node.volumes().inspect(),
        agent.usage.measure_all(USAGE_WAIT),
        agent.classes.warnings(),
    );
    let to_text = |socket: &std::path::PathBuf| printable(&socket.to_string_lossy());
    Json(Volumes {
        volumes: volumes.into_iter().map(|it| agent.usage.row(it)).collect(),
        warnings: [agent.node.volumes().warnings(), class_warnings].concat(),
        engine_sockets: agent.engine_sockets.iter().map(to_text).collect(),
        unknown: None,
    })
}

pub(super) async fn list_selected(
    State(agent): State<Agent>,
    Json(request): Json<ListRequest>,
) -> ApiResult<Volumes> {
    let Json(mut response) = list(State(agent.clone())).await;
    if let Some(driver) = &request.driver {
        response.volumes.retain(|row| row.status.driver() == driver);
    }
    let list_unknown = |driver: String| {
        let agent = &agent;
        async move {
            let describe = |volume: nodeplug::csi::Volume| UnknownVolume {
                driver: driver.clone(),
                handle: volume.handle().to_owned(),
                capacity: volume.capacity(),
                attributes: volume.attributes().clone(),
            };
            let volumes = agent.node.volumes().list_unknown(&driver).await?;
            Ok(volumes.into_iter().map(describe).collect())
        }
    };
    response.unknown = ask_drivers(&agent, &request, &mut response.warnings, list_unknown).await?;
    Ok(Json(response))
}

/// For `--all`, collects a list from the requested driver, or else from every driver. In the second
/// case, a driver that fails is only a warning.
pub(super) async fn ask_drivers<T, F: Future<Output = Result<Vec<T>, Error>>>(
    agent: &Agent,
    request: &ListRequest,
    warnings: &mut Vec<String>,
    list: impl Fn(String) -> F,
) -> Result<Option<Vec<T>>, Error> {
    if !request.all {
        return Ok(None);
    }
    if let Some(driver) = &request.driver {
        return retry_transient(request.wait, || list(driver.clone()))
            .await
            .map(Some);
    }
    agent.node.registry().synced().await;
    let lists = Vec::from_iter(
        agent
            .node
            .csi()
            .list()
            .iter()
            .map(Driver::name)
            .map(|it| list(it.into())),
    );
    let mut entries = Vec::new();
    for result in futures_util::future::join_all(lists).await {
        match result {
            Ok(listed) => entries.extend(listed),
            Err(error) => warnings.push(format!("the list may be incomplete: {error}")),
        }
    }
    Ok(Some(entries))
}

pub(super) async fn inspect(
    State(agent): State<Agent>,
    Json(Request { name, .. }): Json<Request<NoArguments>>,
) -> ApiResult<Inspected> {
    let volumes = agent.node.volumes();
    let before = volumes.get(&name);
    let (status, ()) = tokio::join!(
        volumes.inspect_one(&name),
        agent.usage.measure(before.as_slice(), USAGE_WAIT)
    );
    let Some((status, description)) = status.zip(volumes.describe(&name)) else {
        let reason = volumes.unreadable_records().remove(&name);
        let reason = reason.as_deref().unwrap_or("there is no such volume");
        return Err(ApiError(printable(&format!(
            "cannot inspect {name}: {reason}"
        ))));
    };
    let row = agent.usage.row(status);
    Ok(Json(Inspected { row, description }))
}

pub(super) async fn show(
    State(agent): State<Agent>,
    Path(name): Path<String>,
) -> Json<Option<Status>> {
    Json(agent.node.volumes().get(&name))
}

pub(super) async fn add(
    State(agent): State<Agent>,
    Extension(caller): Extension<Caller>,
    Json(request): Json<Request<Settings>>,
) -> ApiResult<Added> {
    let before = agent.node.volumes().get(&request.name);
    let existed = before
        .as_ref()
        .is_some_and(|volume| volume.handle().is_some());
    let reused = before.is_some_and(|volume| volume.state() == volume::State::Retained);
    let adding = volumes::add(
        &agent,
        caller,
        &request.name,
        request.arguments,
        None,
        request.wait,
    );
    adding
        .await
        .map(|status| {
            Json(Added {
                status,
                reused,
                existed,
            })
        })
        .map_err(|reason| ApiError(printable(&reason)))
}

pub(super) async fn update(
    State(agent): State<Agent>,
    Extension(caller): Extension<Caller>,
    Json(request): Json<Request<Update>>,
) -> ApiResult<Status> {
    let (name, policy) = (request.name, request.arguments.reclaim_policy);
    let work = agent.node.volumes().set_reclaim_policy(&name, policy);
    let describe = |_: &_| format!("set the reclaim policy of {name} to {policy:?}");
    Ok(Json(
        caller.log(format!("update {name}"), work, describe).await?,
    ))
}

pub(super) async fn mount(
    State(agent): State<Agent>,
    Extension(caller): Extension<Caller>,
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

    let work = retry_transient(wait, || {
        agent.node.volumes().mount(&name, mount_request.clone())
    });
    let describe = |mount: &volume::MountStatus| {
        format!(
            "mounted {name} for {} at {}",
            mount.owner(),
            mount.path().display()
        )
    };
    let mount = caller.log(format!("mount {name}"), work, describe).await?;
    agent.usage.forget(&name);
    Ok(Json(Mounted { name, mount }))
}

pub(super) async fn unmount(
    State(agent): State<Agent>,
    Extension(caller): Extension<Caller>,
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
    let work = async {
        if force {
            retry_transient(request.wait, || volumes.force_unmount(&name, &owner)).await
        } else {
            retry_transient(request.wait, || volumes.unmount(&name, &owner)).await
        }
    };
    let describe = |(): &()| match (was_mounted, force) {
        (false, _) => format!("found that {name} was not mounted for {owner}"),
        (true, false) => format!("unmounted {name} for {owner}"),
        (true, true) => format!("unmounted {name} for {owner} by force"),
    };
    caller
        .log(format!("unmount {name}"), work, describe)
        .await?;
    Ok(Json(Unmounted {
        name,
        owner,
        was_mounted,
        other_owners,
    }))
}

pub(super) async fn expand(
    State(agent): State<Agent>,
    Extension(caller): Extension<Caller>,
    Json(request): Json<Request<Expand>>,
) -> ApiResult<Status> {
    let (name, size) = (request.name, request.arguments.size);
    let work = retry_transient(request.wait, || agent.node.volumes().expand(&name, size));
    let describe = |_: &_| format!("expanded {name} to at least {size} bytes");
    Ok(Json(
        caller.log(format!("expand {name}"), work, describe).await?,
    ))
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
    Extension(caller): Extension<Caller>,
    Json(request): Json<Request<Remove>>,
) -> ApiResult<Removed> {
    let (name, arguments) = (request.name, request.arguments);
    let mut remove_request = RemoveRequest::new().force(arguments.force);
    if arguments.keep_data {
        remove_request = remove_request.keep_data();
    } else if arguments.delete_data {
        remove_request = remove_request.delete_data();
    }

    let manager = agent.node.volumes();
    let before = manager.get(&name);
    let was_being_deleted =
        !arguments.keep_data && before.as_ref().is_some_and(|it| !it.is_imported());
    let work = async {
        match retry_transient(request.wait, || {
            manager.remove_with(&name, remove_request.clone())
        })
        .await
        {
            // The host's background retry may have deleted the volume between two of our attempts.
            Err(error) if error.kind() == ErrorKind::NotFound && was_being_deleted => {
                Ok(Removal::Deleted)
            }
            result => result,
        }
    };
    let describe = |removal: &Removal| volumes::describe_removal(&name, before.as_ref(), *removal);
    let removal = caller.log(format!("remove {name}"), work, describe).await?;
    agent.usage.forget(&name);
    Ok(Json(Removed {
        name,
        deleted: removal == Removal::Deleted,
        retained: removal == Removal::Retained,
        handle: before.and_then(|volume| volume.handle().map(String::from)),
    }))
}
