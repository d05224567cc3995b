//! Measures the usage and the condition of mounted volumes, and keeps the last results.
//!
//! A driver may take minutes to measure a volume, so no caller waits for long. A measurement that
//! misses one caller's deadline continues, and the next caller gets its result.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::{StreamExt, stream};
use nodeplug::csi::Stats;
use nodeplug::volume::{ErrorKind, Manager, State, Status};
use nodeplug_util::lock;
use tokio::time::{Instant, sleep, timeout};

use crate::control::volumes::{Health, VolumeRow};

/// A result that is younger than this is not measured again.
const MAX_AGE: Duration = Duration::from_secs(1);
/// A measurement that takes longer than this casts doubt on the previous result.
const OVERDUE_AFTER: Duration = Duration::from_millis(900);
/// How often volumes are measured for the metrics.
const PERIOD: Duration = Duration::from_secs(30);
/// A measurement is cancelled after this time, so that hung volumes do not keep others waiting.
const MEASUREMENT_DEADLINE: Duration = Duration::from_secs(10);
const CONCURRENCY: usize = 64;

/// Clones share the results.
#[derive(Debug, Clone)]
pub(super) struct UsageCache {
    volumes: Manager,
    /// Keyed by the volume's name.
    slots: Arc<Mutex<HashMap<String, Slot>>>,
}

#[derive(Debug, Default)]
struct Slot {
    /// Distinguishes a volume from an earlier one of the same name.
    handle: Option<String>,
    /// The last result that the driver has reported.
    stats: Option<Stats>,
    /// What the last measurement has shown. `None` before the first one has ended.
    health: Option<Health>,
    /// `None` while a measurement is in progress.
    measured_at: Option<Instant>,
    started_at: Option<Instant>,
}

impl Slot {
    fn health(&self) -> Health {
        let is_overdue = self.measured_at.is_none()
            && self
                .started_at
                .is_some_and(|time| time.elapsed() > OVERDUE_AFTER);
        match self.health {
            Some(Health::Healthy) if is_overdue => Health::Unknown,
            health => health.unwrap_or(Health::Unknown),
        }
    }
}

impl UsageCache {
    pub(super) fn new(volumes: Manager) -> Self {
        let slots = Arc::default();
        Self { volumes, slots }
    }

    /// Returns the volume with its last measurement.
    pub(super) fn row(&self, status: Status) -> VolumeRow {
        let slots = lock(&self.slots);
        let slot = slots
            .get(status.name())
            .filter(|slot| slot.handle.as_deref() == status.handle());
        let usage = slot
            .filter(|_| status.state() == State::Mounted)
            .and_then(|slot| slot.stats.clone());
        let has_warning = status
            .mounts()
            .iter()
            .any(|mount| mount.warning().is_some());
        let health = match status.state() {
            State::Lost => Some(Health::Unhealthy),
            State::Mounted if has_warning => Some(Health::Unhealthy),
            // A pod's volume is not measured, so only the host's own checks apply.
            State::Mounted if status.is_for_pods() => Some(Health::Healthy),
            State::Mounted => Some(slot.map_or(Health::Unknown, Slot::health)),
            _ => None,
        };
        VolumeRow {
            status,
            health,
            usage,
        }
    }

    /// Measures every mounted volume, and waits for at most `max_wait`.
    pub(super) async fn measure_all(&self, max_wait: Duration) {
        let volumes = self.volumes.list();
        // The list is ordered by name.
        lock(&self.slots)
            .retain(|name, _| volumes.binary_search_by(|it| it.name().cmp(name)).is_ok());
        self.measure(&volumes, max_wait).await;
    }

    /// Measures those of `volumes` that are mounted, and waits for at most `max_wait`.
    pub(super) async fn measure(&self, volumes: &[Status], max_wait: Duration) {
        let due = volumes.iter().filter(|volume| self.begin_if_due(volume));
        let names = Vec::from_iter(due.map(|volume| volume.name().to_owned()));
        if names.is_empty() {
            return;
        }
        // The task may outlive this request, and ends when every call has met its deadline.
        let cache = self.clone();
        let task = tokio::spawn(async move {
            stream::iter(names)
                .for_each_concurrent(CONCURRENCY, |name| cache.measure_one(name))
                .await;
        });
        let _ = timeout(max_wait, task).await;
    }

    /// Drops the result for a volume that has been removed, or whose mounts have changed.
    pub(super) fn forget(&self, name: &str) {
        lock(&self.slots).remove(name);
    }

    pub(super) async fn measure_periodically(self) -> Infallible {
        loop {
            self.measure_all(PERIOD).await;
            sleep(PERIOD).await;
        }
    }

    /// Returns whether the volume has to be measured, and if so marks its measurement as begun.
    fn begin_if_due(&self, volume: &Status) -> bool {
        // A pod's volume lacks the settings that the call needs.
        if volume.state() != State::Mounted || volume.is_for_pods() {
            return false;
        }
        let mut slots = lock(&self.slots);
        let slot = slots.entry(volume.name().to_owned()).or_default();
        if slot.handle.as_deref() != volume.handle() {
            let handle = volume.handle().map(String::from);
            *slot = Slot {
                handle,
                ..Slot::default()
            };
        } else if slot
            .measured_at
            .take_if(|time| time.elapsed() > MAX_AGE)
            .is_none()
        {
            return false;
        }
        slot.started_at = Some(Instant::now());
        true
    }

    async fn measure_one(&self, name: String) {
        let result = timeout(MEASUREMENT_DEADLINE, self.volumes.stats(&name)).await;
        let mut slots = lock(&self.slots);
        let Some(slot) = slots.get_mut(&name) else {
            return;
        };
        let had_problem = slot.stats.as_ref().and_then(Stats::problem).is_some();
        slot.measured_at = Some(Instant::now());
        slot.health = Some(match result {
            Ok(Ok(stats)) => match slot.stats.insert(stats).problem() {
                None => Health::Healthy,
                Some(problem) => {
                    if !had_problem {
                        tracing::warn!(
                            volume = name,
                            "the driver reports an abnormal condition: {problem}"
                        );
                    }
                    Health::Unhealthy
                }
            },
            // Only the host's own checks apply to a driver that cannot measure.
            Ok(Err(error)) if error.is_unsupported() => Health::Healthy,
            // The host has found the mount missing or dead before it called the driver.
            Ok(Err(error)) if error.kind() == ErrorKind::Conflict => Health::Unhealthy,
            _ if had_problem => Health::Unhealthy,
            _ => Health::Unknown,
        });
    }
}
