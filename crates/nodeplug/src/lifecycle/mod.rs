//! What to do about each socket, as a state machine with no I/O and no clock.
//!
//! Sockets, outcomes and the time go in. Actions, changed views and the next deadline come out. This file follows
//! sockets in and out; `handshake`, `names`, `liveness` and `notice` each take one part of what lies between.

mod handshake;
mod liveness;
mod messages;
mod names;
mod notice;
#[cfg(test)]
mod simulation;
mod socket;
#[cfg(test)]
mod tests;
mod timers;

use std::collections::{HashMap, VecDeque};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

pub(crate) use messages::{Action, Failure, Outcome, View};
use names::{Key, Name};
use socket::{Phase, Socket};
use timers::{Timer, Timers};

use crate::model::{Cause, Generation, Info, Reason, Verdict};

/// How long a replaced instance serves on while its successor has yet to register.
const LINGER: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub(crate) struct Lifecycle {
    sockets: HashMap<Generation, Socket>,
    by_path: HashMap<PathBuf, Generation>,
    names: HashMap<Key, Name>,
    timers: Timers,
    actions: VecDeque<(Generation, Action)>,
    changed: Vec<Generation>,
    rng: fastrand::Rng,
}

impl Lifecycle {
    pub(crate) fn new(rng: fastrand::Rng) -> Self {
        let (sockets, by_path, names, timers, actions, changed) = Default::default();
        Self {
            sockets,
            by_path,
            names,
            timers,
            actions,
            changed,
            rng,
        }
    }

    /// A socket has appeared, perhaps in place of another. The caller numbers generations in rising order.
    pub(crate) fn handle_found(
        &mut self,
        id: Generation,
        path: PathBuf,
        ctime: SystemTime,
        now: Instant,
    ) {
        let mut socket = Socket::new(path.clone(), ctime, now);
        if let Some(old_id) = self.by_path.insert(path, id)
            && let Some(old) = self.sockets.get_mut(&old_id)
        {
            socket.predecessors = std::mem::take(&mut old.predecessors);
            old.lingering = old.held().is_some();
            let lingering = old.lingering;
            self.retire(old_id, Reason::Replaced);
            socket
                .predecessors
                .retain(|earlier| self.sockets.contains_key(earlier));
            if lingering {
                socket.predecessors.push(old_id);
                self.timers.set(old_id, Timer::Linger, now + LINGER);
            }
        }
        self.sockets.insert(id, socket);
        self.actions.push_back((id, Action::Identify));
        self.changed.push(id);
    }

    pub(crate) fn handle_lost(&mut self, path: &Path) {
        if let Some(id) = self.by_path.remove(path) {
            self.release_predecessors(id);
            self.retire(id, Reason::Removed);
        }
    }

    /// Outcomes for a generation that has been forgotten are dropped.
    pub(crate) fn handle_outcome(&mut self, id: Generation, outcome: Outcome, now: Instant) {
        let key = self.key_of(id);
        match outcome {
            Outcome::Identified(result) => self.identified(id, result, now),
            Outcome::Registered(result) => self.registered(id, result, now),
            Outcome::Activated(result) => self.activated(id, result, now),
            Outcome::Suspended => self.end_turn(id),
            Outcome::Deregistered => self.deregistered(id),
            Outcome::Notified(result) => self.notified(id, result, now),
            Outcome::Disconnected => self.disconnected(id, now),
            Outcome::Revoked(failure) => self.set_aside(id, failure, now),
            Outcome::Probed(result) => self.probed(id, result, now),
        };
        self.changed.push(id);
        self.advance(key.or_else(|| self.key_of(id)));
    }

    pub(crate) fn handle_time(&mut self, now: Instant) {
        while let Some((id, timer)) = self.timers.pop_due(now) {
            match timer {
                Timer::Retry => drop(self.retry(id)),
                Timer::Probe => self.actions.push_back((id, Action::Probe)),
                Timer::Notify => drop(self.send_notice(id)),
                Timer::Linger => self.stop_lingering(id),
            }
        }
    }

    pub(crate) fn next_deadline(&self) -> Option<Instant> {
        self.timers.next()
    }

    pub(crate) fn poll_action(&mut self) -> Option<(Generation, Action)> {
        self.actions.pop_front()
    }

    /// The generations whose view may have changed. One that gained a name comes before the one that lost it.
    pub(crate) fn take_changed(&mut self) -> Vec<Generation> {
        std::mem::take(&mut self.changed)
    }

    pub(crate) fn view(&self, id: Generation) -> Option<View<'_>> {
        Some(self.sockets.get(&id)?.view(self.is_active(id)))
    }

    fn retire(&mut self, id: Generation, reason: Reason) {
        let key = self.key_of(id);
        let Some(socket) = self.sockets.get_mut(&id) else {
            return;
        };
        socket.gone = Some(reason);
        socket.notice.due = None;
        self.timers.clear_all(id);
        self.actions.push_back((id, Action::Cancel));
        if matches!(
            socket.phase,
            Phase::Identifying | Phase::Resting | Phase::Ignored | Phase::Queued
        ) {
            self.forget(id);
        }
        self.advance(key);
    }

    fn release_predecessors(&mut self, id: Generation) {
        let predecessors = self
            .sockets
            .get_mut(&id)
            .map(|socket| std::mem::take(&mut socket.predecessors));
        predecessors
            .into_iter()
            .flatten()
            .for_each(|old| self.stop_lingering(old));
    }

    fn stop_lingering(&mut self, id: Generation) {
        if let Some(socket) = self.sockets.get_mut(&id) {
            socket.lingering = false;
            self.timers.clear(id, Timer::Linger);
            self.advance(self.key_of(id));
        }
    }

    fn forget(&mut self, id: Generation) {
        self.leave_name(id);
        self.sockets.remove(&id);
        self.timers.clear_all(id);
        self.actions.push_back((id, Action::Forget));
        self.changed.push(id);
    }
}

/// What a step returns: `None` if its generation has moved on, and the input is stale.
type Step = Option<()>;
