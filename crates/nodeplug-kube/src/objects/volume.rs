//! A pod's volumes, and PersistentVolumes.
//!
//! In-tree volume sources are kept as JSON, because the translation to CSI works on JSON.

use std::collections::BTreeMap;
use std::fmt;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::claim::BETA_CLASS_ANNOTATION;
use super::meta::{Metadata, ObjectReference, null_as_default};
use super::node_selector::NodeSelector;
use super::quantity::Quantity;

/// An entry in a pod's `spec.volumes`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct Volume {
    /// The name by which the pod's containers refer to the volume.
    pub name: String,
    /// Set if the volume is a path on the node.
    pub host_path: Option<HostPath>,
    /// Any other volume source, keyed by its field name.
    #[serde(flatten)]
    pub source: Map<String, Value>,
}

/// The source of a `hostPath` volume.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct HostPath {
    /// The path on the node.
    pub path: String,
    /// The `type` that the path must have, such as `Directory`.
    #[serde(rename = "type")]
    pub kind: String,
}

/// The `csi` source of a PersistentVolume or of an inline volume.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct CsiSource {
    /// The driver's name.
    pub driver: String,
    /// The driver's ID for the volume. It is empty for an inline volume.
    pub volume_handle: String,
    /// Whether the source is marked as read-only.
    pub read_only: bool,
    /// The file system type. If it is empty, the driver chooses one.
    pub fs_type: String,
    /// The volume context that is passed to the driver.
    #[serde(deserialize_with = "null_as_default")]
    pub volume_attributes: BTreeMap<String, String>,
    /// The Secret for `NodeStageVolume`.
    pub node_stage_secret_ref: Option<ObjectReference>,
    /// The Secret for `NodePublishVolume`.
    pub node_publish_secret_ref: Option<ObjectReference>,
    /// The Secret for `NodeExpandVolume`.
    pub node_expand_secret_ref: Option<ObjectReference>,
}

/// The `flexVolume` source of a PersistentVolume or of an inline volume.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct FlexSource {
    /// The driver's name, as `vendor/driver`.
    pub driver: String,
    /// Whether the source is marked as read-only.
    pub read_only: bool,
    /// The file system type. If it is empty, the driver chooses one.
    pub fs_type: String,
    /// The options that are passed to the driver.
    #[serde(deserialize_with = "null_as_default")]
    pub options: BTreeMap<String, String>,
    /// The Secret that is passed to the driver.
    pub secret_ref: Option<ObjectReference>,
}

/// A PersistentVolume.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct PersistentVolume {
    /// The standard metadata.
    pub metadata: Metadata,
    /// The desired state.
    pub spec: PersistentVolumeSpec,
    /// The status, which shows whether the volume is bound.
    pub status: PersistentVolumeStatus,
}

/// A PersistentVolume's `spec`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct PersistentVolumeSpec {
    /// The access modes, such as `ReadWriteOnce`.
    pub access_modes: Vec<String>,
    /// The volume's size.
    pub capacity: StorageSize,
    /// The volume's StorageClass.
    #[serde(deserialize_with = "null_as_default")]
    pub storage_class_name: String,
    /// The volume's VolumeAttributesClass.
    #[serde(
        deserialize_with = "null_as_default",
        skip_serializing_if = "String::is_empty"
    )]
    pub volume_attributes_class_name: String,
    /// `Retain`, `Delete` or `Recycle`.
    pub persistent_volume_reclaim_policy: String,
    /// `Filesystem` or `Block`. Empty means `Filesystem`.
    pub volume_mode: String,
    /// The mount options.
    pub mount_options: Vec<String>,
    /// The claim that the volume is bound to or reserved for.
    pub claim_ref: Option<ObjectReference>,
    /// Limits the nodes that can use the volume.
    pub node_affinity: Option<VolumeNodeAffinity>,
    /// Set if a CSI driver handles the volume.
    pub csi: Option<CsiSource>,
    /// Set if a Flexvolume driver handles the volume.
    pub flex_volume: Option<FlexSource>,
    /// All other fields, including an in-tree volume source.
    #[serde(flatten)]
    pub other: Map<String, Value>,
}

