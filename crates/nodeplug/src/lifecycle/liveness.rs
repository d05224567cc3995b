//! Tells whether an instance is reachable.
//!
//! A closed connection proves nothing, since a healthy server may close an idle one. It is only a
//! reason to probe, and probes go on until one succeeds.

use std::time::{Duration, Instant};

use nodeplug_wire::backoff::Backoff;

use super::messages::{Action, Failure};
use super::outputs::Outputs;
use super::timers::Timer;
use crate::model::{FailureKind, Generation};

/// Stays shorter than other back-offs, since a restarted endpoint raises no event and its users
/// are waiting.
const BACKOFF: Backoff = Backoff::new(Duration::from_millis(1), Duration::from_secs(2));
/// The longest wait for the first probe, so that each crash of a crash loop shows within a second.
const MAX_FIRST_PROBE_DELAY: Duration = Duration::from_millis(250);
/// A connection that has lasted this long resets the back-off. One that is accepted and dropped
/// does not, or such a server would be probed without a pause.
const STABLE_CONNECTION: Duration = Duration::from_secs(1);
/// A plugin that is uninstalled closes its connections just as its socket goes. Discovery gets
/// this long to report the removal, before the missing socket counts as a crash.
const REMOVAL_GRACE: Duration = Duration::from_millis(50);

/// The reachability of one instance.
#[derive(Debug)]
pub(super) struct Liveness {
    id: Generation,
    /// Set from a failed probe until one succeeds.
    failure: Option<Failure>,
    /// When the connection opened, while it is open.
    connected_at: Option<Instant>,
    /// When a connection last closed.
    disconnected_at: Option<Instant>,
    backoff: Backoff,
}

impl Liveness {
    /// For an instance that has been registered just now, and so is reachable.
    pub(super) fn new(id: Generation, now: Instant) -> Self {
        Self {
            id,
            failure: None,
            connected_at: Some(now),
            disconnected_at: None,
            backoff: BACKOFF,
        }
    }

    /// Why the instance is unreachable, if it is.
    pub(super) fn failure(&self) -> Option<&Failure> {
        self.failure.as_ref()
    }

    pub(super) fn on_disconnected(&mut self, now: Instant, outputs: &mut Outputs) {
        if let Some(connected_at) = self.connected_at.take()
            && now >= connected_at + STABLE_CONNECTION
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
            // The host has run out of descriptors, which says nothing of the plugin.
            (FailureKind::Waiting, _) => false,
            (FailureKind::Missing, Some(disconnected_at)) => now >= disconnected_at + REMOVAL_GRACE,
            _ => true,
        }
    }
}
