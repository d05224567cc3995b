//! The client that commands use to call the running host.

use std::convert::Infallible;
use std::io;
use std::time::Duration;

use anyhow::{Context, bail};
use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt};
use http::Request;
use http::header::CONTENT_TYPE;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use nodeplug::volume;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::codec::{FramedRead, LinesCodec, LinesCodecError};
use tokio_util::io::StreamReader;
use tokio_util::task::AbortOnDropHandle;

use super::connect_error::explain_no_host;
use super::devices::{AllocateRequest, Allocated, Inventory, Released};
use super::dra::Claims;
use super::status::Status;
use super::volumes::{self, Volumes};
use super::{pods, routes, snapshots};
use crate::root::Root;
use crate::terminal::exit::InconclusiveError;

/// The host responds to a `GET` without calling any plugin, so a host that takes this long is
/// stuck.
const GET_DEADLINE: Duration = Duration::from_secs(10);
/// A `POST` may wait for several calls to a plugin, and may queue behind other requests.
const POST_DEADLINE: Duration = Duration::from_secs(300);
/// A mount makes three calls to the driver, of up to 2 minutes each. It may also queue behind
/// another request's three calls.
const VOLUME_DEADLINE: Duration = Duration::from_secs(900);
/// How often to check that the host still responds, while waiting for a response.
const PING_PERIOD: Duration = Duration::from_secs(2);
/// How often to retry connecting to a host that is not running. There is no back-off, because an
/// attempt is very cheap and a script should continue as soon as the host is up.
pub(crate) const CONNECT_RETRY_PERIOD: Duration = Duration::from_millis(20);

/// A connection to the host, for one request.
///
/// If the host is absent, stuck or stopping, the error is an [`InconclusiveError`]. If the host
/// refuses the request, the error is an ordinary `anyhow` error that contains the host's reason.
pub(crate) struct Client {
    root: Root,
    sender: SendRequest<String>,
    _connection: AbortOnDropHandle<hyper::Result<()>>,
}

impl Client {
    pub(crate) async fn connect(root: &Root) -> anyhow::Result<Self> {
        let stream = match nodeplug_wire::connect(&root.control_socket()).await {
            Ok(stream) => stream,
            Err(error) => bail!(explain_no_host(root, &error).await),
        };
        let (sender, connection) = http1::handshake(TokioIo::new(stream))
            .await
            .with_context(host_stopped_error)?;
        Ok(Self {
            root: root.clone(),
            sender,
            _connection: AbortOnDropHandle::new(tokio::spawn(connection)),
        })
    }

    /// Like [`connect`](Self::connect), but waits up to `wait` for the host to start.
    pub(crate) async fn connect_within(root: &Root, wait: Duration) -> anyhow::Result<Self> {
        let started = Instant::now();
        loop {
            match Self::connect(root).await {
                Err(_) if started.elapsed() < wait => sleep(CONNECT_RETRY_PERIOD).await,
                result => return result,
            }
        }
    }

    pub(crate) async fn status(self) -> anyhow::Result<Status> {
        self.get(routes::STATUS).await
    }

    pub(crate) async fn watch_status(mut self) -> anyhow::Result<StatusWatch> {
        let request = Request::get(routes::WATCH_STATUS).body(String::new())?;
        let body = with_deadline(GET_DEADLINE, self.send(request)).await?;
        let reader = StreamReader::new(body.into_data_stream().map_err(io::Error::other));
        Ok(StatusWatch {
            lines: FramedRead::new(reader, LinesCodec::new()).boxed(),
            client: self,
        })
    }

    pub(crate) async fn inventory(self) -> anyhow::Result<Inventory> {
        self.get(routes::DEVICES).await
    }

    pub(crate) async fn allocate(self, request: &AllocateRequest) -> anyhow::Result<Allocated> {
        let deadline = POST_DEADLINE.saturating_add(request.wait);
        self.post(routes::ALLOCATE, request, deadline).await
    }

    pub(crate) async fn release(self, owner: &str) -> anyhow::Result<Released> {
        self.post(routes::RELEASE, &owner, POST_DEADLINE).await
    }

    pub(crate) async fn prepare(self, claims: &Claims) -> anyhow::Result<Claims> {
        self.post(routes::PREPARE, claims, POST_DEADLINE).await
    }

    pub(crate) async fn unprepare(self, claims: &Claims) -> anyhow::Result<Claims> {
        self.post(routes::UNPREPARE, claims, POST_DEADLINE).await
    }

    pub(crate) async fn volumes(self) -> anyhow::Result<Volumes> {
        self.get(routes::VOLUMES).await
    }

    pub(crate) async fn volume(self, name: &str) -> anyhow::Result<Option<volume::Status>> {
        self.get(&routes::VOLUME_BY_NAME.replace("{name}", name))
            .await
    }

