//! The transitions of a socket whose file has been removed or replaced.

use std::time::{Duration, Instant};

use super::Lifecycle;
use super::messages::Action;
use super::names::Key;
use super::socket::{Phase, Presence};
use super::timers::Timer;
use crate::model::{Generation, Reason};

/// The longest time that a replaced instance keeps serving while its successor registers.
const MAX_LINGER: Duration = Duration::from_secs(2);

impl Lifecycle {
    pub(super) fn on_removed(&mut self, id: Generation) {
        self.release_predecessors(id);
        self.on_removed_or_replaced(id, Presence::Gone(Reason::Removed));
    }

    /// Handles the replacement of the socket `id` by a new one. Returns the generations that linger
    /// (keep serving) until the new socket has registered.
    pub(super) fn on_replaced(&mut self, id: Generation, now: Instant) -> Vec<Generation> {
        let Some(socket) = self.sockets.get_mut_or_report_bug(id) else {
            return Vec::new();
        };
        // Generations that were waiting for this socket now wait for its successor.
        let mut lingering = std::mem::take(&mut socket.predecessors);
        if matches!(socket.phase, Phase::Held(_)) {
            self.on_removed_or_replaced(id, Presence::Lingering);
            self.outputs.timers.set(id, Timer::Linger, now + MAX_LINGER);
            lingering.push(id);
        } else {
            self.on_removed_or_replaced(id, Presence::Gone(Reason::Replaced));
        }
        // Drop forgotten generations, or the list would grow without bound at a path that is
        // replaced repeatedly.
        lingering.retain(|&earlier| self.sockets.get(earlier).is_some());
        lingering
    }

    /// Ends the lingering of this socket's predecessors, so that they are deregistered.
    pub(super) fn release_predecessors(&mut self, id: Generation) {
        let Some(socket) = self.sockets.get_mut_or_report_bug(id) else {
            return;
        };
        for predecessor in std::mem::take(&mut socket.predecessors) {
            self.stop_lingering(predecessor);
        }
    }

    pub(super) fn stop_lingering(&mut self, id: Generation) {
        // If the linger timer has already expired, the generation may have been forgotten.
        let Some(socket) = self.sockets.get_mut(id) else {
            return;
        };
        socket.presence = Presence::Gone(Reason::Replaced);
        self.outputs.timers.clear(id, Timer::Linger);
        self.schedule_calls_for_socket(id);
    }

    /// Stops all work on a socket whose file has been removed or replaced.
    fn on_removed_or_replaced(&mut self, id: Generation, presence: Presence) {
        let Some(socket) = self.sockets.get_mut_or_report_bug(id) else {
            return;
        };
        let key = Key::from_socket(socket);
        socket.presence = presence;
        socket.notifier.close();
        self.outputs.timers.clear_all(id);
        self.outputs.push_action(id, Action::Cancel);
        match socket.phase {
            Phase::GettingInfo | Phase::BackingOff | Phase::Ignored | Phase::Queued { .. } => {
                self.forget(id);
            }
            // The handler has an instance, or may still return one, and must deregister it first.
            Phase::Registering { .. } | Phase::Held(_) | Phase::Deregistering { .. } => {}
        }
        if let Some(key) = key {
            self.schedule_calls(&key);
        }
    }

    /// Drops a generation whose file is removed and for which the handler has no instance.
    pub(super) fn forget(&mut self, id: Generation) {
        if let Some(socket) = self.sockets.remove(id) {
            self.names.remove_member(&socket);
        }
        self.outputs.timers.clear_all(id);
        self.outputs.push_action(id, Action::Forget);
        self.outputs.mark_changed(id);
    }
}
