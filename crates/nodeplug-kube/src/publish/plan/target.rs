//! The desired contents of the Node and the CSINode.

use std::collections::{BTreeMap, BTreeSet};

/// The published information about one CSI driver.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(in crate::publish) struct DriverEntry {
    pub(in crate::publish) node_id: String,
    pub(in crate::publish) max_volumes: Option<i32>,
    /// Each segment becomes a label of the Node, and its key is listed in the CSINode.
    pub(in crate::publish) topology: BTreeMap<String, String>,
}

/// The counts of one device resource in the Node's status.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(in crate::publish) struct DeviceCount {
    pub(in crate::publish) capacity: usize,
    pub(in crate::publish) allocatable: usize,
}

/// Device counts by resource name.
pub(in crate::publish) type DeviceCounts = BTreeMap<String, DeviceCount>;

/// One topology label of one driver.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct DriverLabel {
    pub(super) driver: String,
    pub(super) key: String,
    pub(super) value: String,
}

impl DriverEntry {
    /// Returns the entry's topology as labels of the driver named `driver`.
    pub(super) fn labels(&self, driver: &str) -> impl Iterator<Item = DriverLabel> {
        self.topology.iter().map(move |(key, value)| DriverLabel {
            driver: driver.into(),
            key: key.clone(),
            value: value.clone(),
        })
    }
}

/// The state that one pass (one round of reconciliation) or one dry run tries to reach.
#[derive(Debug, Clone, Default)]
pub(super) struct Target {
    pub(super) drivers: BTreeMap<String, DriverEntry>,
    /// Drivers from before the publisher started, whose entries are left unchanged. An entry that
    /// is neither here nor in `drivers` is removed.
    pub(super) kept_orphans: BTreeSet<String>,
    /// Labels that the publisher has added to the Node since the last successful pass. The driver
    /// for which a label was added may not have been published, so the label is removed unless a
    /// driver in `drivers` reports it.
    pub(super) unconfirmed_labels: BTreeMap<String, String>,
    /// Labels of published drivers that the API server does not allow the publisher to restore.
    pub(super) forbidden_labels: BTreeSet<DriverLabel>,
    pub(super) migrated_plugins: String,
    pub(super) device_counts: DeviceCounts,
}

impl Target {
    /// Returns all topology labels that the drivers report.
    pub(super) fn reported_labels(&self) -> impl Iterator<Item = DriverLabel> {
        self.drivers
            .iter()
            .flat_map(|(name, entry)| entry.labels(name))
    }

    /// Returns the reported labels that the publisher is allowed to write.
    pub(super) fn writable_labels(&self) -> impl Iterator<Item = DriverLabel> {
        self.reported_labels()
            .filter(|label| !self.forbidden_labels.contains(label))
    }
}
