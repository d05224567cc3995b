//! Tells a plugin how its registration went, through `NotifyRegistrationStatus`.

use std::time::{Duration, Instant};

use nodeplug_wire::backoff::Backoff;

use super::invariant::broken_invariant;
use super::messages::{Action, Failure};
use super::outputs::Outputs;
use super::timers::Timer;
use crate::model::{Generation, RegistrationStatus};

const BACKOFF: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(30));

/// What one generation has been told, and is still to be told.
///
/// One call is in flight at most, so that statuses cannot overtake each other.
#[derive(Debug)]
pub(super) struct Notice {
    id: Generation,
    /// The status to send next. A newer one takes its place.
    due: Option<RegistrationStatus>,
    in_flight: Option<RegistrationStatus>,
    /// The last status to which the plugin replied.
    heard: Option<RegistrationStatus>,
    /// Why the plugin has not heard of its success yet.
    failure: Option<Failure>,
    backoff: Backoff,
    /// The socket is gone, so nothing more is sent.
    closed: bool,
}

impl Notice {
    pub(super) fn new(id: Generation) -> Self {
        Self {
            id,
            due: None,
            in_flight: None,
            heard: None,
            failure: None,
            backoff: BACKOFF,
            closed: false,
        }
    }

    pub(super) fn failure(&self) -> Option<&Failure> {
        self.failure.as_ref()
    }

    /// Sends a status as soon as no other is in flight, unless it is no news to the plugin.
    pub(super) fn tell(&mut self, status: RegistrationStatus, outputs: &mut Outputs) {
        if self.closed {
            return;
        }
        self.due = Some(status);
        self.send_if_due(outputs);
    }

    /// Sends nothing from now on.
    pub(super) fn close(&mut self) {
        self.closed = true;
        self.due = None;
    }

    pub(super) fn send_if_due(&mut self, outputs: &mut Outputs) {
        if self.in_flight.is_some() {
            return;
        }
        let Some(status) = self.due.take() else {
            return;
        };
        let is_news = match &self.heard {
            None => true,
            Some(Err(_)) => status.is_ok(),
            Some(Ok(())) => false,
        };
        if is_news {
            self.in_flight = Some(status.clone());
            outputs.push_action(self.id, Action::Notify(status));
        }
    }

    pub(super) fn on_notified(
        &mut self,
        result: Result<(), Failure>,
        now: Instant,
        outputs: &mut Outputs,
    ) {
        let Some(status) = self.in_flight.take() else {
            broken_invariant(self.id, "a notice ended that was never sent");
            return;
        };
        match result {
            Ok(()) => {
                self.heard = Some(status);
                self.failure = None;
                self.send_if_due(outputs);
            }
            // Success is repeated until the plugin replies, unless a newer status is waiting.
            Err(failure) if status.is_ok() && self.due.is_none() && !self.closed => {
                self.due = Some(status);
                self.failure = Some(failure);
                let delay = outputs.jitter(self.backoff.next_delay());
                outputs.timers.set(self.id, Timer::Notify, now + delay);
            }
            // A failure is not, since node-driver-registrar exits on hearing of one and never
            // replies. The next failed attempt sends it again.
            Err(_) => self.send_if_due(outputs),
        }
    }
}
