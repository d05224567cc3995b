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

/// Reports the state of the driver in one directory. A directory that is removed and recreated gets
/// a new reporter, with a new generation number.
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

    pub(super) fn report_pending(&self) {
        self.writer.put(self.new_status(State::Pending));
    }

    pub(super) fn report_loaded(&self, driver: Driver) {
        let status = PluginStatus {
            active: true,
            capabilities: Some(driver.capabilities()),
            ..self.new_status(State::Registered)
        };
        let mut table = self.drivers.lock_table();
        let previous = table.remove(&self.name, self.generation);
        table.insert(self.generation, driver);
        if previous.is_some() {
            self.writer.upgrade(status);
        } else {
            self.writer.put(status);
            self.writer
                .update_counters(|counts| counts.registrations += 1);
        }
    }

    /// Reports a failure. If the driver was loaded, it is unloaded, because its executable is no
    /// longer the one whose `init` succeeded.
    pub(super) fn report_failed(&self, error: &Error) {
        let status = PluginStatus {
            error: Some(printable(&error.to_string())),
            ..self.new_status(State::Failed)
        };
        let mut table = self.drivers.lock_table();
        let previous = table.remove(&self.name, self.generation);
        self.writer.put(status);
        self.writer.update_counters(|counts| counts.failures += 1);
        if previous.is_some() {
            self.writer
                .update_counters(|counts| counts.deregistrations += 1);
        }
    }

    pub(super) fn report_removed(&self) {
        let mut table = self.drivers.lock_table();
        let previous = table.remove(&self.name, self.generation);
        self.writer.remove(self.generation);
        if previous.is_some() {
            self.writer
                .update_counters(|counts| counts.deregistrations += 1);
        }
    }

    fn new_status(&self, state: State) -> PluginStatus {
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
