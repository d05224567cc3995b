//! The registered instances of every CSI driver, and the current instance for each name.
//!
//! An instance is identified by its generation, which is the number that the host assigns to each
//! socket it finds.

use std::collections::BTreeMap;

use super::driver::Driver;
use crate::plugin::Plugin;

#[derive(Debug, Default)]
pub(super) struct Table {
    by_name: BTreeMap<String, Instances>,
}

/// The instances of one driver name. There are several during a rolling update.
#[derive(Debug, Default)]
struct Instances {
    by_generation: BTreeMap<u64, Entry>,
    /// The generation that was activated last. It may have been deregistered since.
    last_activated: Option<u64>,
}

/// One instance, and its latest `NodeGetInfo` response.
#[derive(Debug)]
pub(super) struct Entry {
    pub(super) plugin: Plugin,
    pub(super) driver: Driver,
}

impl Instances {
    /// Returns the current instance. There is none before the first activation.
    fn current(&self) -> Option<&Entry> {
        let last_activated = self.last_activated?;
        if let Some(entry) = self.by_generation.get(&last_activated) {
            return Some(entry);
        }
        // The active instance was deregistered, and no other instance could be activated in its
        // place. Fall back to the newest remaining instance.
        self.by_generation.values().next_back()
    }
}

impl Table {
    /// Returns the current instance of a driver.
    pub(super) fn get(&self, name: &str) -> Option<&Entry> {
        self.by_name.get(name)?.current()
    }

    /// Like [`get`](Self::get), but falls back to an instance that is waiting for its first
    /// activation.
    pub(super) fn get_or_pending(&self, name: &str) -> Option<&Entry> {
        let instances = self.by_name.get(name)?;
        let newest = || instances.by_generation.values().next_back();
        instances.current().or_else(newest)
    }

    /// Returns the current instance of each driver, ordered by name.
    pub(super) fn list(&self) -> impl Iterator<Item = &Entry> {
        self.by_name.values().filter_map(Instances::current)
    }

    /// Adds an instance, or replaces its node information.
    pub(super) fn insert(&mut self, plugin: &Plugin, driver: Driver) {
        let entry = Entry {
            plugin: plugin.clone(),
            driver,
        };
        let instances = self.get_or_insert_instances(plugin);
        instances.by_generation.insert(plugin.generation(), entry);
    }

    /// Inserts an instance, and makes it the current one for its name.
    pub(super) fn activate(&mut self, plugin: &Plugin, driver: Driver) {
        self.insert(plugin, driver);
        self.get_or_insert_instances(plugin).last_activated = Some(plugin.generation());
    }

    /// Updates an instance's volume limit. Does nothing if the instance has been removed.
    pub(super) fn set_max_volumes(&mut self, plugin: &Plugin, max_volumes: Option<i32>) {
        if let Some(instances) = self.by_name.get_mut(plugin.name())
            && let Some(entry) = instances.by_generation.get_mut(&plugin.generation())
        {
            entry.driver.max_volumes = max_volumes;
        }
    }

    /// Removes an instance. The name is removed with its last instance.
    pub(super) fn remove(&mut self, plugin: &Plugin) {
        let Some(instances) = self.by_name.get_mut(plugin.name()) else {
            return;
        };
        instances.by_generation.remove(&plugin.generation());
        if instances.by_generation.is_empty() {
            self.by_name.remove(plugin.name());
        }
    }

    fn get_or_insert_instances(&mut self, plugin: &Plugin) -> &mut Instances {
        self.by_name.entry(plugin.name().to_owned()).or_default()
    }
}
