//! A failed call, sorted by what it says of the plugin.

use nodeplug_wire::client::{self, ErrorKind};
use nodeplug_wire::text::with_causes;

/// A call that got no good answer. It is bound for a report, so its message includes its causes.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub(crate) struct CallFailure {
    pub(crate) kind: CallFailureKind,
    pub(crate) message: String,
}

/// What a [`CallFailure`] says of the plugin.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum CallFailureKind {
    /// The socket is missing, or no process listens on it.
    Absent,
    /// Nothing, since the obstacle is on our side, such as a lack of permission.
    Inaccessible,
    /// It did not answer in time.
    TimedOut,
    /// It serves gRPC, but not this method.
    Unimplemented,
    /// It reset the call, hung up, or speaks another protocol.
    NotGrpc,
    /// It answered with an error, or with a reply that is too large.
    BadAnswer,
}

impl From<client::Error> for CallFailure {
    fn from(error: client::Error) -> Self {
        let kind = match error.kind() {
            ErrorKind::Missing | ErrorKind::NoListener => CallFailureKind::Absent,
            ErrorKind::Inaccessible | ErrorKind::OutOfDescriptors => CallFailureKind::Inaccessible,
            ErrorKind::TimedOut => CallFailureKind::TimedOut,
            ErrorKind::Unimplemented => CallFailureKind::Unimplemented,
            ErrorKind::Broken | ErrorKind::WrongSocketType => CallFailureKind::NotGrpc,
            ErrorKind::Refused | ErrorKind::TooLarge => CallFailureKind::BadAnswer,
        };
        Self {
            kind,
            message: with_causes(&error),
        }
    }
}
