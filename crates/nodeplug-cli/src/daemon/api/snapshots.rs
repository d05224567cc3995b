//! The control API's handlers for the `snapshot` commands.

use axum::extract::State;
use axum::{Extension, Json};
use nodeplug::volume::{ErrorKind, Removal, SnapshotRequest, SnapshotState, SnapshotStatus};
use nodeplug_util::text::printable;

use super::error::ApiError;
use super::volumes::{ApiResult, ask_drivers};
use crate::control::snapshots::{Create, Created, Import, Snapshots};
use crate::control::volumes::{ListRequest, Remove, Removed, Request};
use crate::daemon::agent::Agent;
use crate::daemon::caller::Caller;
use crate::daemon::retry::retry_transient;

pub(super) async fn list(
    State(agent): State<Agent>,
    Json(request): Json<ListRequest>,
) -> ApiResult<Snapshots> {
    let volumes = agent.node.volumes();
    let mut warnings = volumes.warnings();
    let list_unknown =
        |driver: String| async move { volumes.list_unknown_snapshots(&driver).await };
    let unknown = ask_drivers(&agent, &request, &mut warnings, list_unknown).await?;
    let mut snapshots = volumes.snapshots();
    if let Some(driver) = &request.driver {
        snapshots.retain(|snapshot| snapshot.driver() == driver);
    }
    Ok(Json(Snapshots {
        snapshots,
        warnings,
        unknown,
    }))
}

pub(super) async fn create(
    State(agent): State<Agent>,
    Extension(caller): Extension<Caller>,
    Json(Request {
        name,
        wait,
        arguments,
    }): Json<Request<Create>>,
) -> ApiResult<Created> {
    let volumes = agent.node.volumes();
    let existed = volumes
        .snapshot(&name)
        .is_some_and(|it| it.state() == SnapshotState::Ready);
    let work = async {
        let request = build_request(&agent, &arguments).await;
        let request =
            request.map_err(|error| format!("cannot create the snapshot {name}: {error:#}"))?;
        let created = retry_transient(wait, || volumes.create_snapshot(&name, request.clone()));
        created.await.map_err(|error| error.to_string())
    };
    let describe = |snapshot: &SnapshotStatus| {
        let verb = if existed { "found" } else { "created" };
        let (volume, handle) = (&arguments.volume, snapshot.handle().unwrap_or("-"));
        format!("{verb} the snapshot {name} of {volume}, with the handle {handle}")
    };
    let result = caller
        .log(format!("create the snapshot {name}"), work, describe)
        .await;
    let snapshot = result.map_err(|reason| ApiError(printable(&reason)))?;
    Ok(Json(Created { snapshot, existed }))
}

async fn build_request(agent: &Agent, arguments: &Create) -> anyhow::Result<SnapshotRequest> {
    let mut request = SnapshotRequest::of_volume(&arguments.volume);
    // The volume manager reports a missing volume.
    if let Some(volume) = agent.node.volumes().get(&arguments.volume) {
        let class = arguments.class.as_deref();
        request = agent
            .classes
            .apply_to_snapshot(class, volume.driver(), request)
            .await?;
    }
    for (key, value) in &arguments.parameters {
        request = request.parameter(key, value);
    }
    Ok(request)
}

pub(super) async fn import(
    State(agent): State<Agent>,
    Extension(caller): Extension<Caller>,
    Json(Request {
        name,
        wait,
        arguments,
    }): Json<Request<Import>>,
) -> ApiResult<SnapshotStatus> {
    let Import {
        driver,
        handle,
        secrets_file,
    } = arguments;
    let volumes = agent.node.volumes();
    let work = retry_transient(wait, || {
        volumes.import_snapshot(&name, &driver, &handle, secrets_file.clone())
    });
    let describe = |_: &_| format!("imported the snapshot {name}, with the handle {handle}");
    Ok(Json(
        caller
            .log(format!("import the snapshot {name}"), work, describe)
            .await?,
    ))
}

pub(super) async fn remove(
    State(agent): State<Agent>,
    Extension(caller): Extension<Caller>,
    Json(Request {
        name,
        wait,
        arguments,
    }): Json<Request<Remove>>,
) -> ApiResult<Removed> {
    let volumes = agent.node.volumes();
    let before = volumes.snapshot(&name);
    let handle = before.as_ref().and_then(|it| it.handle().map(String::from));
    let work = async {
        if arguments.keep_data {
            return volumes
                .forget_snapshot(&name)
                .await
                .map(|()| Removal::Forgotten);
        }
        let result = if arguments.delete_data {
            retry_transient(wait, || volumes.delete_snapshot(&name)).await
        } else {
            retry_transient(wait, || volumes.remove_snapshot(&name)).await
        };
        match result {
            // The host's background retry may have deleted the snapshot between two of our attempts.
            Err(error) if error.kind() == ErrorKind::NotFound && before.is_some() => {
                Ok(Removal::Deleted)
            }
            result => result,
        }
    };
    let describe = |removal: &Removal| {
        let verb = if *removal == Removal::Deleted {
            "deleted"
        } else {
            "forgot"
        };
        format!(
            "{verb} the snapshot {name}, with the handle {}",
            handle.as_deref().unwrap_or("-")
        )
    };
    let removal = caller
        .log(format!("remove the snapshot {name}"), work, describe)
        .await?;
    Ok(Json(Removed {
        name,
        deleted: removal == Removal::Deleted,
        retained: false,
        handle,
    }))
}
