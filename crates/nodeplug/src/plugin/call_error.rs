//! The error of a call to a plugin. It exposes no gRPC types.

use std::path::PathBuf;

use nodeplug_wire::client::{self, ErrorKind};

use crate::model::{FailureKind, HandlerError};

/// The error returned when a call to a plugin fails.
///
/// The message names the call, and [`kind`](Self::kind) classifies the failure.
///
/// ```
/// use nodeplug::{CallError, CallErrorKind};
///
/// fn advice(error: &CallError) -> &'static str {
///     match error.kind() {
///         CallErrorKind::Absent => "wait for the plugin to come back",
///         CallErrorKind::Refused => "show the plugin's reason to the user",
///         _ => "the call may have taken effect, so repeat it",
///     }
/// }
/// ```
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct CallError(Step);

/// The ways in which a call to a plugin fails. See [`CallError`] for an example.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum CallErrorKind {
    /// The plugin is not running, so it did not receive the call.
    Absent,
    /// The plugin did not reply in time. The call may have taken effect.
    TimedOut,
    /// The plugin replied with an error, or does not implement the call.
    Refused,
    /// The plugin closed the connection, or its reply was unusable. The call may have taken effect.
    Broken,
    /// The call failed on the host's side, for example for lack of permission or of file
    /// descriptors.
    Local,
}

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

    /// Returns the kind of failure, so that a caller can act on it.
    pub fn kind(&self) -> CallErrorKind {
        match self.client_kind() {
            ErrorKind::Missing | ErrorKind::NoListener | ErrorKind::WrongSocketType => {
                CallErrorKind::Absent
            }
            ErrorKind::TimedOut => CallErrorKind::TimedOut,
            ErrorKind::Refused | ErrorKind::Unimplemented => CallErrorKind::Refused,
            ErrorKind::Broken | ErrorKind::TooLarge => CallErrorKind::Broken,
            ErrorKind::OutOfDescriptors | ErrorKind::Inaccessible => CallErrorKind::Local,
        }
    }

    /// Returns the client's more detailed kind, which the host needs for its own decisions.
    pub(crate) fn client_kind(&self) -> ErrorKind {
        match &self.0 {
            Step::Client(error) => error.kind(),
            Step::Replaced(_) => ErrorKind::Missing,
            // Like a socket of the wrong type, a relative endpoint can never become callable.
            Step::RelativeEndpoint(_) => ErrorKind::WrongSocketType,
        }
    }
}

// These constructors are defined here so that `model` does not depend on the client.
impl HandlerError {
    /// Converts a failed connection or call into a handler error of the matching kind.
    pub(crate) fn call(error: CallError) -> Self {
        let kind = match error.client_kind() {
            ErrorKind::NoListener => FailureKind::NoListener,
            ErrorKind::Missing => FailureKind::Missing,
            ErrorKind::WrongSocketType | ErrorKind::Unimplemented => FailureKind::Refused,
            // It is not the plugin's fault that the host is out of file descriptors.
            ErrorKind::OutOfDescriptors => FailureKind::Waiting,
            ErrorKind::Inaccessible
            | ErrorKind::TimedOut
            | ErrorKind::Broken
            | ErrorKind::TooLarge
            | ErrorKind::Refused => FailureKind::Transient,
        };
        Self::new(kind, error)
    }

    /// Like [`call`](Self::call), for an error straight from the client. A `From` implementation
    /// would expose the client's error type in our public API.
    pub(crate) fn client(error: client::Error) -> Self {
        Self::call(CallError::client(error))
    }
}
