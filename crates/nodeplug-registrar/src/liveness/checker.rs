//! The calls that the liveness sidecar makes to the driver.

use std::path::PathBuf;
use std::sync::Mutex;
use std::time::Duration;

use nodeplug_util::lock;
use nodeplug_util::text::printable;
use nodeplug_wire::client::Client;
use tokio::time::{Instant, sleep};

use super::metrics::Metrics;
use super::options::Options;
use crate::driver::{self, CONNECT_BACKOFF, WaitReasonLogger};

/// The `driver_name` label that upstream uses before the driver's name is known.
const UNKNOWN_DRIVER: &str = "unknown-driver";

pub(super) struct Checker {
    socket: PathBuf,
    timeout: Duration,
    driver_name: String,
    pub(super) metrics: Metrics,
    /// The reason why the last check failed. It is kept so that only changes are logged.
    last_failure: Mutex<Option<String>>,
}

impl Checker {
    /// Waits indefinitely for the driver. Returns an error if the driver responds to
    /// `GetPluginInfo` with an error or an empty name.
    pub(super) async fn wait_for_driver(options: &Options) -> Result<Self, String> {
        let metrics = Metrics::new();
        let mut backoff = CONNECT_BACKOFF;
        let mut logger = WaitReasonLogger::default();
        let info = loop {
            let attempt = async {
                let client = Client::connect(&options.driver_socket).await?;
                let call = client.get_plugin_info();
                metrics.measure(UNKNOWN_DRIVER, "GetPluginInfo", call).await
            };
            match attempt.await {
                Ok(info) => break info,
                Err(error) if error.status().is_some() => {
                    return Err(driver::describe_error(error));
                }
                Err(error) => logger.log_if_due(driver::describe_error(error)),
            }
            sleep(backoff.next_delay()).await;
        };

        if info.name.is_empty() {
            return Err("the driver's GetPluginInfo returned an empty name".into());
        }
        let driver_name = printable(&info.name);
        tracing::info!("checking the driver {driver_name}");
        Ok(Self {
            socket: options.driver_socket.clone(),
            timeout: options.timeout,
            driver_name,
            metrics,
            last_failure: Mutex::default(),
        })
    }

    /// Calls the driver's `Probe` on a new connection, and logs the result if it has changed.
    pub(super) async fn check(&self) -> Result<(), String> {
        let result = self.probe().await;
        let failure = result.clone().err();
        let previous_failure = std::mem::replace(&mut *lock(&self.last_failure), failure.clone());
        match failure {
            same if same == previous_failure => {}
            Some(reason) => tracing::warn!("the health check fails: {reason}"),
            None => tracing::info!("the health check passes again"),
        }
        result
    }

    async fn probe(&self) -> Result<(), String> {
        let started = Instant::now();
        let mut backoff = CONNECT_BACKOFF;
        // As in upstream, the check passes if the driver becomes reachable within the timeout.
        let client = loop {
            match Client::connect(&self.socket).await {
                Ok(client) => break client,
                Err(error) if started.elapsed() >= self.timeout => {
                    return Err(driver::describe_error(error));
                }
                Err(_) => sleep(backoff.next_delay()).await,
            }
        };

        // Round the time spent connecting down to a multiple of 100 ms. Error messages include the
        // deadline, so without rounding each error would differ from the previous one, and would be
        // logged.
        let waited = Duration::from_millis(started.elapsed().as_millis() as u64 / 100 * 100);
        let client = client.with_deadline(self.timeout.saturating_sub(waited));
        let call = client.probe();
        driver::probe_to_health(self.metrics.measure(&self.driver_name, "Probe", call).await)
    }
}
