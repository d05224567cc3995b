//! A PersistentVolumeClaim.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::meta::{Condition, Metadata, null_as_default};
use super::node_selector::LabelSelector;
use super::volume::StorageSize;

pub(super) const BETA_CLASS_ANNOTATION: &str = "volume.beta.kubernetes.io/storage-class";

/// A PersistentVolumeClaim.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct PersistentVolumeClaim {
    /// The standard metadata.
    pub metadata: Metadata,
    /// The desired state.
    pub spec: PersistentVolumeClaimSpec,
    /// The status, which shows whether the claim is bound.
    pub status: PersistentVolumeClaimStatus,
}

/// A PersistentVolumeClaim's `spec`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct PersistentVolumeClaimSpec {
    /// The claim's PersistentVolume. It is empty until one has been chosen.
    pub volume_name: String,
    /// The claim's StorageClass. See also [`PersistentVolumeClaim::class_name`].
    #[serde(deserialize_with = "null_as_default")]
    pub storage_class_name: String,
    /// The access modes that the volume must have.
    pub access_modes: Vec<String>,
    /// `Filesystem` or `Block`. Empty means `Filesystem`.
    pub volume_mode: String,
    /// The requested size.
    pub resources: ClaimResources,
    /// The labels that the volume must have.
    pub selector: Option<LabelSelector>,
    /// The VolumeAttributesClass that the volume should have.
    #[serde(deserialize_with = "null_as_default")]
    pub volume_attributes_class_name: String,
    /// The object whose data the volume starts with. The API server copies `dataSource` here.
    pub data_source_ref: Option<DataSource>,
}

/// A PersistentVolumeClaim's `spec.resources`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct ClaimResources {
    /// The smallest size that the volume may have.
    pub requests: StorageSize,
}

/// A PersistentVolumeClaim's `spec.dataSourceRef`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct DataSource {
    /// The source's kind, such as `VolumeSnapshot`.
    pub kind: String,
    /// The source's name.
    pub name: String,
    /// The source's namespace, if it is not the claim's.
    pub namespace: Option<String>,
}

/// A PersistentVolumeClaim's `status`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct PersistentVolumeClaimStatus {
    /// `Pending`, `Bound` or `Lost`.
    pub phase: String,
    /// The size that the claim's pods get.
    pub capacity: StorageSize,
    /// The conditions of a resize or a modification that is in progress.
    pub conditions: Vec<Condition>,
    /// The size that the resizer is working towards. Only newer resizers set it.
    pub allocated_resources: StorageSize,
    /// The state of a resize, such as `NodeResizePending`, under the key `storage`.
    pub allocated_resource_statuses: BTreeMap<String, String>,
    /// The VolumeAttributesClass that the volume has.
    #[serde(deserialize_with = "null_as_default")]
    pub current_volume_attributes_class_name: String,
    /// Set while a change of the claim's VolumeAttributesClass is not complete.
    pub modify_volume_status: Option<ModifyVolumeStatus>,
}

/// A PersistentVolumeClaim's `status.modifyVolumeStatus`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct ModifyVolumeStatus {
    /// The VolumeAttributesClass that is being applied.
    pub target_volume_attributes_class_name: String,
    /// `Pending`, `InProgress` or `Infeasible`.
    pub status: String,
}

impl PersistentVolumeClaim {
    /// Returns the claim's StorageClass. As in Kubernetes, the beta annotation takes precedence.
    pub fn class_name(&self) -> &str {
        let annotation = self.metadata.annotations.get(BETA_CLASS_ANNOTATION);
        annotation.unwrap_or(&self.spec.storage_class_name)
    }

    /// Returns the node that the scheduler has chosen for the claim's new volume.
    pub fn selected_node(&self) -> Option<&str> {
        let annotation = self
            .metadata
            .annotations
            .get("volume.kubernetes.io/selected-node");
        annotation.map(String::as_str)
    }

    /// Returns whether the claim is bound, and requests a VolumeAttributesClass that its volume lacks.
    pub fn is_being_modified(&self) -> bool {
        let wanted = &self.spec.volume_attributes_class_name;
        let differs =
            !wanted.is_empty() && *wanted != self.status.current_volume_attributes_class_name;
        self.status.is_bound() && (differs || self.status.modify_volume_status.is_some())
    }

    /// Returns whether the claim is bound, and requests more than its volume has.
    pub fn is_being_resized(&self) -> bool {
        let sizes = Option::zip(
            self.spec.resources.requests.bytes(),
            self.status.capacity.bytes(),
        );
        self.status.is_bound() && sizes.is_some_and(|(requested, actual)| requested > actual)
    }
}

impl PersistentVolumeClaimStatus {
    /// Returns whether the phase is `Bound`.
    pub fn is_bound(&self) -> bool {
        self.phase == "Bound"
    }
}
