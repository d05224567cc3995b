//! One registered socket of a CSI driver, which knows when to ask the driver again.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use tokio::time::sleep;

use super::driver::Driver;
use crate::model::HandlerError;
use crate::plugin::Plugin;
use crate::runtime::lock;

/// How long a driver may still take to answer, once another instance of its name waits for it.
const TIME_TO_GIVE_WAY: Duration = Duration::from_secs(1);

/// One registered socket of a CSI driver.
///
/// Only a handler that wraps [`Drivers`](super::Drivers) meets it. See
/// [`activate_after`](super::Drivers::activate_after) for an example.
#[derive(Debug)]
pub struct Instance {
    plugin: Plugin,
    /// What the driver said when it registered, until the first activation takes it.
    first_answer: Mutex<Option<Driver>>,
    /// How many queries have failed in a row.
    failed_queries: AtomicU32,
}

impl Instance {
    pub(super) fn new(plugin: Plugin, first_answer: Driver) -> Self {
        Self {
            plugin,
            first_answer: Mutex::new(Some(first_answer)),
            failed_queries: AtomicU32::new(0),
        }
    }

    /// The driver's name.
    pub fn name(&self) -> &str {
        self.plugin.name()
    }

    pub(super) fn plugin(&self) -> &Plugin {
        &self.plugin
    }

    /// Gives the driver to activate. Only an activation that follows `register` at once does not
    /// ask again, since the driver may have restarted with other settings behind the same
    /// registration socket.
    pub(super) async fn describe(&self) -> Result<Driver, HandlerError> {
        if let Some(driver) = lock(&self.first_answer).take()
            && !self.plugin.is_outdated()
        {
            return Ok(driver);
        }

        // The query counts as failed until it has succeeded.
        let failures = self.failed_queries.fetch_add(1, Ordering::Relaxed);
        let driver = tokio::select! {
            answer = Driver::query(&self.plugin, failures) => answer?,
            error = self.give_way() => return Err(error),
        };
        self.failed_queries.store(0, Ordering::Relaxed);
        Ok(driver)
    }

    async fn give_way(&self) -> HandlerError {
        self.plugin.in_the_way().await;
        sleep(TIME_TO_GIVE_WAY).await;
        HandlerError::passing("NodeGetInfo gave no answer while another instance was waiting")
    }
}
