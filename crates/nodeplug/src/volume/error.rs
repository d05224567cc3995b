//! The error type for volume requests.

use std::fmt::Display;
use std::path::Path;

use nodeplug_util::text::printable;

use super::machine::{Health, StateError};
use crate::csi;

/// A request for a volume failed.
///
/// The message says what failed and what to do next. It contains no secrets, and is safe to print.
///
/// ```
/// use nodeplug::volume::{Error, ErrorKind};
///
/// fn advice(error: &Error) -> &'static str {
///     match error.kind() {
///         ErrorKind::NotFound => "create or import the volume first",
///         _ if error.should_retry() => "repeat the request later",
///         _ => "fix the cause that the message names",
///     }
/// }
/// ```
#[derive(Debug, Clone, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
    /// Where the reason starts in `message`, after the description of the request.
    reason_start: usize,
    should_retry: bool,
    /// Whether the driver does not implement the call, in which case retrying does not help.
    pub(super) is_unimplemented: bool,
    /// Whether the driver rejected the request before it started any work.
    pub(super) is_rejection: bool,
    /// Whether the driver did not find the volume, or something that the volume needs.
    is_not_found: bool,
    /// Whether the call was not sent because its secrets could not be read.
    pub(super) lacks_secrets: bool,
}

/// The kinds of failure of a volume request. See [`Error`] for an example.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A name, a path or a secrets file is invalid.
    Invalid,
    /// There is no volume or snapshot of this name.
    NotFound,
    /// The request conflicts with the current state, for example the removal of a mounted volume.
    Conflict,
    /// The driver refused the call, or does not implement it.
    Refused,
    /// The call may have taken effect. The manager keeps retrying it, and the request is safe to
    /// repeat.
    Uncertain,
    /// The driver is not registered or is unreachable. A pending teardown resumes when the driver
    /// is available again.
    DriverAbsent,
    /// A record or a directory cannot be read or written.
    Disk,
}

impl Error {
    /// Returns the kind of failure, for callers that handle kinds differently.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Returns whether the same request may succeed later without anyone fixing the cause.
    pub fn should_retry(&self) -> bool {
        self.should_retry
    }

    /// Like [`should_retry`](Self::should_retry), but also true for a final error of the driver that
    /// a storage system may cause while it is starting, and for secrets that cannot be read, since their
    /// file system may not be mounted yet. It stays false if the driver has rejected
    /// the request's arguments or credentials.
    pub fn may_be_temporary(&self) -> bool {
        let is_permanent = self.is_unimplemented || (self.is_rejection && !self.is_not_found);
        self.should_retry
            || self.lacks_secrets
            || (self.kind == ErrorKind::Refused && !is_permanent)
    }

    /// Returns whether the driver lacks the capability that the request needs.
    pub fn is_unsupported(&self) -> bool {
        self.is_unimplemented
    }

    /// Returns the message without the prefix that names the request, such as "cannot mount data:
    /// ". This is for callers whose users know the volume by another name.
    pub fn reason(&self) -> &str {
        &self.message[self.reason_start..]
    }

    pub(super) fn new(kind: ErrorKind, message: impl Display) -> Self {
        Self {
            kind,
            message: printable(&message.to_string()),
            reason_start: 0,
            should_retry: matches!(kind, ErrorKind::DriverAbsent | ErrorKind::Uncertain),
            is_unimplemented: false,
            is_rejection: false,
            is_not_found: false,
            lacks_secrets: false,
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

    pub(super) fn from_state_error(refusal: StateError) -> Self {
        Self::conflict(refusal)
    }

    /// Returns the error for a mount that is unusable in its current state.
    pub(super) fn from_health(health: Health, target: &Path) -> Self {
        let kind = match health {
            Health::Unresponsive | Health::Failing(_) => ErrorKind::Uncertain,
            _ => ErrorKind::Conflict,
        };
        let not_mounted_message = || format!("{} is not mounted; mount it again", target.display());
        Self::new(
            kind,
            health.describe(target).unwrap_or_else(not_mounted_message),
        )
    }

    pub(super) fn from_csi_error(error: csi::Error) -> Self {
        let kind = match error.kind() {
            csi::ErrorKind::Final => ErrorKind::Refused,
            csi::ErrorKind::Uncertain => ErrorKind::Uncertain,
            csi::ErrorKind::Absent => ErrorKind::DriverAbsent,
        };
        Self {
            should_retry: error.should_retry(),
            is_unimplemented: error.is_unimplemented(),
            is_rejection: error.is_rejection(),
            is_not_found: error.is_not_found(),
            ..Self::new(kind, error)
        }
    }

    /// Prefixes the message with the request that failed, as in "cannot mount data".
    pub(super) fn with_request_prefix(mut self, verb: &str, volume: &str) -> Self {
        let prefix = format!("cannot {verb} {}: ", printable(volume));
        self.message.insert_str(0, &prefix);
        self.reason_start += prefix.len();
        self
    }

    pub(super) fn with_hint(mut self, hint: impl Display) -> Self {
        self.message = format!("{}; {hint}", self.message);
        self
    }
}
