//! Docker's volume plugin protocol, which Podman also uses.

use std::slice;
use std::time::Duration;

use axum::body::Bytes;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use axum::{Extension, Json, Router};
use http::StatusCode;
use nodeplug::volume::{ErrorKind, Removal, RemoveRequest};
use nodeplug_util::text::printable;
use serde_json::{Value, json};

use super::request::{MalformedRequest, Request};
use super::view::{VisibleVolume, find_volume, list_volumes};
use super::{OWNER, mounts, options};
use crate::daemon::agent::Agent;
use crate::daemon::caller::Caller;
use crate::daemon::http::{Api, RequestClass};
use crate::daemon::volumes;

/// How long Create waits for a driver that has not started yet.
const CREATE_WAIT: Duration = Duration::from_secs(20);
/// How long Get waits for a fresh measurement of a mounted volume, before it uses the last one.
/// Docker sends Get before it starts any container, so this has to be short.
const USAGE_WAIT: Duration = Duration::from_millis(50);

pub(super) fn api(agent: Agent) -> Api {
    let activate = async || Json(json!({"Implements": ["VolumeDriver"]}));
    let capabilities = async || Json(json!({"Capabilities": {"Scope": "local"}}));
    let router = Router::new()
        .route("/Plugin.Activate", post(activate))
        .route("/VolumeDriver.Capabilities", post(capabilities))
        .route("/VolumeDriver.Create", post(create))
        .route("/VolumeDriver.Remove", post(remove))
        .route("/VolumeDriver.Mount", post(mount))
        .route("/VolumeDriver.Unmount", post(unmount))
        .route("/VolumeDriver.Path", post(path))
        .route("/VolumeDriver.Get", post(get))
        .route("/VolumeDriver.List", post(list))
        .with_state(agent);
    Api {
        router,
        // Get must be `Quick`, so that a busy host never rejects it. Docker treats any error from
        // Get as "no such volume".
        classify: |request| match request.uri().path() {
            "/VolumeDriver.Create" | "/VolumeDriver.Mount" => RequestClass::Slow,
            "/VolumeDriver.Remove" => RequestClass::Teardown,
            _ => RequestClass::Quick,
        },
        busy_response: |reason| EngineError(reason.into()).into_response(),
    }
}

type EngineResult = Result<Json<Value>, EngineError>;

struct EngineError(String);

impl From<String> for EngineError {
    fn from(reason: String) -> Self {
        Self(printable(&reason))
    }
}

impl From<MalformedRequest> for EngineError {
    fn from(error: MalformedRequest) -> Self {
        Self(error.to_string())
    }
}

impl IntoResponse for EngineError {
    /// Uses the status 500, because Podman treats any 200 response as success, whatever its body
    /// says.
    fn into_response(self) -> Response {
        let body = Json(json!({"Err": self.0}));
        (StatusCode::INTERNAL_SERVER_ERROR, body).into_response()
    }
}

async fn create(
    State(agent): State<Agent>,
    Extension(caller): Extension<Caller>,
    body: Bytes,
) -> EngineResult {
    let Request { name, options, .. } = Request::parse(&body)?;
    let options = options.unwrap_or_default();
    if options.is_empty() && matches!(find_volume(&agent, &name), Ok(VisibleVolume::Readable(_))) {
        return Ok(Json(json!({})));
    }

    let options_as_sent = json!(options).to_string();
    let mut settings = options::parse(options).inspect_err(|reason| {
        tracing::warn!(
            by = caller.to_string(),
            "{}",
            printable(&format!("cannot create {name}: {reason}"))
        );
    })?;
    settings.engine_options = settings.source.is_some().then_some(options_as_sent);
    // Wait only if a driver is expected, so that a mistyped driver name fails at once.
    let is_driver_expected = agent.node.csi().list().len() < agent.csi_endpoints.len().max(1);
    let wait = if is_driver_expected {
        CREATE_WAIT.min(agent.engine_mount_wait)
    } else {
        Duration::ZERO
    };
    volumes::add(&agent, caller, &name, settings, Some(OWNER), wait).await?;
    Ok(Json(json!({})))
}

async fn remove(
    State(agent): State<Agent>,
    Extension(caller): Extension<Caller>,
    body: Bytes,
) -> EngineResult {
    let Request { name, .. } = Request::parse(&body)?;
    // An engine that has crashed never sends its unmounts, so the count of containers may be stuck.
    let request = RemoveRequest::new()
        .if_created_by(OWNER)
        .unmount_if_idle(OWNER);
    let manager = agent.node.volumes();
    let before = manager.get(&name);
    let work = async {
        match manager.remove_with(&name, request).await {
            // The engine must be able to drop a volume that `nodeplug volume` has already removed.
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            result => result.map(Some).map_err(|error| error.to_string()),
        }
    };
    let describe = |removal: &Option<Removal>| match removal {
        Some(removal) => volumes::describe_removal(&name, before.as_ref(), *removal),
        None => format!("found that {name} was already removed"),
    };
    caller.log(format!("remove {name}"), work, describe).await?;
    agent.usage.forget(&name);
    Ok(Json(json!({})))
}

async fn mount(
    State(agent): State<Agent>,
    Extension(caller): Extension<Caller>,
    body: Bytes,
) -> EngineResult {
    let Request { name, id, .. } = Request::parse(&body)?;
    let path = mounts::mount(&agent, caller, &name, &id).await?;
    agent.usage.forget(&name);
    Ok(Json(json!({"Mountpoint": path})))
}

async fn unmount(
    State(agent): State<Agent>,
    Extension(caller): Extension<Caller>,
    body: Bytes,
) -> EngineResult {
    let Request { name, id, .. } = Request::parse(&body)?;
    mounts::unmount(agent, caller, name, id).await;
    Ok(Json(json!({})))
}

async fn path(State(agent): State<Agent>, body: Bytes) -> EngineResult {
    let mut volume = find_volume(&agent, &Request::parse(&body)?.name)?.into_json(&agent);
    Ok(Json(json!({"Mountpoint": volume["Mountpoint"].take()})))
}

async fn get(State(agent): State<Agent>, body: Bytes) -> EngineResult {
    let volume = find_volume(&agent, &Request::parse(&body)?.name)?;
    if let VisibleVolume::Readable(volume) = &volume {
        agent
            .usage
            .measure(slice::from_ref(volume), USAGE_WAIT)
            .await;
    }
    Ok(Json(json!({"Volume": volume.into_json(&agent)})))
}

async fn list(State(agent): State<Agent>) -> EngineResult {
    let volumes = list_volumes(&agent)?.into_iter();
    let volumes: Vec<Value> = volumes.map(|volume| volume.into_json(&agent)).collect();
    Ok(Json(json!({"Volumes": volumes})))
}
