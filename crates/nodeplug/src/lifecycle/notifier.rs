//! Decides when to send a plugin its registration status through `NotifyRegistrationStatus`.

use std::time::{Duration, Instant};

use nodeplug_util::backoff::Backoff;

use super::invariant::report_broken_invariant;
use super::messages::{Action, Failure};
use super::outputs::Outputs;
use super::timers::Timer;
use crate::model::{Generation, RegistrationStatus};

const BACKOFF: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(30));

/// The statuses that have been sent to one generation, and the status still to be sent.
///
/// At most one call is in flight, so that statuses cannot arrive out of order.
#[derive(Debug)]
pub(super) struct Notifier {
    id: Generation,
    /// The status to send next. A newer status replaces it.
    due: Option<RegistrationStatus>,
    in_flight: Option<RegistrationStatus>,
    /// The last status to which the plugin replied.
    acknowledged: Option<RegistrationStatus>,
    /// The error of the last failed attempt to report success.
    failure: Option<Failure>,
    backoff: Backoff,
    /// Set when the socket has been removed. Nothing is sent after that.
    is_closed: bool,
}

impl Notifier {
    pub(super) fn new(id: Generation) -> Self {
        Self {
            id,
            due: None,
            in_flight: None,
            acknowledged: None,
            failure: None,
            backoff: BACKOFF,
            is_closed: false,
        }
    }

    pub(super) fn failure(&self) -> Option<&Failure> {
        self.failure.as_ref()
    }

    /// Sends a status as soon as no other status is in flight. A failure is skipped if the plugin
    /// has already acknowledged a failure, and every status is skipped once the plugin has
    /// acknowledged success.
    pub(super) fn send(&mut self, status: RegistrationStatus, outputs: &mut Outputs) {
        if self.is_closed {
            return;
        }
        self.due = Some(status);
        self.send_if_due(outputs);
    }

    /// Stops sending statuses.
    pub(super) fn close(&mut self) {
        self.is_closed = true;
        self.due = None;
    }

    pub(super) fn send_if_due(&mut self, outputs: &mut Outputs) {
        if self.in_flight.is_some() {
            return;
        }
        let Some(status) = self.due.take() else {
            return;
        };
        let should_send = match &self.acknowledged {
            None => true,
            Some(Err(_)) => status.is_ok(),
            Some(Ok(())) => false,
        };
        if should_send {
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
            report_broken_invariant(self.id, "got a Notify result without a call in flight");
            return;
        };
        match result {
            Ok(()) => {
                self.acknowledged = Some(status);
                self.failure = None;
                self.send_if_due(outputs);
            }
            // Resend success until the plugin replies, unless a newer status is waiting.
            Err(failure) if status.is_ok() && self.due.is_none() && !self.is_closed => {
                self.due = Some(status);
                self.failure = Some(failure);
                let delay = outputs.jitter(self.backoff.next_delay());
                outputs.timers.set(self.id, Timer::Notify, now + delay);
            }
            // Do not retry the notification of a failure, because node-driver-registrar exits
            // without replying when it receives one. The plugin is notified again if its next
            // registration attempt fails.
            Err(_) => self.send_if_due(outputs),
        }
    }
}
