//! Publishes the state of one driver to the table of drivers and to the registry.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use nodeplug_util::text::printable;

use super::driver::Driver;
use super::drivers::Drivers;
use super::error::Error;
use crate::model::{FLEX_PLUGIN_TYPE, State};
use crate::registry::{PluginStatus, Writer};

/// Reports on one generation of a driver's directory.
///
/// Each method keeps the table locked until the registry is updated too, so that a subscriber that
/// sees a change in the registry finds the same state in the table.
pub(super) struct Reporter {
    name: String,
    path: PathBuf,
    generation: u64,
    writer: Arc<Writer>,
    drivers: Drivers,
}

impl Reporter {
    pub(super) fn new(name: String, path: PathBuf, writer: Arc<Writer>, drivers: Drivers) -> Self {
        Self {
            name,
            path,
            generation: writer.next_generation(),
            writer,
            drivers,
        }
    }

    pub(super) fn pending(&self) {
        self.writer.put(self.status(State::Pending));
    }

    pub(super) fn loaded(&self, driver: Driver) {
        let status = PluginStatus {
            active: true,
            capabilities: Some(driver.capabilities()),
            ..self.status(State::Registered)
        };
        let mut table = self.drivers.table();
        let previous = table.remove(&self.name, self.generation);
        table.insert(self.generation, driver);
        if previous.is_some() {
            self.writer.upgrade(status);
        } else {
            self.writer.put(status);
            self.writer.count(|counts| counts.registrations += 1);
        }
    }

    /// Reports a failure. If the driver was loaded, it is unloaded, because its executable is no
    /// longer the one whose `init` succeeded.
    pub(super) fn failed(&self, error: &Error) {
        let status = PluginStatus {
            error: Some(printable(&error.to_string())),
            ..self.status(State::Failed)
        };
        let mut table = self.drivers.table();
        let previous = table.remove(&self.name, self.generation);
        self.writer.put(status);
        self.writer.count(|counts| counts.failures += 1);
        if previous.is_some() {
            self.writer.count(|counts| counts.deregistrations += 1);
        }
    }

    pub(super) fn removed(&self) {
        let mut table = self.drivers.table();
        let previous = table.remove(&self.name, self.generation);
        self.writer.remove(self.generation);
        if previous.is_some() {
            self.writer.count(|counts| counts.deregistrations += 1);
        }
    }

    fn status(&self, state: State) -> PluginStatus {
        PluginStatus {
            generation: self.generation,
            path: self.path.clone(),
            kind: Some(FLEX_PLUGIN_TYPE.into()),
            name: Some(printable(&self.name)),
            endpoint: None,
            versions: Vec::new(),
            state,
            active: false,
            since: SystemTime::now(),
            error: None,
            capabilities: None,
        }
    }
}
