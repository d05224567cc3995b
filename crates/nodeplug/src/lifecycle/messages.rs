//! What passes between the state machine and the event loop.

use std::path::Path;
use std::sync::Arc;

use crate::model::{FailureKind, Info, Reason, RegistrationStatus, State};

/// Work for the event loop, on one generation.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Action {
    /// Ask the plugin what it is. Ends in [`Event::GotInfo`].
    GetInfo,
    /// Call the handler's `register`. Ends in [`Event::Registered`].
    Register {
        info: Arc<Info>,
        /// How many times `register` has been called for this generation before.
        attempt: u32,
    },
    /// Call the handler's `activate`. Ends in [`Event::Activated`].
    Activate,
    /// Ask a running `Activate` to end soon, since another call waits. It may not heed that.
    GiveWay,
    /// Note that the instance has become a standby. Ends in no event.
    StandBy,
    /// Call the handler's `suspend`. Ends in [`Event::Suspended`].
    Suspend,
    /// Call the handler's `deregister`. Ends in [`Event::Deregistered`].
    Deregister(Reason),
    /// Call the plugin's `NotifyRegistrationStatus`. Ends in [`Event::Notified`].
    Notify(RegistrationStatus),
    /// Watch an instance while all is well. Ends in [`Event::Disconnected`] or [`Event::Revoked`].
    Monitor,
    /// See whether the socket and the endpoint can be reached. Ends in [`Event::Probed`].
    Probe,
    /// Stop a running `GetInfo`, `Monitor` or `Probe`, which then ends in no event, and a running
    /// `Register`, which ends in a failure. Any of them may have finished already, and its event
    /// then still arrives.
    Cancel,
    /// Free all that is kept for this generation. No further action follows.
    Forget,
}

/// How an [`Action`] has ended.
#[derive(Debug, Clone)]
pub(crate) enum Event {
    GotInfo(Result<Info, Failure>),
    Registered(Result<(), Failure>),
    Activated(Result<(), Failure>),
    Suspended,
    Deregistered,
    Notified(Result<(), Failure>),
    /// A connection has closed, or another socket has taken the path of the endpoint.
    Disconnected,
    /// The handler has refused an instance that it had taken.
    Revoked(Failure),
    Probed(Result<Reached, Failure>),
}

/// What a probe has reached.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Reached {
    SameEndpoint,
    /// Another socket has taken the endpoint's path, so another process may serve there.
    NewEndpoint,
}

/// Why an action failed.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Failure {
    pub(crate) kind: FailureKind,
    /// Names the step that failed, and why. The registry shows it, and the plugin may be told it.
    pub(crate) message: String,
}

/// What the registry shows of a generation.
#[derive(Debug)]
pub(crate) struct View<'a> {
    pub(crate) path: &'a Path,
    pub(crate) info: Option<&'a Info>,
    pub(crate) state: State,
    pub(crate) active: bool,
    pub(crate) error: Option<&'a str>,
}
