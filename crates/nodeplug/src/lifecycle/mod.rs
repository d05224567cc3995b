//! What to do about each socket, as a state machine with no I/O and no clock.
//!
//! The host's event loop tells the [`Lifecycle`] what has happened, and carries out the actions
//! that come back. All else is decided here, so the tests can play hours of history in an instant.
//!
//! # Inputs and outputs
//!
//! | Input                       | Says that                                  |
//! | --------------------------- | ------------------------------------------ |
//! | [`Lifecycle::handle_found`] | a socket has appeared at a path            |
//! | [`Lifecycle::handle_lost`]  | a path holds no socket any more            |
//! | [`Lifecycle::handle_event`] | an [`Action`] has ended, in this [`Event`] |
//! | [`Lifecycle::handle_time`]  | the next deadline has come                 |
//!
//! | Output, to be read after each input | Gives                                      |
//! | ----------------------------------- | ------------------------------------------ |
//! | [`Lifecycle::take_changed`]         | the sockets whose [`View`] may be new      |
//! | [`Lifecycle::poll_action`]          | the calls to make, to plugins and handlers |
//! | [`Lifecycle::next_deadline`]        | when to call `handle_time`                 |
//!
//! A path is not an identity. Each socket that appears is a new *generation*, with its own number
//! and its own back-off, and each action and event belongs to one generation.
//!
//! # The phases of a socket
//!
//! ```text
//!   found ──► GettingInfo ── no registration API ──► Ignored
//!              │   │   ▲
//!              │   │   └─── retry timer ──────┐
//!              │   └─────── failed ─────► BackingOff
//!              ▼                           ▲     ▲
//!            Queued ◄───────┐              │     │
//!              │ its turn   │ interrupted  │     │
//!              ▼            │              │     │
//!            Registering ───┴── failed ────┘     │
//!              │                                 │
//!              ▼                                 │
//!            Held (the handler has an instance)  │
//!              │ gone, or refused                │
//!              ▼                                 │
//!            Deregistering ──── still there ─────┘
//!              │ gone
//!              ▼
//!           forgotten
//! ```
//!
//! | [`Phase`]       | Waits for                  | When the socket's file goes, it is |
//! | --------------- | -------------------------- | ---------------------------------- |
//! | `GettingInfo`   | the answer to `GetInfo`    | forgotten                          |
//! | `BackingOff`    | its retry timer            | forgotten                          |
//! | `Ignored`       | nothing                    | forgotten                          |
//! | `Queued`        | its name's turn            | forgotten                          |
//! | `Registering`   | the handler's `register`   | cancelled, or else deregistered    |
//! | `Held`          | see below                  | deregistered in its turn           |
//! | `Deregistering` | the handler's `deregister` | forgotten afterwards               |
//!
//! Two things are tracked of an instance that is `Held`, each apart from the other:
//!
//! - Its [`Acceptance`]. It starts as a `Candidate`, and is `Accepted` once it has been activated
//!   or has become a standby. If `activate` fails it is `Deferred` until its retry timer. If the
//!   handler refuses it, then or later, it is `Refused`: it is deregistered and starts over.
//! - Whether it is reachable. The host holds an idle connection to it, and probes when that
//!   closes. A crash deregisters nothing, since the socket's file is the registration.
//!
//! The registry shows less: [`Socket::state`] sums all this up in a public `State`.
//!
//! # How the instances of one name take turns
//!
//! In a rolling update several sockets have the same type and name. The newest instance that can
//! serve is *active*, and the others stand by. A name has one call to the handler in flight at
//! most, and never waits for another name. Its next call is the first of these that applies:
//!
//! 1. `Activate` the newest instance that can serve, unless it serves already and its endpoint is
//!    the one that it was activated with.
//! 2. `Deregister` an instance that is gone or refused.
//! 3. `Suspend` the active instance if it cannot serve.
//! 4. `Register` the queued socket that has had the fewest attempts.
//!
//! A call that may hang gives way to those that wait: a retry of `Register` is cancelled, and an
//! `Activate` is asked to end.
//!
//! A successor or a fallback takes over before its predecessor is let go, so there is no gap.
//! For the same reason an instance whose socket is replaced *lingers*: it serves on for up to 2 s,
//! while the new socket at its path registers. Only a connection that is open can reach it then.
//!
//! # What a plugin is told, and when
//!
//! | What happened                             | The plugin is told               |
//! | ----------------------------------------- | -------------------------------- |
//! | It was accepted, as active or as standby  | success, until it has answered   |
//! | The handler refused it                    | the reason, at once              |
//! | It fails in a way that may pass           | the reason, once 2 min have gone |
//! | It waits for something other than itself  | nothing                          |
//! | It has never answered `GetInfo`           | nothing                          |
//! | It crashed, was displaced, or was removed | nothing                          |
//!
//! Once a generation has replied to a failure it is sent no other, and once it has replied to
//! success it is sent nothing more. Whatever it is told, every failure is retried.
//!
//! # Where things are
//!
//! The three files of transitions hold the private methods of [`Lifecycle`].
//!
//! | File         | Holds                                                          |
//! | ------------ | -------------------------------------------------------------- |
//! | `messages`   | [`Action`], [`Event`] and [`View`], which the event loop sees  |
//! | `socket`     | one generation: its phase, its failures and its retries        |
//! | `liveness`   | whether an instance is reachable                               |
//! | `notice`     | what one generation has been told                              |
//! | `names`      | the instances of one name, and which call is next              |
//! | `handshake`  | the transitions that follow `GetInfo` and each handler call    |
//! | `turns`      | the transitions that start a name's next call                  |
//! | `removal`    | the transitions of a socket that is removed or replaced        |
//! | `outputs`    | what waits for the event loop, with the deadlines in `timers`  |
//! | `invariant`  | how a bug in all this is reported                              |
//! | `simulation` | the tests' stand-in for the event loop, plugins and the clock  |
//!
//! [`Phase`]: socket::Phase
//! [`Acceptance`]: socket::Acceptance

