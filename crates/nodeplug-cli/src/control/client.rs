use std::time::Duration;

use anyhow::{Context, anyhow};
use http::Request;
use http::header::CONTENT_TYPE;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio_util::task::AbortOnDropHandle;

use super::Status;
use crate::root::Root;
use crate::terminal::exit::CouldNotLook;

const READ_DEADLINE: Duration = Duration::from_secs(10);

pub(crate) struct Client {
    sender: SendRequest<String>,
    _connection: AbortOnDropHandle<hyper::Result<()>>,
}

impl Client {
    pub(crate) async fn connect(root: &Root) -> anyhow::Result<Self> {
        let stream = nodeplug_wire::connect(&root.control_socket()).await.map_err(|error| {
            let root = root.path().display();
            CouldNotLook(match error.kind() {
                std::io::ErrorKind::PermissionDenied => format!("only the owner of the host in {root} may talk to it"),
                _ => format!("no host is running in {root}; start one with `nodeplug run`, or pass its --root-dir"),
            })
        })?;
        let (sender, connection) = http1::handshake(TokioIo::new(stream))
            .await
            .with_context(lost)?;
        Ok(Self {
            sender,
            _connection: AbortOnDropHandle::new(tokio::spawn(connection)),
        })
    }

    pub(crate) async fn get<T: DeserializeOwned>(mut self, path: &str) -> anyhow::Result<T> {
        parse(self.open(path).await?).await
    }

    /// The host bounds the time that this takes, by its deadlines for the plugin.
    pub(crate) async fn post<T: DeserializeOwned>(
        mut self,
        path: &str,
        body: &impl Serialize,
    ) -> anyhow::Result<T> {
        let request = Request::post(path)
            .header(CONTENT_TYPE, "application/json")
            .body(serde_json::to_string(body)?)?;
        parse(self.send(request).await?).await
    }

    pub(crate) async fn watch(mut self) -> anyhow::Result<Watch> {
        Ok(Watch {
            body: self.open("/status/watch").await?,
            buffer: Vec::new(),
            _client: self,
        })
    }

    async fn open(&mut self, path: &str) -> anyhow::Result<Incoming> {
        let reply = tokio::time::timeout(
            READ_DEADLINE,
            self.send(Request::get(path).body(String::new())?),
        )
        .await;
        reply.context(CouldNotLook(format!(
            "the host gave no answer within {READ_DEADLINE:?}"
        )))?
    }

    async fn send(&mut self, request: Request<String>) -> anyhow::Result<Incoming> {
        let response = self.sender.send_request(request).await.with_context(lost)?;
        if response.status().is_success() {
            return Ok(response.into_body());
        }
        let reason = response.collect().await.with_context(lost)?.to_bytes();
        Err(anyhow!("{}", String::from_utf8_lossy(&reason)))
    }
}

pub(crate) struct Watch {
    body: Incoming,
    buffer: Vec<u8>,
    _client: Client,
}

impl Watch {
    pub(crate) async fn next(&mut self) -> anyhow::Result<Status> {
        loop {
            if let Some(end) = self.buffer.iter().position(|&byte| byte == b'\n') {
                return Ok(serde_json::from_slice(
                    self.buffer.drain(..=end).as_slice(),
                )?);
            }
            let frame = self
                .body
                .frame()
                .await
                .and_then(Result::ok)
                .with_context(lost)?;
            self.buffer.extend(frame.into_data().unwrap_or_default());
        }
    }
}

async fn parse<T: DeserializeOwned>(body: Incoming) -> anyhow::Result<T> {
    Ok(serde_json::from_slice(
        &body.collect().await.with_context(lost)?.to_bytes(),
    )?)
}

fn lost() -> CouldNotLook {
    CouldNotLook("the host has stopped".into())
}
