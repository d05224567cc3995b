//! One generation of a socket: its phase, its failures and its retries.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use nodeplug_util::backoff::Backoff;

use super::invariant::report_broken_invariant;
use super::liveness::Liveness;
use super::messages::{Failure, ProbeOutcome, View};
use super::notifier::Notifier;
use super::outputs::Outputs;
use super::timers::Timer;
use crate::model::{FailureKind, Generation, Info, Reason, State};

/// The back-off after a failed connection. It starts very short, because the usual cause is a
/// plugin that has called `bind` and is about to call `listen`.
const CONNECT_BACKOFF: Backoff = Backoff::new(Duration::from_millis(1), Duration::from_secs(30));
/// The back-off after any other failure.
const BACKOFF: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(30));
/// The longest retry delay for a plugin that is waiting for an external dependency.
const MAX_WAITING_DELAY: Duration = Duration::from_secs(1);
/// A socket file appears at `bind`, before `listen`. So a socket that refuses connections is not
/// shown as unreachable until this long after the host found it.
const LISTEN_GRACE: Duration = Duration::from_millis(250);
/// How long transient failures continue before the plugin is notified. The delay is long because
/// node-driver-registrar exits when it is notified of a failure.
const FAILURE_GRACE: Duration = Duration::from_secs(120);

/// The state of one generation.
#[derive(Debug)]
pub(super) struct Socket {
    pub(super) id: Generation,
    path: PathBuf,
    /// The socket file's ctime, which determines the newest instance of a name. Unlike the
    /// generation number, it also orders the sockets that the first scan found together.
    pub(super) ctime: SystemTime,
    found_at: Instant,
    pub(super) phase: Phase,
    pub(super) presence: Presence,
    /// The last reply to `GetInfo`. It is kept across retries, so that the registry shows the name.
    pub(super) info: Option<Arc<Info>>,
    /// Earlier generations at this path. They linger (keep serving) until this generation is
    /// accepted, ignored or removed, or until its failure is reported to the plugin.
    pub(super) predecessors: Vec<Generation>,
    pub(super) notifier: Notifier,
    /// How many times the handler's `register` has been called.
    pub(super) register_attempts: u32,
    /// Whether the retry timer fired before a refused instance had been deregistered. If so, the
    /// retry starts as soon as `deregister` finishes.
    pub(super) is_retry_overdue: bool,
    /// The last failure that kept the socket from being accepted.
    pub(super) failure: Option<Failure>,
    /// The start of the current series of failures, from which [`FAILURE_GRACE`] is measured.
    failing_since: Option<Instant>,
    connect_backoff: Backoff,
    backoff: Backoff,
}

/// The registration phase of a socket. The [parent module](super) describes the transitions.
#[derive(Debug)]
pub(super) enum Phase {
    /// `GetInfo` is in flight.
    GettingInfo,
    /// An attempt has failed. The retry timer starts the next attempt, beginning with `GetInfo`.
    BackingOff,
    /// The socket does not serve the registration API, and is not retried.
    Ignored,
    /// `GetInfo` has succeeded, and the socket is waiting for other handler calls of its name.
    Queued {
        /// Whether its last `register` was cancelled to let another call go first.
        yielded: bool,
    },
    /// The handler's `register` is in flight.
    Registering {
        /// Whether the call was cancelled to let another call go first. If so, its failure is not
        /// recorded, and the socket is queued again.
        interrupted: bool,
    },
    /// The handler holds an instance for this socket.
    Held(Instance),
    /// The handler's `deregister` is in flight. Until it finishes, the registry keeps showing the
    /// previous state.
    Deregistering {
        last_state: State,
        last_failure: Option<Failure>,
    },
}

/// A socket that the handler has registered.
#[derive(Debug)]
pub(super) struct Instance {
    pub(super) acceptance: Acceptance,
    pub(super) liveness: Liveness,
    /// Whether the endpoint has been replaced since the last `activate` began.
    pub(super) has_new_endpoint: bool,
}