mod handshake;
mod invariant;
mod liveness;
mod messages;
mod names;
mod notifier;
mod outputs;
mod removal;
#[cfg(test)]
mod simulation;
mod socket;
#[cfg(test)]
mod tests;
mod timers;
mod scheduling;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::time::{Instant, SystemTime};

pub(crate) use messages::{Action, Event, Failure, Reached, View};
use names::{Key, Names};
use outputs::Outputs;
use socket::{Socket, Sockets};
use timers::Timer;

use crate::model::Generation;

/// The state of every socket that the host knows.
#[derive(Debug)]
pub(crate) struct Lifecycle {
    /// Every generation that has not been forgotten, whether or not its file is still there.
    sockets: Sockets,
    /// The generation that is at each path now.
    by_path: HashMap<PathBuf, Generation>,
    names: Names,
    outputs: Outputs,
}

impl Lifecycle {
    /// A machine that knows no socket. It takes the jitter of its retries from `rng`.
    pub(crate) fn new(rng: fastrand::Rng) -> Self {
        Self {
            sockets: Sockets::default(),
            by_path: HashMap::new(),
            names: Names::default(),
            outputs: Outputs::new(rng),
        }
    }

    /// A socket has appeared, perhaps in place of another.
    ///
    /// The caller numbers generations in rising order.
    pub(crate) fn handle_found(
        &mut self,
        id: Generation,
        path: PathBuf,
        ctime: SystemTime,
        now: Instant,
    ) {
        let mut socket = Socket::new(id, path.clone(), ctime, now);
        if let Some(replaced) = self.by_path.insert(path, id) {
            socket.predecessors = self.on_replaced(replaced, now);
        }
        self.sockets.insert(socket);
        self.outputs.push_action(id, Action::GetInfo);
        self.outputs.mark_changed(id);
    }

    /// The socket at `path` is gone.
    pub(crate) fn handle_lost(&mut self, path: &Path) {
        if let Some(id) = self.by_path.remove(path) {
            self.on_removed(id);
        }
    }

    /// An action has ended.
    pub(crate) fn handle_event(&mut self, id: Generation, event: Event, now: Instant) {
        // A call to a plugin can end after its generation has been forgotten.
        let Some(socket) = self.sockets.get_mut(id) else {
            return;
        };
        let key_before = Key::of(socket);
        match event {
            Event::GotInfo(result) => self.on_got_info(id, result, now),
            Event::Registered(result) => self.on_registered(id, result, now),
            Event::Activated(result) => self.on_activated(id, result, now),
            Event::Suspended => self.names.end_call(socket),
            Event::Deregistered => self.on_deregistered(id),
            Event::Revoked(failure) => self.take_out_of_service(id, failure, now),
            Event::Notified(result) => socket.notice.on_notified(result, now, &mut self.outputs),
            Event::Disconnected => socket.on_disconnected(now, &mut self.outputs),
            Event::Probed(result) => socket.on_probed(result, now, &mut self.outputs),
        }
        self.outputs.mark_changed(id);

        // The event may have taken the socket out of its name, or have given it one.
        match key_before {
            Some(key) => self.advance(&key),
            None => self.advance_name_of(id),
        }
    }

    /// Fires every timer that is due.
    pub(crate) fn handle_time(&mut self, now: Instant) {
        while let Some((id, timer)) = self.outputs.timers.pop_due(now) {
            let Some(socket) = self.sockets.known_mut(id) else {
                continue;
            };
            match timer {
                Timer::Retry => self.retry(id),
                Timer::Probe => self.outputs.push_action(id, Action::Probe),
                Timer::Notify => socket.notice.send_if_due(&mut self.outputs),
                Timer::Linger => self.stop_lingering(id),
            }
        }
    }

    /// When [`handle_time`](Self::handle_time) next has work. Healthy plugins need no timer.
    pub(crate) fn next_deadline(&self) -> Option<Instant> {
        self.outputs.timers.next_deadline()
    }

    /// Takes the next action to carry out.
    pub(crate) fn poll_action(&mut self) -> Option<(Generation, Action)> {
        self.outputs.pop_action()
    }

    /// Takes the generations whose view may have changed.
    ///
    /// One that became active comes before the one that it displaced, so that a reader who follows
    /// the changes never sees the name without an instance.
    pub(crate) fn take_changed(&mut self) -> Vec<Generation> {
        self.outputs.take_changed()
    }

    /// How a generation looks now, or `None` once it has been forgotten.
    pub(crate) fn view(&self, id: Generation) -> Option<View<'_>> {
        let socket = self.sockets.get(id)?;
        Some(socket.view(self.names.is_active(socket)))
    }
}
