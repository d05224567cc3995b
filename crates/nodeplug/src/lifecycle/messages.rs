//! What goes into the state machine and what comes out.

use std::sync::Arc;

use crate::model::{Cause, Info, Reason, State, Verdict};

/// Work for the driver. Each ends in the [`Outcome`] of the same name, unless it says otherwise.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Action {
    Identify,
    Register {
        info: Arc<Info>,
        attempt: u32,
    },
    Activate,
    Suspend,
    Deregister(Reason),
    Notify(Verdict),
    /// Ends in `Disconnected` or `Revoked`.
    Monitor,
    Probe,
    /// Stops `Identify`, `Monitor` and `Probe` with no outcome, and `Register` with one. Has none itself.
    Cancel,
    /// The last word about a generation. Has no outcome.
    Forget,
}

#[derive(Debug, Clone)]
pub(crate) enum Outcome {
    Identified(Result<Info, Failure>),
    Registered(Result<(), Failure>),
    Activated(Result<(), Failure>),
    Suspended,
    Deregistered,
    Notified(Result<(), Failure>),
    Disconnected,
    /// The handler has refused an instance that it had taken.
    Revoked(Failure),
    Probed(Result<(), Failure>),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Failure {
    pub(crate) cause: Cause,
    /// Names the step that failed, and why.
    pub(crate) message: String,
}

/// How a generation looks from outside.
#[derive(Debug)]
pub(crate) struct View<'a> {
    pub(crate) path: &'a std::path::Path,
    pub(crate) info: Option<&'a Info>,
    pub(crate) state: State,
    pub(crate) active: bool,
    pub(crate) error: Option<&'a str>,
}
