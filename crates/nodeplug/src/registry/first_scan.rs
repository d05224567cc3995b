//! Tracks when the registry becomes synced.
//!
//! That is when every writer has scanned once, and each plugin that those scans found has had its
//! first try. Plugins that appear later do not hold it up, and it is never undone.

use std::collections::HashSet;

use crate::model::Generation;

/// Tells one writer of a registry from another.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct WriterId(pub(super) u64);

/// What is still to happen before the registry is synced.
#[derive(Debug, Default)]
pub(super) struct FirstScan {
    /// The writers that have not reported a scan yet.
    scanning: HashSet<WriterId>,
    /// The plugins from a first scan that have not had their first try.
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

    /// A writer has listed a new plugin, which has not had its first try.
    pub(super) fn on_found(&mut self, writer: WriterId, plugin: Generation) {
        if self.scanning.contains(&writer) {
            self.untried.insert(plugin);
        }
    }

    /// A plugin has had its first try, or is gone.
    pub(super) fn stop_waiting_for(&mut self, plugin: Generation) {
        self.untried.remove(&plugin);
    }

    /// Becomes synced if nothing is left to wait for. Returns `true` the one time that it does.
    pub(super) fn try_finish(&mut self) -> bool {
        if self.synced || !self.scanning.is_empty() || !self.untried.is_empty() {
            return false;
        }
        self.synced = true;
        true
    }
}
