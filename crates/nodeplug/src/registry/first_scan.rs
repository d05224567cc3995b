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
    unscanned_writers: HashSet<WriterId>,
    /// The plugins from a first scan whose first registration attempt has not finished.
    untried_plugins: HashSet<Generation>,
    is_synced: bool,
}

impl FirstScan {
    pub(super) fn is_synced(&self) -> bool {
        self.is_synced
    }

    pub(super) fn add_writer(&mut self, writer: WriterId) {
        self.unscanned_writers.insert(writer);
    }

    pub(super) fn on_scanned(&mut self, writer: WriterId) {
        self.unscanned_writers.remove(&writer);
    }

    /// Records that a writer has listed a new plugin whose first attempt has not finished.
    pub(super) fn on_found(&mut self, writer: WriterId, plugin: Generation) {
        if self.unscanned_writers.contains(&writer) {
            self.untried_plugins.insert(plugin);
        }
    }

    /// Records that a plugin has finished its first attempt or has been removed.
    pub(super) fn stop_waiting_for(&mut self, plugin: Generation) {
        self.untried_plugins.remove(&plugin);
    }

    /// Marks the registry as synced if nothing is left to wait for. Returns `true` only if this
    /// call changed the registry to synced.
    pub(super) fn try_finish(&mut self) -> bool {
        if self.is_synced || !self.unscanned_writers.is_empty() || !self.untried_plugins.is_empty()
        {
            return false;
        }
        self.is_synced = true;
        true
    }
}
