//! Receives the health reports of a DRA driver, and lets them expire.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use nodeplug_util::backoff::Backoff;
use nodeplug_wire::client::limits::MAX_DEVICES;
use nodeplug_wire::client::{Detail, DraHealthStream};
use nodeplug_wire::proto::dra::health::{self as wire, HealthStatus};
use tokio::sync::watch;
use tokio::time::{Instant, sleep};
use tokio_util::task::AbortOnDropHandle;

use crate::plugin::Plugin;
use crate::runtime::{lock, sleep_until};

/// How long a report is valid unless the driver says otherwise. The kubelet uses the same period.
const DEFAULT_VALIDITY: Duration = Duration::from_secs(30);
/// An upper limit, so that computing a report's expiry cannot overflow.
const LONGEST_VALIDITY: Duration = Duration::from_secs(365 * 24 * 60 * 60);
const REOPEN_BACKOFF: Backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(5));
/// The API server refuses a pod's status with a longer message.
const MAX_MESSAGE_BYTES: usize = 1024;

/// A driver's current report about one device. See [`Drivers::health`](super::Drivers::health).
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Health {
    is_healthy: bool,
    message: String,
}

impl Health {
    /// Whether the driver reports the device as healthy.
    pub fn is_healthy(&self) -> bool {
        self.is_healthy
    }

    /// The driver's explanation, which may be empty. It has at most 1,024 bytes, and is not escaped.
    pub fn message(&self) -> &str {
        &self.message
    }
}

/// Each report and the time when it expires, by the names of its pool and its device.
type Reports = HashMap<(String, String), (Health, Instant)>;

/// The reports of one instance of a driver. Dropping it closes the stream.
#[derive(Debug)]
pub(super) struct HealthMonitor {
    reports: Arc<Mutex<Reports>>,
    _task: AbortOnDropHandle<()>,
}

impl HealthMonitor {
    /// `changes` is notified whenever the health of a device changes.
    pub(super) fn start(plugin: Plugin, changes: watch::Sender<()>) -> Self {
        let reports = Arc::<Mutex<Reports>>::default();
        let receiver = Receiver {
            plugin,
            reports: reports.clone(),
            changes,
        };
        Self {
            reports,
            _task: AbortOnDropHandle::new(tokio::spawn(receiver.run())),
        }
    }

    pub(super) fn get(&self, pool: &str, device: &str) -> Option<Health> {
        let reports = lock(&self.reports);
        Some(
            reports
                .get(&(pool.to_owned(), device.to_owned()))?
                .0
                .clone(),
        )
    }
}

struct Receiver {
    plugin: Plugin,
    reports: Arc<Mutex<Reports>>,
    changes: watch::Sender<()>,
}

impl Receiver {
    /// Ends if the driver has no health service. Only a new instance can gain one.
    async fn run(self) {
        let mut backoff = REOPEN_BACKOFF;
        loop {
            if let Ok(client) = self.plugin.connect_endpoint().await {
                let ended = async { self.receive(client.node_watch_resources().await?).await };
                let result = ended.await;
                self.retain(|_| false);
                if result.is_err_and(|error| error.detail() == Detail::Unimplemented) {
                    return;
                }
            }
            sleep(backoff.next_delay()).await;
        }
    }

    async fn receive(
        &self,
        mut stream: DraHealthStream,
    ) -> Result<(), nodeplug_wire::client::Error> {
        loop {
            let next_expiry = lock(&self.reports)
                .values()
                .map(|(_, expiry)| *expiry)
                .min();
            tokio::select! {
                reply = stream.next() => match reply? {
                    Some(reply) => self.store(reply.devices),
                    None => return Ok(()),
                },
                () = sleep_until(next_expiry) => self.retain(|expiry| expiry > Instant::now()),
            }
        }
    }

    fn store(&self, devices: Vec<wire::DeviceHealth>) {
        let (mut reports, mut has_changed) = (lock(&self.reports), false);
        for device in devices {
            let report = parse(&device);
            let name = device.device.unwrap_or_default();
            let key = (name.pool_name, name.device_name);
            let previous = reports.remove(&key).map(|(health, _)| health);
            has_changed |= previous.as_ref() != report.as_ref().map(|(health, _)| health);
            if let Some(report) = report.filter(|_| reports.len() < MAX_DEVICES) {
                reports.insert(key, report);
            }
        }
        drop(reports);
        self.changes.send_if_modified(|()| has_changed);
    }

    /// Keeps the reports whose expiry satisfies `keep`.
    fn retain(&self, keep: impl Fn(Instant) -> bool) {
        let has_changed = lock(&self.reports)
            .extract_if(|_, (_, expiry)| !keep(*expiry))
            .count()
            > 0;
        self.changes.send_if_modified(|()| has_changed);
    }
}

/// Returns a report and its expiry, unless the driver does not know the device's health.
fn parse(device: &wire::DeviceHealth) -> Option<(Health, Instant)> {
    let is_healthy = match device.health() {
        HealthStatus::Healthy => true,
        HealthStatus::Unhealthy => false,
        HealthStatus::Unknown => return None,
    };
    let mut message = device.message.clone();
    if message.len() > MAX_MESSAGE_BYTES {
        message = format!(
            "{}...",
            &message[..message.floor_char_boundary(MAX_MESSAGE_BYTES - 3)]
        );
    }
    let validity = match u64::try_from(device.health_check_timeout_seconds) {
        Ok(seconds @ 1..) => Duration::from_secs(seconds).min(LONGEST_VALIDITY),
        _ => DEFAULT_VALIDITY,
    };
    Some((
        Health {
            is_healthy,
            message,
        },
        Instant::now() + validity,
    ))
}
