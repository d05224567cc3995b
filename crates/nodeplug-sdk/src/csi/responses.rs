//! The values that a CSI driver returns.

use std::collections::BTreeMap;

use nodeplug_wire::proto::csi::volume_usage::Unit;
use nodeplug_wire::proto::csi::{self as proto, Topology};

/// Converts a count to the signed integer that CSI uses, saturating at `i64::MAX`.
pub(super) fn saturating_i64(count: u64) -> i64 {
    i64::try_from(count).unwrap_or(i64::MAX)
}

/// The driver's description of this node, returned from `NodeGetInfo`.
#[derive(Debug, Clone, PartialEq)]
#[must_use]
pub struct NodeInfo(pub(super) proto::NodeGetInfoResponse);

impl NodeInfo {
    /// Creates the node's description. `node_id` must be 1 to 256 bytes long. Callers pass it back
    /// to the driver in `attach` and `detach`.
    pub fn new(node_id: impl Into<String>) -> Self {
        Self(proto::NodeGetInfoResponse {
            node_id: node_id.into(),
            ..Default::default()
        })
    }

    /// Sets the maximum number of this driver's volumes on the node. The default, 0, means no
    /// limit.
    pub fn max_volumes(mut self, count: i64) -> Self {
        self.0.max_volumes_per_node = count;
        self
    }

    /// Adds a topology segment, which becomes a label on the Node.
    pub fn topology(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        let topology = self.0.accessible_topology.get_or_insert_default();
        topology.segments.insert(key.into(), value.into());
        self
    }
}

/// A volume that the driver has created.
#[derive(Debug, Clone, PartialEq)]
#[must_use]
pub struct Created(pub(super) proto::Volume);

impl Created {
    /// Describes a created volume. Every later call refers to the volume by `id`.
    pub fn new(id: impl Into<String>) -> Self {
        Self(proto::Volume {
            volume_id: id.into(),
            ..Default::default()
        })
    }

    /// Sets the volume's size in bytes. The default, 0, means unknown.
    pub fn size(mut self, bytes: u64) -> Self {
        self.0.capacity_bytes = saturating_i64(bytes);
        self
    }

    /// Sets the [volume context](super::Volume::context) that later calls receive. The context is
    /// visible to anyone who can read PersistentVolumes.
    pub fn context(mut self, context: BTreeMap<String, String>) -> Self {
        self.0.volume_context = context;
        self
    }

    /// Adds a topology from which the volume is accessible. By default it is accessible from every
    /// node.
    pub fn topology(mut self, segments: BTreeMap<String, String>) -> Self {
        self.0.accessible_topology.push(Topology { segments });
        self
    }
}

/// A volume's usage statistics.
#[derive(Debug, Clone, PartialEq)]
#[must_use]
pub struct Stats(pub(super) proto::NodeGetVolumeStatsResponse);

impl Stats {
    /// Creates statistics from the volume's usage in bytes.
    pub fn new(bytes: Usage) -> Self {
        Self(proto::NodeGetVolumeStatsResponse {
            usage: vec![bytes.to_proto(Unit::Bytes)],
            volume_condition: None,
        })
    }

    /// Adds the volume's inode usage.
    pub fn inodes(mut self, inodes: Usage) -> Self {
        self.0.usage.push(inodes.to_proto(Unit::Inodes));
        self
    }
}

/// How much of a volume's bytes or inodes is used.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Usage {
    total: u64,
    used: u64,
    available: u64,
}

impl Usage {
    /// Creates a usage value. `available` can be less than `total - used`, for example when space
    /// is reserved for root.
    pub fn new(total: u64, used: u64, available: u64) -> Self {
        Self {
            total,
            used,
            available,
        }
    }

    fn to_proto(self, unit: Unit) -> proto::VolumeUsage {
        proto::VolumeUsage {
            total: saturating_i64(self.total),
            used: saturating_i64(self.used),
            available: saturating_i64(self.available),
            unit: unit.into(),
        }
    }
}
