//! The table of loaded drivers.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};

use super::driver::Driver;
use crate::model::FLEX_PLUGIN_TYPE;
use crate::registry::Registry;
use crate::runtime::lock;

/// The drivers that a [`Prober`](super::Prober) has loaded. Clones share the table.
///
/// See [`Prober`](super::Prober) for an example.
#[derive(Debug, Clone)]
pub struct Drivers {
    table: Arc<Mutex<Table>>,
    registry: Registry,
}

impl Drivers {
    pub(super) fn new(registry: Registry) -> Self {
        Self {
            table: Arc::default(),
            registry,
        }
    }

    /// Returns the driver with this name. If the driver is not loaded yet, this waits for the first
    /// scan, so that it does not return `None` too early. Dropping the future has no effect.
    ///
    /// Look the driver up again for each operation. A `Driver` that you keep retains the
    /// capabilities from its own `init`, even after an upgrade.
    pub async fn get(&self, name: &str) -> Option<Driver> {
        self.registry.active(FLEX_PLUGIN_TYPE, name).await?;
        let table = self.lock_table();
        table.by_name.get(name).map(|entry| entry.driver.clone())
    }

    /// Waits for the first scan, and returns every driver, ordered by name. Dropping the future has
    /// no effect.
    pub async fn list(&self) -> Vec<Driver> {
        self.registry.synced().await;
        let table = self.lock_table();
        let entries = table.by_name.values();
        entries.map(|entry| entry.driver.clone()).collect()
    }

    pub(super) fn registry(&self) -> &Registry {
        &self.registry
    }

    pub(super) fn lock_table(&self) -> MutexGuard<'_, Table> {
        lock(&self.table)
    }
}

#[derive(Debug, Default)]
pub(super) struct Table {
    by_name: BTreeMap<String, Entry>,
}

#[derive(Debug)]
struct Entry {
    /// Identifies the loader that inserted this entry. A directory can be removed and immediately
    /// recreated, and the old loader must not remove the new loader's driver.
    generation: u64,
    driver: Driver,
}

impl Table {
    pub(super) fn insert(&mut self, generation: u64, driver: Driver) {
        let name = driver.name().to_owned();
        self.by_name.insert(name, Entry { generation, driver });
    }

    /// Removes and returns a driver, but only if the loader with this generation inserted it.
    pub(super) fn remove(&mut self, name: &str, generation: u64) -> Option<Driver> {
        if self.by_name.get(name)?.generation != generation {
            return None;
        }
        self.by_name.remove(name).map(|entry| entry.driver)
    }
}
