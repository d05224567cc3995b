//! A Pod object whose name and UID have been validated.

use std::fmt;
use std::sync::Arc;

use serde::Serialize;

use super::error::Error;
use crate::objects::{self, Container, PodSpec, PodStatus, RequestMapping};

/// Longer than any real UID, and short enough for a file name.
const MAX_UID_LEN: usize = 128;

/// A Pod object, as returned by the API server. Clones are cheap.
///
/// ```
/// use nodeplug_kube::pods::Pod;
/// use serde_json::json;
///
/// let metadata = json!({"namespace": "shop", "name": "web", "uid": "0b6c1f0e"});
/// let pod = Pod::new(&json!({"metadata": metadata, "spec": {}}))?;
/// assert_eq!(pod.to_string(), "shop/web");
/// # Ok::<(), nodeplug_kube::pods::Error>(())
/// ```
#[derive(Clone)]
pub struct Pod(Arc<objects::Pod>);

impl Pod {
    /// Creates a pod from any value that serializes to a Kubernetes Pod, such as the `Pod` type of
    /// any k8s-openapi version, or plain JSON.
    ///
    /// # Errors
    ///
    /// Returns an error if the namespace, the name or the spec is missing, if a field has the
    /// wrong type, or if the UID is invalid.
    pub fn new(pod: &impl Serialize) -> Result<Self, Error> {
        let object = serde_json::to_value(pod)
            .map_err(|error| Error::invalid(format!("cannot serialize the pod: {error}")))?;
        if !object["spec"].is_object() {
            return Err(incomplete_pod_error());
        }
        let object = serde_path_to_error::deserialize(object)
            .map_err(|error| Error::invalid(format!("cannot parse the pod: {error}")))?;
        Self::from_object(object)
    }

    pub(super) fn from_object(object: objects::Pod) -> Result<Self, Error> {
        let pod = Self(Arc::new(object));
        if pod.namespace().is_empty() || pod.name().is_empty() {
            return Err(incomplete_pod_error());
        }
        check_uid(pod.uid()).map_err(|error| error.context(&pod))?;
        Ok(pod)
    }

    /// Returns the pod's namespace.
    pub fn namespace(&self) -> &str {
        &self.0.metadata.namespace
    }

    /// Returns the pod's name.
    pub fn name(&self) -> &str {
        &self.0.metadata.name
    }

    /// Returns the pod's UID, which distinguishes it from earlier pods with the same name.
    pub fn uid(&self) -> &str {
        &self.0.metadata.uid
    }

    /// Returns the names of the pod's containers in start order, init containers first.
    pub fn container_names(&self) -> impl Iterator<Item = &str> {
        let containers = self.spec().all_containers();
        containers.map(|container| container.name.as_str())
    }

    pub(super) fn spec(&self) -> &PodSpec {
        &self.0.spec
    }

    pub(super) fn status(&self) -> &PodStatus {
        &self.0.status
    }

    /// Returns whether no container will run again.
    pub(super) fn has_terminated(&self) -> bool {
        self.0.has_terminated()
    }

    pub(super) fn container(&self, name: &str) -> Result<&Container, Error> {
        let found = self
            .spec()
            .all_containers()
            .find(|container| container.name == name);
        found.ok_or_else(|| Error::invalid(format!("{self} has no container named {name:?}")))
    }

    /// Returns the extended resources that DRA provides to a container.
    pub(super) fn request_mappings(
        &self,
        container: &str,
    ) -> impl Iterator<Item = &RequestMapping> {
        let claims = self.status().extended_resource_claim_status.iter();
        claims
            .flat_map(|claim| &claim.request_mappings)
            .filter(move |mapping| mapping.container_name == container)
    }

    pub(super) fn service_account(&self) -> &str {
        &self.spec().service_account_name
    }

    pub(super) fn fs_group(&self) -> Option<i64> {
        self.spec().security_context.fs_group
    }
}

fn incomplete_pod_error() -> Error {
    Error::invalid("the pod's namespace, name or spec is missing; pass the complete Pod object")
}

/// Validates a pod UID, which is used in paths and in the owner names of mounts and device
/// allocations.
pub(super) fn check_uid(uid: &str) -> Result<(), Error> {
    let has_valid_chars = uid.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
    if uid.is_empty() || uid.len() > MAX_UID_LEN || !has_valid_chars {
        return Err(Error::invalid(format!(
            "the UID {uid:?} must have 1 to {MAX_UID_LEN} letters, digits and hyphens"
        )));
    }
    Ok(())
}

/// Formats the pod as `NAMESPACE/NAME`.
impl fmt::Display for Pod {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace(), self.name())
    }
}

/// Omits the spec, since it may contain secrets.
impl fmt::Debug for Pod {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pod")
            .field("namespace", &self.namespace())
            .field("name", &self.name())
            .field("uid", &self.uid())
            .finish_non_exhaustive()
    }
}
