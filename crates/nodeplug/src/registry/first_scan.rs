//! Tracks when the registry becomes synced.
//!
//! The registry is synced when every writer has scanned once, and every plugin found by those scans
//! has had its first registration attempt. Plugins that appear later do not delay this, and a
//! synced registry stays synced.

use std::collections::HashSet;

use crate::model::Generation;

/// Identifies one writer of a registry.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct WriterId(pub(super) u64);

/// The work that must finish before the registry is synced.
#[derive(Debug, Default)]
pub(super) struct FirstScan {
    /// The writers that have not reported a scan yet.
    scanning: HashSet<WriterId>,
    /// The plugins from a first scan whose first registration attempt has not finished.
    untried: HashSet<Generation>,
    synced: bool,
}

impl FirstScan {
    pub(super) fn is_synced(&self) -> bool {
        self.synced
    }

    pub(super) fn add_writer(&mut self, writer: WriterId) {
        self.scanning.insert(writer);
    }

    pub(super) fn on_scanned(&mut self, writer: WriterId) {
        self.scanning.remove(&writer);
    }

    /// Records that a writer has listed a new plugin whose first attempt has not finished.
    pub(super) fn on_found(&mut self, writer: WriterId, plugin: Generation) {
        if self.scanning.contains(&writer) {
            self.untried.insert(plugin);
        }
    }

    /// Records that a plugin has finished its first attempt or has been removed.
    pub(super) fn stop_waiting_for(&mut self, plugin: Generation) {
        self.untried.remove(&plugin);
    }

    /// Marks the registry as synced if nothing is left to wait for. Returns `true` only for the
    /// call that does so.
    pub(super) fn try_finish(&mut self) -> bool {
        if self.synced || !self.scanning.is_empty() || !self.untried.is_empty() {
            return false;
        }
        self.synced = true;
        true
    }
}
