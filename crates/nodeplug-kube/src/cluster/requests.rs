//! Requests in raw JSON, for a program that runs for long and decides its own retries.

use std::fmt;
use std::time::Duration;

use http::header::CONTENT_TYPE;
use http::{Method, Request, Response, StatusCode};
use http_body_util::{BodyExt, Limited};
use hyper::body::Bytes;
use kube::runtime::watcher;
use nodeplug_wire::text::{printable, with_causes};
use serde_json::Value;

use super::api_error::ApiError;
use super::throttle::{Throttle, retry_after};
use super::watch::{Watch, Watchable};

/// For each request.
const DEADLINE: Duration = Duration::from_secs(10);
/// Room for a list of ResourceSlices. The API server stores no object over 1.5 MiB.
const MAX_ANSWER: usize = 64 << 20;

pub(crate) const NODES: &str = "/api/v1/nodes";
pub(crate) const CSINODES: &str = "/apis/storage.k8s.io/v1/csinodes";

/// A client whose requests and watches all keep to the pause that a 429 asks for.
#[derive(Clone)]
pub(crate) struct Requests {
    client: kube::Client,
    throttle: Throttle,
}

impl Requests {
    pub(crate) fn new(client: kube::Client, throttle: Throttle) -> Self {
        Self { client, throttle }
    }

    pub(crate) fn watch<K: Watchable>(&self, config: watcher::Config) -> Watch<K> {
        Watch::new(self.client.clone(), self.throttle.clone(), config)
    }

    /// `None` stands for "404 Not Found". A patch is a JSON patch if it is a list, and else a merge
    /// patch.
    pub(crate) async fn send(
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
        let Ok(response) = tokio::time::timeout(DEADLINE, self.exchange(request)).await else {
            return Err(unavailable(format!("no answer within {DEADLINE:?}")));
        };
        self.interpret(&response?)
    }

    /// kube's own `request` drops the headers of an error, and with them `Retry-After`.
    async fn exchange(&self, request: Request<Vec<u8>>) -> Result<Response<Bytes>, ApiError> {
        let response = self.client.send(request.map(Into::into)).await;
        let (head, body) = response
            .map_err(|error| unavailable(with_causes(&error)))?
            .into_parts();
        match Limited::new(body, MAX_ANSWER).collect().await {
            Ok(body) => Ok(Response::from_parts(head, body.to_bytes())),
            Err(error) => Err(unavailable(with_causes(&*error))),
        }
    }

    fn interpret(&self, response: &Response<Bytes>) -> Result<Option<Value>, ApiError> {
        let status = response.status();
        let object: Value = serde_json::from_slice(response.body()).unwrap_or_default();
        if status.is_success() {
            if !is_kubernetes_object(&object) {
                return Err(unavailable("its answer is no Kubernetes object"));
            }
            return Ok(Some(object));
        }

        // A proxy answers in plain text.
        let message = match object["message"].as_str() {
            Some(message) => printable(message),
            None => printable(&format!(
                "{status} {}",
                String::from_utf8_lossy(response.body()).trim()
            )),
        };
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
