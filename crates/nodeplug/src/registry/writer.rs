//! The write side of the registry. Each change is stored, logged and sent to subscribers.

use tokio_util::sync::DropGuard;

use super::first_scan::WriterId;
use super::reader::Registry;
use super::shared::{Contents, Shared};
use super::snapshot::Change;
use super::statistics::Statistics;
use super::status::PluginStatus;
use crate::discovery::Scan;
use crate::model::Generation;

/// One source of plugins for a registry: the host, or a Flexvolume prober.
#[derive(Debug)]
pub(crate) struct Writer {
    registry: Registry,
    id: WriterId,
    /// Set only for the writer that owns the registry.
    _stop_on_drop: Option<DropGuard>,
}

impl Writer {
    /// Adds a writer to a registry. The registry is not synced until this writer reports its first
    /// scan.
    pub(crate) fn new(registry: Registry) -> Self {
        let mut contents = registry.shared().lock();
        let id = WriterId(contents.next_id());
        contents.first_scan.add_writer(id);
        drop(contents);

        Self {
            registry,
            id,
            _stop_on_drop: None,
        }
    }

    /// Creates a registry and returns the writer that owns it. The registry's change streams end
    /// when this writer is dropped.
    pub(crate) fn with_new_registry() -> Self {
        let registry = Registry::new();
        let stopped = registry.shared().stopped.clone();
        Self {
            _stop_on_drop: Some(stopped.drop_guard()),
            ..Self::new(registry)
        }
    }

    pub(crate) fn registry(&self) -> &Registry {
        &self.registry
    }

    /// Returns a generation number that no writer of this registry has used before.
    pub(crate) fn next_generation(&self) -> Generation {
        self.shared().lock().next_id()
    }

    /// Updates the counters for monitoring.
    pub(crate) fn update_counters(&self, update: impl FnOnce(&mut Statistics)) {
        update(&mut self.shared().lock().counts);
    }

    /// Records a scan. Call `put` for the scan's plugins first, or the registry becomes synced too
    /// early.
    pub(crate) fn record_scan(&self, scan: Scan) {
        let contents = &mut *self.shared().lock();
        if !scan.is_stalled {
            contents.counts.scans += 1;
            contents.first_scan.on_scanned(self.id);
        }

        let before = contents.warnings();
        contents.last_scans.insert(self.id, scan);
        self.announce_warnings_if_changed(contents, &before);
        self.announce_if_synced(contents);
    }

    /// Replaces the warnings about the device plugin directory.
    pub(crate) fn set_kubelet_socket_warnings(&self, warnings: Vec<String>) {
        let contents = &mut *self.shared().lock();
        let before = contents.warnings();
        contents.kubelet_socket_warnings = warnings;
        self.announce_warnings_if_changed(contents, &before);
    }

    /// Replaces the warnings about the directories of the configured CSI endpoints.
    pub(crate) fn set_csi_endpoint_warnings(&self, warnings: Vec<String>) {
        let contents = &mut *self.shared().lock();
        let before = contents.warnings();
        contents.csi_endpoint_warnings = warnings;
        self.announce_warnings_if_changed(contents, &before);
    }

    fn announce_warnings_if_changed(&self, contents: &Contents, before: &[String]) {
        let warnings = contents.warnings();
        if warnings != before {
            contents.log.log_new_warnings(before, &warnings);
            self.shared().send(|| Change::Warnings(warnings));
        }
    }

    /// Adds or updates a plugin. Does nothing if the entry is unchanged.
    pub(crate) fn put(&self, mut plugin: PluginStatus) {
        let contents = &mut *self.shared().lock();
        let before = contents.table.get(plugin.generation);
        if let Some(before) = before
            && before.state == plugin.state
        {
            plugin.since = before.since;
        }
        if before == Some(&plugin) {
            return;
        }

        if plugin.has_been_tried() {
            contents.first_scan.stop_waiting_for(plugin.generation);
        } else if before.is_none() {
            contents.first_scan.on_found(self.id, plugin.generation);
        }

        contents.log.log_update(before, &plugin);
        self.shared().send(|| Change::Updated(plugin.clone()));
        contents.table.insert(plugin);
        self.announce_if_synced(contents);
    }

    /// Replaces the entry of a registered plugin that has been upgraded and remains registered.
    pub(crate) fn upgrade(&self, plugin: PluginStatus) {
        let contents = &mut *self.shared().lock();
        contents.log.log_upgrade(&plugin);
        self.shared().send(|| Change::Upgraded(plugin.clone()));
        contents.table.insert(plugin);
    }

    /// Removes a plugin, if it is listed.
    pub(crate) fn remove(&self, generation: Generation) {
        let contents = &mut *self.shared().lock();
        let Some(plugin) = contents.table.remove(generation) else {
            return;
        };
        contents.log.log_removal(&plugin);
        self.shared().send(|| Change::Removed(plugin));

        contents.first_scan.stop_waiting_for(generation);
        self.announce_if_synced(contents);
    }

    fn announce_if_synced(&self, contents: &mut Contents) {
        if contents.first_scan.try_finish() {
            self.shared().send(|| Change::Synced);
        }
    }

    fn shared(&self) -> &Shared {
        self.registry.shared()
    }
}