    pub(crate) async fn post_volume_request<T: DeserializeOwned>(
        self,
        route: &str,
        request: &volumes::Request<impl Serialize>,
    ) -> anyhow::Result<T> {
        let deadline = VOLUME_DEADLINE.saturating_add(request.wait);
        self.post(route, request, deadline).await
    }

    pub(crate) async fn post_list_request<T: DeserializeOwned>(
        self,
        route: &str,
        request: &volumes::ListRequest,
    ) -> anyhow::Result<T> {
        let deadline = POST_DEADLINE.saturating_add(request.wait);
        self.post(route, request, deadline).await
    }

    /// Has no deadline, because a driver may process a snapshot for hours.
    pub(crate) async fn create_snapshot(
        self,
        request: &volumes::Request<snapshots::Create>,
    ) -> anyhow::Result<snapshots::Created> {
        self.post(routes::CREATE_SNAPSHOT, request, Duration::MAX)
            .await
    }

    pub(crate) async fn post_pod_request<T: DeserializeOwned>(
        self,
        route: &str,
        request: &pods::Request,
    ) -> anyhow::Result<T> {
        let deadline = VOLUME_DEADLINE.saturating_add(request.wait);
        self.post(route, request, deadline).await
    }

    async fn get<T: DeserializeOwned>(mut self, path: &str) -> anyhow::Result<T> {
        let request = Request::get(path).body(String::new())?;
        with_deadline(GET_DEADLINE, self.send_and_parse(request)).await
    }

    async fn post<T: DeserializeOwned>(
        mut self,
        path: &str,
        message: &impl Serialize,
        deadline: Duration,
    ) -> anyhow::Result<T> {
        let request = Request::post(path)
            .header(CONTENT_TYPE, "application/json")
            .body(serde_json::to_string(message)?)?;

        let root = self.root.clone();
        let result = tokio::select! {
            result = with_deadline(deadline, self.send_and_parse(request)) => result,
            Err(error) = ping_until_unresponsive(&root) => Err(error),
        };
        result.map_err(|error| match error.downcast_ref() {
            Some(InconclusiveError(reason)) => InconclusiveError(format!(
                "{reason}; the request may still take effect, and repeating it is safe"
            ))
            .into(),
            None => error,
        })
    }

    async fn send_and_parse<T: DeserializeOwned>(
        &mut self,
        request: Request<String>,
    ) -> anyhow::Result<T> {
        let body = self.send(request).await?;
        let json = body.collect().await.with_context(host_stopped_error)?;
        Ok(serde_json::from_slice(&json.to_bytes())?)
    }

    async fn send(&mut self, request: Request<String>) -> anyhow::Result<Incoming> {
        let response = self.sender.send_request(request).await;
        let response = response.with_context(host_stopped_error)?;
        if !response.status().is_success() {
            let reason = response.collect().await.with_context(host_stopped_error)?;
            bail!("{}", String::from_utf8_lossy(&reason.to_bytes()));
        }
        Ok(response.into_body())
    }
}

/// A stream of the host's status, which yields after each change.
pub(crate) struct StatusWatch {
    /// Each line is one status, in JSON.
    lines: BoxStream<'static, Result<String, LinesCodecError>>,
    client: Client,
}

impl StatusWatch {
    /// Returns the current status on the first call. Later calls wait for a change.
    pub(crate) async fn next(&mut self) -> anyhow::Result<Status> {
        let line = tokio::select! {
            line = self.lines.next() => line,
            Err(error) = ping_until_unresponsive(&self.client.root) => return Err(error),
        };
        let Some(Ok(line)) = line else {
            bail!(host_stopped_error());
        };
        Ok(serde_json::from_str(&line)?)
    }
}

/// Pings the host periodically, and returns an error once it stops responding, for example because
/// it is suspended. A suspended host keeps its connections open, so only a ping can detect it.
async fn ping_until_unresponsive(root: &Root) -> anyhow::Result<Infallible> {
    loop {
        sleep(PING_PERIOD).await;
        // If the host has exited, the caller's pending request fails on its own connection.
        let Ok(mut client) = Client::connect(root).await else {
            continue;
        };
        let request = Request::get(routes::PING).body(String::new())?;
        // Only a timeout counts as a failed ping. If the ping's connection is closed, the host has
        // exited, and the caller's pending request fails too.
        let ping = async { Ok(client.send(request).await.is_ok()) };
        with_deadline(GET_DEADLINE, ping).await?;
    }
}

async fn with_deadline<T>(
    deadline: Duration,
    response: impl Future<Output = anyhow::Result<T>>,
) -> anyhow::Result<T> {
    match timeout(deadline, response).await {
        Ok(result) => result,
        Err(_) => bail!(InconclusiveError(format!(
            "the host did not respond within {deadline:?}; \
             check whether it is suspended, and read its log"
        ))),
    }
}

fn host_stopped_error() -> InconclusiveError {
    InconclusiveError("the host has stopped".into())
}
