//! The requests that the publisher sends to the API server for its node.

use std::time::Duration;

use http::Method;
use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::api::paths::{self, CSINODES, NODE_LEASES, NODES, RESOURCE_API_VERSIONS};
use crate::api::{Client, ErrorKind, Selection, Watch};
use crate::objects::{Lease, ResourceSlice};
use crate::publish::plan::{ApiError, FIELD_MANAGER, Mode};

/// The longest retry delay for a watch that gets a 403. With a node's own credentials the 403 can
/// be permanent, and thousands of nodes that kept retrying quickly would load the API server.
const LONGEST_RETRY_IF_FORBIDDEN: Duration = Duration::from_secs(600);

#[derive(Debug, Clone)]
pub(in crate::publish) struct Api {
    client: Client,
    node_name: String,
    pub(in crate::publish) lease_field_manager: Option<String>,
}

impl Api {
    pub(in crate::publish) fn new(client: Client, node_name: &str) -> Self {
        Self {
            client,
            node_name: node_name.into(),
            lease_field_manager: None,
        }
    }

    pub(super) fn watch<K: DeserializeOwned + Send + 'static>(
        &self,
        selection: Selection,
    ) -> Watch<K> {
        self.client
            .watch(selection)
            .longest_retry_delay_if_forbidden(LONGEST_RETRY_IF_FORBIDDEN)
    }

    pub(in crate::publish) fn client(&self) -> Client {
        self.client.clone()
    }

    pub(super) fn node_name(&self) -> &str {
        &self.node_name
    }

    /// Returns the number of seconds until the node's Lease expires, or `None` if no kubelet holds
    /// the Lease.
    pub(super) async fn lease_seconds_left(&self) -> Result<Option<i64>, ApiError> {
        let path = paths::object(NODE_LEASES, &self.node_name);
        let Some(lease) = self.client.get::<Value>(&path).await? else {
            return Ok(None);
        };
        // A kubelet keeps the `holderIdentity` of a Lease that it takes over, so only the field manager
        // shows who renews it.
        let mut managers = lease["metadata"]["managedFields"]
            .as_array()
            .into_iter()
            .flatten();
        let is_own = managers.any(|entry| {
            self.lease_field_manager
                .as_ref()
                .is_some_and(|name| entry["manager"] == **name)
                && entry["fieldsV1"]["f:spec"]["f:renewTime"].is_object()
        });
        let lease: Lease = serde_json::from_value(lease).map_err(ApiError::malformed)?;
        Ok(lease.seconds_left(Timestamp::now()).filter(|_| !is_own))
    }

    /// Reads the Node, and the CSINode if it exists.
    pub(super) async fn get_objects(&self) -> Result<(Value, Option<Value>), ApiError> {
        let (node, csinode) = tokio::join!(self.get(NODES), self.get(CSINODES));
        // If either request was throttled, return the throttling error, because its `Retry-After`
        // delay determines when to retry.
        if let Err(error) = &csinode
            && error.kind() == ErrorKind::Throttled
        {
            return Err(error.clone());
        }
        let Some(node) = node? else {
            let reason = format!("the Node {} does not exist yet", self.node_name);
            return Err(ApiError::new(ErrorKind::NotFound, reason));
        };
        Ok((node, csinode?))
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
    pub(super) async fn list_slices(&self) -> Result<Vec<ResourceSlice>, ApiError> {
        for path in slice_paths(&format!("spec.nodeName={}", self.node_name)) {
            match self.list_all_pages(&path).await {
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                result => return result,
            }
        }
        Ok(Vec::new())
    }

    async fn list_all_pages(&self, path: &str) -> Result<Vec<ResourceSlice>, ApiError> {
        let mut slices = Vec::new();
        let mut pages = self.client.list::<ResourceSlice>(path);
        while let Some(page) = pages.next().await? {
            slices.extend(page);
        }
        Ok(slices)
    }

    /// Deletes a driver's ResourceSlices on this node. `driver` must be a valid driver name,
    /// because it is put into a field selector.
    pub(super) async fn delete_slices(&self, driver: &str) -> Result<(), ApiError> {
        let selector = format!("spec.nodeName={},spec.driver={driver}", self.node_name);
        for path in slice_paths(&selector) {
            if self
                .client
                .send(Method::DELETE, &path, None)
                .await?
                .is_some()
            {
                break;
            }
        }
        Ok(())
    }

    /// Reads the object in `collection` that has the node's name.
    async fn get(&self, collection: &str) -> Result<Option<Value>, ApiError> {
        let path = format!("{collection}/{}", self.node_name);
        self.client.send(Method::GET, &path, None).await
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
        let written = self.client.send(method, &uri, Some(body)).await?;
        // A 404 means that the object was deleted after it was read.
        written.ok_or_else(|| ApiError::new(ErrorKind::Conflict, "the object was deleted"))
    }
}

/// Returns the paths of the selected ResourceSlices in each API version, newest first. The API
/// server responds with a 404 for a version that it does not serve.
fn slice_paths(selector: &str) -> [String; 3] {
    RESOURCE_API_VERSIONS.map(|version| {
        let collection = format!("/apis/resource.k8s.io/{version}/resourceslices");
        paths::with_field_selector(&collection, selector)
    })
}
