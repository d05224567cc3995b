//! What is known about one generation.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use nodeplug_wire::backoff::Backoff;

use super::{Cause, Failure, Generation, Info, Verdict, View};
use crate::{Reason, State};

const FIRST_CONNECT_RETRY: Duration = Duration::from_millis(1);
const FIRST_RETRY: Duration = Duration::from_millis(100);
const LONGEST_RETRY: Duration = Duration::from_secs(30);
/// Shorter than other retries, since a restarted endpoint raises no event and its users are waiting.
const LONGEST_PROBE_DELAY: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub(super) struct Socket {
    pub(super) path: PathBuf,
    pub(super) ctime: SystemTime,
    pub(super) found_at: Instant,
    pub(super) info: Option<Arc<Info>>,
    pub(super) phase: Phase,
    /// Set once the file has left its path.
    pub(super) gone: Option<Reason>,
    /// Gone, but still serving while the socket that replaced it registers.
    pub(super) lingering: bool,
    /// The generations that linger for this one.
    pub(super) predecessors: Vec<Generation>,
    pub(super) failure: Option<Failure>,
    pub(super) failing_since: Option<Instant>,
    pub(super) attempts: u32,
    /// The time to retry came while the refused instance was still being deregistered.
    pub(super) retry_due: bool,
    pub(super) connect_backoff: Backoff,
    pub(super) backoff: Backoff,
    pub(super) notice: Notice,
}

#[derive(Debug)]
pub(super) enum Phase {
    Identifying,
    /// Waits to start again from `Identifying`.
    Resting,
    Ignored,
    /// Waits for its name's turn.
    Queued,
    Registering {
        interrupted: bool,
    },
    /// The handler has an instance of it.
    Held(Held),
    /// It keeps its last look until the handler is done.
    Deregistering {
        last_seen: State,
        failure: Option<Failure>,
    },
}

#[derive(Debug)]
pub(super) struct Held {
    pub(super) standing: Standing,
    pub(super) unreachable: Option<Failure>,
    pub(super) connected_at: Option<Instant>,
    pub(super) disconnected_at: Option<Instant>,
    pub(super) probe_backoff: Backoff,
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub(super) enum Standing {
    /// To be activated, or accepted as a standby.
    #[default]
    Candidate,
    Accepted,
    /// Its activation failed, and it waits to be a candidate again.
    Deferred,
    /// Its activation was refused, and it is to be deregistered.
    Refused,
}

/// What the plugin has been told. It hears of failure once at most, and of success once, last.
#[derive(Debug)]
pub(super) struct Notice {
    pub(super) due: Option<Verdict>,
    pub(super) sending: Option<Verdict>,
    pub(super) heard: Option<Verdict>,
    pub(super) failure: Option<Failure>,
    pub(super) backoff: Backoff,
}

impl Held {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            standing: Standing::default(),
            unreachable: None,
            connected_at: Some(now),
            disconnected_at: None,
            probe_backoff: Backoff::new(FIRST_CONNECT_RETRY, LONGEST_PROBE_DELAY),
        }
    }
}

impl Socket {
    pub(super) fn new(path: PathBuf, ctime: SystemTime, now: Instant) -> Self {
        Self {
            path,
            ctime,
            found_at: now,
            info: None,
            phase: Phase::Identifying,
            gone: None,
            lingering: false,
            predecessors: Vec::new(),
            failure: None,
            failing_since: None,
            attempts: 0,
            retry_due: false,
            connect_backoff: Backoff::new(FIRST_CONNECT_RETRY, LONGEST_RETRY),
            backoff: Backoff::new(FIRST_RETRY, LONGEST_RETRY),
            notice: Notice {
                due: None,
                sending: None,
                heard: None,
                failure: None,
                backoff: Backoff::new(FIRST_RETRY, LONGEST_RETRY),
            },
        }
    }

    pub(super) fn held(&self) -> Option<&Held> {
        if let Phase::Held(held) = &self.phase {
            Some(held)
        } else {
            None
        }
    }

    pub(super) fn held_mut(&mut self) -> Option<&mut Held> {
        if let Phase::Held(held) = &mut self.phase {
            Some(held)
        } else {
            None
        }
    }

    pub(super) fn stands(&self, standing: Standing) -> bool {
        self.held().is_some_and(|held| held.standing == standing)
    }

    pub(super) fn can_serve(&self) -> bool {
        let fit = |held: &Held| {
            held.unreachable.is_none()
                && matches!(held.standing, Standing::Candidate | Standing::Accepted)
        };
        self.held().is_some_and(fit) && self.must_leave().is_none()
    }

    pub(super) fn must_leave(&self) -> Option<Reason> {
        let refused = (self.held()?.standing == Standing::Refused).then_some(Reason::Refused);
        self.gone.filter(|_| !self.lingering).or(refused)
    }

    pub(super) fn state(&self) -> (State, Option<&Failure>) {
        match &self.phase {
            Phase::Held(Held {
                unreachable: Some(failure),
                ..
            }) => (State::Unreachable, Some(failure)),
            Phase::Held(Held {
                standing: Standing::Accepted,
                ..
            }) => (State::Registered, self.notice.failure.as_ref()),
            Phase::Deregistering { last_seen, failure } => (*last_seen, failure.as_ref()),
            _ => {
                let state = match self.failure.as_ref().map(|failure| failure.cause) {
                    None | Some(Cause::Waiting) => State::Pending,
                    Some(Cause::NoListener | Cause::Missing) => State::Unreachable,
                    Some(Cause::Refused | Cause::Passing) => State::Failed,
                    Some(Cause::NotAPlugin) => State::Ignored,
                };
                (state, self.failure.as_ref())
            }
        }
    }

    pub(super) fn view(&self, active: bool) -> View<'_> {
        let (state, failure) = self.state();
        let error = failure.map(|failure| failure.message.as_str());
        View {
            path: &self.path,
            info: self.info.as_deref(),
            state,
            active,
            error,
        }
    }
}
