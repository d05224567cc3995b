//! The result of a translation.

use serde_json::Value;

/// A translated object, with warnings about what it lost on the way.
///
/// ```
/// use nodeplug_kube::migration::{TranslateError, Translated, manifest_to_csi};
/// use serde_json::json;
///
/// let volume = json!({
///     "kind": "PersistentVolume",
///     "spec": {"portworxVolume": {"volumeID": "data", "readOnly": true}},
/// });
/// let translated: Translated = manifest_to_csi(&volume).remove(0)?;
/// assert!(translated.warnings()[0].starts_with("readOnly is dropped"));
/// assert_eq!(translated.into_object()["spec"]["csi"]["volumeHandle"], "data");
/// # Ok::<(), TranslateError>(())
/// ```
#[derive(Debug, Clone, PartialEq)]
pub struct Translated {
    pub(super) object: Value,
    pub(super) warnings: Vec<String>,
}

impl Translated {
    /// What was lost on the way. Kubernetes loses the same, silently.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// The PersistentVolume or StorageClass.
    pub fn into_object(self) -> Value {
        self.object
    }
}
