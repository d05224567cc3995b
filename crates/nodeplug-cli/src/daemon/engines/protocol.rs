//! Docker's volume plugin protocol, which Podman also uses.
//!
//! All containers share one mount of a volume, and the volume manager counts the mount's users. It
//! has to count them differently for the two engines:
//!
//! | | Docker | Podman |
//! | --- | --- | --- |
//! | Mount ID | One for each container | Always the same |
//! | When it repeats a mount request | For `docker cp` | After a timeout |
//! | Unmounts once more after a repeat | Yes | No |
//! | How often the manager counts an ID | Once for each mount request | Only once |

use std::time::Duration;

use axum::body::Bytes;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use axum::{Json, Router};
use http::StatusCode;
use nodeplug::csi::Driver;
use nodeplug::volume::{self, ErrorKind, MountRequest, Status, User};
use serde_json::{Value, json};
use tokio::time::timeout;

use super::options;
use super::request::{MalformedRequest, Request};
use crate::daemon::agent::Agent;
use crate::daemon::http::{Api, RequestClass};

/// The name that is recorded as the owner of the containers' shared mount, and as the creator of
/// each volume that an engine creates.
const OWNER: &str = "container-engines";
/// The mount ID that Podman always sends: the SHA-256 of "placeholder\n".
const PODMAN_MOUNT_ID: &str = "2f73349cfc4630255319c6c8dfc1b46a8996ace9d14d8e07563b165915918ec2";

/// How long an unmount may take before the engine gets its response. Podman waits 5 s by default,
/// and after a timeout it would keep counting the container as a user of the volume.
const UNMOUNT_DEADLINE: Duration = Duration::from_secs(2);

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

