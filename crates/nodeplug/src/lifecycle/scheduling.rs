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
            self.outputs.push_action(standby, Action::StandBy);
            self.accept(standby);
        }

        // The name is gone if its last member has just left.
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
            // Others may be waiting for this call already.
            self.ask_to_give_way(key);
            return;
        }

        // A socket that has failed to register before may hang again, for minutes. So its retry
        // gives way to any call but another retry.
        if let Some((_, call)) = next_call
            && !matches!(call, Action::Register { attempt: 1.., .. })
            && let Some(retrying) = name.retry_in_flight(&self.sockets)
        {
            self.interrupt_registration(retrying);
        }
        self.ask_to_give_way(key);
    }

    /// An activation may call a plugin that hangs. It is not cancelled, since a handler that is
    /// dropped half way could leave either instance serving.
    fn ask_to_give_way(&mut self, key: &Key) {
        if let Some(name) = self.names.get_mut(key)
            && let Some(activating) = name.activating
            && name.is_held_up_by(activating, &self.sockets)
        {
            name.activating = None;
            self.outputs.push_action(activating, Action::GiveWay);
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