/// Whether an instance's registration has succeeded.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Acceptance {
    /// The instance is waiting to be activated, or to be accepted as a standby.
    Candidate,
    /// The instance is active or a standby.
    Accepted,
    /// Activation failed. The retry timer makes the instance a candidate again.
    Deferred,
    /// The handler has refused the instance, which must now be deregistered.
    Refused,
}

/// Whether a socket's file is still at its path.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Presence {
    Present,
    /// A new socket has replaced the file, and this instance keeps serving while the new socket
    /// registers.
    Lingering,
    Gone(Reason),
}

impl Socket {
    pub(super) fn new(id: Generation, path: PathBuf, ctime: SystemTime, now: Instant) -> Self {
        Self {
            id,
            path,
            ctime,
            found_at: now,
            phase: Phase::GettingInfo,
            presence: Presence::Present,
            info: None,
            predecessors: Vec::new(),
            notifier: Notifier::new(id),
            register_attempts: 0,
            is_retry_overdue: false,
            failure: None,
            failing_since: None,
            connect_backoff: CONNECT_BACKOFF,
            backoff: BACKOFF,
        }
    }

    pub(super) fn is_present(&self) -> bool {
        self.presence == Presence::Present
    }

    /// Returns the instance's acceptance, or `None` if the handler holds no instance.
    pub(super) fn acceptance(&self) -> Option<Acceptance> {
        match &self.phase {
            Phase::Held(instance) => Some(instance.acceptance),
            _ => None,
        }
    }

    /// Returns whether the socket is eligible to be the active instance of its name.
    pub(super) fn can_serve(&self) -> bool {
        let Phase::Held(instance) = &self.phase else {
            return false;
        };
        let is_gone = matches!(self.presence, Presence::Gone(_));
        let is_reachable = instance.liveness.failure().is_none();
        match instance.acceptance {
            Acceptance::Candidate | Acceptance::Accepted => is_reachable && !is_gone,
            Acceptance::Deferred | Acceptance::Refused => false,
        }
    }

    pub(super) fn has_new_endpoint(&self) -> bool {
        matches!(&self.phase, Phase::Held(instance) if instance.has_new_endpoint)
    }

    /// Returns why the socket's instance must be deregistered, or `None` if it need not be.
    pub(super) fn reason_to_deregister(&self) -> Option<Reason> {
        match (self.presence, self.acceptance()?) {
            (Presence::Gone(reason), _) => Some(reason),
            (_, Acceptance::Refused) => Some(Reason::Refused),
            _ => None,
        }
    }

    /// Returns the state that the registry shows, and the associated failure.
    pub(super) fn state_and_failure(&self) -> (State, Option<&Failure>) {
        if let Phase::Deregistering {
            last_state,
            last_failure,
        } = &self.phase
        {
            return (*last_state, last_failure.as_ref());
        }
        if let Phase::Held(instance) = &self.phase {
            if let Some(failure) = instance.liveness.failure() {
                return (State::Unreachable, Some(failure));
            }
            if instance.acceptance == Acceptance::Accepted {
                return (State::Registered, self.notifier.failure());
            }
        }
        let Some(failure) = &self.failure else {
            return (State::Pending, None);
        };
        let state = match failure.kind {
            FailureKind::Waiting => State::Pending,
            FailureKind::NoListener | FailureKind::Missing => State::Unreachable,
            FailureKind::Refused | FailureKind::Transient => State::Failed,
            FailureKind::NotAPlugin => State::Ignored,
        };
        (state, Some(failure))
    }

