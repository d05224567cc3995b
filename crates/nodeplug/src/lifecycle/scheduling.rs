//! The transitions that schedule handler calls, one at a time for each name.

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
    pub(super) fn advance(&mut self, key: &Key) {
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
        if !name.call_in_flight {
            let Some((id, call)) = next_call else {
                return;
            };
            name.call_in_flight = true;
            match call {
                Action::Activate => name.activating = Some(id),
                Action::Suspend => name.suspended = true,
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
            && let Some(retrying) = name.retry_in_flight(&self.sockets)
        {
            self.interrupt_registration(retrying);
        }
        self.request_yield_if_blocking(key);
    }

    /// Asks a running activation to finish early if another call is waiting for it.
    ///
    /// An activation may call a plugin that hangs. It is not cancelled, because dropping the
    /// handler's future halfway could leave either instance serving.
    fn request_yield_if_blocking(&mut self, key: &Key) {
        if let Some(name) = self.names.get_mut(key)
            && let Some(activating) = name.activating
            && name.is_blocked_by(activating, &self.sockets)
        {
            name.activating = None;
            self.outputs.push_action(activating, Action::RequestYield);
        }
    }

    /// Advances the name of a socket, if the socket has a name and has not been forgotten.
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
        let Some(socket) = self.sockets.known_mut(id) else {
            return;
        };
        socket.phase = Phase::Registering { interrupted: true };
        self.outputs.push_action(id, Action::Cancel);
    }
}
