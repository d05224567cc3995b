//! A pod, as JSON.

use std::fmt;
use std::sync::Arc;

use serde::Serialize;
use serde_json::Value;

use super::error::Error;
use super::json::{items, text};

/// More than any UID has, and short enough for a file's name.
const MAX_UID: usize = 128;

/// A pod as the API server has it. Clones are cheap.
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
    /// Takes a pod in any form that serialises as Kubernetes has it: the `Pod` of any version of
    /// k8s-openapi, or plain JSON.
    ///
    /// # Errors
    ///
    /// Fails if it has no namespace, name, spec or valid UID.
    pub fn new(pod: &impl Serialize) -> Result<Self, Error> {
        let object = serde_json::to_value(pod)
            .map_err(|error| Error::permanent(format!("the pod is no JSON: {error}")))?;
        let pod = Self(Arc::new(object));
        if pod.namespace().is_empty() || pod.name().is_empty() || !pod.spec().is_object() {
            return Err(Error::permanent(
                "the pod lacks its namespace, name or spec; give it as the API server has it",
            ));
        }
        check_uid(pod.uid()).map_err(|error| error.about(&pod))?;
        Ok(pod)
    }

    /// Its namespace.
    pub fn namespace(&self) -> &str {
        text(&self.0["metadata"]["namespace"])
    }

    /// Its name.
    pub fn name(&self) -> &str {
        text(&self.0["metadata"]["name"])
    }

    /// What tells it from an earlier pod of the same name.
    pub fn uid(&self) -> &str {
        text(&self.0["metadata"]["uid"])
    }

    /// The names of its containers in the order in which they start, the init containers first.
    pub fn container_names(&self) -> impl Iterator<Item = &str> {
        self.containers().map(|container| text(&container["name"]))
    }

    pub(super) fn spec(&self) -> &Value {
        &self.0["spec"]
    }

    pub(super) fn status(&self) -> &Value {
        &self.0["status"]
    }

    /// Its phase, if that says that no container of it will run again.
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

    /// In the order in which they start.
    pub(super) fn containers(&self) -> impl Iterator<Item = &Value> {
        let regular = items(&self.spec()["containers"]);
        self.init_containers().iter().chain(regular)
    }

    /// Whether a controller has made `object` for this very pod.
    pub(super) fn controls(&self, object: &Value) -> bool {
        let mut owners = items(&object["metadata"]["ownerReferences"]).iter();
        owners.any(|owner| owner["uid"] == self.uid() && owner["controller"] == true)
    }
}

/// A UID is part of paths, and of owners' names.
pub(super) fn check_uid(uid: &str) -> Result<(), Error> {
    let is_plain = uid.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
    if uid.is_empty() || uid.len() > MAX_UID || !is_plain {
        return Err(Error::permanent(format!(
            "the UID {uid:?} must have 1 to {MAX_UID} letters, digits and hyphens"
        )));
    }
    Ok(())
}

/// `NAMESPACE/NAME`.
impl fmt::Display for Pod {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace(), self.name())
    }
}

/// The spec is left out, since it may have secrets.
impl fmt::Debug for Pod {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pod")
            .field("namespace", &self.namespace())
            .field("name", &self.name())
            .field("uid", &self.uid())
            .finish_non_exhaustive()
    }
}
