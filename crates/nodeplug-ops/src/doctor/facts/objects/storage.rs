//! Claims, and the objects of `storage.k8s.io`.

use serde::Deserialize;

use super::meta::Metadata;

/// A PersistentVolumeClaim.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct Claim {
    pub(crate) metadata: Metadata,
    pub(crate) spec: ClaimSpec,
    pub(crate) status: ClaimStatus,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct ClaimSpec {
    pub(crate) volume_name: String,
    pub(crate) storage_class_name: String,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct ClaimStatus {
    pub(crate) phase: String,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct StorageClass {
    pub(crate) metadata: Metadata,
    pub(crate) provisioner: String,
    volume_binding_mode: String,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct CsiDriver {
    pub(crate) metadata: Metadata,
    spec: CsiDriverSpec,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct CsiDriverSpec {
    attach_required: Option<bool>,
    volume_lifecycle_modes: Vec<String>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct VolumeAttachment {
    pub(crate) metadata: Metadata,
    pub(crate) status: AttachmentStatus,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct AttachmentStatus {
    pub(crate) attached: bool,
    pub(crate) attach_error: Option<AttachError>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct AttachError {
    pub(crate) message: String,
}

impl StorageClass {
    /// Whether the class's claims are bound only after the scheduler has chosen a node for a pod.
    pub(crate) fn waits_for_pod(&self) -> bool {
        self.volume_binding_mode == "WaitForFirstConsumer"
    }
}

impl CsiDriver {
    pub(crate) fn requires_attachment(&self) -> bool {
        self.spec.attach_required.unwrap_or(true)
    }

    /// Whether `volumeLifecycleModes` allows `mode`, which is `Persistent` or `Ephemeral`.
    pub(crate) fn allows(&self, mode: &str) -> bool {
        match &self.spec.volume_lifecycle_modes[..] {
            [] => mode == "Persistent",
            modes => modes.iter().any(|allowed| allowed == mode),
        }
    }
}
