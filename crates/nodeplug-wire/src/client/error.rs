//! The error type for connections and calls to a plugin.

use std::error::Error as StdError;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use rustix::io::Errno;
use tonic::{Code, Status};

use crate::ErrorKind;
use crate::transport::DialError;
use nodeplug_util::disk;
use nodeplug_util::text::printable;

/// The start of tonic's error message for a reply that exceeds the size limit.
const TONIC_SIZE_LIMIT_PREFIX: &str = "Error, decoded message length too large";
/// The start of this crate's error message for a reply with too many entries.
pub(super) const ENTRY_LIMIT_PREFIX: &str = "the reply is too large: it has more than";

/// A connection or a call failed.
///
/// The message names the failed step, and is escaped so that it is safe to print. A local cause,
/// such as an I/O error, is available only through `source()`. Use
/// [`with_causes`](nodeplug_util::text::with_causes) to print the message together with that cause.
#[derive(Debug)]
pub struct Error(FailedStep);

/// The precise reason for an [`Error`], for a caller that needs more than its [`ErrorKind`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Detail {
    /// There is no file at the path.
    Missing,
    /// The socket file exists, but its process has exited or has not called `listen` yet.
    NoListener,
    /// The socket is not a stream socket.
    WrongSocketType,
    /// This process or the whole system has run out of file descriptors.
    OutOfDescriptors,
    /// Another local error, such as a lack of permission, prevents the connection.
    Inaccessible,
    /// The server did not respond in time, it has stopped accepting connections, or its socket is
    /// on a hung mount.
    TimedOut,
    /// The server closed the connection, reset the call, or does not speak gRPC.
    Broken,
    /// The server does not implement the method.
    Unimplemented,
    /// The reply exceeds the limit on its size or on its number of entries.
    TooLarge,
    /// The server returned an error status.
    Refused,
}

/// The step that failed.
#[derive(Debug)]
pub(super) enum FailedStep {
    Connect(DialError),
    /// The server closed the connection without sending an HTTP/2 frame.
    ClosedBeforeFirstFrame(Arc<Path>),
    /// The server sent no HTTP/2 frame before the deadline.
    FirstFrameTimedOut(Arc<Path>),
    TimedOut {
        method: &'static str,
        deadline: Duration,
    },
    /// The transport failed during a call.
    Broken {
        method: &'static str,
        status: Box<Status>,
    },
    /// The call ended with an error status.
    ErrorStatus {
        method: &'static str,
        status: Box<Status>,
    },
}

impl Error {
    /// Creates the error for a failed [`connect`](crate::connect) to `path`.
    pub fn from_connect(path: &Path, source: io::Error) -> Self {
        DialError::new(path, source).into()
    }

    pub(super) fn from_status(method: &'static str, status: Status) -> Self {
        // A status has a source only if it was created locally and not sent by the server. The code
        // of a local status is meaningless.
        let is_local = status.source().is_some();
        let status = Box::new(status);
        if is_local {
            Self(FailedStep::Broken { method, status })
        } else {
            Self(FailedStep::ErrorStatus { method, status })
        }
    }

    /// Returns the kind of failure.
    pub fn kind(&self) -> ErrorKind {
        match self.detail() {
            Detail::Missing | Detail::NoListener | Detail::WrongSocketType => ErrorKind::Absent,
            Detail::TimedOut => ErrorKind::TimedOut,
            Detail::Refused | Detail::Unimplemented => ErrorKind::Refused,
            Detail::Broken | Detail::TooLarge => ErrorKind::Broken,
            Detail::OutOfDescriptors | Detail::Inaccessible => ErrorKind::Local,
        }
    }

