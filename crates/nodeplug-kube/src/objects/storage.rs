//! The objects of `storage.k8s.io`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::meta::{Labels, Metadata, null_as_default};

/// A StorageClass.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct StorageClass {
    /// The standard metadata.
    pub metadata: Metadata,
    /// The CSI driver or in-tree plugin that creates the class's volumes.
    pub provisioner: String,
    /// `Immediate` or `WaitForFirstConsumer`.
    pub volume_binding_mode: String,
    /// The places where the class's volumes may be created. Empty means anywhere.
    pub allowed_topologies: Vec<TopologyTerm>,
}

/// An entry in a StorageClass's `allowedTopologies`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct TopologyTerm {
    /// The requirements, all of which a node must meet.
    pub match_label_expressions: Vec<TopologyRequirement>,
}

/// A label that must have one of the listed values.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct TopologyRequirement {
    /// The label's key.
    pub key: String,
    /// The allowed values.
    pub values: Vec<String>,
}

/// A CSIDriver, which tells Kubernetes how to call a driver.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct CsiDriver {
    /// The standard metadata. The name is the driver's name.
    pub metadata: Metadata,
    /// The driver's settings.
    pub spec: CsiDriverSpec,
}

/// A CSIDriver's `spec`. The default value holds the settings that apply to a driver without a
/// CSIDriver object.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct CsiDriverSpec {
    /// Whether volumes must be attached. `None` means that they must.
    pub attach_required: Option<bool>,
    /// `Persistent`, `Ephemeral` or both. Empty means `Persistent`.
    pub volume_lifecycle_modes: Vec<String>,
    /// Whether `NodePublishVolume` receives the pod's name, namespace and UID.
    pub pod_info_on_mount: bool,
    /// Whether `NodePublishVolume` is repeated while the volume is mounted.
    pub requires_republish: bool,
    /// `File`, `None` or `ReadWriteOnceWithFSType`. Empty means `ReadWriteOnceWithFSType`.
    pub fs_group_policy: String,
    /// The service account tokens that `NodePublishVolume` receives.
    pub token_requests: Vec<TokenRequest>,
    /// Whether the tokens are passed as secrets, and not in the volume context.
    pub service_account_token_in_secrets: bool,
    /// How often the node asks the driver for its volume limit again.
    pub node_allocatable_update_period_seconds: Option<u64>,
}

/// An entry in a CSIDriver's `tokenRequests`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct TokenRequest {
    /// The token's audience. Empty means the API server's default audience.
    pub audience: String,
    /// How long the token should be valid.
    pub expiration_seconds: Option<i64>,
}

/// A CSINode, which lists the drivers that are registered on the node of the same name.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct CsiNode {
    /// The standard metadata.
    pub metadata: Metadata,
    /// The registered drivers.
    #[serde(deserialize_with = "null_as_default")]
    pub spec: CsiNodeSpec,
}

/// A CSINode's `spec`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct CsiNodeSpec {
    /// One entry for each registered driver.
    #[serde(deserialize_with = "null_as_default")]
    pub drivers: Vec<CsiNodeDriver>,
}

/// A driver's entry in a CSINode.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct CsiNodeDriver {
    /// The driver's name.
    pub name: String,
    /// The driver's ID for the node.
    #[serde(rename = "nodeID")]
    pub node_id: String,
    /// The keys of the Node's labels that describe the driver's topology.
    #[serde(deserialize_with = "null_as_default")]
    pub topology_keys: Vec<String>,
    /// The driver's volume limit on the node.
    pub allocatable: Option<VolumeLimit>,
}

/// The `allocatable` field of a driver's entry in a CSINode.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct VolumeLimit {
    /// The maximum number of volumes that the node can use. `None` means that there is no limit.
    pub count: Option<i32>,
}

/// A VolumeAttachment, which asks a driver's attacher to attach a volume to a node.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct VolumeAttachment {
    /// The standard metadata.
    pub metadata: Metadata,
    /// The volume and the node.
    pub spec: VolumeAttachmentSpec,
    /// The state that the attacher reports.
    pub status: VolumeAttachmentStatus,
}

/// A VolumeAttachment's `spec`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct VolumeAttachmentSpec {
    /// The name of the CSI driver.
    pub attacher: String,
    /// The node to attach the volume to.
    pub node_name: String,
    /// The volume.
    pub source: VolumeAttachmentSource,
}

/// A VolumeAttachment's `spec.source`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct VolumeAttachmentSource {
    /// The PersistentVolume's name. It is empty for an inline volume that is migrated to CSI.
    pub persistent_volume_name: String,
}

/// A VolumeAttachment's `status`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct VolumeAttachmentStatus {
    /// Whether the volume is attached.
    pub attached: bool,
    /// The publish context that `ControllerPublishVolume` returned.
    pub attachment_metadata: BTreeMap<String, String>,
    /// The error of the last attempt to attach the volume.
    pub attach_error: Option<VolumeError>,
    /// The error of the last attempt to detach the volume.
    pub detach_error: Option<VolumeError>,
}

/// An error that an attacher reports.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct VolumeError {
    /// The error message.
    pub message: String,
}

impl StorageClass {
    /// Returns whether the class's claims are bound only after the scheduler has chosen a node for
    /// a pod.
    pub fn waits_for_first_consumer(&self) -> bool {
        self.volume_binding_mode == "WaitForFirstConsumer"
    }

    /// Returns whether a claim that names no class gets this one.
    pub fn is_default(&self) -> bool {
        let mut annotations = self.metadata.annotations.iter();
        annotations
            .any(|(key, value)| key.ends_with("kubernetes.io/is-default-class") && value == "true")
    }

    /// Returns whether `allowedTopologies` includes a node with these labels.
    pub fn allows_node(&self, labels: &Labels) -> bool {
        let is_met = |it: &TopologyRequirement| {
            labels
                .get(&it.key)
                .is_some_and(|value| it.values.contains(value))
        };
        self.allowed_topologies.is_empty()
            || (self.allowed_topologies.iter())
                .any(|term| term.match_label_expressions.iter().all(is_met))
    }
}

impl CsiDriver {
    /// Returns whether the driver's volumes must be attached before they are mounted.
    pub fn requires_attachment(&self) -> bool {
        self.spec.attach_required.unwrap_or(true)
    }

    /// Returns whether `volumeLifecycleModes` allows `mode`, which is `Persistent` or `Ephemeral`.
    pub fn allows_lifecycle_mode(&self, mode: &str) -> bool {
        match &self.spec.volume_lifecycle_modes[..] {
            [] => mode == "Persistent",
            modes => modes.iter().any(|allowed| allowed == mode),
        }
    }
}
