//! Tracks whether an instance is reachable.
//!
//! A closed connection does not prove a crash, because a healthy server may close an idle
//! connection. It only triggers a probe, and probes are repeated until one succeeds.

use std::time::{Duration, Instant};

use nodeplug_util::backoff::Backoff;

use super::messages::{Action, Failure};
use super::outputs::Outputs;
use super::timers::Timer;
use crate::model::{FailureKind, Generation};

/// The back-off between probes. Its maximum is lower than that of other back-offs, because only a
/// probe can detect that an endpoint has restarted, and callers of the plugin wait until then.
const BACKOFF: Backoff = Backoff::new(Duration::from_millis(1), Duration::from_secs(2));
/// The longest delay before the first probe, so that each crash in a crash loop is detected within
/// a second.
const MAX_FIRST_PROBE_DELAY: Duration = Duration::from_millis(250);
/// A connection that lasted this long resets the back-off. Shorter connections do not reset it,
/// because otherwise a server that accepts and immediately closes connections would be probed in a
/// tight loop.
const MIN_STABLE_CONNECTION_AGE: Duration = Duration::from_secs(1);
/// An uninstalled plugin closes its connections at about the time that its socket is removed.
/// Discovery has this long to report the removal before the missing socket counts as a crash.
const REMOVAL_GRACE: Duration = Duration::from_millis(50);

/// The reachability of one instance.
#[derive(Debug)]
pub(super) struct Liveness {
    id: Generation,
    /// The error of the last failed probe, until a probe succeeds.
    failure: Option<Failure>,
    /// When the current connection opened. `None` while disconnected.
    connected_at: Option<Instant>,
    /// When a connection last closed.
    disconnected_at: Option<Instant>,
    backoff: Backoff,
}

impl Liveness {
    /// Creates the state for an instance that has just been registered, and is therefore reachable.
    pub(super) fn new(id: Generation, now: Instant) -> Self {
        Self {
            id,
            failure: None,
            connected_at: Some(now),
            disconnected_at: None,
            backoff: BACKOFF,
        }
    }

    /// Returns why the instance is unreachable, or `None` if it is reachable.
    pub(super) fn failure(&self) -> Option<&Failure> {
        self.failure.as_ref()
    }

    pub(super) fn on_disconnected(&mut self, now: Instant, outputs: &mut Outputs) {
        if let Some(connected_at) = self.connected_at.take()
            && now >= connected_at + MIN_STABLE_CONNECTION_AGE
        {
            self.backoff.reset();
        }
        self.disconnected_at = Some(now);
        let delay = outputs.jitter(self.backoff.next_delay());
        let delay = delay.min(MAX_FIRST_PROBE_DELAY);
        outputs.timers.set(self.id, Timer::Probe, now + delay);
    }

    pub(super) fn on_probed(
        &mut self,
        result: Result<(), Failure>,
        now: Instant,
        outputs: &mut Outputs,
    ) {
        match result {
            Ok(()) => {
                self.failure = None;
                self.connected_at = Some(now);
                outputs.push_action(self.id, Action::Monitor);
            }
            Err(failure) => {
                if self.proves_unreachable(&failure, now) {
                    self.failure = Some(failure);
                }
                let delay = outputs.jitter(self.backoff.next_delay());
                outputs.timers.set(self.id, Timer::Probe, now + delay);
            }
        }
    }

    fn proves_unreachable(&self, failure: &Failure, now: Instant) -> bool {
        match (failure.kind, self.disconnected_at) {
            // The host is out of file descriptors, which does not mean that the plugin is down.
            (FailureKind::Waiting, _) => false,
            (FailureKind::Missing, Some(disconnected_at)) => now >= disconnected_at + REMOVAL_GRACE,
            _ => true,
        }
    }
}
