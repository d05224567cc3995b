//! From a new socket to an accepted instance, with a retry after every failure.

use std::sync::Arc;
use std::time::{Duration, Instant};

use nodeplug_wire::backoff::jitter;

use super::socket::{Held, Phase, Standing};
use super::timers::Timer;
use super::{Action, Cause, Failure, Generation, Info, Lifecycle, Step};

/// A socket's file appears at `bind`, before `listen`, so a young one that refuses is not yet called dead.
const LISTEN_GRACE: Duration = Duration::from_millis(250);
/// How long a passing failure lasts before the plugin hears of it.
const QUIET_TIME: Duration = Duration::from_secs(120);
const LONGEST_WAIT: Duration = Duration::from_secs(1);

impl Lifecycle {
    pub(super) fn identified(
        &mut self,
        id: Generation,
        result: Result<Info, Failure>,
        now: Instant,
    ) -> Step {
        let socket = self
            .sockets
            .get_mut(&id)
            .filter(|socket| matches!(socket.phase, Phase::Identifying))?;
        let failure = match result {
            Ok(info) => {
                socket.info = Some(Arc::new(info));
                socket.phase = Phase::Queued;
                return self.join_name(id);
            }
            Err(failure) => failure,
        };
        socket.phase = if failure.cause == Cause::NotAPlugin {
            Phase::Ignored
        } else {
            Phase::Resting
        };
        match failure.cause {
            Cause::NotAPlugin => {
                socket.failure = Some(failure);
                self.release_predecessors(id);
            }
            Cause::NoListener | Cause::Missing => {
                // Upstream's registrar exits on a refusal, and the refusal is then still the thing to show.
                let refused = socket
                    .failure
                    .as_ref()
                    .is_some_and(|earlier| earlier.cause == Cause::Refused);
                if !refused && now >= socket.found_at + LISTEN_GRACE {
                    socket.failure = Some(failure);
                }
                let delay = jitter(socket.connect_backoff.next_delay(), &mut self.rng);
                self.timers.set(id, Timer::Retry, now + delay);
            }
            _ => self.fail(id, failure, now)?,
        }
        Some(())
    }

    pub(super) fn registered(
        &mut self,
        id: Generation,
        result: Result<(), Failure>,
        now: Instant,
    ) -> Step {
        self.end_turn(id);
        let socket = self.sockets.get_mut(&id)?;
        match (result, socket.gone) {
            (Ok(()), gone) => {
                socket.phase = Phase::Held(Held::new(now));
                self.actions
                    .extend(gone.is_none().then_some((id, Action::Monitor)));
            }
            (Err(_), Some(_)) => self.forget(id),
            (Err(_), None) if matches!(socket.phase, Phase::Registering { interrupted: true }) => {
                socket.phase = Phase::Queued
            }
            (Err(failure), None) => {
                socket.phase = Phase::Resting;
                self.leave_name(id);
                self.fail(id, failure, now);
            }
        }
        Some(())
    }

    pub(super) fn activated(
        &mut self,
        id: Generation,
        result: Result<(), Failure>,
        now: Instant,
    ) -> Step {
        self.end_turn(id);
        let Err(failure) = result else {
            self.make_active(id);
            return self.accept(id);
        };
        self.set_aside(id, failure, now)
    }

    /// Keeps an instance from serving: until its retry, or after a refusal until it has been registered anew.
    pub(super) fn set_aside(&mut self, id: Generation, failure: Failure, now: Instant) -> Step {
        let refused = failure.cause == Cause::Refused;
        self.sockets
            .get_mut(&id)?
            .held_mut()
            .filter(|held| held.standing != Standing::Refused)?
            .standing = if refused {
            Standing::Refused
        } else {
            Standing::Deferred
        };
        self.fail(id, failure, now)
    }

    pub(super) fn deregistered(&mut self, id: Generation) -> Step {
        self.end_turn(id);
        self.leave_name(id);
        let socket = self.sockets.get_mut(&id)?;
        socket.phase = Phase::Resting;
        if socket.gone.is_some() {
            self.forget(id);
        } else if std::mem::take(&mut socket.retry_due) {
            self.retry(id);
        }
        Some(())
    }

    pub(super) fn accept(&mut self, id: Generation) -> Step {
        let socket = self.sockets.get_mut(&id)?;
        socket
            .held_mut()
            .filter(|held| held.standing != Standing::Refused)?
            .standing = Standing::Accepted;
        socket.failure = None;
        socket.failing_since = None;
        socket.backoff.reset();
        self.changed.push(id);
        self.tell(id, Ok(()));
        self.release_predecessors(id);
        Some(())
    }

    pub(super) fn retry(&mut self, id: Generation) -> Step {
        let socket = self.sockets.get_mut(&id)?;
        match &mut socket.phase {
            Phase::Resting => {
                socket.phase = Phase::Identifying;
                self.actions.push_back((id, Action::Identify));
            }
            Phase::Held(held) if held.standing == Standing::Deferred => {
                held.standing = Standing::Candidate;
                self.advance(self.key_of(id));
            }
            _ => socket.retry_due = true,
        }
        Some(())
    }

    fn fail(&mut self, id: Generation, failure: Failure, now: Instant) -> Step {
        let socket = self.sockets.get_mut(&id)?;
        let cause = failure.cause;
        let message = socket.failure.insert(failure).message.clone();
        if socket.gone.is_none() {
            let mut delay = socket.backoff.next_delay();
            if cause == Cause::Waiting {
                delay = delay.min(LONGEST_WAIT);
            }
            self.timers
                .set(id, Timer::Retry, now + jitter(delay, &mut self.rng));
        }
        if cause == Cause::Waiting {
            socket.failing_since = None;
            return Some(());
        }
        let lasted = now - *socket.failing_since.get_or_insert(now);
        // A socket that never said what it is may be no plugin at all.
        if socket.info.is_some() && (cause == Cause::Refused || lasted >= QUIET_TIME) {
            self.tell(id, Err(message));
            self.release_predecessors(id);
        }
        Some(())
    }
}
