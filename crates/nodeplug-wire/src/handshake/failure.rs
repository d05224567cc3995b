//! Classifies a failed call by what it reveals about the plugin.

use crate::client::{self, Detail};
use nodeplug_util::text::with_causes;

/// A failed call. `doctor` and `check` print the message in their reports, so it includes the
/// error's causes.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct CallFailure {
    /// What the failure shows about the plugin.
    pub kind: CallFailureKind,
    /// The error and its causes.
    pub message: String,
}

/// What a [`CallFailure`] reveals about the plugin.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CallFailureKind {
    /// The socket is missing, or no process listens on it.
    Absent,
    /// A local problem, such as a missing permission, prevents the call, so the plugin's state is
    /// unknown.
    Inaccessible,
    /// The plugin did not respond in time.
    TimedOut,
    /// The plugin serves gRPC, but does not implement this method.
    Unimplemented,
    /// The plugin reset the call, closed the connection, or speaks another protocol.
    NotGrpc,
    /// The plugin returned an error, or a response that is too large.
    BadAnswer,
}

impl From<client::Error> for CallFailure {
    fn from(error: client::Error) -> Self {
        let kind = match error.detail() {
            Detail::Missing | Detail::NoListener => CallFailureKind::Absent,
            Detail::Inaccessible | Detail::OutOfDescriptors => CallFailureKind::Inaccessible,
            Detail::TimedOut => CallFailureKind::TimedOut,
            Detail::Unimplemented => CallFailureKind::Unimplemented,
            Detail::Broken | Detail::WrongSocketType => CallFailureKind::NotGrpc,
            Detail::Refused | Detail::TooLarge => CallFailureKind::BadAnswer,
        };
        Self {
            kind,
            message: with_causes(&error),
        }
    }
}
