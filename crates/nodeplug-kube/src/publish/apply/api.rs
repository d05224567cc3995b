//! Requests about one node. Objects stay raw JSON, so that fields which we do not know survive a write.

use std::fmt;
use std::time::Duration;

use http::header::CONTENT_TYPE;
use http::{Method, Request};
use nodeplug_wire::text::{printable, with_causes};
use serde_json::Value;

const DEADLINE: Duration = Duration::from_secs(10);
const CSINODES: &str = "/apis/storage.k8s.io/v1/csinodes";

pub(super) struct Api {
    pub(super) client: kube::Client,
    pub(super) node: String,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum Fault {
    /// The object has changed since it was read.
    #[error("the Node or the CSINode keeps changing")]
    Conflict,
    #[error("the API server refused: {0}")]
    Rejected(String),
    #[error("{0}")]
    Unavailable(String),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Mode {
    Write,
    DryRun,
}

impl Api {
    pub(super) fn new(client: kube::Client, node: &str) -> Self {
        Self {
            client,
            node: node.into(),
        }
    }

    pub(super) async fn get(&self, collection: &str) -> Result<Option<Value>, Fault> {
        match self
            .send(
                Method::GET,
                &format!("{collection}/{}", self.node),
                Mode::Write,
                None,
            )
            .await
        {
            Err(Fault::Conflict) => Ok(None),
            result => result.map(Some),
        }
    }

    pub(super) async fn get_both(&self) -> Result<(Value, Option<Value>), Fault> {
        let (node, csinode) = tokio::join!(self.get("/api/v1/nodes"), self.get(CSINODES));
        let missing = || Fault::Unavailable(format!("the Node {} does not exist yet", self.node));
        Ok((node?.ok_or_else(missing)?, csinode?))
    }

    /// Like the kubelet, this goes through `status`, which takes labels and annotations too.
    pub(super) async fn patch_node(&self, patch: &Value, mode: Mode) -> Result<Value, Fault> {
        self.send(
            Method::PATCH,
            &format!("/api/v1/nodes/{}/status", self.node),
            mode,
            Some(patch),
        )
        .await
    }

    /// Creates the CSINode if it has no resource version.
    pub(super) async fn put_csinode(&self, csinode: &Value, mode: Mode) -> Result<Value, Fault> {
        if csinode["metadata"]["resourceVersion"].is_null() {
            self.send(Method::POST, CSINODES, mode, Some(csinode)).await
        } else {
            self.send(
                Method::PUT,
                &format!("{CSINODES}/{}", self.node),
                mode,
                Some(csinode),
            )
            .await
        }
    }

    pub(super) async fn list_slices(&self) -> Result<Value, Fault> {
        self.on_slices(Method::GET, "").await
    }

    pub(super) async fn delete_slices(&self, driver: &str) -> Result<(), Fault> {
        self.on_slices(Method::DELETE, &format!(",spec.driver%3D{driver}"))
            .await
            .map(drop)
    }

    /// Uses the newest version that the server has. With none, there are no slices.
    async fn on_slices(&self, method: Method, selector: &str) -> Result<Value, Fault> {
        for version in ["v1", "v1beta2", "v1beta1"] {
            let path = format!(
                "/apis/resource.k8s.io/{version}/resourceslices?fieldSelector=spec.nodeName%3D{}{selector}",
                self.node
            );
            match self.send(method.clone(), &path, Mode::Write, None).await {
                Err(Fault::Conflict) => {}
                result => return result,
            }
        }
        Ok(Value::Null)
    }

    async fn send(
        &self,
        method: Method,
        path: &str,
        mode: Mode,
        body: Option<&Value>,
    ) -> Result<Value, Fault> {
        let unavailable = |reason: String| {
            Fault::Unavailable(format!("the API server is not available: {reason}"))
        };
        let query = match (body, mode) {
            (None, _) => "",
            (_, Mode::Write) => "?fieldManager=nodeplug",
            (_, Mode::DryRun) => "?dryRun=All",
        };
        let format = if method == Method::PATCH {
            "application/merge-patch+json"
        } else {
            "application/json"
        };
        let request = Request::builder()
            .method(method)
            .uri(format!("{path}{query}"))
            .header(CONTENT_TYPE, format);
        let request = request.body(body.map(Value::to_string).unwrap_or_default().into_bytes());
        let reply = self
            .client
            .request::<Value>(request.map_err(|error| unavailable(error.to_string()))?);
        match tokio::time::timeout(DEADLINE, reply).await {
            Ok(Ok(object)) if is_object_of_kubernetes(&object) => Ok(object),
            Ok(Ok(_)) => Err(unavailable("its answer is no Kubernetes object".into())),
            Ok(Err(kube::Error::Api(status))) => Err(match status.code {
                404 | 409 => Fault::Conflict,
                400 | 403 | 413 | 422 => Fault::Rejected(printable(&status.message)),
                _ => unavailable(printable(&status.message)),
            }),
            Ok(Err(error)) => Err(unavailable(with_causes(&error))),
            Err(_) => Err(unavailable(format!("no answer within {DEADLINE:?}"))),
        }
    }
}

/// Assigning into JSON of any other shape would panic.
fn is_object_of_kubernetes(object: &Value) -> bool {
    let maps = [&object["spec"], &object["metadata"]["annotations"]];
    object["metadata"].is_object() && maps.iter().all(|map| map.is_object() || map.is_null())
}

impl fmt::Debug for Api {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Api")
            .field("node", &self.node)
            .finish_non_exhaustive()
    }
}