/// A PersistentVolume's `spec.nodeAffinity`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct VolumeNodeAffinity {
    /// The selector that a node must match.
    pub required: Option<NodeSelector>,
}

/// A list of resources, of which only `storage` is kept.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct StorageSize {
    /// The size.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub storage: Option<Quantity>,
}

/// A PersistentVolume's `status`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct PersistentVolumeStatus {
    /// The phase, such as `Available`, `Bound` or `Released`.
    pub phase: String,
    /// The explanation of the phase `Failed`.
    pub message: String,
    /// When the phase last changed.
    pub last_phase_transition_time: Option<Timestamp>,
}

impl Volume {
    /// Returns the name of the PersistentVolumeClaim that this volume uses. `pod_name` is the name
    /// of the volume's pod.
    pub fn claim_name(&self, pod_name: &str) -> Option<String> {
        if self.is_ephemeral() {
            // This is how Kubernetes names the claim of a generic ephemeral volume.
            return Some(format!("{pod_name}-{}", self.name));
        }
        let source = self.source.get("persistentVolumeClaim")?;
        source["claimName"].as_str().map(String::from)
    }

    /// Returns whether this is a generic ephemeral volume, whose claim belongs to the pod.
    pub fn is_ephemeral(&self) -> bool {
        self.source.get("ephemeral").is_some_and(Value::is_object)
    }

    /// Returns whether the pod requests the volume as read-only, whatever its source is.
    pub fn is_read_only(&self) -> bool {
        self.source
            .values()
            .any(|source| source["readOnly"] == true)
    }

    /// Returns the source of an inline CSI volume, or `None` for any other volume.
    ///
    /// # Errors
    ///
    /// Returns an error if a field has the wrong type.
    pub fn csi(&self) -> serde_json::Result<Option<CsiSource>> {
        self.source.get("csi").map_or(Ok(None), Option::deserialize)
    }

    /// Returns the source of an inline Flexvolume, or `None` for any other volume.
    ///
    /// # Errors
    ///
    /// Returns an error if a field has the wrong type.
    pub fn flex_volume(&self) -> serde_json::Result<Option<FlexSource>> {
        self.source
            .get("flexVolume")
            .map_or(Ok(None), Option::deserialize)
    }
}

impl PersistentVolume {
    /// Returns the volume's StorageClass. As in Kubernetes, the beta annotation takes precedence.
    pub fn class_name(&self) -> &str {
        let annotation = self.metadata.annotations.get(BETA_CLASS_ANNOTATION);
        annotation.unwrap_or(&self.spec.storage_class_name)
    }

    /// Returns whether the volume's deletion has been requested, or is due because its claim has been
    /// deleted.
    pub fn should_be_deleted(&self) -> bool {
        let is_due = self.status.phase == "Released"
            && self.spec.persistent_volume_reclaim_policy == "Delete";
        is_due || self.status.phase == "Failed" || self.metadata.is_being_deleted()
    }

    /// Returns the volume as a manifest, which [`migration`](crate::migration) can translate.
    pub fn to_manifest(&self) -> Value {
        json!({
            "apiVersion": "v1",
            "kind": "PersistentVolume",
            "metadata": self.metadata,
            "spec": self.spec,
        })
    }
}

impl PersistentVolumeSpec {
    /// Returns whether the volume is a raw block device.
    pub fn is_block(&self) -> bool {
        self.volume_mode == "Block"
    }

    /// Returns the selector that a node must match to use the volume.
    pub fn required_affinity(&self) -> Option<&NodeSelector> {
        self.node_affinity.as_ref()?.required.as_ref()
    }
}

impl StorageSize {
    /// Returns the size in bytes, or `None` if it is absent or not a whole number.
    pub fn bytes(&self) -> Option<u64> {
        self.storage.as_ref()?.rounded_up()
    }
}

impl fmt::Display for StorageSize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.storage.as_ref().map_or("0", Quantity::as_str))
    }
}

impl PersistentVolumeStatus {
    /// Returns whether the phase is `Bound`.
    pub fn is_bound(&self) -> bool {
        self.phase == "Bound"
    }
}
