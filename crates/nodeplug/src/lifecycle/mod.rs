//! The registration lifecycle of every socket, as a state machine with no I/O and no clock.
//!
//! The host's event loop reports inputs to the [`Lifecycle`], and carries out the actions that it
//! returns. All decisions are made here, so tests can simulate hours of history instantly.
//!
//! # Inputs and outputs
//!
//! | Input                       | Meaning                                        |
//! | --------------------------- | ---------------------------------------------- |
//! | [`Lifecycle::handle_found`] | a socket has appeared at a path                |
//! | [`Lifecycle::handle_lost`]  | the socket at a path has been removed          |
//! | [`Lifecycle::handle_event`] | an [`Action`] has finished with this [`Event`] |
//! | [`Lifecycle::handle_time`]  | the next deadline has been reached             |
//!
//! | Output, to be read after each input | Returns                                     |
//! | ----------------------------------- | ------------------------------------------- |
//! | [`Lifecycle::take_changed`]         | the sockets whose [`View`] may have changed |
//! | [`Lifecycle::poll_action`]          | the calls to make to plugins and handlers   |
//! | [`Lifecycle::next_deadline`]        | when to call `handle_time`                  |
//!
//! A path does not identify a plugin, because a new socket can replace an old one. Each socket that
//! appears is a new *generation*, with its own number and its own back-off. Every action and event
//! belongs to one generation.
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
//!              │ scheduled  │ interrupted  │     │
//!              ▼            │              │     │
//!            Registering ───┴── failed ────┘     │
//!              │                                 │
//!              ▼                                 │
//!            Held (the handler has an instance)  │
//!              │ file removed, or refused        │
//!              ▼                                 │
//!            Deregistering ──── file exists ─────┘
//!              │ file removed
//!              ▼
//!           forgotten
//! ```
//!
//! | [`Phase`]       | Waits for                        | If the socket file is removed        |
//! | --------------- | -------------------------------- | ------------------------------------ |
//! | `GettingInfo`   | the reply to `GetInfo`           | forgotten                            |
//! | `BackingOff`    | its retry timer                  | forgotten                            |
//! | `Ignored`       | nothing                          | forgotten                            |
//! | `Queued`        | other handler calls for its name | forgotten                            |
//! | `Registering`   | the handler's `register`         | cancelled, or else deregistered      |
//! | `Held`          | see below                        | queued for deregistration            |
//! | `Deregistering` | the handler's `deregister`       | forgotten afterwards                 |
//!
//! A *forgotten* generation is one whose state has been dropped.
//!
//! An instance in the `Held` phase has two independent properties:
//!
//! - Its [`Acceptance`]. The instance starts as a `Candidate`, and is `Accepted` once it has been
//!   activated or has become a standby. If `activate` fails, it is `Deferred` until its retry timer
//!   fires. If the handler refuses it, during `activate` or later, it is `Refused`: it is
//!   deregistered and registration starts over.
//! - Whether it is reachable. The host holds an idle connection to the instance, and probes it when
//!   that connection closes. A crash does not deregister a plugin. Only removing the socket file
//!   does.
//!
//! The registry shows less detail: [`Socket::state_and_failure`] reduces the phase, the acceptance
//! and the reachability to the public `State`.
//!
//! # Scheduling the instances of one name
//!
//! During a rolling update, several sockets have the same type and name. In this module, a *name*
//! means one such group of sockets. The newest instance that can serve is *active*, and the others
//! are on standby. Each name has at most one handler call in flight, and never waits for another
//! name. Its next call is the first of these that applies:
//!
//! 1. `Activate` the newest instance that can serve, unless it is already serving and its endpoint
//!    has not been replaced since it was activated.
//! 2. `Deregister` an instance that was removed or refused.
//! 3. `Suspend` the active instance if it cannot serve.
//! 4. `Register` the queued socket that has had the fewest attempts.
//!
//! A call that may hang must not block the calls that are waiting for it. So a retry of `Register`
//! is cancelled, and an `Activate` is asked to finish early (to *yield*).
//!
//! A successor or a standby takes over before its predecessor is deregistered, so the name is
//! always served. For the same reason, an instance whose socket is replaced *lingers*: it keeps
//! serving for up to 2 s while the new socket at its path registers. During that time it is
//! reachable only through a connection that is already open.
//!
//! # When a plugin is notified
//!
//! | Situation                                  | `NotifyRegistrationStatus` reports         |
//! | ------------------------------------------ | ------------------------------------------ |
//! | It was accepted, as active or as a standby | success, repeated until the plugin replies |
//! | The handler refused it                     | the error, immediately                     |
//! | It has a transient failure                 | the error, after 2 minutes of failures     |
//! | It is waiting for an external dependency   | nothing                                    |
//! | It has never replied to `GetInfo`          | nothing                                    |
//! | It crashed, was displaced, or was removed  | nothing                                    |
//!
//! A generation acknowledges a status by replying to the call. After it has acknowledged a failure,
//! no further failure is sent to it. After it has acknowledged success, nothing more is sent. The
//! host retries every failure, whether or not it has notified the plugin.
//!
//! # Files
//!
//! The files `handshake`, `scheduling` and `removal` contain the transitions, which are private
//! methods of [`Lifecycle`].
//!
//! | File         | Contents                                                      |
//! | ------------ | ------------------------------------------------------------- |
//! | `messages`   | [`Action`], [`Event`] and [`View`], which the event loop uses |
//! | `socket`     | one generation: its phase, its failures and its retries       |
//! | `liveness`   | whether an instance is reachable                              |
//! | `notifier`   | the registration statuses sent to one generation              |
//! | `names`      | the instances of one name, and which call is next             |
//! | `handshake`  | the transitions that follow `GetInfo` and each handler call   |
//! | `scheduling` | the transitions that start a name's next call                 |
//! | `removal`    | the transitions of a socket that is removed or replaced       |
//! | `outputs`    | outputs queued for the event loop, with deadlines in `timers` |
//! | `invariant`  | reporting of bugs in the state machine                        |
//! | `simulation` | a fake event loop, plugins and clock for the tests            |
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
mod scheduling;
#[cfg(test)]
mod simulation;
mod socket;
#[cfg(test)]
mod tests;
mod timers;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::time::{Instant, SystemTime};

