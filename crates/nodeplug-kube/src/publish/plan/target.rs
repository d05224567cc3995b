//! What the Node and the CSINode should show.

use std::collections::{BTreeMap, BTreeSet};

/// What the cluster is told of one CSI driver.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(in crate::publish) struct Entry {
    pub(in crate::publish) node_id: String,
    pub(in crate::publish) max_volumes: Option<i32>,
    /// Each segment becomes a label of the Node, and its key goes into the CSINode.
    pub(in crate::publish) topology: BTreeMap<String, String>,
}

/// What the Node's status is told of one device resource.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(in crate::publish) struct DeviceCount {
    pub(in crate::publish) capacity: usize,
    pub(in crate::publish) allocatable: usize,
}

/// By the resource's name.
pub(in crate::publish) type DeviceCounts = BTreeMap<String, DeviceCount>;

/// One topology label of one driver.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct DriverLabel {
    pub(super) driver: String,
    pub(super) key: String,
    pub(super) value: String,
}

impl Entry {
    /// The labels of the driver of this name.
    pub(super) fn labels(&self, driver: &str) -> impl Iterator<Item = DriverLabel> {
        self.topology.iter().map(move |(key, value)| DriverLabel {
            driver: driver.into(),
            key: key.clone(),
            value: value.clone(),
        })
    }
}

/// What one pass, or one dry run, aims at.
#[derive(Debug, Clone, Default)]
pub(super) struct Target {
    pub(super) drivers: BTreeMap<String, Entry>,
    /// Drivers from before our start, whose entries stay as they are. An entry that is neither
    /// here nor in `drivers` is removed.
    pub(super) kept_orphans: BTreeSet<String>,
    /// Labels that we added in a pass which then failed. Those that no driver wants are removed.
    pub(super) unconfirmed_labels: BTreeMap<String, String>,
    /// Labels of published drivers that the API server will not let us put back.
    pub(super) forbidden_labels: BTreeSet<DriverLabel>,
    pub(super) migrated_plugins: String,
    pub(super) device_counts: DeviceCounts,
}

impl Target {
    /// The labels that the drivers want.
    pub(super) fn reported_labels(&self) -> impl Iterator<Item = DriverLabel> {
        self.drivers
            .iter()
            .flat_map(|(name, entry)| entry.labels(name))
    }

    /// Those of them that we may write.
    pub(super) fn labels(&self) -> impl Iterator<Item = DriverLabel> {
        self.reported_labels()
            .filter(|label| !self.forbidden_labels.contains(label))
    }
}
