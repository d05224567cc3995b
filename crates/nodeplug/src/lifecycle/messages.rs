//! The messages between the state machine and the event loop.

use std::path::Path;
use std::sync::Arc;

use crate::model::{FailureKind, Info, Reason, RegistrationStatus, State};

/// Work that the event loop must do for one generation.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Action {
    /// Call the plugin's `GetInfo`. Ends in [`Event::GotInfo`].
    GetInfo,
    /// Call the handler's `register`. Ends in [`Event::Registered`].
    Register {
        info: Arc<Info>,
        /// The number of earlier calls to `register` for this generation.
        attempt: u32,
    },
    /// Call the handler's `activate`. Ends in [`Event::Activated`].
    Activate,
    /// Ask a running `Activate` to finish early, because another call is waiting. The handler may
    /// ignore the request.
    RequestYield,
    /// Record that the instance has become a standby. Produces no event.
    StandBy,
    /// Call the handler's `suspend`. Ends in [`Event::Suspended`].
    Suspend,
    /// Call the handler's `deregister`. Ends in [`Event::Deregistered`].
    Deregister(Reason),
    /// Call the plugin's `NotifyRegistrationStatus`. Ends in [`Event::Notified`].
    Notify(RegistrationStatus),
    /// Monitor an instance while it is healthy. Ends in [`Event::Disconnected`] or
    /// [`Event::Revoked`].
    Monitor,
    /// Check whether the socket and the endpoint are reachable. Ends in [`Event::Probed`].
    Probe,
    /// Cancel the running actions. A cancelled `GetInfo`, `Monitor` or `Probe` produces no event,
    /// and a cancelled `Register` ends in a failure. If an action has already finished, its event
    /// still arrives.
    Cancel,
    /// Free all state of this generation. No further action follows.
    Forget,
}

/// The result of an [`Action`].
#[derive(Debug, Clone)]
pub(crate) enum Event {
    GotInfo(Result<Info, Failure>),
    Registered(Result<(), Failure>),
    Activated(Result<(), Failure>),
    Suspended,
    Deregistered,
    Notified(Result<(), Failure>),
    /// A connection has closed, or the endpoint socket has been replaced.
    Disconnected,
    /// The handler has refused an instance that it had already registered.
    Revoked(Failure),
    Probed(Result<ProbeOutcome, Failure>),
}

/// Which endpoint a successful probe reached.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum ProbeOutcome {
    SameEndpoint,
    /// The endpoint socket has been replaced, so a different process may be serving it.
    NewEndpoint,
}

/// Why an action failed.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Failure {
    pub(crate) kind: FailureKind,
    /// The failed step and its cause. The registry shows this, and it may be sent to the plugin.
    pub(crate) message: String,
}

/// The state of a generation as the registry shows it.
#[derive(Debug)]
pub(crate) struct View<'a> {
    pub(crate) path: &'a Path,
    pub(crate) info: Option<&'a Info>,
    pub(crate) state: State,
    pub(crate) active: bool,
    pub(crate) error: Option<&'a str>,
}
