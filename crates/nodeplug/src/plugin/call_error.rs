//! The error of a call to a plugin. It exposes no gRPC types.

use std::path::PathBuf;

use nodeplug_util::text::printable;
use nodeplug_wire::ErrorKind;
use nodeplug_wire::client::{self, Detail};

use crate::model::{FailureKind, HandlerError};

/// The error returned when a call to a plugin fails.
///
/// The message names the call, and [`kind`](Self::kind) classifies the failure.
///
/// ```
/// use nodeplug::{CallError, ErrorKind};
///
/// fn advice(error: &CallError) -> &'static str {
///     match error.kind() {
///         ErrorKind::Absent => "wait for the plugin to come back",
///         ErrorKind::Refused => "show the plugin's reason to the user",
///         _ => "the call may have taken effect, so repeat it",
///     }
/// }
/// ```
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct CallError(Step);

#[derive(Debug, thiserror::Error)]
enum Step {
    #[error(transparent)]
    Client(client::Error),
    #[error("{} has been replaced", .0.display())]
    Replaced(PathBuf),
    #[error(
        "the endpoint {0:?} must be a socket's absolute path on the host, with no unix:// in front"
    )]
    RelativeEndpoint(PathBuf),
    #[error(
        "no DRA driver {0:?} is registered and reachable; check its name, and that it is running"
    )]
    NoDraDriver(String),
    #[error("a call to the DRA driver {driver} failed")]
    DraDriver {
        driver: String,
        source: Box<CallError>,
    },
    /// A DRA driver's error message for one claim, already escaped.
    #[error("{0}")]
    ClaimRefused(String),
    #[error("the driver's reply has no entry for this claim")]
    ClaimOmitted,
}

impl CallError {
    pub(crate) fn client(error: client::Error) -> Self {
        Self(Step::Client(error))
    }

    /// Creates the error for a socket that was replaced before it could be called.
    pub(crate) fn replaced(path: PathBuf) -> Self {
        Self(Step::Replaced(path))
    }

    pub(crate) fn relative_endpoint(path: PathBuf) -> Self {
        Self(Step::RelativeEndpoint(path))
    }

    pub(crate) fn no_dra_driver(name: &str) -> Self {
        Self(Step::NoDraDriver(name.to_owned()))
    }

    /// Adds the name of the DRA driver that was called.
    pub(crate) fn of_dra_driver(self, name: &str) -> Self {
        Self(Step::DraDriver {
            driver: name.to_owned(),
            source: Box::new(self),
        })
    }

    pub(crate) fn claim_refused(message: &str) -> Self {
        Self(Step::ClaimRefused(printable(message)))
    }

    pub(crate) fn claim_omitted() -> Self {
        Self(Step::ClaimOmitted)
    }

    /// Returns the kind of failure: `Absent`, `TimedOut`, `Refused`, `Broken` or `Local`.
    pub fn kind(&self) -> ErrorKind {
        match &self.0 {
            Step::Client(error) => error.kind(),
            Step::DraDriver { source, .. } => source.kind(),
            Step::Replaced(_) | Step::RelativeEndpoint(_) | Step::NoDraDriver(_) => {
                ErrorKind::Absent
            }
            Step::ClaimRefused(_) => ErrorKind::Refused,
            Step::ClaimOmitted => ErrorKind::Broken,
        }
    }

    /// Returns whether the same call may succeed later without anyone fixing the cause.
    pub fn should_retry(&self) -> bool {
        match &self.0 {
            Step::Client(error) => error.should_retry(),
            Step::DraDriver { source, .. } => source.should_retry(),
            Step::RelativeEndpoint(_) => false,
            _ => self.kind().is_transient(),
        }
    }

    /// Returns a finer classification than [`kind`](Self::kind), for use within this crate.
    pub(crate) fn detail(&self) -> Detail {
        match &self.0 {
            Step::Client(error) => error.detail(),
            Step::DraDriver { source, .. } => source.detail(),
            Step::Replaced(_) | Step::NoDraDriver(_) => Detail::Missing,
            // Like a socket of the wrong type, a relative endpoint can never become callable.
            Step::RelativeEndpoint(_) => Detail::WrongSocketType,
            Step::ClaimRefused(_) => Detail::Refused,
            Step::ClaimOmitted => Detail::Broken,
        }
    }
}

// These constructors are defined here so that `model` does not depend on the client.
impl HandlerError {
    /// Converts a failed connection or call into a handler error of the matching kind.
    pub(crate) fn call(error: CallError) -> Self {
        let kind = match error.detail() {
            Detail::NoListener => FailureKind::NoListener,
            Detail::Missing => FailureKind::Missing,
            Detail::WrongSocketType | Detail::Unimplemented => FailureKind::Refused,
            // It is not the plugin's fault that the host is out of file descriptors.
            Detail::OutOfDescriptors => FailureKind::Waiting,
            Detail::Inaccessible
            | Detail::TimedOut
            | Detail::Broken
            | Detail::TooLarge
            | Detail::Refused => FailureKind::Transient,
        };
        Self::new(kind, error)
    }

    /// Like [`call`](Self::call), for an error straight from the client. A `From` implementation
    /// would expose the client's error type in our public API.
    pub(crate) fn client(error: client::Error) -> Self {
        Self::call(CallError::client(error))
    }
}
