//! The error type of translation.

pub(super) type Result<T, E = TranslateError> = std::result::Result<T, E>;

/// The error for an object that cannot be translated because of one of its fields. The message
/// names the field and the reason. Translation does no I/O, so a retry with the same object fails
/// in the same way.
///
/// ```
/// use nodeplug_kube::migration::{TranslateError, manifest_to_csi};
/// use serde_json::json;
///
/// let volume = json!({"kind": "PersistentVolume", "spec": {"cinder": {}}});
/// let error: TranslateError = manifest_to_csi(&volume).remove(0).unwrap_err();
/// assert_eq!(error.field(), "spec.cinder.volumeID");
/// assert_eq!(error.to_string(), "spec.cinder.volumeID: it is missing");
/// ```
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{field}: {reason}")]
pub struct TranslateError {
    field: String,
    reason: String,
}

impl TranslateError {
    pub(in crate::migration) fn new(field: impl Into<String>, reason: impl Into<String>) -> Self {
        Self {
            field: field.into(),
            reason: reason.into(),
        }
    }

    /// Creates the error for a volume handle that is not of the `expected` form.
    pub(super) fn bad_handle(handle: &str, expected: &str) -> Self {
        let reason = format!("{handle:?} is not of the form {expected}");
        Self::new("spec.csi.volumeHandle", reason)
    }

    /// Returns the path of the field, such as `spec.csi.volumeHandle`.
    pub fn field(&self) -> &str {
        &self.field
    }
}
