//! A VolumeSnapshot.

use nodeplug_kube::objects::{Metadata, VolumeError};
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct VolumeSnapshot {
    pub(crate) metadata: Metadata,
    pub(crate) spec: Spec,
    /// `None` until the snapshot controller has seen the snapshot.
    pub(crate) status: Option<Status>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Status {
    pub(crate) ready_to_use: bool,
    pub(crate) error: Option<VolumeError>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Spec {
    pub(crate) source: Source,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Source {
    pub(crate) persistent_volume_claim_name: String,
}