pub(crate) use messages::{Action, Event, Failure, ProbeOutcome, View};
use names::{Key, Names};
use outputs::Outputs;
use socket::{Socket, Sockets};
use timers::Timer;

use crate::model::Generation;

/// The state of every socket that the host knows.
#[derive(Debug)]
pub(crate) struct Lifecycle {
    /// Every generation that has not been forgotten, whether or not its file still exists.
    sockets: Sockets,
    /// The current generation at each path.
    by_path: HashMap<PathBuf, Generation>,
    names: Names,
    outputs: Outputs,
}

impl Lifecycle {
    /// Creates a state machine with no sockets. `rng` provides the jitter for retries.
    pub(crate) fn new(rng: fastrand::Rng) -> Self {
        Self {
            sockets: Sockets::default(),
            by_path: HashMap::new(),
            names: Names::default(),
            outputs: Outputs::new(rng),
        }
    }

    /// Handles a new socket, which may have replaced another socket at the same path.
    ///
    /// The caller must assign generation numbers in increasing order.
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

    /// Handles the removal of the socket at `path`.
    pub(crate) fn handle_lost(&mut self, path: &Path) {
        if let Some(id) = self.by_path.remove(path) {
            self.on_removed(id);
        }
    }

    /// Handles the result of an action.
    pub(crate) fn handle_event(&mut self, id: Generation, event: Event, now: Instant) {
        // A call to a plugin can finish after its generation has been forgotten.
        let Some(socket) = self.sockets.get_mut(id) else {
            return;
        };
        let key_before = Key::from_socket(socket);
        match event {
            Event::GotInfo(result) => self.on_got_info(id, result, now),
            Event::Registered(result) => self.on_registered(id, result, now),
            Event::Activated(result) => self.on_activated(id, result, now),
            Event::Suspended => self.names.end_call(socket),
            Event::Deregistered => self.on_deregistered(id),
            Event::Revoked(failure) => self.take_out_of_service(id, failure, now),
            Event::Notified(result) => socket.notifier.on_notified(result, now, &mut self.outputs),
            Event::Disconnected => socket.on_disconnected(now, &mut self.outputs),
            Event::Probed(result) => socket.on_probed(result, now, &mut self.outputs),
        }
        self.outputs.mark_changed(id);

        // The event may have removed the socket from its name, and the other sockets of that name
        // still need their calls scheduled. So use the key from before the event. If the socket had
        // no key then, the event may have added the socket to a name.
        match key_before {
            Some(key) => self.schedule_calls(&key),
            None => self.schedule_calls_for_socket(id),
        }
    }

    /// Fires every timer that is due.
    pub(crate) fn handle_time(&mut self, now: Instant) {
        while let Some((id, timer)) = self.outputs.timers.pop_due(now) {
            let Some(socket) = self.sockets.get_mut_or_report_bug(id) else {
                continue;
            };
            match timer {
                Timer::Retry => self.retry(id),
                Timer::Probe => self.outputs.push_action(id, Action::Probe),
                Timer::Notify => socket.notifier.send_if_due(&mut self.outputs),
                Timer::Linger => self.stop_lingering(id),
            }
        }
    }

    /// Returns when [`handle_time`](Self::handle_time) must next be called. Healthy plugins need no
    /// timer.
    pub(crate) fn next_deadline(&self) -> Option<Instant> {
        self.outputs.timers.next_deadline()
    }

    /// Takes the next action to carry out.
    pub(crate) fn poll_action(&mut self) -> Option<(Generation, Action)> {
        self.outputs.pop_action()
    }

    /// Takes the generations whose view may have changed.
    ///
    /// A newly active generation is listed before the generation that it displaced, so that a
    /// subscriber never sees the name without an active instance.
    pub(crate) fn take_changed(&mut self) -> Vec<Generation> {
        self.outputs.take_changed()
    }

    /// Returns the current view of a generation, or `None` once it has been forgotten.
    pub(crate) fn view(&self, id: Generation) -> Option<View<'_>> {
        let socket = self.sockets.get(id)?;
        Some(socket.view(self.names.is_active(socket)))
    }
}
