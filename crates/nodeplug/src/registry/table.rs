//! The registry's plugins, with indexes so that readers do not have to search.

use std::collections::HashMap;

use super::status::PluginStatus;
use crate::model::Generation;

/// Every plugin that is listed.
#[derive(Debug, Default)]
pub(super) struct Table {
    /// The values are boxed, because a `HashMap` keeps its capacity when entries are removed.
    plugins: HashMap<Generation, Box<PluginStatus>>,
    /// The active generation of each name.
    active: HashMap<Key, Generation>,
    /// How many of `plugins` are in their first handshake.
    handshake_count: usize,
}

/// A plugin's type and name.
#[derive(Debug, PartialEq, Eq, Hash)]
struct Key {
    kind: String,
    name: String,
}

impl Key {
    /// Returns `None` until the plugin's type and name are known.
    fn from_status(plugin: &PluginStatus) -> Option<Self> {
        Some(Self {
            kind: plugin.kind.clone()?,
            name: plugin.name.clone()?,
        })
    }
}

impl Table {
    pub(super) fn get(&self, generation: Generation) -> Option<&PluginStatus> {
        self.plugins.get(&generation).map(Box::as_ref)
    }

    /// Returns the active instance of a name.
    pub(super) fn active(&self, kind: &str, name: &str) -> Option<&PluginStatus> {
        let key = Key {
            kind: kind.to_owned(),
            name: name.to_owned(),
        };
        let generation = self.active.get(&key)?;
        self.get(*generation)
    }

    pub(super) fn handshake_count(&self) -> usize {
        self.handshake_count
    }

    /// Returns a copy of every plugin, ordered by path and then from oldest to newest.
    pub(super) fn to_sorted_vec(&self) -> Vec<PluginStatus> {
        let mut plugins: Vec<_> = self.plugins.values().map(Box::as_ref).cloned().collect();
        plugins.sort_by(|a, b| {
            let by_path = a.path.as_os_str().cmp(b.path.as_os_str());
            by_path.then(a.generation.cmp(&b.generation))
        });
        plugins
    }

    /// Adds a plugin, or replaces its entry.
    pub(super) fn insert(&mut self, plugin: PluginStatus) {
        self.remove(plugin.generation);

        if plugin.is_in_first_handshake() {
            self.handshake_count += 1;
        }
        if plugin.active
            && let Some(key) = Key::from_status(&plugin)
        {
            self.active.insert(key, plugin.generation);
        }
        self.plugins.insert(plugin.generation, Box::new(plugin));
    }

    pub(super) fn remove(&mut self, generation: Generation) -> Option<PluginStatus> {
        let plugin = self.plugins.remove(&generation)?;

        if plugin.is_in_first_handshake() {
            self.handshake_count -= 1;
        }
        // A successor is listed as active before its predecessor is updated or removed, so the name
        // may already belong to another instance.
        if plugin.active
            && let Some(key) = Key::from_status(&plugin)
            && self.active.get(&key) == Some(&generation)
        {
            self.active.remove(&key);
        }
        Some(*plugin)
    }
}
