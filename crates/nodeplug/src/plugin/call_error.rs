//! Why a call to a plugin failed, in terms that show no gRPC type.

use std::path::PathBuf;

use nodeplug_wire::client::{self, ErrorKind};

use crate::model::{FailureKind, HandlerError};

/// A call to a plugin failed.
///
/// The message names the call, and [`kind`](Self::kind) says what to make of it.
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
    /// The plugin is not there, so it has not seen the call.
    Absent,
    /// The plugin did not answer in time. The call may have taken effect.
    TimedOut,
    /// The plugin answered with an error, or does not have the call.
    Refused,
    /// The plugin hung up, or its answer was of no use. The call may have taken effect.
    Broken,
    /// Something on the host's side was in the way, such as a lack of permission or of file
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

    /// Another socket has taken the path of the one that was to be called.
    pub(crate) fn replaced(path: PathBuf) -> Self {
        Self(Step::Replaced(path))
    }

    pub(crate) fn relative_endpoint(path: PathBuf) -> Self {
        Self(Step::RelativeEndpoint(path))
    }

    /// What went wrong, for a caller that acts on it.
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

    /// The finer kind, which the host's own decisions need.
    pub(crate) fn client_kind(&self) -> ErrorKind {
        match &self.0 {
            Step::Client(error) => error.kind(),
            Step::Replaced(_) => ErrorKind::Missing,
            // Like a socket of another type, it can never be called, however long the host waits.
            Step::RelativeEndpoint(_) => ErrorKind::WrongSocketType,
        }
    }
}

// These are here so that `model` need not know the client.
impl HandlerError {
    /// Sorts a failed connection or call by whether it can pass.
    pub(crate) fn call(error: CallError) -> Self {
        let kind = match error.client_kind() {
            ErrorKind::NoListener => FailureKind::NoListener,
            ErrorKind::Missing => FailureKind::Missing,
            ErrorKind::WrongSocketType | ErrorKind::Unimplemented => FailureKind::Refused,
            // Our own lack of descriptors is not the plugin's fault.
            ErrorKind::OutOfDescriptors => FailureKind::Waiting,
            ErrorKind::Inaccessible
            | ErrorKind::TimedOut
            | ErrorKind::Broken
            | ErrorKind::TooLarge
            | ErrorKind::Refused => FailureKind::Passing,
        };
        Self::new(kind, error)
    }

    /// [`call`](Self::call) for an error straight from the client. A `From` would put its type
    /// into our API.
    pub(crate) fn client(error: client::Error) -> Self {
        Self::call(CallError::client(error))
    }
}
