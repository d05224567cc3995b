//! The request for a snapshot, and the snapshot that a CSI driver returns.

use std::collections::BTreeMap;
use std::fmt;
use std::time::SystemTime;

use nodeplug_wire::proto::csi as proto;

use super::responses::saturating_i64;

/// A request to take a snapshot.
#[derive(Clone)]
pub struct NewSnapshot {
    pub(super) name: String,
    pub(super) volume_id: String,
    pub(super) parameters: BTreeMap<String, String>,
    pub(super) secrets: BTreeMap<String, String>,
}

impl NewSnapshot {
    /// Returns the snapshot's name, which is never empty. A repeated request for the same snapshot
    /// has the same name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Returns the ID of the volume to take a snapshot of. It is never empty, but it is untrusted
    /// input.
    pub fn volume_id(&self) -> &str {
        &self.volume_id
    }

    /// Returns the VolumeSnapshotClass parameters.
    pub fn parameters(&self) -> &BTreeMap<String, String> {
        &self.parameters
    }

    /// Returns the secrets for this call.
    pub fn secrets(&self) -> &BTreeMap<String, String> {
        &self.secrets
    }
}

impl fmt::Debug for NewSnapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("NewSnapshot")
            .field("name", &self.name)
            .field("volume_id", &self.volume_id)
            .finish_non_exhaustive()
    }
}

/// A snapshot that the driver has taken.
#[derive(Debug, Clone, PartialEq)]
#[must_use]
pub struct Snapshot(pub(super) proto::Snapshot);

impl Snapshot {
    /// Describes a snapshot that is ready to use. Every later call refers to the snapshot by `id`.
    pub fn new(id: impl Into<String>, volume_id: impl Into<String>, taken_at: SystemTime) -> Self {
        let since_epoch = taken_at
            .duration_since(SystemTime::UNIX_EPOCH)
            .unwrap_or_default();
        Self(proto::Snapshot {
            size_bytes: 0,
            snapshot_id: id.into(),
            source_volume_id: volume_id.into(),
            creation_time: Some(proto::Timestamp {
                seconds: saturating_i64(since_epoch.as_secs()),
                nanos: since_epoch.subsec_nanos().cast_signed(),
            }),
            ready_to_use: true,
        })
    }

    /// Sets the smallest size, in bytes, of a volume that the snapshot can be restored to. The
    /// default, 0, means unknown.
    pub fn size(mut self, bytes: u64) -> Self {
        self.0.size_bytes = saturating_i64(bytes);
        self
    }

    /// Sets whether the snapshot can be restored. Pass `false` while it is still being processed,
    /// for example uploaded.
    pub fn ready(mut self, is_ready: bool) -> Self {
        self.0.ready_to_use = is_ready;
        self
    }
}
