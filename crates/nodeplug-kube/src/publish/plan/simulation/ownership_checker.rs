//! Checks that no write of the publisher removes anything that the publisher does not own.

use std::collections::{BTreeMap, BTreeSet};

use super::view::View;
use crate::publish::plan::DriverEntry;

/// Tracks what one run of the publisher may remove. A restart creates a new checker.
#[derive(Debug, Default)]
pub(super) struct OwnershipChecker {
    /// Drivers that were listed at startup, and have not proposed a valid entry since.
    orphans: BTreeSet<String>,
    /// The drivers that must not be removed by the writes that follow the last read.
    protected: BTreeSet<String>,
    /// Labels that this run has added, but that do not belong to a published driver yet.
    provisional_labels: BTreeSet<(String, String)>,
}

impl OwnershipChecker {
    pub(super) fn new(at_start: &View) -> Self {
        Self {
            orphans: at_start.all_driver_names(),
            ..Self::default()
        }
    }

    pub(super) fn record_valid_proposal(&mut self, name: &str) {
        self.orphans.remove(name);
    }

    pub(super) fn record_published(&mut self, entry: &DriverEntry) {
        self.provisional_labels
            .retain(|(key, value)| entry.topology.get(key) != Some(value));
    }

    /// Records that the publisher has read the Node and the CSINode. `stable_drivers` contains the
    /// published drivers that have no pending change.
    pub(super) fn record_read(
        &mut self,
        read: &View,
        stable_drivers: &BTreeMap<String, DriverEntry>,
        is_orphan_kept: impl Fn(&str) -> bool,
    ) {
        self.orphans = &self.orphans & &read.all_driver_names();
        if read.has_csinode_of_earlier_node() {
            self.orphans.clear();
        }
        self.protected = self.orphans.clone();
        self.protected.retain(|name| is_orphan_kept(name));
        for (name, entry) in stable_drivers {
            if read.has_driver(name, entry) {
                self.protected.insert(name.clone());
            }
        }
    }

    pub(super) fn check_write(&mut self, before: &View, after: &View) {
        let fields_after = after.foreign_fields();
        for (path, value) in before.foreign_fields() {
            assert_eq!(
                fields_after.get(&path),
                Some(&value),
                "the publisher changed {path}, which it does not own"
            );
        }
        self.check_labels(before, after);
        for name in &self.protected {
            if before.drivers().contains(&name.as_str()) {
                assert!(
                    after.drivers().contains(&name.as_str()),
                    "{name} lost its entry"
                );
            }
            if before.node_ids().contains_key(name) {
                assert!(
                    after.node_ids().contains_key(name),
                    "{name} lost its node ID"
                );
            }
        }
    }

    fn check_labels(&mut self, before: &View, after: &View) {
        let before = BTreeSet::from_iter(before.labels());
        let after = BTreeSet::from_iter(after.labels());
        for removed in before.difference(&after) {
            assert!(
                self.provisional_labels.contains(removed),
                "the publisher removed the label {removed:?}, which it does not own"
            );
        }
        self.provisional_labels
            .extend(after.difference(&before).cloned());
    }
}
