//! The transitions of a socket whose file has been removed or replaced.

use std::time::{Duration, Instant};

use super::Lifecycle;
use super::messages::Action;
use super::names::Key;
use super::socket::{Phase, Presence};
use super::timers::Timer;
use crate::model::{Generation, Reason};

/// The longest that a replaced instance serves on while its successor has yet to register.
const MAX_LINGER: Duration = Duration::from_secs(2);

impl Lifecycle {
    pub(super) fn on_removed(&mut self, id: Generation) {
        self.release_predecessors(id);
        self.retire(id, Presence::Gone(Reason::Removed));
    }

    /// Another socket has taken this one's path. Returns the generations that linger for it.
    pub(super) fn on_replaced(&mut self, id: Generation, now: Instant) -> Vec<Generation> {
        let Some(socket) = self.sockets.known_mut(id) else {
            return Vec::new();
        };
        // Those that were lingering for this socket now linger for its successor.
        let mut lingering = std::mem::take(&mut socket.predecessors);
        if matches!(socket.phase, Phase::Held(_)) {
            self.retire(id, Presence::Lingering);
            self.outputs.timers.set(id, Timer::Linger, now + MAX_LINGER);
            lingering.push(id);
        } else {
            self.retire(id, Presence::Gone(Reason::Replaced));
        }
        // The list would grow without end at a path that is replaced again and again.
        lingering.retain(|&earlier| self.sockets.get(earlier).is_some());
        lingering
    }

    /// Lets go the instances that linger for this socket.
    pub(super) fn release_predecessors(&mut self, id: Generation) {
        let Some(socket) = self.sockets.known_mut(id) else {
            return;
        };
        for predecessor in std::mem::take(&mut socket.predecessors) {
            self.stop_lingering(predecessor);
        }
    }

    pub(super) fn stop_lingering(&mut self, id: Generation) {
        // Its time may have run out already.
        let Some(socket) = self.sockets.get_mut(id) else {
            return;
        };
        socket.presence = Presence::Gone(Reason::Replaced);
        self.outputs.timers.clear(id, Timer::Linger);
        self.advance_name_of(id);
    }

    /// Stops all work on a socket whose file has left its path.
    fn retire(&mut self, id: Generation, presence: Presence) {
        let Some(socket) = self.sockets.known_mut(id) else {
            return;
        };
        let key = Key::of(socket);
        socket.presence = presence;
        socket.notice.close();
        self.outputs.timers.clear_all(id);
        self.outputs.push_action(id, Action::Cancel);
        match socket.phase {
            Phase::GettingInfo | Phase::BackingOff | Phase::Ignored | Phase::Queued { .. } => {
                self.forget(id);
            }
            // The handler has an instance, or may yet return one, and must be done with it first.
            Phase::Registering { .. } | Phase::Held(_) | Phase::Deregistering { .. } => {}
        }
        if let Some(key) = key {
            self.advance(&key);
        }
    }

    /// Drops a generation whose file is gone, and of which the handler holds nothing.
    pub(super) fn forget(&mut self, id: Generation) {
        if let Some(socket) = self.sockets.remove(id) {
            self.names.leave(&socket);
        }
        self.outputs.timers.clear_all(id);
        self.outputs.push_action(id, Action::Forget);
        self.outputs.mark_changed(id);
    }
}
