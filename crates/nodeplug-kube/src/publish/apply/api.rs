//! The publisher's requests about one node. Objects are kept as raw JSON, so that a write preserves
//! fields that nodeplug does not know.

use std::fmt;
use std::time::Duration;

use http::Method;
use serde_json::Value;

use crate::api::requests::{CSINODES, NODES, RESOURCE_API_VERSIONS, Requests};
use crate::api::watch::{Selection, Watch};
use crate::publish::plan::{ApiError, FIELD_MANAGER, Mode, Objects};

/// The longest retry delay for a watch that gets a 403. A node's own credentials may never be
/// allowed to watch, and thousands of nodes should not keep retrying quickly.
const LONGEST_RETRY_IF_FORBIDDEN: Duration = Duration::from_secs(600);

const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases";

#[derive(Clone)]
pub(in crate::publish) struct Api {
    requests: Requests,
    node_name: String,
}

impl Api {
    pub(in crate::publish) fn new(requests: Requests, node_name: &str) -> Self {
        Self {
            requests,
            node_name: node_name.into(),
        }
    }

    pub(super) fn watch(&self, selection: Selection) -> Watch<Value> {
        self.requests
            .watch(selection)
            .longest_retry_if_forbidden(LONGEST_RETRY_IF_FORBIDDEN)
    }

    pub(in crate::publish) fn requests(&self) -> Requests {
        self.requests.clone()
    }

    pub(super) fn node_name(&self) -> &str {
        &self.node_name
    }

    pub(super) async fn get_lease(&self) -> Result<Option<Value>, ApiError> {
        self.get(LEASES).await
    }

    pub(super) async fn get_objects(&self) -> Result<Objects, ApiError> {
        let (node, csinode) = tokio::join!(self.get(NODES), self.get(CSINODES));
        // If either request was throttled, report that, because it determines when to retry.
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

    /// Patches the Node. Like the kubelet, this uses the `status` subresource, which also accepts
    /// labels and annotations.
    pub(super) async fn patch_node(&self, patch: &Value, mode: Mode) -> Result<Value, ApiError> {
        let path = format!("{NODES}/{}/status", self.node_name);
        self.write(Method::PATCH, &path, patch, mode).await
    }

    /// Replaces the CSINode, or creates it if `csinode` has no resource version.
    pub(super) async fn put_csinode(&self, csinode: &Value, mode: Mode) -> Result<Value, ApiError> {
        if csinode["metadata"]["resourceVersion"].is_null() {
            return self.write(Method::POST, CSINODES, csinode, mode).await;
        }
        let path = format!("{CSINODES}/{}", self.node_name);
        self.write(Method::PUT, &path, csinode, mode).await
    }

    /// Lists the node's ResourceSlices.
    pub(super) async fn list_slices(&self) -> Result<Vec<Value>, ApiError> {
        let selector = format!("spec.nodeName%3D{}", self.node_name);
        let list = self
            .send_to_slices(Method::GET, &selector)
            .await?
            .unwrap_or_default();
        Ok(list["items"].as_array().cloned().unwrap_or_default())
    }

    /// Deletes a driver's ResourceSlices on this node. `driver` must be a valid driver name,
    /// because it is put into the URL unescaped.
    pub(super) async fn delete_slices(&self, driver: &str) -> Result<(), ApiError> {
        let selector = format!("spec.nodeName%3D{},spec.driver%3D{driver}", self.node_name);
        self.send_to_slices(Method::DELETE, &selector).await?;
        Ok(())
    }

    /// Sends a request for ResourceSlices to the newest API version that the server supports.
    /// Returns `None` if it supports none.
    async fn send_to_slices(
        &self,
        method: Method,
        selector: &str,
    ) -> Result<Option<Value>, ApiError> {
        for version in RESOURCE_API_VERSIONS {
            let path =
                format!("/apis/resource.k8s.io/{version}/resourceslices?fieldSelector={selector}");
            if let Some(reply) = self.requests.send(method.clone(), &path, None).await? {
                return Ok(Some(reply));
            }
        }
        Ok(None)
    }

    /// Reads the object in `collection` that has the node's name.
    async fn get(&self, collection: &str) -> Result<Option<Value>, ApiError> {
        let path = format!("{collection}/{}", self.node_name);
        self.requests.send(Method::GET, &path, None).await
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
        let written = self.requests.send(method, &uri, Some(body)).await?;
        // A 404 means that the object was deleted after it was read.
        written.ok_or(ApiError::Conflict)
    }
}

impl fmt::Debug for Api {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Api")
            .field("node_name", &self.node_name)
            .finish_non_exhaustive()
    }
}
