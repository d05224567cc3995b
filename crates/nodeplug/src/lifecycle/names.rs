//! The instances of one name: which of them should serve, and which call to the handler is next.

use std::collections::HashMap;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use super::invariant::broken_invariant;
use super::messages::Action;
use super::socket::{Acceptance, Phase, Socket, Sockets};
use crate::model::{Generation, Info};

/// A plugin's type and name. It shares the whole [`Info`], so that a look-up copies no string.
#[derive(Debug, Clone)]
pub(super) struct Key(Arc<Info>);

impl Key {
    /// What a socket last called itself. `None` during `GetInfo`, whose answer may be another.
    pub(super) fn of(socket: &Socket) -> Option<Self> {
        match socket.phase {
            Phase::GettingInfo => None,
            _ => socket.info.clone().map(Self),
        }
    }

    fn kind_and_name(&self) -> (&str, &str) {
        (&self.0.kind, &self.0.name)
    }
}

impl PartialEq for Key {
    fn eq(&self, other: &Self) -> bool {
        self.kind_and_name() == other.kind_and_name()
    }
}

impl Eq for Key {}

impl Hash for Key {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.kind_and_name().hash(state);
    }
}

/// Every name that has a member.
#[derive(Debug, Default)]
pub(super) struct Names(HashMap<Key, Name>);

impl Names {
    pub(super) fn get_mut(&mut self, key: &Key) -> Option<&mut Name> {
        self.0.get_mut(key)
    }

    /// Makes a socket that has answered `GetInfo` a member of its name.
    pub(super) fn join(&mut self, id: Generation, info: Arc<Info>) {
        self.0.entry(Key(info)).or_default().members.push(id);
    }

    /// Takes a socket out of its name, if it is a member of one.
    pub(super) fn leave(&mut self, socket: &Socket) {
        let Some(key) = Key::of(socket) else {
            return;
        };
        let Some(name) = self.0.get_mut(&key) else {
            return;
        };
        name.members.retain(|&member| member != socket.id);
        if name.active == Some(socket.id) {
            name.active = None;
        }
        if name.members.is_empty() {
            self.0.remove(&key);
        }
    }

    pub(super) fn is_active(&self, socket: &Socket) -> bool {
        let name = Key::of(socket).and_then(|key| self.0.get(&key));
        name.is_some_and(|name| name.active == Some(socket.id))
    }

    /// Records that the handler's call for a member has ended, so that the name's next can start.
    pub(super) fn end_call(&mut self, member: &Socket) {
        if let Some(name) = self.name_of(member) {
            name.call_in_flight = false;
            name.activating = None;
        }
    }

    /// Records that a member has been activated, and returns the one that was active before.
    pub(super) fn set_active(&mut self, member: &Socket) -> Option<Generation> {
        let name = self.name_of(member)?;
        name.suspended = false;
        name.active.replace(member.id)
    }

    /// The name of a socket that must be a member. `None` is a bug, and has been reported.
    fn name_of(&mut self, member: &Socket) -> Option<&mut Name> {
        let name = Key::of(member).and_then(|key| self.0.get_mut(&key));
        if name.is_none() {
            broken_invariant(member.id, "it left its name during a call to the handler");
        }
        name
    }

    #[cfg(test)]
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

/// The sockets that have the same type and name.
#[derive(Debug, Default)]
pub(super) struct Name {
    /// A socket is a member from `Queued` to the end of `Deregistering`.
    members: Vec<Generation>,
    /// The member that was activated last. It keeps the name until another takes over.
    active: Option<Generation>,
    /// The handler has been told that the active member cannot serve.
    pub(super) suspended: bool,
    pub(super) call_in_flight: bool,
    /// The member whose `activate` is in flight, until it has been asked to give way.
    pub(super) activating: Option<Generation>,
}

impl Name {
    /// The call that the handler should get next, and for which member.
    ///
    /// The order leaves no gap: a successor takes over before its predecessor is let go.
    pub(super) fn next_call(&self, sockets: &Sockets) -> Option<(Generation, Action)> {
        if let Some(newest) = self.newest_able_to_serve(sockets)
            && (self.serving() != Some(newest) || sockets.get(newest)?.has_new_endpoint())
        {
            return Some((newest, Action::Activate));
        }
        for member in self.members(sockets) {
            if let Some(reason) = member.reason_to_deregister() {
                return Some((member.id, Action::Deregister(reason)));
            }
        }
        for member in self.members(sockets) {
            if self.serving() == Some(member.id) && !member.can_serve() {
                return Some((member.id, Action::Suspend));
            }
        }
        let next = self
            .members(sockets)
            .filter(|member| matches!(member.phase, Phase::Queued { .. }))
            .min_by_key(|member| member.attempts)?;
        let register = Action::Register {
            info: next.info.clone()?,
            attempt: next.attempts,
        };
        Some((next.id, register))
    }

    /// A candidate that needs no activation, because the member that should serve does serve.
    pub(super) fn next_standby(&self, sockets: &Sockets) -> Option<Generation> {
        // The call in flight may be about to change who serves.
        if self.call_in_flight {
            return None;
        }
        let newest = self.newest_able_to_serve(sockets)?;
        if self.serving() != Some(newest) {
            return None;
        }
        self.members(sockets)
            .find(|member| member.can_serve() && member.acceptance() == Some(Acceptance::Candidate))
            .map(|member| member.id)
    }

    /// The member whose `register` is in flight, if this is not its first and it runs undisturbed.
    pub(super) fn retry_in_flight(&self, sockets: &Sockets) -> Option<Generation> {
        self.members(sockets)
            .filter(|member| matches!(member.phase, Phase::Registering { interrupted: false }))
            .find(|member| member.attempts > 1)
            .map(|member| member.id)
    }

    /// Whether some other call waits for the activation of this member to end.
    pub(super) fn is_held_up_by(&self, activating: Generation, sockets: &Sockets) -> bool {
        if self.newest_able_to_serve(sockets) != Some(activating) {
            return true;
        }
        // The call may be stuck on the process that had the endpoint before.
        if sockets
            .get(activating)
            .is_some_and(Socket::has_new_endpoint)
        {
            return true;
        }
        // One that has given way itself does not count, or the two would interrupt each other. Nor
        // does one that is to be deregistered: it serves until its fallback has taken over.
        self.members(sockets)
            .any(|member| matches!(member.phase, Phase::Queued { gave_way: false }))
    }

    /// The member that the handler takes to be serving.
    fn serving(&self) -> Option<Generation> {
        if self.suspended { None } else { self.active }
    }

    fn newest_able_to_serve(&self, sockets: &Sockets) -> Option<Generation> {
        self.members(sockets)
            .filter(|member| member.can_serve())
            .max_by_key(|member| (member.ctime, member.id))
            .map(|member| member.id)
    }

    fn members<'a>(&'a self, sockets: &'a Sockets) -> impl Iterator<Item = &'a Socket> {
        self.members.iter().filter_map(|&id| sockets.get(id))
    }
}
