//! Why a request for a volume has failed.

use std::fmt::Display;
use std::path::Path;

use nodeplug_wire::text::printable;

use super::health::Health;
use super::machine::Refusal;
use crate::csi;

/// A request for a volume failed.
///
/// The message says what failed and how to go on. It has no secret, and is safe to print.
///
/// ```
/// use nodeplug::volume::{Error, ErrorKind};
///
/// fn is_worth_repeating(error: &Error) -> bool {
///     matches!(error.kind(), ErrorKind::DriverAbsent | ErrorKind::Uncertain)
/// }
/// ```
#[derive(Debug, Clone, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
    /// Whether the driver lacks the call, so that no retry will help.
    pub(super) is_unimplemented: bool,
    /// Whether the driver has rejected the request before it started on it.
    pub(super) is_rejection: bool,
}

/// The ways in which a request for a volume fails. See [`Error`] for an example.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A name, a path or a secrets file cannot be used.
    Invalid,
    /// There is no volume of this name.
    NotFound,
    /// The request does not fit what is there, as the removal of a mounted volume does not.
    Conflict,
    /// The driver has refused, or does not have the call.
    Refused,
    /// The driver may have done it. The manager goes on with it, and asking again is safe.
    Uncertain,
    /// The driver is not there. A teardown goes on when it is back.
    DriverAbsent,
    /// A record or a directory cannot be read or written.
    Disk,
}

impl Error {
    /// What went wrong, for a caller that acts on it.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    pub(super) fn new(kind: ErrorKind, message: impl Display) -> Self {
        Self {
            kind,
            message: printable(&message.to_string()),
            is_unimplemented: false,
            is_rejection: false,
        }
    }

    pub(super) fn invalid(message: impl Display) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    pub(super) fn conflict(message: impl Display) -> Self {
        Self::new(ErrorKind::Conflict, message)
    }

    pub(super) fn disk(message: impl Display) -> Self {
        Self::new(ErrorKind::Disk, message)
    }

    pub(super) fn refusal(refusal: Refusal) -> Self {
        Self::conflict(refusal)
    }

    /// For a mount that cannot be used as it is.
    pub(super) fn of_health(health: Health, target: &Path) -> Self {
        let kind = match health {
            Health::Unresponsive | Health::Failing(_) => ErrorKind::Uncertain,
            _ => ErrorKind::Conflict,
        };
        let lost = || format!("{} is not mounted; mount it again", target.display());
        Self::new(kind, health.describe(target).unwrap_or_else(lost))
    }

    pub(super) fn call(error: csi::Error) -> Self {
        let kind = match error.kind() {
            csi::ErrorKind::Final => ErrorKind::Refused,
            csi::ErrorKind::Uncertain => ErrorKind::Uncertain,
            csi::ErrorKind::Absent => ErrorKind::DriverAbsent,
        };
        Self {
            is_unimplemented: error.is_unimplemented(),
            is_rejection: error.is_rejection(),
            ..Self::new(kind, error)
        }
    }

    /// Says which request has failed, as in "cannot mount data".
    pub(super) fn of_request(mut self, verb: &str, volume: &str) -> Self {
        self.message = format!("cannot {verb} {}: {}", printable(volume), self.message);
        self
    }

    pub(super) fn with_remark(mut self, remark: impl Display) -> Self {
        self.message = format!("{}; {remark}", self.message);
        self
    }
}
