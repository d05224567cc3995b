//! Requests in raw JSON, for a program that runs for long and decides its own retries.

use std::fmt;
use std::time::Duration;

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{Method, Request, Response, StatusCode};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::time::Instant;

use super::client::ApiClient;
use super::connection::{Connection, read_whole, refusal};
use super::error::ApiError;
use super::rate_limit::RateLimit;
use super::release::minor_release;
use super::throttle::{Throttle, retry_after};
use super::watch::{Selection, Watch};

/// For each request.
const DEADLINE: Duration = Duration::from_secs(10);
/// How long a rate-limited request waits out 429s before it fails.
const THROTTLE_DEADLINE: Duration = Duration::from_secs(120);

pub(crate) const NODES: &str = "/api/v1/nodes";
pub(crate) const CSINODES: &str = "/apis/storage.k8s.io/v1/csinodes";
pub(crate) const CSIDRIVERS: &str = "/apis/storage.k8s.io/v1/csidrivers";
/// The versions of the API for DRA, newest first.
pub(crate) const RESOURCE_API_VERSIONS: [&str; 3] = ["v1", "v1beta2", "v1beta1"];

/// A client whose requests and watches all keep to the pause that a 429 asks for.
#[derive(Clone)]
pub(crate) struct Requests {
    connection: Connection,
    throttle: Throttle,
    rate_limit: Option<RateLimit>,
}

impl Requests {
    pub(crate) fn new(client: impl ApiClient, throttle: Throttle) -> Self {
        Self {
            connection: Connection::new(client),
            throttle,
            rate_limit: None,
        }
    }

    /// For callers that have no state machine to pace them. Their requests queue for one budget,
    /// and a request that gets a 429 is sent again after the pause.
    pub(crate) fn rate_limited(mut self, per_second: u32) -> Self {
        self.rate_limit = Some(RateLimit::per_second(per_second));
        self
    }

    /// Whether a request now would delay no other request.
    pub(crate) fn has_spare_budget(&self) -> bool {
        self.throttle.remaining().is_none()
            && self.rate_limit.as_ref().is_none_or(RateLimit::is_idle)
    }

    pub(crate) fn watch<K>(&self, selection: Selection) -> Watch<K>
    where
        K: DeserializeOwned + Send + 'static,
    {
        Watch::new(self.connection.clone(), self.throttle.clone(), selection)
    }

    /// The minor release of the API server: 34 for 1.34.
    pub(crate) async fn server_release(&self) -> Result<u32, ApiError> {
        let answer = self.exchange(Method::GET, "/version", None).await?;
        let answer = answer.unwrap_or_default();
        let version = answer["gitVersion"].as_str().unwrap_or_default();
        minor_release(version).ok_or_else(|| unavailable(format!("its version is {version:?}")))
    }

    /// `None` stands for "404 Not Found". A patch is a JSON patch if it is a list, and else a merge
    /// patch.
    pub(crate) async fn send(
        &self,
        method: Method,
        uri: &str,
        body: Option<&Value>,
    ) -> Result<Option<Value>, ApiError> {
        match self.exchange(method, uri, body).await? {
            Some(object) if !is_kubernetes_object(&object) => {
                Err(unavailable("its answer is no Kubernetes object"))
            }
            answer => Ok(answer),
        }
    }

    async fn exchange(
        &self,
        method: Method,
        uri: &str,
        body: Option<&Value>,
    ) -> Result<Option<Value>, ApiError> {
        let Some(rate_limit) = &self.rate_limit else {
            return self.exchange_once(method, uri, body).await;
        };
        let deadline = Instant::now() + THROTTLE_DEADLINE;
        loop {
            rate_limit.acquire(&self.throttle, deadline).await?;
            match self.exchange_once(method.clone(), uri, body).await {
                Err(ApiError::Throttled(_)) if Instant::now() < deadline => {}
                result => return result,
            }
        }
    }

    async fn exchange_once(
        &self,
        method: Method,
        uri: &str,
        body: Option<&Value>,
    ) -> Result<Option<Value>, ApiError> {
        let content_type = match method {
            Method::PATCH if body.is_some_and(Value::is_array) => "application/json-patch+json",
            Method::PATCH => "application/merge-patch+json",
            _ => "application/json",
        };
        let request = Request::builder()
            .method(method)
            .uri(uri)
            .header(CONTENT_TYPE, content_type)
            .body(body.map(Value::to_string).unwrap_or_default().into_bytes())
            .map_err(unavailable)?;

        if let Some(remaining) = self.throttle.remaining() {
            return Err(ApiError::Throttled(remaining));
        }
        let answering = async { read_whole(self.connection.open(request).await?).await };
        let Ok(response) = tokio::time::timeout(DEADLINE, answering).await else {
            return Err(unavailable(format!("no answer within {DEADLINE:?}")));
        };
        self.interpret(&response.map_err(unavailable)?)
    }

    fn interpret(&self, response: &Response<Bytes>) -> Result<Option<Value>, ApiError> {
        let status = response.status();
        if status.is_success() {
            let object = serde_json::from_slice(response.body());
            return Ok(Some(object.unwrap_or_default()));
        }

        let message = refusal(status, response.body());
        match status {
            StatusCode::NOT_FOUND => Ok(None),
            StatusCode::CONFLICT => Err(ApiError::Conflict),
            StatusCode::TOO_MANY_REQUESTS => {
                let delay = self.throttle.hold_for(retry_after(response.headers()));
                Err(ApiError::Throttled(delay))
            }
            StatusCode::UNAUTHORIZED => Err(ApiError::Unavailable(format!(
                "the API server does not take our credentials ({message}); renew them"
            ))),
            StatusCode::BAD_REQUEST
            | StatusCode::FORBIDDEN
            | StatusCode::PAYLOAD_TOO_LARGE
            | StatusCode::UNPROCESSABLE_ENTITY => Err(ApiError::Rejected(message)),
            _ => Err(unavailable(message)),
        }
    }
}

fn unavailable(reason: impl fmt::Display) -> ApiError {
    ApiError::Unavailable(format!("the API server is not available: {reason}"))
}

/// The publisher's plan assigns into these maps, which would panic with JSON of any other shape.
fn is_kubernetes_object(object: &Value) -> bool {
    let is_map_or_absent = |value: &Value| value.is_object() || value.is_null();
    object["metadata"].is_object()
        && is_map_or_absent(&object["metadata"]["annotations"])
        && is_map_or_absent(&object["spec"])
}
