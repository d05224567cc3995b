//! Shows the state of one driver in the table of drivers and in the registry.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use nodeplug_wire::text::printable;

use super::driver::Driver;
use super::drivers::Drivers;
use super::error::Error;
use crate::model::{FLEX_PLUGIN_TYPE, State};
use crate::registry::{PluginStatus, Writer};

/// Reports on one generation of a driver's directory.
///
/// Each report keeps the table locked until the registry has it too, so that whoever hears of a
/// change from the registry finds the table in step.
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

    /// A driver that was loaded is unloaded, since its file is not the one whose `init` succeeded.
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