impl From<volume::Error> for EngineError {
    fn from(error: volume::Error) -> Self {
        Self(error.to_string())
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

async fn create(State(agent): State<Agent>, body: Bytes) -> EngineResult {
    let Request { name, options, .. } = Request::parse(&body)?;
    let options = options.unwrap_or_default();
    if options.is_empty() && matches!(find_volume(&agent, &name), Ok(VisibleVolume::Readable(_))) {
        return Ok(Json(json!({})));
    }

    let mut settings = options::parse(options).map_err(EngineError)?;
    if settings.driver.is_empty() {
        settings.driver = find_sole_driver(&agent).await?;
    }
    agent
        .node
        .volumes()
        .add(&name, settings.into_definition().creator(OWNER))
        .await?;
    Ok(Json(json!({})))
}

async fn find_sole_driver(agent: &Agent) -> Result<String, EngineError> {
    agent.node.registry().synced().await;
    let drivers = agent.node.csi().list();
    match Vec::from_iter(drivers.iter().map(Driver::name))[..] {
        [name] => Ok(name.to_owned()),
        [] => Err(EngineError(
            "no CSI driver is registered; see `nodeplug status`".into(),
        )),
        ref names => Err(EngineError(format!(
            "choose a CSI driver with -o driver=NAME; the registered drivers are: {}",
            names.join(", ")
        ))),
    }
}

async fn remove(State(agent): State<Agent>, body: Bytes) -> EngineResult {
    let Request { name, .. } = Request::parse(&body)?;
    let volumes = agent.node.volumes();
    let is_mounted_for_engines =
        |volume: Status| volume.creator() == Some(OWNER) && engines_mount_point(&volume).is_some();
    match volumes.remove_if_created_by(&name, OWNER).await {
        // The engine must be able to drop a volume that `nodeplug volume` has already removed.
        Err(error) if error.kind() == ErrorKind::NotFound => {}
        // The volume is still mounted for the engines. An engine that has crashed never sends its
        // unmounts, so tell the user how to unmount it.
        Err(error) if volumes.get(&name).is_some_and(is_mounted_for_engines) => {
            return Err(EngineError(format!(
                "{error}. If no container uses it, run this and then remove it again: \
                 nodeplug volume unmount {name} --owner {OWNER}"
            )));
        }
        result => result?,
    }
    Ok(Json(json!({})))
}

async fn mount(State(agent): State<Agent>, body: Bytes) -> EngineResult {
    let Request { name, id, .. } = Request::parse(&body)?;
    if matches!(find_volume(&agent, &name)?, VisibleVolume::Readable(volume) if volume.is_block()) {
        return Err(EngineError(format!(
            "{name} is a block volume; pass the path from `nodeplug volume mount` to --device"
        )));
    }

    let user = if id == PODMAN_MOUNT_ID {
        User::uncounted(&id)
    } else {
        User::counted(&id)
    };
    let request = MountRequest::new(OWNER).for_user(user);
    let mount = agent.node.volumes().mount(&name, request).await?;
    // Treat a mount that has a warning as failed. An engine cannot show the warning, and its
    // container would write to the node's own disk instead of the volume.
    if let Some(warning) = mount.warning() {
        agent
            .node
            .volumes()
            .unmount_for_user(&name, OWNER, &id)
            .await?;
        return Err(EngineError(warning.to_owned()));
    }
    Ok(Json(json!({"Mountpoint": mount.path().to_string_lossy()})))
}

async fn unmount(State(agent): State<Agent>, body: Bytes) -> EngineResult {
    let Request { name, id, .. } = Request::parse(&body)?;
    // Always report success to the engine, and do so before it times out. After an error, Docker
    // would consider the volume still in use, and Podman would keep counting its container. The
    // spawned task may outlive this request, and exits when the driver's calls finish.
    let unmount_task = tokio::spawn(async move {
        match agent
            .node
            .volumes()
            .unmount_for_user(&name, OWNER, &id)
            .await
        {
            Err(error) if error.kind() != ErrorKind::NotFound => tracing::warn!("{error}"),
            _ => {}
        }
    });
    let _ = timeout(UNMOUNT_DEADLINE, unmount_task).await;
    Ok(Json(json!({})))
}

async fn path(State(agent): State<Agent>, body: Bytes) -> EngineResult {
    let mut volume = find_volume(&agent, &Request::parse(&body)?.name)?.to_json();
    Ok(Json(json!({"Mountpoint": volume["Mountpoint"].take()})))
}

async fn get(State(agent): State<Agent>, body: Bytes) -> EngineResult {
    let volume = find_volume(&agent, &Request::parse(&body)?.name)?;
    Ok(Json(json!({"Volume": volume.to_json()})))
}

async fn list(State(agent): State<Agent>) -> EngineResult {
    let volumes = agent.node.volumes();
    if let Some(error) = volumes.listing_error() {
        return Err(EngineError(error));
    }
    let readable = volumes.list().into_iter().filter(is_visible_to_engines);
    let unreadable = volumes.unreadable_records().into_iter();
    let found = readable
        .map(|volume| VisibleVolume::Readable(Box::new(volume)))
        .chain(unreadable.map(|(name, error)| VisibleVolume::Unreadable { name, error }));
    let volumes: Vec<Value> = found.map(|volume| volume.to_json()).collect();
    Ok(Json(json!({"Volumes": volumes})))
}

/// A volume that is visible to the engines.
enum VisibleVolume {
    Readable(Box<Status>),
    /// The volume record cannot be read, so the volume cannot be mounted. The volume is still
    /// listed, because if the engine were told that there is no such volume, the next container
    /// would get an empty local volume of that name.
    Unreadable {
        name: String,
        error: String,
    },
}

/// Returns whether the engines can see a volume. A volume whose creation has failed is hidden,
/// because an engine would not send Create again for a volume that it can see.
fn is_visible_to_engines(volume: &Status) -> bool {
    !matches!(
        volume.state(),
        volume::State::Removing | volume::State::Failed
    ) && !volume.is_for_pods()
}

fn find_volume(agent: &Agent, name: &str) -> Result<VisibleVolume, EngineError> {
    let volumes = agent.node.volumes();
    let found = match volumes.get(name) {
        Some(volume) => {
            is_visible_to_engines(&volume).then(|| VisibleVolume::Readable(Box::new(volume)))
        }
        None => {
            let error = volumes
                .unreadable_records()
                .remove(name)
                .or_else(|| volumes.listing_error());
            let name = name.to_owned();
            error.map(|error| VisibleVolume::Unreadable { name, error })
        }
    };
    // Podman matches on the text "no such volume".
    found.ok_or_else(|| EngineError(format!("no such volume: {name:?}")))
}

impl VisibleVolume {
    fn to_json(&self) -> Value {
        match self {
            Self::Readable(volume) => {
                let warning = volume.mounts().iter().find_map(|mount| mount.warning());
                json!({
                    "Name": volume.name(),
                    "Mountpoint": engines_mount_point(volume).unwrap_or_default(),
                    "Status": {
                        "driver": volume.driver(),
                        "handle": volume.handle(),
                        "state": volume.state(),
                        "error": volume.error().or(warning),
                    },
                })
            }
            Self::Unreadable { name, error } => json!({
                "Name": name,
                "Mountpoint": "",
                "Status": {"state": "unreadable", "error": error},
            }),
        }
    }
}

fn engines_mount_point(volume: &Status) -> Option<String> {
    let mut mounts = volume.mounts().iter();
    let mount =
        mounts.find(|mount| mount.owner() == OWNER && mount.state() == volume::State::Mounted)?;
    Some(mount.path().to_string_lossy().into_owned())
}
