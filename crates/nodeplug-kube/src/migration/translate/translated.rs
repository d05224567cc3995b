//! The result of a translation.

use serde_json::Value;

/// The warning for a read-only in-tree source, if Kubernetes drops its `readOnly` in translation.
pub(super) const READ_ONLY_DROPPED_WARNING: &str =
    "readOnly is dropped; set it on the pod's volume mount instead";

/// A translated object, with warnings about anything that the translation lost.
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
    pub(super) inline_name: Option<String>,
}

impl Translated {
    /// Returns warnings about settings that were lost, and about values that were passed through
    /// although they are clearly mistakes. Kubernetes translates the same way, but without
    /// warnings.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// Restores the `readOnly` that Kubernetes drops from a Portworx volume, and removes the
    /// warning about it. Use this if the translated PV will be created in place of the in-tree PV.
    #[must_use]
    pub fn keep_read_only(mut self) -> Self {
        if let Some(index) = self
            .warnings
            .iter()
            .position(|warning| warning == READ_ONLY_DROPPED_WARNING)
        {
            self.warnings.remove(index);
            self.object["spec"]["csi"]["readOnly"] = true.into();
        }
        self
    }

    /// Returns the volume's name in its pod, if it was an inline volume.
    pub fn inline_name(&self) -> Option<&str> {
        self.inline_name.as_deref()
    }

    /// Returns the translated PersistentVolume or StorageClass.
    pub fn into_object(self) -> Value {
        self.object
    }
}
