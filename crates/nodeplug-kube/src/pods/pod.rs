//! A wrapper around a Pod object in JSON form.

use std::fmt;
use std::sync::Arc;

use serde::Serialize;
use serde_json::Value;

use super::error::Error;
use super::json::{items, text};

/// Longer than any real UID, and short enough for a file name.
const MAX_UID: usize = 128;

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
pub struct Pod(Arc<Value>);

impl Pod {
    /// Creates a pod from any value that serializes to a Kubernetes Pod, such as the `Pod` type of
    /// any k8s-openapi version, or plain JSON.
    ///
    /// # Errors
    ///
    /// Returns an error if the namespace, the name or the spec is missing, or if the UID is
    /// invalid.
    pub fn new(pod: &impl Serialize) -> Result<Self, Error> {
        let object = serde_json::to_value(pod)
            .map_err(|error| Error::permanent(format!("cannot serialize the pod: {error}")))?;
        let pod = Self(Arc::new(object));
        if pod.namespace().is_empty() || pod.name().is_empty() || !pod.spec().is_object() {
            return Err(Error::permanent(
                "the pod's namespace, name or spec is missing; pass the complete Pod object",
            ));
        }
        check_uid(pod.uid()).map_err(|error| error.context(&pod))?;
        Ok(pod)
    }

    /// Returns the pod's namespace.
    pub fn namespace(&self) -> &str {
        text(&self.0["metadata"]["namespace"])
    }

    /// Returns the pod's name.
    pub fn name(&self) -> &str {
        text(&self.0["metadata"]["name"])
    }

    /// Returns the pod's UID, which distinguishes it from earlier pods with the same name.
    pub fn uid(&self) -> &str {
        text(&self.0["metadata"]["uid"])
    }

    /// Returns the names of the pod's containers in start order, init containers first.
    pub fn container_names(&self) -> impl Iterator<Item = &str> {
        self.containers().map(|container| text(&container["name"]))
    }

    pub(super) fn spec(&self) -> &Value {
        &self.0["spec"]
    }

    pub(super) fn status(&self) -> &Value {
        &self.0["status"]
    }

    /// Returns the pod's phase if it is terminal, meaning that no container will run again.
    pub(super) fn terminal_phase(&self) -> Option<&str> {
        let phase = text(&self.status()["phase"]);
        matches!(phase, "Succeeded" | "Failed").then_some(phase)
    }

    pub(super) fn service_account(&self) -> &str {
        text(&self.spec()["serviceAccountName"])
    }

    pub(super) fn fs_group(&self) -> Option<i64> {
        self.spec()["securityContext"]["fsGroup"].as_i64()
    }

    pub(super) fn init_containers(&self) -> &[Value] {
        items(&self.spec()["initContainers"])
    }

    /// Returns the pod's containers in start order.
    pub(super) fn containers(&self) -> impl Iterator<Item = &Value> {
        let regular = items(&self.spec()["containers"]);
        self.init_containers().iter().chain(regular)
    }

    /// Returns whether this pod, identified by its UID, is the controlling owner of `object`.
    pub(super) fn controls(&self, object: &Value) -> bool {
        let mut owners = items(&object["metadata"]["ownerReferences"]).iter();
        owners.any(|owner| owner["uid"] == self.uid() && owner["controller"] == true)
    }
}

/// Validates a pod UID, which is used in paths and in owner names.
pub(super) fn check_uid(uid: &str) -> Result<(), Error> {
    let is_plain = uid.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
    if uid.is_empty() || uid.len() > MAX_UID || !is_plain {
        return Err(Error::permanent(format!(
            "the UID {uid:?} must have 1 to {MAX_UID} letters, digits and hyphens"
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
