//! The transitions from a new socket to an accepted instance. Every failed step is retried, unless
//! the socket does not serve the registration API.

use std::sync::Arc;
use std::time::Instant;

use super::Lifecycle;
use super::invariant::report_broken_invariant;
use super::liveness::Liveness;
use super::messages::{Action, Failure};
use super::socket::{Acceptance, Instance, Phase};
use crate::model::{FailureKind, Generation, Info};

impl Lifecycle {
    pub(super) fn on_got_info(
        &mut self,
        id: Generation,
        result: Result<Info, Failure>,
        now: Instant,
    ) {
        let Some(socket) = self.sockets.get_mut_or_report_bug(id) else {
            return;
        };
        if !matches!(socket.phase, Phase::GettingInfo) {
            report_broken_invariant(id, "got a GetInfo result without a call in flight");
            return;
        }
        match result {
            Ok(info) => {
                let info = Arc::new(info);
                socket.phase = Phase::Queued { yielded: false };
                socket.info = Some(info.clone());
                self.names.add_member(id, info);
            }
            Err(failure) if failure.kind == FailureKind::NotAPlugin => {
                socket.phase = Phase::Ignored;
                socket.failure = Some(failure);
                self.release_predecessors(id);
            }
            Err(failure)
                if matches!(failure.kind, FailureKind::NoListener | FailureKind::Missing) =>
            {
                socket.phase = Phase::BackingOff;
                socket.record_failed_connect(failure, now, &mut self.outputs);
            }
            Err(failure) => {
                socket.phase = Phase::BackingOff;
                self.record_and_report_failure(id, failure, now);
            }
        }
    }

    pub(super) fn on_registered(
        &mut self,
        id: Generation,
        result: Result<(), Failure>,
        now: Instant,
    ) {
        let Some(socket) = self.sockets.get_mut_or_report_bug(id) else {
            return;
        };
        self.names.end_call(socket);
        let was_interrupted = matches!(socket.phase, Phase::Registering { interrupted: true });
        match result {
            // Hold the instance even if the socket was removed during the call, because the handler
            // still has to deregister it.
            Ok(()) => {
                socket.phase = Phase::Held(Instance {
                    acceptance: Acceptance::Candidate,
                    liveness: Liveness::new(id, now),
                    has_new_endpoint: false,
                });
                if socket.is_present() {
                    self.outputs.push_action(id, Action::Monitor);
                }
            }
            Err(_) if !socket.is_present() => self.forget(id),
            Err(_) if was_interrupted => socket.phase = Phase::Queued { yielded: true },
            Err(failure) => {
                socket.phase = Phase::BackingOff;
                self.names.remove_member(socket);
                self.record_and_report_failure(id, failure, now);
            }
        }
    }

    pub(super) fn on_activated(
        &mut self,
        id: Generation,
        result: Result<(), Failure>,
        now: Instant,
    ) {
        let Some(socket) = self.sockets.get_mut_or_report_bug(id) else {
            return;
        };
        self.names.end_call(socket);
        match result {
            Ok(()) => {
                let displaced = self.names.set_active(socket);
                self.outputs.mark_changed(id);
                if let Some(displaced) = displaced {
                    self.outputs.mark_changed(displaced);
                }
                self.accept(id);
            }
            Err(failure) => self.take_out_of_service(id, failure, now),
        }
    }

    pub(super) fn on_deregistered(&mut self, id: Generation) {
        let Some(socket) = self.sockets.get_mut_or_report_bug(id) else {
            return;
        };
        self.names.end_call(socket);
        self.names.remove_member(socket);
        if !socket.is_present() {
            self.forget(id);
            return;
        }
        // The socket file still exists, so the instance was deregistered because the handler
        // refused it. Registration starts over when the retry timer fires.
        socket.phase = Phase::BackingOff;
        if socket.is_retry_overdue {
            socket.is_retry_overdue = false;
            self.retry(id);
        }
    }

    /// Completes the registration of an instance that has become active or a standby.
    pub(super) fn accept(&mut self, id: Generation) {
        let Some(socket) = self.sockets.get_mut_or_report_bug(id) else {
            return;
        };
        let Phase::Held(instance) = &mut socket.phase else {
            report_broken_invariant(id, "accepted a socket that has no instance");
            return;
        };
        // The handler can revoke an instance while its activation is in flight.
        if instance.acceptance == Acceptance::Refused {
            return;
        }
        instance.acceptance = Acceptance::Accepted;
        socket.clear_failure();
        socket.notifier.send(Ok(()), &mut self.outputs);
        self.outputs.mark_changed(id);
        self.release_predecessors(id);
    }

    /// Prevents an instance from serving, after a failed activation or a revocation.
    pub(super) fn take_out_of_service(&mut self, id: Generation, failure: Failure, now: Instant) {
        let Some(socket) = self.sockets.get_mut_or_report_bug(id) else {
            return;
        };
        // A revocation can race with the start of deregistration, or with another refusal.
        let Phase::Held(instance) = &mut socket.phase else {
            return;
        };
        if instance.acceptance == Acceptance::Refused {
            return;
        }
        instance.acceptance = match failure.kind {
            FailureKind::Refused => Acceptance::Refused,
            _ => Acceptance::Deferred,
        };
        self.record_and_report_failure(id, failure, now);
    }

    /// Starts the next attempt after the retry timer has fired.
    pub(super) fn retry(&mut self, id: Generation) {
        let Some(socket) = self.sockets.get_mut_or_report_bug(id) else {
            return;
        };
        match &mut socket.phase {
            Phase::BackingOff => {
                socket.phase = Phase::GettingInfo;
                self.outputs.push_action(id, Action::GetInfo);
            }
            Phase::Held(instance) if instance.acceptance == Acceptance::Deferred => {
                instance.acceptance = Acceptance::Candidate;
                self.schedule_calls_for_socket(id);
            }
            _ => socket.is_retry_overdue = true,
        }
    }

    /// Records a failed step. Notifies the plugin if the failure is a refusal, or if its failures
    /// have lasted for `FAILURE_GRACE`.
    fn record_and_report_failure(&mut self, id: Generation, failure: Failure, now: Instant) {
        let Some(socket) = self.sockets.get_mut_or_report_bug(id) else {
            return;
        };
        socket.record_failure(failure, now, &mut self.outputs);
        if let Some(message) = socket.failure_to_report(now) {
            socket.notifier.send(Err(message), &mut self.outputs);
            // This socket will not take over soon, so its predecessors should stop waiting for it.
            self.release_predecessors(id);
        }
    }
}
