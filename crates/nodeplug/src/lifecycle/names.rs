//! Groups the instances of each plugin, and decides which instance should be active and which
//! handler call is next.
//!
//! Sockets that report the same plugin type and plugin name form a group, which this module calls a
//! *name* ([`Name`]). Those sockets are the group's *members*.

use std::collections::HashMap;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use super::invariant::report_broken_invariant;
use super::messages::Action;
use super::socket::{Acceptance, Phase, Socket, Sockets};
use crate::model::{Generation, Info};

/// A plugin's type and name. It wraps an `Arc` of the [`Info`], so a lookup copies no strings.
#[derive(Debug, Clone)]
pub(super) struct Key(Arc<Info>);

impl Key {
    /// Returns the type and name that a socket last reported. Returns `None` during `GetInfo`,
    /// because the new reply may have a different type or name.
    pub(super) fn from_socket(socket: &Socket) -> Option<Self> {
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

/// Every name that has at least one member socket.
#[derive(Debug, Default)]
pub(super) struct Names(HashMap<Key, Name>);

impl Names {
    pub(super) fn get_mut(&mut self, key: &Key) -> Option<&mut Name> {
        self.0.get_mut(key)
    }

    /// Adds a socket that has replied to `GetInfo` to the members of its name.
    pub(super) fn add_member(&mut self, id: Generation, info: Arc<Info>) {
        self.0.entry(Key(info)).or_default().members.push(id);
    }

    /// Removes a socket from the members of its name, if it has a name.
    pub(super) fn remove_member(&mut self, socket: &Socket) {
        let Some(key) = Key::from_socket(socket) else {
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
        let name = Key::from_socket(socket).and_then(|key| self.0.get(&key));
        name.is_some_and(|name| name.active == Some(socket.id))
    }

    /// Records that a handler call for a member has finished, so that the name's next call can
    /// start.
    pub(super) fn end_call(&mut self, member: &Socket) {
        if let Some(name) = self.get_mut_by_member(member) {
            name.has_call_in_flight = false;
            name.activating = None;
        }
    }

    /// Records that a member has been activated, and returns the previously active member.
    pub(super) fn set_active(&mut self, member: &Socket) -> Option<Generation> {
        let name = self.get_mut_by_member(member)?;
        name.is_suspended = false;
        name.active.replace(member.id)
    }

    /// Returns the [`Name`] that `member` belongs to. If there is none, reports a broken invariant
    /// and returns `None`.
    fn get_mut_by_member(&mut self, member: &Socket) -> Option<&mut Name> {
        let name = Key::from_socket(member).and_then(|key| self.0.get_mut(&key));
        if name.is_none() {
            report_broken_invariant(member.id, "socket left its name during a handler call");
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
    /// The member that was activated last. It stays active until another member takes over.
    active: Option<Generation>,
    /// Whether the handler's `suspend` has been called for the active member.
    pub(super) is_suspended: bool,
    pub(super) has_call_in_flight: bool,
    /// The member whose `activate` is in flight. Cleared once that call has been asked to finish
    /// early, so that another call can start.
    pub(super) activating: Option<Generation>,
}

impl Name {
    /// Returns the next handler call for this name, and the member that it is for.
    ///
    /// The order of the checks ensures that an instance keeps serving the name: a successor takes
    /// over before its predecessor is deregistered.
    pub(super) fn next_call(&self, sockets: &Sockets) -> Option<(Generation, Action)> {
        if let Some(newest) = self.newest_able_to_serve(sockets)
            && (self.serving_member() != Some(newest) || sockets.get(newest)?.has_new_endpoint())
        {
            return Some((newest, Action::Activate));
        }
        for member in self.members(sockets) {
            if let Some(reason) = member.reason_to_deregister() {
                return Some((member.id, Action::Deregister(reason)));
            }
        }
        for member in self.members(sockets) {
            if self.serving_member() == Some(member.id) && !member.can_serve() {
                return Some((member.id, Action::Suspend));
            }
        }
        let next = self
            .members(sockets)
            .filter(|member| matches!(member.phase, Phase::Queued { .. }))
            .min_by_key(|member| member.register_attempts)?;
        let register = Action::Register {
            info: next.info.clone()?,
            attempt: next.register_attempts,
        };
        Some((next.id, register))
    }

    /// Returns a member that has registered and can be accepted as a standby without an `activate`
    /// call, because the newest member that can serve is already active.
    pub(super) fn next_standby(&self, sockets: &Sockets) -> Option<Generation> {
        // The call in flight may be about to change the active member.
        if self.has_call_in_flight {
            return None;
        }
        let newest = self.newest_able_to_serve(sockets)?;
        if self.serving_member() != Some(newest) {
            return None;
        }
        self.members(sockets)
            .find(|member| member.can_serve() && member.acceptance() == Some(Acceptance::Candidate))
            .map(|member| member.id)
    }

    /// Returns the member whose `register` is in flight, if that call is a retry and has not been
    /// interrupted.
    pub(super) fn member_retrying_register(&self, sockets: &Sockets) -> Option<Generation> {
        self.members(sockets)
            .filter(|member| matches!(member.phase, Phase::Registering { interrupted: false }))
            .find(|member| member.register_attempts > 1)
            .map(|member| member.id)
    }

    /// Returns whether another call is waiting for the `activate` call of the member `activating`
    /// to finish.
    pub(super) fn is_blocked_by(&self, activating: Generation, sockets: &Sockets) -> bool {
        if self.newest_able_to_serve(sockets) != Some(activating) {
            return true;
        }
        // The endpoint has been replaced, so `activate` may be stuck on the process that served the
        // old endpoint.
        if sockets
            .get(activating)
            .is_some_and(Socket::has_new_endpoint)
        {
            return true;
        }
        // Check for a member that is waiting to register. A member whose `register` was cancelled
        // for another call (`yielded`) does not count. Otherwise that member and the activating
        // member would keep interrupting each other. A member that is due for deregistration does
        // not count either, because it has to keep serving until this activation has finished.
        self.members(sockets)
            .any(|member| matches!(member.phase, Phase::Queued { yielded: false }))
    }

    /// Returns the member that is serving from the handler's point of view.
    fn serving_member(&self) -> Option<Generation> {
        if self.is_suspended { None } else { self.active }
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
