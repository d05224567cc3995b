//! How a call on a volume has failed, sorted by what the driver may have done.

use std::fmt::Display;

use nodeplug_wire::client;
use nodeplug_wire::text::{printable, with_causes};
use tonic::Code;

/// A call to a CSI driver failed.
///
/// The message has the call's name and the driver's own words, without secrets, tokens and
/// the values of sensitive mount flags. It is safe to print.
///
/// ```
/// use nodeplug::csi::{Error, ErrorKind};
///
/// fn advice(error: &Error) -> &'static str {
///     match error.kind() {
///         ErrorKind::Final => "the driver has stopped; fix the cause, then repeat or undo it",
///         ErrorKind::Absent => "nothing has happened; wait for the driver",
///         _ => "it may have happened; repeat the call, or make the opposite one",
///     }
/// }
/// ```
#[derive(Debug, Clone, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    code: Option<Code>,
    message: String,
}

/// What a driver may have done in a call that failed. See [`Error`] for an example.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// It has refused, and is not working on the call. It may have done a part of it.
    Final,
    /// It may have done it, or may still be at it.
    Uncertain,
    /// It is not there, and has not seen the call.
    Absent,
}

impl Error {
    /// What the driver may have done.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Whether the driver has answered that it has no such volume.
    pub fn is_not_found(&self) -> bool {
        self.code == Some(Code::NotFound)
    }

    /// Whether the driver does not have the call, so that no retry will help.
    pub fn is_unimplemented(&self) -> bool {
        self.code == Some(Code::Unimplemented)
    }

    /// Whether the driver has found fault with the request or its credentials, which it does before
    /// it starts on the work.
    pub(crate) fn is_rejection(&self) -> bool {
        matches!(
            self.code,
            Some(
                Code::AlreadyExists
                    | Code::InvalidArgument
                    | Code::NotFound
                    | Code::OutOfRange
                    | Code::PermissionDenied
                    | Code::Unauthenticated
            )
        )
    }

    /// Whether the driver has answered that it can make no such volume.
    pub(crate) fn rules_out_creation(&self) -> bool {
        matches!(
            self.code,
            Some(
                Code::InvalidArgument
                    | Code::OutOfRange
                    | Code::ResourceExhausted
                    | Code::Unimplemented
            )
        )
    }

    pub(crate) fn new(kind: ErrorKind, driver: &str, reason: impl Display) -> Self {
        Self {
            kind,
            code: None,
            message: printable(&format!("{driver}: {reason}")),
        }
    }

    /// Keeps no `source()`, since that would have the driver's words with the secrets in them.
    pub(super) fn of_call(
        driver: &str,
        method: &str,
        error: &client::Error,
        redact: impl FnOnce(&str) -> String,
    ) -> Self {
        let Some(status) = error.status() else {
            return Self::new(ErrorKind::Uncertain, driver, with_causes(error));
        };
        let code = status.code();
        let kind = match code {
            // The driver has done its work, and only its answer is lost.
            _ if error.kind() == client::ErrorKind::TooLarge => ErrorKind::Uncertain,
            // These are the kubelet's too.
            Code::Cancelled
            | Code::DeadlineExceeded
            | Code::Unavailable
            | Code::ResourceExhausted
            | Code::Aborted => ErrorKind::Uncertain,
            _ => ErrorKind::Final,
        };

        let reason = match redact(status.message()).trim() {
            "" => format!("{method} failed: {code:?}"),
            words => format!("{method} failed: {code:?}: {words}"),
        };
        Self {
            code: Some(code),
            ..Self::new(kind, driver, reason)
        }
    }

    /// For a failure before the call itself was sent.
    pub(super) fn before_call(mut self) -> Self {
        if self.kind == ErrorKind::Uncertain {
            self.kind = ErrorKind::Absent;
        }
        self.code = None;
        self
    }

    /// Whether the driver has answered that it lacks the room or the quota.
    pub(super) fn is_exhausted(&self) -> bool {
        self.code == Some(Code::ResourceExhausted)
    }

    pub(super) fn into_final(mut self) -> Self {
        self.kind = ErrorKind::Final;
        self
    }
}
