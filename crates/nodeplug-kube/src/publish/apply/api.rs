//! Requests to the API server about one node. Objects stay raw JSON, so that fields which we do
//! not know survive a write.

use std::fmt;
use std::time::Duration;

use http::header::CONTENT_TYPE;
use http::{Method, Request, Response, StatusCode};
use http_body_util::{BodyExt, Limited};
use hyper::body::Bytes;
use kube::runtime::watcher;
use nodeplug_wire::text::{printable, with_causes};
use serde_json::Value;

use crate::cluster::throttle::{Throttle, retry_after};
use crate::cluster::watch::{Watch, Watchable};
use crate::publish::plan::{ApiError, FIELD_MANAGER, Mode, Objects};

/// For each request.
const DEADLINE: Duration = Duration::from_secs(10);
/// Room for a list of ResourceSlices. The API server stores no object over 1.5 MiB.
const MAX_ANSWER: usize = 64 << 20;
/// A node's own identity may be refused a watch for good, and thousands of nodes should not keep
/// asking.
const LONGEST_RETRY_IF_FORBIDDEN: Duration = Duration::from_secs(600);

const NODES: &str = "/api/v1/nodes";
const CSINODES: &str = "/apis/storage.k8s.io/v1/csinodes";
const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases";
/// The versions of the API that has ResourceSlices, newest first.
const RESOURCE_API_VERSIONS: [&str; 3] = ["v1", "v1beta2", "v1beta1"];

#[derive(Clone)]
pub(in crate::publish) struct Api {
    client: kube::Client,
    node_name: String,
    throttle: Throttle,
}

impl Api {
    pub(in crate::publish) fn new(
        client: kube::Client,
        node_name: &str,
        throttle: Throttle,
    ) -> Self {
        Self {
            client,
            node_name: node_name.into(),
            throttle,
        }
    }

    pub(super) fn watch<K: Watchable>(&self, config: watcher::Config) -> Watch<K> {
        Watch::new(self.client.clone(), self.throttle.clone(), config)
            .longest_retry_if_forbidden(LONGEST_RETRY_IF_FORBIDDEN)
    }

    pub(super) fn node_name(&self) -> &str {
        &self.node_name
    }

    pub(super) async fn get_lease(&self) -> Result<Option<Value>, ApiError> {
        self.get(LEASES).await
    }

    pub(super) async fn get_objects(&self) -> Result<Objects, ApiError> {
        let (node, csinode) = tokio::join!(self.get(NODES), self.get(CSINODES));
        // If only one of the two was throttled, that is what decides when to try again.
        if let Err(throttled @ ApiError::Throttled(_)) = csinode {
            return Err(throttled);
        }
        let Some(node) = node? else {
            let reason = format!("the Node {} does not exist yet", self.node_name);
            return Err(ApiError::Unavailable(reason));
        };
        Ok(Objects {
            node,
            csinode: csinode?,
        })
    }

    /// As with the kubelet, this goes through `status`, which takes labels and annotations too.
    pub(super) async fn patch_node(&self, patch: &Value, mode: Mode) -> Result<Value, ApiError> {
        let path = format!("{NODES}/{}/status", self.node_name);
        self.write(Method::PATCH, &path, patch, mode).await
    }

    /// Creates the CSINode if it has no resource version.
    pub(super) async fn put_csinode(&self, csinode: &Value, mode: Mode) -> Result<Value, ApiError> {
        if csinode["metadata"]["resourceVersion"].is_null() {
            return self.write(Method::POST, CSINODES, csinode, mode).await;
        }
        let path = format!("{CSINODES}/{}", self.node_name);
        self.write(Method::PUT, &path, csinode, mode).await
    }

    /// The node's ResourceSlices.
    pub(super) async fn list_slices(&self) -> Result<Vec<Value>, ApiError> {
        let selector = format!("spec.nodeName%3D{}", self.node_name);
        let list = self
            .send_to_slices(Method::GET, &selector)
            .await?
            .unwrap_or_default();
        Ok(list["items"].as_array().cloned().unwrap_or_default())
    }

    /// `driver` must be a valid name, since it goes into the URL as it is.
    pub(super) async fn delete_slices(&self, driver: &str) -> Result<(), ApiError> {
        let selector = format!("spec.nodeName%3D{},spec.driver%3D{driver}", self.node_name);
        self.send_to_slices(Method::DELETE, &selector).await?;
        Ok(())
    }

    /// Uses the newest version of the API that the server has. `None` if it has none.
    async fn send_to_slices(
        &self,
        method: Method,
        selector: &str,
    ) -> Result<Option<Value>, ApiError> {
        for version in RESOURCE_API_VERSIONS {
            let path =
                format!("/apis/resource.k8s.io/{version}/resourceslices?fieldSelector={selector}");
            if let Some(reply) = self.send(method.clone(), &path, Vec::new()).await? {
                return Ok(Some(reply));
            }
        }
        Ok(None)
    }

    /// The object of the node's name in a collection.
    async fn get(&self, collection: &str) -> Result<Option<Value>, ApiError> {
        let path = format!("{collection}/{}", self.node_name);
        self.send(Method::GET, &path, Vec::new()).await
    }

    async fn write(
        &self,
        method: Method,
        path: &str,
        body: &Value,
        mode: Mode,
    ) -> Result<Value, ApiError> {
        let uri = match mode {
            Mode::Write => format!("{path}?fieldManager={FIELD_MANAGER}"),
            Mode::DryRun => format!("{path}?dryRun=All"),
        };
        let written = self
            .send(method, &uri, body.to_string().into_bytes())
            .await?;
        // If it is not found, it has been deleted since it was read.
        written.ok_or(ApiError::Conflict)
    }

    /// `None` stands for "404 Not Found".
    async fn send(
        &self,
        method: Method,
        uri: &str,
        body: Vec<u8>,
    ) -> Result<Option<Value>, ApiError> {
        let content_type = match method {
            Method::PATCH => "application/merge-patch+json",
            _ => "application/json",
        };
        let request = Request::builder()
            .method(method)
            .uri(uri)
            .header(CONTENT_TYPE, content_type)
            .body(body)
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

/// The plan assigns into these maps, which would panic with JSON of any other shape.
fn is_kubernetes_object(object: &Value) -> bool {
    let is_map_or_absent = |value: &Value| value.is_object() || value.is_null();
    object["metadata"].is_object()
        && is_map_or_absent(&object["metadata"]["annotations"])
        && is_map_or_absent(&object["spec"])
}

impl fmt::Debug for Api {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Api")
            .field("node_name", &self.node_name)
            .finish_non_exhaustive()
    }
}
