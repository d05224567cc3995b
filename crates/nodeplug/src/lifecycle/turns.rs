//! The transitions that give each member of a name its turn with the handler.

use super::Lifecycle;
use super::messages::Action;
use super::names::Key;
use super::socket::Phase;
use super::timers::Timer;
use crate::model::Generation;

impl Lifecycle {
    /// Accepts a name's new standbys, and starts its next call to the handler.
    ///
    /// This follows every change to a member. It does nothing if nothing is due.
    pub(super) fn advance(&mut self, key: &Key) {
        while let Some(name) = self.names.get_mut(key)
            && let Some(standby) = name.next_standby(&self.sockets)
        {
            self.accept(standby);
        }

        // The name is gone if its last member has just left.
        let Some(name) = self.names.get_mut(key) else {
            return;
        };
        let Some((id, call)) = name.next_call(&self.sockets) else {
            return;
        };
        if !name.call_in_flight {
            name.call_in_flight = true;
            if call == Action::Suspend {
                name.suspended = true;
            }
            self.start_call(id, call);
            return;
        }

        // A socket that has failed to register before may hang again, for minutes. So its retry
        // gives way to any call but another retry.
        let call_is_retry = matches!(call, Action::Register { attempt: 1.., .. });
        if !call_is_retry && let Some(retrying) = name.retry_in_flight(&self.sockets) {
            self.interrupt_registration(retrying);
        }
    }

    /// Advances the name of a socket, if it has one and has not been forgotten.
    pub(super) fn advance_name_of(&mut self, id: Generation) {
        if let Some(key) = self.sockets.get(id).and_then(Key::of) {
            self.advance(&key);
        }
    }

    fn start_call(&mut self, id: Generation, call: Action) {
        let Some(socket) = self.sockets.known_mut(id) else {
            return;
        };
        match call {
            Action::Register { .. } => {
                socket.phase = Phase::Registering { interrupted: false };
                socket.attempts = socket.attempts.saturating_add(1);
            }
            Action::Deregister(_) => {
                let (last_state, last_failure) = socket.state();
                socket.phase = Phase::Deregistering {
                    last_state,
                    last_failure: last_failure.cloned(),
                };
                // There is no instance to monitor or probe from here on.
                self.outputs.timers.clear(id, Timer::Probe);
                self.outputs.push_action(id, Action::Cancel);
            }
            // The socket stays `Held` through `Activate` and `Suspend`.
            _ => {}
        }
        self.outputs.push_action(id, call);
    }

    fn interrupt_registration(&mut self, id: Generation) {
        let Some(socket) = self.sockets.known_mut(id) else {
            return;
        };
        socket.phase = Phase::Registering { interrupted: true };
        self.outputs.push_action(id, Action::Cancel);
    }
}
