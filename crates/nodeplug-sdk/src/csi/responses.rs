//! What a driver answers.

use std::collections::BTreeMap;

use nodeplug_wire::proto::csi_volumes::volume_usage::Unit;
use nodeplug_wire::proto::csi_volumes::{self as proto, Topology};

/// CSI's counts are signed.
pub(super) fn signed(count: u64) -> i64 {
    i64::try_from(count).unwrap_or(i64::MAX)
}

/// The node as the driver knows it.
#[derive(Debug, Clone, PartialEq)]
#[must_use]
pub struct NodeInfo(pub(super) proto::NodeGetInfoResponse);

impl NodeInfo {
    /// `node_id` has 1 to 256 bytes, and comes back in `attach` and `detach`.
    pub fn new(node_id: impl Into<String>) -> Self {
        Self(proto::NodeGetInfoResponse {
            node_id: node_id.into(),
            ..Default::default()
        })
    }

    /// How many of the driver's volumes the node can have. The default, 0, sets no limit.
    pub fn max_volumes(mut self, count: i64) -> Self {
        self.0.max_volumes_per_node = count;
        self
    }

    /// Adds a segment of the node's topology, which becomes a label of the Node.
    pub fn topology(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        let topology = self.0.accessible_topology.get_or_insert_default();
        topology.segments.insert(key.into(), value.into());
        self
    }
}

/// A volume that has been made.
#[derive(Debug, Clone, PartialEq)]
#[must_use]
pub struct Created(pub(super) proto::Volume);

impl Created {
    /// Every later call names the volume by `id`.
    pub fn new(id: impl Into<String>) -> Self {
        Self(proto::Volume {
            volume_id: id.into(),
            ..Default::default()
        })
    }

    /// Its size in bytes. The default, 0, means that it is not known.
    pub fn size(mut self, bytes: u64) -> Self {
        self.0.capacity_bytes = signed(bytes);
        self
    }

    /// What later calls get as its [context](super::Volume::context). Anybody who may read
    /// PersistentVolumes can read this.
    pub fn context(mut self, context: BTreeMap<String, String>) -> Self {
        self.0.volume_context = context;
        self
    }

    /// Adds a place from which it can be reached. By default that is everywhere.
    pub fn topology(mut self, segments: BTreeMap<String, String>) -> Self {
        self.0.accessible_topology.push(Topology { segments });
        self
    }
}

/// How full a volume is.
#[derive(Debug, Clone, PartialEq)]
#[must_use]
pub struct Stats(pub(super) proto::NodeGetVolumeStatsResponse);

impl Stats {
    /// Gives the use of its bytes.
    pub fn new(bytes: Usage) -> Self {
        Self(proto::NodeGetVolumeStatsResponse {
            usage: vec![bytes.of(Unit::Bytes)],
            volume_condition: None,
        })
    }

    /// Adds the use of its inodes.
    pub fn inodes(mut self, inodes: Usage) -> Self {
        self.0.usage.push(inodes.of(Unit::Inodes));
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
    /// `available` is less than what is not `used` where some is kept back for root.
    pub fn new(total: u64, used: u64, available: u64) -> Self {
        Self {
            total,
            used,
            available,
        }
    }

    fn of(self, unit: Unit) -> proto::VolumeUsage {
        proto::VolumeUsage {
            total: signed(self.total),
            used: signed(self.used),
            available: signed(self.available),
            unit: unit.into(),
        }
    }
}
