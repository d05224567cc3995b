//! The instances of one name: which of them serves, and whose turn it is with the handler.

use std::sync::Arc;

use super::socket::{Phase, Socket, Standing};
use super::timers::Timer;
use super::{Action, Generation, Info, Lifecycle, Step};

/// A plugin's type and name.
#[derive(Debug, Clone)]
pub(super) struct Key(Arc<Info>);

impl Key {
    fn parts(&self) -> (&str, &str) {
        (&self.0.kind, &self.0.name)
    }
}

impl PartialEq for Key {
    fn eq(&self, other: &Self) -> bool {
        self.parts() == other.parts()
    }
}

impl Eq for Key {}

impl std::hash::Hash for Key {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.parts().hash(state);
    }
}

#[derive(Debug, Default)]
pub(super) struct Name {
    members: Vec<Generation>,
    /// A call to the handler is in flight.
    busy: bool,
    active: Option<Generation>,
    suspended: bool,
}

impl Lifecycle {
    /// The name that a generation is a member of, if it is one now.
    pub(super) fn key_of(&self, id: Generation) -> Option<Key> {
        let socket = self.sockets.get(&id)?;
        socket
            .info
            .clone()
            .filter(|_| !matches!(socket.phase, Phase::Identifying))
            .map(Key)
    }

    pub(super) fn is_active(&self, id: Generation) -> bool {
        self.key_of(id)
            .and_then(|key| self.names.get(&key))
            .is_some_and(|name| name.active == Some(id))
    }

    fn name_of(&mut self, id: Generation) -> Option<&mut Name> {
        self.names.get_mut(&self.key_of(id)?)
    }

    pub(super) fn join_name(&mut self, id: Generation) -> Step {
        self.names
            .entry(self.key_of(id)?)
            .or_default()
            .members
            .push(id);
        Some(())
    }

    pub(super) fn leave_name(&mut self, id: Generation) -> Step {
        let key = self.key_of(id)?;
        let name = self.names.get_mut(&key)?;
        name.members.retain(|&member| member != id);
        name.active.take_if(|active| *active == id);
        if name.members.is_empty() {
            self.names.remove(&key);
        }
        Some(())
    }

    pub(super) fn end_turn(&mut self, id: Generation) -> Step {
        self.name_of(id)?.busy = false;
        Some(())
    }

    pub(super) fn make_active(&mut self, id: Generation) -> Step {
        let name = self.name_of(id)?;
        name.suspended = false;
        let displaced = name.active.replace(id);
        self.changed.extend([id].into_iter().chain(displaced));
        Some(())
    }

    /// Accepts the name's standbys, and starts its next call to the handler.
    pub(super) fn advance(&mut self, key: Option<Key>) -> Step {
        let key = key?;
        while let Some(standby) = self.new_standby(&key) {
            self.accept(standby);
        }
        let (id, action) = self.next_call(&key)?;
        if self.names.get(&key)?.busy {
            return self.interrupt_retry(&key, &action);
        }
        let name = self.names.get_mut(&key)?;
        let socket = self.sockets.get_mut(&id)?;
        name.busy = true;
        match action {
            Action::Suspend => name.suspended = true,
            Action::Register { .. } => {
                socket.phase = Phase::Registering { interrupted: false };
                socket.attempts = socket.attempts.saturating_add(1);
            }
            Action::Deregister(_) => {
                let (last_seen, failure) = socket.state();
                socket.phase = Phase::Deregistering {
                    last_seen,
                    failure: failure.cloned(),
                };
                self.timers.clear(id, Timer::Probe);
                self.actions.push_back((id, Action::Cancel));
            }
            _ => {}
        }
        self.actions.push_back((id, action));
        Some(())
    }

    /// An instance that has failed before, and may hang again for minutes, gives way to all but other retries.
    fn interrupt_retry(&mut self, key: &Key, due: &Action) -> Step {
        if matches!(due, Action::Register { attempt: 1.., .. }) {
            return None;
        }
        let is_retrying = |socket: &Socket| {
            socket.attempts > 1 && matches!(socket.phase, Phase::Registering { interrupted: false })
        };
        let id = *self
            .names
            .get(key)?
            .members
            .iter()
            .find(|id| self.sockets.get(id).is_some_and(is_retrying))?;
        self.sockets.get_mut(&id)?.phase = Phase::Registering { interrupted: true };
        self.actions.push_back((id, Action::Cancel));
        Some(())
    }

    fn newest_live(&self, name: &Name) -> Option<Generation> {
        let live = name
            .members
            .iter()
            .filter_map(|id| Some((*id, self.sockets.get(id).filter(|s| s.can_serve())?)));
        live.max_by_key(|(id, socket)| (socket.ctime, *id))
            .map(|(id, _)| id)
    }

    /// A candidate that needs no activation, because the name is served by the instance that should serve it.
    fn new_standby(&self, key: &Key) -> Option<Generation> {
        let name = self
            .names
            .get(key)
            .filter(|name| !name.busy && !name.suspended)?;
        name.active
            .filter(|&active| self.newest_live(name) == Some(active))?;
        let waits = |id: &Generation| {
            self.sockets
                .get(id)
                .is_some_and(|s| s.can_serve() && s.stands(Standing::Candidate))
        };
        name.members.iter().copied().find(waits)
    }

    /// The order is what leaves no gap: a fallback takes over before the instance that it replaces is let go.
    fn next_call(&self, key: &Key) -> Option<(Generation, Action)> {
        let name = self.names.get(key)?;
        let members = || {
            name.members
                .iter()
                .filter_map(|id| Some((*id, self.sockets.get(id)?)))
        };
        let serving = name.active.filter(|_| !name.suspended);
        if let Some(best) = self.newest_live(name).filter(|&best| serving != Some(best)) {
            return Some((best, Action::Activate));
        }
        if let Some((id, reason)) =
            members().find_map(|(id, socket)| Some((id, socket.must_leave()?)))
        {
            return Some((id, Action::Deregister(reason)));
        }
        if let Some(id) = serving.filter(|id| {
            self.sockets
                .get(id)
                .is_some_and(|socket| !socket.can_serve())
        }) {
            return Some((id, Action::Suspend));
        }
        let queued = members().filter(|(_, socket)| matches!(socket.phase, Phase::Queued));
        let (id, socket) = queued.min_by_key(|(_, socket)| socket.attempts)?;
        Some((
            id,
            Action::Register {
                info: socket.info.clone()?,
                attempt: socket.attempts,
            },
        ))
    }
}