    /// Returns whether the same call may succeed later without anyone fixing the cause.
    pub fn should_retry(&self) -> bool {
        match self.detail() {
            Detail::OutOfDescriptors => true,
            Detail::WrongSocketType | Detail::TooLarge => false,
            // These codes are gRPC's way for a server to ask for a retry.
            Detail::Refused => self.status().is_some_and(|status| {
                matches!(
                    status.code(),
                    Code::Unavailable | Code::Aborted | Code::DeadlineExceeded
                )
            }),
            _ => self.kind().is_transient(),
        }
    }

    /// Returns the precise reason for the failure.
    pub fn detail(&self) -> Detail {
        match &self.0 {
            FailedStep::Connect(error) => classify_connect_error(error.io_error()),
            FailedStep::ClosedBeforeFirstFrame(_) | FailedStep::Broken { .. } => Detail::Broken,
            FailedStep::FirstFrameTimedOut(_) | FailedStep::TimedOut { .. } => Detail::TimedOut,
            FailedStep::ErrorStatus { status, .. } => classify_status(status),
        }
    }

    /// Returns the gRPC status with which the call ended, or `None` if the call failed without one.
    /// The status's message is not escaped.
    pub fn status(&self) -> Option<&Status> {
        match &self.0 {
            FailedStep::ErrorStatus { status, .. } => Some(status),
            _ => None,
        }
    }
}

fn classify_connect_error(error: &io::Error) -> Detail {
    match Errno::from_io_error(error) {
        Some(Errno::NOENT | Errno::NOTDIR) => Detail::Missing,
        Some(Errno::CONNREFUSED) => Detail::NoListener,
        Some(Errno::PROTOTYPE) => Detail::WrongSocketType,
        Some(Errno::MFILE | Errno::NFILE) => Detail::OutOfDescriptors,
        // The listener's backlog is full.
        Some(Errno::AGAIN) => Detail::TimedOut,
        Some(_) => Detail::Inaccessible,
        None if disk::is_hang(error) => Detail::TimedOut,
        // The error has no errno, so it comes from the HTTP/2 handshake.
        None => Detail::Broken,
    }
}

fn classify_status(status: &Status) -> Detail {
    match status.code() {
        Code::Unimplemented => Detail::Unimplemented,
        // Our decoder uses this code for a reply that is too large, but a CSI driver also returns
        // it when a requested volume is too large. Only the message tells the two apart.
        Code::OutOfRange
            if [TONIC_SIZE_LIMIT_PREFIX, ENTRY_LIMIT_PREFIX]
                .iter()
                .any(|prefix| status.message().starts_with(prefix)) =>
        {
            Detail::TooLarge
        }
        _ => Detail::Refused,
    }
}

impl From<FailedStep> for Error {
    fn from(step: FailedStep) -> Self {
        Self(step)
    }
}

impl From<DialError> for Error {
    fn from(error: DialError) -> Self {
        Self(FailedStep::Connect(error))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let message = match &self.0 {
            FailedStep::Connect(error) => error.to_string(),
            FailedStep::ClosedBeforeFirstFrame(path) => format!(
                "{} closed the connection, or does not speak gRPC",
                path.display()
            ),
            FailedStep::FirstFrameTimedOut(path) => {
                format!(
                    "{} accepts connections but does not respond",
                    path.display()
                )
            }
            FailedStep::TimedOut { method, deadline } => {
                format!("{method} timed out after {deadline:?}")
            }
            FailedStep::Broken { method, .. } => {
                format!("{method} failed: the connection broke, or the peer does not speak gRPC")
            }
            FailedStep::ErrorStatus { method, status } => match status.message() {
                "" => format!("{method} failed: {:?}", status.code()),
                message => format!("{method} failed: {:?}: {message}", status.code()),
            },
        };
        // The endpoint's path and the status's message come from the plugin, so they must be
        // escaped.
        f.write_str(&printable(&message))
    }
}

impl StdError for Error {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        match &self.0 {
            FailedStep::Connect(error) => error.source(),
            FailedStep::Broken { status, .. } => status.source(),
            _ => None,
        }
    }
}
