//! How a command talks to the running host.

use std::io::ErrorKind;
use std::time::Duration;

use anyhow::{Context, bail};
use http::Request;
use http::header::CONTENT_TYPE;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use nodeplug::device::Allocation;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio_util::task::AbortOnDropHandle;

use super::devices::{AllocateRequest, Inventory, Released};
use super::dra::Claims;
use super::routes;
use super::status::Status;
use crate::root::Root;
use crate::terminal::exit::CouldNotLook;

/// The host answers a `GET` without asking any plugin, so one that takes this long is stuck.
const GET_DEADLINE: Duration = Duration::from_secs(10);

/// A connection to the host, for one request.
///
/// A host that is absent, stuck or stopping gives [`CouldNotLook`]. A request that the host refuses
/// gives a plain error with its reason.
pub(crate) struct Client {
    sender: SendRequest<String>,
    _connection: AbortOnDropHandle<hyper::Result<()>>,
}

impl Client {
    pub(crate) async fn connect(root: &Root) -> anyhow::Result<Self> {
        let stream = match nodeplug_wire::connect(&root.control_socket()).await {
            Ok(stream) => stream,
            Err(error) => bail!(cannot_connect(root, error.kind())),
        };
        let (sender, connection) = http1::handshake(TokioIo::new(stream))
            .await
            .with_context(host_stopped)?;
        Ok(Self {
            sender,
            _connection: AbortOnDropHandle::new(tokio::spawn(connection)),
        })
    }

    pub(crate) async fn status(mut self) -> anyhow::Result<Status> {
        let body = self.get(routes::STATUS).await?;
        read_json(body).await
    }

    pub(crate) async fn watch_status(mut self) -> anyhow::Result<StatusWatch> {
        let body = self.get(routes::WATCH_STATUS).await?;
        Ok(StatusWatch {
            body,
            buffer: Vec::new(),
            _client: self,
        })
    }

    pub(crate) async fn inventory(mut self) -> anyhow::Result<Inventory> {
        let body = self.get(routes::DEVICES).await?;
        read_json(body).await
    }

    pub(crate) async fn allocate(self, request: &AllocateRequest) -> anyhow::Result<Allocation> {
        self.post(routes::ALLOCATE, request).await
    }

    pub(crate) async fn release(self, owner: &str) -> anyhow::Result<Released> {
        self.post(routes::RELEASE, &owner).await
    }

    pub(crate) async fn prepare(self, claims: &Claims) -> anyhow::Result<Claims> {
        self.post(routes::PREPARE, claims).await
    }

    pub(crate) async fn unprepare(self, claims: &Claims) -> anyhow::Result<Claims> {
        self.post(routes::UNPREPARE, claims).await
    }

    /// The deadline is for the start of the answer, since the body of a watch never ends.
    async fn get(&mut self, path: &str) -> anyhow::Result<Incoming> {
        let request = Request::get(path).body(String::new())?;
        tokio::time::timeout(GET_DEADLINE, self.send(request))
            .await
            .context(CouldNotLook(format!(
                "the host gave no answer within {GET_DEADLINE:?}"
            )))?
    }

    /// This has no deadline of its own. The host's deadlines for the plugin bound it.
    async fn post<T: DeserializeOwned>(
        mut self,
        path: &str,
        message: &impl Serialize,
    ) -> anyhow::Result<T> {
        let request = Request::post(path)
            .header(CONTENT_TYPE, "application/json")
            .body(serde_json::to_string(message)?)?;
        let body = self.send(request).await?;
        read_json(body).await
    }

    async fn send(&mut self, request: Request<String>) -> anyhow::Result<Incoming> {
        let response = self.sender.send_request(request).await;
        let response = response.with_context(host_stopped)?;
        if !response.status().is_success() {
            let reason = response.collect().await.with_context(host_stopped)?;
            bail!("{}", String::from_utf8_lossy(&reason.to_bytes()));
        }
        Ok(response.into_body())
    }
}

/// The host's status as it changes.
pub(crate) struct StatusWatch {
    body: Incoming,
    /// What has arrived and has not been returned. A frame need not end where a line does.
    buffer: Vec<u8>,
    _client: Client,
}

impl StatusWatch {
    /// Gives the present status at first, and after that waits for a change.
    pub(crate) async fn next(&mut self) -> anyhow::Result<Status> {
        loop {
            if let Some(end) = self.buffer.iter().position(|&byte| byte == b'\n') {
                let line = self.buffer.drain(..=end);
                return Ok(serde_json::from_slice(line.as_slice())?);
            }

            let Some(Ok(frame)) = self.body.frame().await else {
                bail!(host_stopped());
            };
            if let Some(data) = frame.data_ref() {
                self.buffer.extend_from_slice(data);
            }
        }
    }
}

async fn read_json<T: DeserializeOwned>(body: Incoming) -> anyhow::Result<T> {
    let json = body.collect().await.with_context(host_stopped)?;
    Ok(serde_json::from_slice(&json.to_bytes())?)
}

fn cannot_connect(root: &Root, error: ErrorKind) -> CouldNotLook {
    let root = root.path().display();
    if error == ErrorKind::PermissionDenied {
        return CouldNotLook(format!(
            "only the owner of the host in {root} may talk to it"
        ));
    }
    CouldNotLook(format!(
        "no host is running in {root}; start one with `nodeplug run`, or pass its --root-dir"
    ))
}

fn host_stopped() -> CouldNotLook {
    CouldNotLook("the host has stopped".into())
}
