//! The errors of volume calls, classified by whether the call may have taken effect.

use std::fmt::Display;

use nodeplug_util::text::{printable, with_causes};
use nodeplug_wire::client;
use tonic::Code;

use crate::plugin::CallError;

/// A call to a CSI driver failed.
///
/// The message contains the name of the call and the driver's error message, with secrets, tokens
/// and the values of sensitive mount flags redacted. It is safe to print.
///
/// ```
/// use nodeplug::csi::{Error, ErrorKind};
///
/// fn advice(error: &Error) -> &'static str {
///     match error.kind() {
///         ErrorKind::Final => "the call has failed; fix the cause, then repeat or undo the call",
///         ErrorKind::Absent => "nothing has happened; wait for the driver",
///         _ => "the call may have taken effect; repeat it or undo it",
///     }
/// }
/// ```
#[derive(Debug, Clone, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    code: Option<Code>,
    should_retry: bool,
    message: String,
}

/// Whether a failed call may have taken effect. See [`Error`] for an example.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The driver returned a final error, and is no longer working on the call. The call may have
    /// had a partial effect. This kind is also used if the client rejects an argument, such as a
    /// relative path, without sending the call.
    Final,
    /// The call may have taken effect, or may still be in progress.
    Uncertain,
    /// The driver is not registered or is unreachable, and did not receive the call.
    Absent,
}

impl Error {
    /// Returns whether the call may have taken effect.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Returns whether the same call may succeed later without anyone fixing the cause.
    pub fn should_retry(&self) -> bool {
        self.should_retry
    }

    /// Returns whether the driver responded that the volume does not exist.
    pub fn is_not_found(&self) -> bool {
        self.code == Some(Code::NotFound)
    }

    /// Returns whether the driver does not implement the call, in which case retrying does not
    /// help.
    pub fn is_unimplemented(&self) -> bool {
        self.code == Some(Code::Unimplemented)
    }

    /// Returns whether the driver responded that it can never expand this volume to this size.
    pub(crate) fn rules_out_expansion(&self) -> bool {
        matches!(
            self.code,
            Some(Code::InvalidArgument | Code::OutOfRange | Code::NotFound)
        )
    }

    /// Returns whether the driver responded that the volume's current state does not allow the call.
    pub(crate) fn is_failed_precondition(&self) -> bool {
        self.code == Some(Code::FailedPrecondition)
    }

    /// Returns whether the driver rejected the request or its credentials. A driver does that
    /// before it starts any work.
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

    /// Returns whether the driver responded that it cannot create a volume with the requested
    /// settings.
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
            should_retry: kind != ErrorKind::Final,
            message: printable(&format!("{driver}: {reason}")),
        }
    }

    /// Converts the error of a failed connection. `peer` names the driver or its controller in the
    /// message.
    pub(super) fn unreachable(driver: &str, peer: &str, error: &CallError) -> Self {
        let reason = format!("{peer} is unreachable: {}", with_causes(error));
        Self {
            should_retry: error.should_retry(),
            ..Self::new(ErrorKind::Absent, driver, reason)
        }
    }

    /// Converts the error of a call. The result has no `source()`, because the source would contain
    /// the driver's unredacted message.
    pub(super) fn from_client_error(
        driver: &str,
        method: &str,
        error: &client::Error,
        redact: impl FnOnce(&str) -> String,
    ) -> Self {
        let Some(status) = error.status() else {
            return Self {
                should_retry: error.should_retry(),
                ..Self::new(ErrorKind::Uncertain, driver, with_causes(error))
            };
        };
        let code = status.code();
        let kind = match code {
            // The driver has done the work, and only its response was lost.
            _ if error.detail() == client::Detail::TooLarge => ErrorKind::Uncertain,
            // The kubelet treats the same codes as uncertain.
            Code::Cancelled
            | Code::DeadlineExceeded
            | Code::Unavailable
            | Code::ResourceExhausted
            | Code::Aborted => ErrorKind::Uncertain,
            _ => ErrorKind::Final,
        };

        let reason = match redact(status.message()).trim() {
            "" => format!("{method} failed: {code:?}"),
            message => format!("{method} failed: {code:?}: {message}"),
        };
        Self {
            code: Some(code),
            should_retry: kind != ErrorKind::Final && error.detail() != client::Detail::TooLarge,
            ..Self::new(kind, driver, reason)
        }
    }

    /// Reclassifies the error of a capability query. The volume call that needed the capabilities
    /// was never sent, so its result is not uncertain.
    pub(super) fn into_not_sent(mut self) -> Self {
        if self.kind == ErrorKind::Uncertain {
            self.kind = ErrorKind::Absent;
        }
        self.code = None;
        self
    }

    /// Returns whether the driver responded that it is out of capacity or quota.
    pub(super) fn is_exhausted(&self) -> bool {
        self.code == Some(Code::ResourceExhausted)
    }

    pub(super) fn into_final(mut self) -> Self {
        self.kind = ErrorKind::Final;
        self.should_retry = false;
        self
    }
}
