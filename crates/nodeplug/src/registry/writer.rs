//! The writing side of the registry, which also logs: a line for each change, and so a repeated error only once.

use std::collections::HashMap;
use std::sync::Arc;

use nodeplug_wire::text::printable;
use tracing::{debug, info, warn};

use super::{Change, PluginStatus, Registry, Source, Statistics, Table};
use crate::discovery::Scan;
use crate::model::State;
use crate::runtime::lock;

/// An error that holds a time or a counter is new every time.
const MAX_ERRORS_LOGGED: usize = 8;

/// One source of plugins. The registry is synced once every source has scanned and tried what it found.
#[derive(Debug)]
pub(crate) struct Writer {
    registry: Registry,
    id: u64,
}

impl Writer {
    pub(crate) fn new(registry: Registry) -> Self {
        let mut writer = Self { registry, id: 0 };
        writer.id = writer.next_generation();
        writer.edit(|table| table.sources.insert(writer.id, Source::default()));
        writer
    }

    pub(crate) fn registry(&self) -> &Registry {
        &self.registry
    }

    pub(crate) fn next_generation(&self) -> u64 {
        self.edit(|table| {
            table.next_id += 1;
            table.next_id
        })
    }

    pub(crate) fn count(&self, update: impl FnOnce(&mut Statistics)) {
        self.edit(|table| update(&mut table.statistics));
    }

    /// Call this after putting what the scan found.
    pub(crate) fn scanned(&self, scan: Scan) {
        self.edit(|table| {
            table.statistics.scans += 1;
            let source = table.sources.entry(self.id).or_default();
            (source.scanned, source.watches) = (true, scan.watches);
            if source.warnings != scan.warnings {
                scan.warnings
                    .iter()
                    .filter(|new| !source.warnings.contains(new))
                    .for_each(|new| warn!("{new}"));
                source.warnings = scan.warnings;
                self.send(|| Change::Warnings(table.warnings()));
            }
            self.check_synced(table);
        });
    }

    pub(crate) fn put(&self, mut plugin: PluginStatus) {
        self.edit(|table| {
            let before = table.plugins.get(&plugin.generation);
            if let Some(before) = before.filter(|before| before.state == plugin.state) {
                plugin.since = before.since;
            }
            if before == Some(&plugin) {
                return;
            }
            let moved = before.is_none_or(|before| {
                (before.state, before.active) != (plugin.state, plugin.active)
            });
            if moved {
                table.logged.remove(&plugin.generation);
            }
            if is_new_error(&mut table.logged, &plugin) || moved {
                log_change(&plugin);
            }
            if plugin.state != State::Pending || plugin.error.is_some() {
                table.untried.remove(&plugin.generation);
            } else if before.is_none()
                && table
                    .sources
                    .get(&self.id)
                    .is_some_and(|source| !source.scanned)
            {
                table.untried.insert(plugin.generation);
            }
            index(table, &plugin, plugin.active);
            self.send(|| Change::Updated(plugin.clone()));
            table.insert(plugin);
            self.check_synced(table);
        });
    }

    /// Replaces a plugin that is registered already, and stays so.
    pub(crate) fn upgrade(&self, plugin: PluginStatus) {
        self.edit(|table| {
            info!(r#type = plugin.kind(), name = plugin.name(), "upgraded");
            self.send(|| Change::Upgraded(plugin.clone()));
            table.insert(plugin);
        });
    }

    pub(crate) fn remove(&self, generation: u64) {
        self.edit(|table| {
            let Some(plugin) = table.remove(generation) else {
                return;
            };
            let path = printable(&plugin.path.to_string_lossy());
            if plugin.name.is_some() && (plugin.state != State::Pending || plugin.error.is_some()) {
                info!(
                    r#type = plugin.kind(),
                    name = plugin.name(),
                    path,
                    "removed"
                );
            } else {
                debug!(path, "removed");
            }
            table.untried.remove(&generation);
            table.logged.remove(&generation);
            index(table, &plugin, false);
            self.send(|| Change::Removed(plugin));
            self.check_synced(table);
        });
    }

    fn edit<T>(&self, edit: impl FnOnce(&mut Table) -> T) -> T {
        edit(&mut lock(&self.registry.0.table))
    }

    fn send(&self, change: impl FnOnce() -> Change) {
        if self.registry.0.changes.receiver_count() > 0 {
            // The last subscriber may have left just now.
            let _ = self.registry.0.changes.send(Arc::new(change()));
        }
    }

    fn check_synced(&self, table: &mut Table) {
        if !table.synced
            && table.untried.is_empty()
            && table.sources.values().all(|source| source.scanned)
        {
            table.synced = true;
            self.send(|| Change::Synced);
        }
    }
}

fn index(table: &mut Table, plugin: &PluginStatus, active: bool) {
    let Some(key) = plugin.kind.clone().zip(plugin.name.clone()) else {
        return;
    };
    if active {
        table.active.insert(key, plugin.generation);
    } else if table.active.get(&key) == Some(&plugin.generation) {
        table.active.remove(&key);
    }
}

fn is_new_error(logged: &mut HashMap<u64, Vec<String>>, plugin: &PluginStatus) -> bool {
    let Some(error) = &plugin.error else {
        return false;
    };
    let logged = logged.entry(plugin.generation).or_default();
    let is_new = logged.len() < MAX_ERRORS_LOGGED && !logged.contains(error);
    logged.extend(is_new.then(|| error.clone()));
    is_new
}

fn log_change(plugin: &PluginStatus) {
    let path = || printable(&plugin.path.to_string_lossy());
    let (kind, name, state) = (plugin.kind(), plugin.name(), plugin.state);
    match (state, plugin.error()) {
        (State::Pending, None) => debug!(path = path(), "found"),
        (State::Ignored, reason) => info!(path = path(), reason, "{state}"),
        (_, Some(error)) => warn!(r#type = kind, name, path = path(), error, "{state}"),
        (_, None) => info!(
            r#type = kind,
            name,
            path = path(),
            active = plugin.active,
            "{state}"
        ),
    }
}
