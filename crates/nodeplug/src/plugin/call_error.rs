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
pub struct CallError(Repr);

#[derive(Debug, thiserror::Error)]
enum Repr {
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
    pub(crate) fn from_client_error(error: client::Error) -> Self {
        Self(Repr::Client(error))
    }

    /// Creates the error for a socket that was replaced before it could be called.
    pub(crate) fn replaced(path: PathBuf) -> Self {
        Self(Repr::Replaced(path))
    }

    pub(crate) fn relative_endpoint(path: PathBuf) -> Self {
        Self(Repr::RelativeEndpoint(path))
    }

    pub(crate) fn no_dra_driver(name: &str) -> Self {
        Self(Repr::NoDraDriver(name.to_owned()))
    }

    /// Adds the name of the DRA driver that was called.
    pub(crate) fn with_dra_driver_name(self, name: &str) -> Self {
        Self(Repr::DraDriver {
            driver: name.to_owned(),
            source: Box::new(self),
        })
    }

    pub(crate) fn claim_refused(message: &str) -> Self {
        Self(Repr::ClaimRefused(printable(message)))
    }

    pub(crate) fn claim_omitted() -> Self {
        Self(Repr::ClaimOmitted)
    }

    /// Returns the kind of failure: `Absent`, `TimedOut`, `Refused`, `Broken` or `Local`.
    pub fn kind(&self) -> ErrorKind {
        match &self.0 {
            Repr::Client(error) => error.kind(),
            Repr::DraDriver { source, .. } => source.kind(),
            Repr::Replaced(_) | Repr::RelativeEndpoint(_) | Repr::NoDraDriver(_) => {
                ErrorKind::Absent
            }
            Repr::ClaimRefused(_) => ErrorKind::Refused,
            Repr::ClaimOmitted => ErrorKind::Broken,
        }
    }

    /// Returns whether the same call may succeed later without anyone fixing the cause.
    pub fn should_retry(&self) -> bool {
        match &self.0 {
            Repr::Client(error) => error.should_retry(),
            Repr::DraDriver { source, .. } => source.should_retry(),
            Repr::RelativeEndpoint(_) => false,
            _ => self.kind().is_transient(),
        }
    }

    /// Returns a finer classification than [`kind`](Self::kind), for use within this crate.
    pub(crate) fn detail(&self) -> Detail {
        match &self.0 {
            Repr::Client(error) => error.detail(),
            Repr::DraDriver { source, .. } => source.detail(),
            Repr::Replaced(_) | Repr::NoDraDriver(_) => Detail::Missing,
            // Like a socket of the wrong type, a relative endpoint can never become callable.
            Repr::RelativeEndpoint(_) => Detail::WrongSocketType,
            Repr::ClaimRefused(_) => Detail::Refused,
            Repr::ClaimOmitted => Detail::Broken,
        }
    }
}

// These constructors are defined here so that `model` does not depend on the client.
impl HandlerError {
    /// Converts a failed connection or call into a handler error of the matching kind.
    pub(crate) fn from_call_error(error: CallError) -> Self {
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

    /// Like [`from_call_error`](Self::from_call_error), for an error straight from the gRPC client.
    /// This is not a `From` implementation, which would expose the client's error type in our
    /// public API.
    pub(crate) fn from_client_error(error: client::Error) -> Self {
        Self::from_call_error(CallError::from_client_error(error))
    }
}
