//! Raw JSON requests to the API server, for long-running callers that handle their own retries.

use std::fmt;
use std::time::Duration;

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{Method, Request, Response, StatusCode};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::time::Instant;

use super::client::ApiClient;
use super::connection::{Connection, error_message, read_body};
use super::error::ApiError;
use super::rate_limit::RateLimit;
use super::throttle::{Throttle, retry_after};
use super::watch::{Selection, Watch};
use crate::objects::minor_release;

/// The deadline of each request.
const DEADLINE: Duration = Duration::from_secs(10);
/// How long a rate-limited request is retried after 429 responses before it fails.
const THROTTLE_DEADLINE: Duration = Duration::from_secs(120);

pub(crate) const NODES: &str = "/api/v1/nodes";
pub(crate) const CSINODES: &str = "/apis/storage.k8s.io/v1/csinodes";
pub(crate) const CSIDRIVERS: &str = "/apis/storage.k8s.io/v1/csidrivers";
/// The versions of the `resource.k8s.io` API, which DRA uses, newest first.
pub(crate) const RESOURCE_API_VERSIONS: [&str; 3] = ["v1", "v1beta2", "v1beta1"];

/// An API client. After a 429, all of its requests and watches honour the `Retry-After` delay.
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

    /// Adds a rate limit, for callers that have no state machine to pace them. Their requests queue
    /// for one shared budget, and a request that gets a 429 is sent again after the delay.
    pub(crate) fn rate_limited(mut self, per_second: u32) -> Self {
        self.rate_limit = Some(RateLimit::per_second(per_second));
        self
    }

    /// Returns whether a request could be sent now without delaying any other request.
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

    /// Returns the minor release of the API server, such as 34 for 1.34.
    pub(crate) async fn server_release(&self) -> Result<u32, ApiError> {
        let answer = self.request_json(Method::GET, "/version", None).await?;
        let answer = answer.unwrap_or_default();
        let version = answer["gitVersion"].as_str().unwrap_or_default();
        minor_release(version)
            .ok_or_else(|| unavailable(format!("cannot parse its version {version:?}")))
    }

    /// Sends a request and returns the object in the response, or `None` for "404 Not Found".
    ///
    /// The body of a PATCH is sent as a JSON patch if it is an array, and as a merge patch
    /// otherwise.
    pub(crate) async fn send(
        &self,
        method: Method,
        uri: &str,
        body: Option<&Value>,
    ) -> Result<Option<Value>, ApiError> {
        match self.request_json(method, uri, body).await? {
            Some(object) if !is_kubernetes_object(&object) => {
                Err(unavailable("its response is not a Kubernetes object"))
            }
            answer => Ok(answer),
        }
    }

    async fn request_json(
        &self,
        method: Method,
        uri: &str,
        body: Option<&Value>,
    ) -> Result<Option<Value>, ApiError> {
        let Some(rate_limit) = &self.rate_limit else {
            return self.request_json_once(method, uri, body).await;
        };
        let deadline = Instant::now() + THROTTLE_DEADLINE;
        loop {
            rate_limit.acquire(&self.throttle, deadline).await?;
            match self.request_json_once(method.clone(), uri, body).await {
                Err(ApiError::Throttled(_)) if Instant::now() < deadline => {}
                result => return result,
            }
        }
    }

    async fn request_json_once(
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
        let receiving = async { read_body(self.connection.open(request).await?).await };
        let Ok(response) = tokio::time::timeout(DEADLINE, receiving).await else {
            return Err(unavailable(format!("no response within {DEADLINE:?}")));
        };
        self.interpret(&response.map_err(unavailable)?)
    }

    fn interpret(&self, response: &Response<Bytes>) -> Result<Option<Value>, ApiError> {
        let status = response.status();
        if status.is_success() {
            let object = serde_json::from_slice(response.body());
            return Ok(Some(object.unwrap_or_default()));
        }

        let message = error_message(status, response.body());
        match status {
            StatusCode::NOT_FOUND => Ok(None),
            StatusCode::CONFLICT => Err(ApiError::Conflict),
            StatusCode::TOO_MANY_REQUESTS => {
                let delay = self.throttle.pause_for(retry_after(response.headers()));
                Err(ApiError::Throttled(delay))
            }
            StatusCode::UNAUTHORIZED => Err(ApiError::Unavailable(format!(
                "the API server rejected the credentials ({message}); renew them"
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

/// Checks the shape of a response. The publisher's plan assigns into these maps by index, which
/// would panic on JSON of any other shape.
fn is_kubernetes_object(object: &Value) -> bool {
    let is_map_or_absent = |value: &Value| value.is_object() || value.is_null();
    object["metadata"].is_object()
        && is_map_or_absent(&object["metadata"]["annotations"])
        && is_map_or_absent(&object["spec"])
}
