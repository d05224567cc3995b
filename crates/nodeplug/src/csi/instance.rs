//! One registered socket of a CSI driver, and the rule for when to repeat `NodeGetInfo`.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use tokio::time::sleep;

use super::driver::Driver;
use crate::model::HandlerError;
use crate::plugin::Plugin;
use crate::runtime::lock;

/// How much longer a driver may take to respond to `NodeGetInfo` once another instance with the
/// same name is waiting to be activated.
const PREEMPTION_GRACE: Duration = Duration::from_secs(1);

/// One registered socket of a CSI driver.
///
/// Only a handler that wraps [`Drivers`](super::Drivers) needs this type. See
/// [`activate_after`](super::Drivers::activate_after) for an example.
#[derive(Debug)]
pub struct Instance {
    plugin: Plugin,
    /// The `NodeGetInfo` response from the registration. The first activation consumes it.
    first_response: Mutex<Option<Driver>>,
    /// The number of consecutive failed `NodeGetInfo` calls. Each failure lengthens the deadline of
    /// the next call.
    failed_queries: AtomicU32,
}

impl Instance {
    pub(super) fn new(plugin: Plugin, first_response: Driver) -> Self {
        Self {
            plugin,
            first_response: Mutex::new(Some(first_response)),
            failed_queries: AtomicU32::new(0),
        }
    }

    /// Returns the driver's name.
    pub fn name(&self) -> &str {
        self.plugin.name()
    }

    pub(super) fn plugin(&self) -> &Plugin {
        &self.plugin
    }

    /// Returns the driver to activate. This calls `NodeGetInfo` again, because the driver may have
    /// restarted with different settings behind the same registration socket. The call is skipped
    /// if the activation directly follows `register`, which has just made the same call.
    pub(super) async fn driver_to_activate(&self) -> Result<Driver, HandlerError> {
        if let Some(driver) = lock(&self.first_response).take()
            && !self.plugin.is_outdated()
        {
            return Ok(driver);
        }

        // Count the query as failed in advance, so that it also counts if this future is dropped.
        // Success resets the count.
        let failures = self.failed_queries.fetch_add(1, Ordering::Relaxed);
        let driver = tokio::select! {
            answer = Driver::query(&self.plugin, failures) => answer?,
            error = self.wait_until_preempted() => return Err(error),
        };
        self.failed_queries.store(0, Ordering::Relaxed);
        Ok(driver)
    }

    async fn wait_until_preempted(&self) -> HandlerError {
        self.plugin.wait_for_yield_request().await;
        sleep(PREEMPTION_GRACE).await;
        HandlerError::passing("NodeGetInfo did not respond while another instance was waiting")
    }
}
