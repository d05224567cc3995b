//! Docker's protocol for volume plugins, which Podman speaks too.
//!
//! All containers share one mount of a volume, whose users the manager counts:
//!
//! | | Docker | Podman |
//! | --- | --- | --- |
//! | The ID of a mount | One for each container | Always the same |
//! | It is repeated | By `docker cp`, with an unmount of its own | After a time-out, with none |
//! | So it counts | Each time | Once |

use axum::body::Bytes;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use axum::{Json, Router};
use http::StatusCode;
use nodeplug::csi::Driver;
use nodeplug::volume::{self, ErrorKind, MountRequest, Status, User};
use serde_json::{Value, json};

use super::options;
use super::request::{Malformed, Request};
use crate::daemon::agent::Agent;
use crate::daemon::http::Api;

/// The owner of the containers' mount.
const OWNER: &str = "container-engines";
/// The SHA-256 of "placeholder\n".
const PODMANS_ID: &str = "2f73349cfc4630255319c6c8dfc1b46a8996ace9d14d8e07563b165915918ec2";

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
        may_take_long: |_| true,
        too_busy: |reason| Failure(reason.into()).into_response(),
    }
}

type Answer = Result<Json<Value>, Failure>;

struct Failure(String);

impl From<volume::Error> for Failure {
    fn from(error: volume::Error) -> Self {
        Self(error.to_string())
    }
}

impl From<Malformed> for Failure {
    fn from(error: Malformed) -> Self {
        Self(error.to_string())
    }
}

impl IntoResponse for Failure {
    /// Podman takes any 200 as success, whatever is in it.
    fn into_response(self) -> Response {
        let body = Json(json!({"Err": self.0}));
        (StatusCode::INTERNAL_SERVER_ERROR, body).into_response()
    }
}

async fn create(State(agent): State<Agent>, body: Bytes) -> Answer {
    let Request { name, options, .. } = Request::parse(&body)?;
    let options = options.unwrap_or_default();
    if options.is_empty() && find(&agent, &name).is_ok() {
        return Ok(Json(json!({})));
    }

    let mut settings = options::parse(options).map_err(Failure)?;
    if settings.driver.is_empty() {
        settings.driver = only_driver(&agent).await?;
    }
    agent
        .node
        .volumes()
        .add(&name, settings.into_definition())
        .await?;
    Ok(Json(json!({})))
}

async fn only_driver(agent: &Agent) -> Result<String, Failure> {
    agent.node.registry().synced().await;
    let drivers = agent.node.csi().list();
    match Vec::from_iter(drivers.iter().map(Driver::name))[..] {
        [name] => Ok(name.to_owned()),
        [] => Err(Failure(
            "no CSI driver is registered; see `nodeplug status`".into(),
        )),
        ref names => Err(Failure(format!(
            "choose a CSI driver with -o driver=NAME; these are: {}",
            names.join(", ")
        ))),
    }
}

async fn remove(State(agent): State<Agent>, body: Bytes) -> Answer {
    let Request { name, .. } = Request::parse(&body)?;
    match agent.node.volumes().remove(&name).await {
        // The engine has to be able to forget a volume that `nodeplug volume` has removed.
        Err(error) if error.kind() == ErrorKind::NotFound => {}
        // An engine that has crashed never sends its unmounts.
        Err(error)
            if agent
                .node
                .volumes()
                .get(&name)
                .as_ref()
                .and_then(mount_point)
                .is_some() =>
        {
            return Err(Failure(format!(
                "{error}. If no container uses it, remove it again after: \
                 nodeplug volume unmount {name} --owner {OWNER}"
            )));
        }
        result => result?,
    }
    Ok(Json(json!({})))
}

async fn mount(State(agent): State<Agent>, body: Bytes) -> Answer {
    let Request { name, id, .. } = Request::parse(&body)?;
    if find(&agent, &name)?.is_block() {
        return Err(Failure(format!(
            "{name} is a block volume; give the path from `nodeplug volume mount` to --device"
        )));
    }

    let user = User {
        id: id.clone(),
        counts_each: id != PODMANS_ID,
    };
    let request = MountRequest::new(OWNER).for_user(user);
    let mount = agent.node.volumes().mount(&name, request).await?;
    // An engine shows no warning, and its container would write to the node's own disk.
    if let Some(warning) = mount.warning() {
        agent
            .node
            .volumes()
            .unmount_for_user(&name, OWNER, &id)
            .await?;
        return Err(Failure(warning.to_owned()));
    }
    Ok(Json(json!({"Mountpoint": mount.path().to_string_lossy()})))
}

async fn unmount(State(agent): State<Agent>, body: Bytes) -> Answer {
    let Request { name, id, .. } = Request::parse(&body)?;
    // This fails only if the user was not counted out, and never for the driver's failure. After
    // an error Docker would keep the volume as in use, and Podman its container.
    match agent
        .node
        .volumes()
        .unmount_for_user(&name, OWNER, &id)
        .await
    {
        Err(error) if error.kind() == ErrorKind::NotFound => {}
        result => result?,
    }
    Ok(Json(json!({})))
}

async fn path(State(agent): State<Agent>, body: Bytes) -> Answer {
    let volume = find(&agent, &Request::parse(&body)?.name)?;
    let path = mount_point(&volume).unwrap_or_default();
    Ok(Json(json!({"Mountpoint": path})))
}

async fn get(State(agent): State<Agent>, body: Bytes) -> Answer {
    let volume = find(&agent, &Request::parse(&body)?.name)?;
    Ok(Json(json!({"Volume": describe(&volume)})))
}

async fn list(State(agent): State<Agent>) -> Answer {
    // Podman forgets each volume that is not listed, and one with a damaged record would not be.
    if let Some(warning) = agent.node.volumes().warnings().pop() {
        return Err(Failure(warning));
    }
    let mut volumes = agent.node.volumes().list();
    volumes.retain(is_offered);
    let volumes = Vec::from_iter(volumes.iter().map(describe));
    Ok(Json(json!({"Volumes": volumes})))
}

fn is_offered(volume: &Status) -> bool {
    volume.state() != volume::State::Removing && !volume.is_for_pods()
}

fn find(agent: &Agent, name: &str) -> Result<Status, Failure> {
    match agent.node.volumes().get(name) {
        Some(volume) if is_offered(&volume) => Ok(volume),
        // Podman looks for these words.
        _ => Err(Failure(format!("no such volume: {name:?}"))),
    }
}

fn describe(volume: &Status) -> Value {
    json!({
        "Name": volume.name(),
        "Mountpoint": mount_point(volume).unwrap_or_default(),
        "Status": {
            "driver": volume.driver(),
            "handle": volume.handle(),
            "state": volume.state(),
            "error": volume.error(),
        },
    })
}

fn mount_point(volume: &Status) -> Option<String> {
    let mut mounts = volume.mounts().iter();
    let mount =
        mounts.find(|mount| mount.owner() == OWNER && mount.state() == volume::State::Mounted)?;
    Some(mount.path().to_string_lossy().into_owned())
}