    pub(super) fn view(&self, active: bool) -> View<'_> {
        let (state, failure) = self.state_and_failure();
        View {
            path: &self.path,
            info: self.info.as_deref(),
            state,
            active,
            error: failure.map(|failure| failure.message.as_str()),
        }
    }

    pub(super) fn on_disconnected(&mut self, now: Instant, outputs: &mut Outputs) {
        if let Some(liveness) = self.monitored_liveness() {
            liveness.on_disconnected(now, outputs);
        }
    }

    pub(super) fn on_probed(
        &mut self,
        result: Result<ProbeOutcome, Failure>,
        now: Instant,
        outputs: &mut Outputs,
    ) {
        if result == Ok(ProbeOutcome::NewEndpoint)
            && let Phase::Held(instance) = &mut self.phase
        {
            instance.has_new_endpoint = true;
        }
        if let Some(liveness) = self.monitored_liveness() {
            liveness.on_probed(result.map(|_| ()), now, outputs);
        }
    }

    /// Returns the instance's liveness while it is monitored. Returns `None` once monitoring has
    /// been cancelled, so that late monitoring events are ignored.
    fn monitored_liveness(&mut self) -> Option<&mut Liveness> {
        match (&mut self.phase, self.presence) {
            (Phase::Held(instance), Presence::Present) => Some(&mut instance.liveness),
            _ => None,
        }
    }

    /// Records that `GetInfo` could not connect, and sets the retry timer.
    pub(super) fn record_failed_connect(
        &mut self,
        failure: Failure,
        now: Instant,
        outputs: &mut Outputs,
    ) {
        // node-driver-registrar exits when it is notified of a refusal, so later connections fail.
        // Keep showing the refusal, which is the cause, instead of the connection error.
        let was_refused = matches!(&self.failure, Some(last) if last.kind == FailureKind::Refused);
        if !was_refused && now >= self.found_at + LISTEN_GRACE {
            self.failure = Some(failure);
        }
        let delay = outputs.jitter(self.connect_backoff.next_delay());
        outputs.timers.set(self.id, Timer::Retry, now + delay);
    }

    /// Records a failure other than a failed connection for `GetInfo`, and sets the retry timer.
    pub(super) fn record_failure(&mut self, failure: Failure, now: Instant, outputs: &mut Outputs) {
        let is_waiting = failure.kind == FailureKind::Waiting;
        self.failure = Some(failure);
        if is_waiting {
            self.failing_since = None;
        } else if self.failing_since.is_none() {
            self.failing_since = Some(now);
        }
        if self.is_present() {
            let mut delay = self.backoff.next_delay();
            if is_waiting {
                delay = delay.min(MAX_WAITING_DELAY);
            }
            let delay = outputs.jitter(delay);
            outputs.timers.set(self.id, Timer::Retry, now + delay);
        }
    }

    /// Returns the message of the recorded failure, if it is time to send it to the plugin.
    pub(super) fn failure_to_report(&self, now: Instant) -> Option<String> {
        let failure = self.failure.as_ref()?;
        let failing_for = now - self.failing_since?;
        // A socket that has never replied to `GetInfo` may not be a plugin at all.
        let is_plugin = self.info.is_some();
        if is_plugin && (failure.kind == FailureKind::Refused || failing_for >= FAILURE_GRACE) {
            return Some(failure.message.clone());
        }
        None
    }

    /// Clears the recorded failure and resets the back-off.
    pub(super) fn clear_failure(&mut self) {
        self.failure = None;
        self.failing_since = None;
        self.backoff.reset();
    }
}

/// Sockets by their generation.
#[derive(Debug, Default)]
// The values are boxed, because a `HashMap` keeps its capacity when entries are removed.
pub(super) struct Sockets(HashMap<Generation, Box<Socket>>);

impl Sockets {
    pub(super) fn insert(&mut self, socket: Socket) {
        self.0.insert(socket.id, Box::new(socket));
    }

    pub(super) fn remove(&mut self, id: Generation) -> Option<Socket> {
        self.0.remove(&id).map(|socket| *socket)
    }

    /// Looks up a generation that may have been forgotten.
    pub(super) fn get(&self, id: Generation) -> Option<&Socket> {
        self.0.get(&id).map(Box::as_ref)
    }

    /// Looks up a generation that may have been forgotten.
    pub(super) fn get_mut(&mut self, id: Generation) -> Option<&mut Socket> {
        self.0.get_mut(&id).map(Box::as_mut)
    }

    /// Looks up a generation that must exist. `None` indicates a bug, which this function reports.
    #[track_caller]
    pub(super) fn get_mut_or_report_bug(&mut self, id: Generation) -> Option<&mut Socket> {
        let socket = self.get_mut(id);
        if socket.is_none() {
            report_broken_invariant(id, "the generation was forgotten while still in use");
        }
        socket
    }

    #[cfg(test)]
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}
