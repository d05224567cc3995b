//! The transitions that schedule handler calls, one at a time for each name.
//!
//! A *name* is a plugin's type and name together. Its *members* are the sockets that have reported
//! that type and name.

use super::Lifecycle;
use super::messages::Action;
use super::names::Key;
use super::socket::Phase;
use super::timers::Timer;
use crate::model::Generation;

impl Lifecycle {
    /// Accepts a name's new standbys, and starts its next handler call.
    ///
    /// Call this after every change to a member. It does nothing if no call is due.
    pub(super) fn schedule_calls(&mut self, key: &Key) {
        while let Some(name) = self.names.get_mut(key)
            && let Some(standby) = name.next_standby(&self.sockets)
        {
            self.outputs.push_action(standby, Action::StandBy);
            self.accept(standby);
        }

        // The name no longer exists if its last member has just been removed.
        let Some(name) = self.names.get_mut(key) else {
            return;
        };
        let next_call = name.next_call(&self.sockets);
        if !name.has_call_in_flight {
            let Some((id, call)) = next_call else {
                return;
            };
            name.has_call_in_flight = true;
            match call {
                Action::Activate => name.activating = Some(id),
                Action::Suspend => name.is_suspended = true,
                _ => {}
            }
            self.start_call(id, call);
            // Other members may already be waiting for this call.
            self.request_yield_if_blocking(key);
            return;
        }

        // A socket that failed to register before may hang again, for minutes. So cancel its retry
        // if any other call is waiting, unless that call is a retry too.
        if let Some((_, call)) = next_call
            && !matches!(call, Action::Register { attempt: 1.., .. })
            && let Some(retrying) = name.member_retrying_register(&self.sockets)
        {
            self.interrupt_registration(retrying);
        }
        self.request_yield_if_blocking(key);
    }

    /// Asks a running activation to finish early if another call is waiting for it.
    ///
    /// An activation may call a plugin that hangs. The activation is not cancelled, because if the
    /// handler's future were dropped halfway, the host would not know whether the old or the new
    /// instance is serving.
    fn request_yield_if_blocking(&mut self, key: &Key) {
        if let Some(name) = self.names.get_mut(key)
            && let Some(activating) = name.activating
            && name.is_blocked_by(activating, &self.sockets)
        {
            name.activating = None;
            self.outputs.push_action(activating, Action::RequestYield);
        }
    }

    /// Calls `schedule_calls` for the socket's name, if the socket has a name and has not been
    /// forgotten.
    pub(super) fn schedule_calls_for_socket(&mut self, id: Generation) {
        if let Some(key) = self.sockets.get(id).and_then(Key::from_socket) {
            self.schedule_calls(&key);
        }
    }

    fn start_call(&mut self, id: Generation, call: Action) {
        let Some(socket) = self.sockets.get_mut_or_report_bug(id) else {
            return;
        };
        match call {
            Action::Register { .. } => {
                socket.phase = Phase::Registering { interrupted: false };
                socket.register_attempts = socket.register_attempts.saturating_add(1);
            }
            Action::Deregister(_) => {
                let (last_state, last_failure) = socket.state_and_failure();
                socket.phase = Phase::Deregistering {
                    last_state,
                    last_failure: last_failure.cloned(),
                };
                // From here on there is no instance to monitor or probe.
                self.outputs.timers.clear(id, Timer::Probe);
                self.outputs.push_action(id, Action::Cancel);
            }
            Action::Activate => {
                if let Phase::Held(instance) = &mut socket.phase {
                    instance.has_new_endpoint = false;
                }
            }
            // The socket stays `Held` through `Activate` and `Suspend`.
            _ => {}
        }
        self.outputs.push_action(id, call);
    }

    fn interrupt_registration(&mut self, id: Generation) {
        let Some(socket) = self.sockets.get_mut_or_report_bug(id) else {
            return;
        };
        socket.phase = Phase::Registering { interrupted: true };
        self.outputs.push_action(id, Action::Cancel);
    }
}
