//! Why a connection or a call failed.

use std::error::Error as StdError;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use rustix::io::Errno;
use tonic::{Code, Status};

use crate::disk;
use crate::text::printable;
use crate::transport::DialError;

/// How tonic's error for a reply over the size limit starts.
const TONIC_SIZE_LIMIT: &str = "Error, decoded message length too large";
/// How our own error for a reply with too many entries starts.
pub(super) const ENTRY_LIMIT: &str = "the reply is too large: it has over";

/// A connection or a call failed.
///
/// The message names the step and is safe to print. A cause on our side is in `source()` only, so
/// print it through [`with_causes`](crate::text::with_causes).
#[derive(Debug)]
pub struct Error(Step);

/// What a caller can conclude from an [`Error`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ErrorKind {
    /// There is no file at the path.
    Missing,
    /// The socket is there, but its process is dead or has not called `listen` yet.
    NoListener,
    /// The socket is not of the stream type.
    WrongSocketType,
    /// Our own process or the system has run out of file descriptors.
    OutOfDescriptors,
    /// Something else on our side is in the way, such as a lack of permission.
    Inaccessible,
    /// The server did not answer in time, has stopped accepting, or is in a mount that hangs.
    TimedOut,
    /// The server hung up, reset the call, or does not speak gRPC.
    Broken,
    /// The server does not have the method.
    Unimplemented,
    /// The reply is over the limit on its size or on its entries.
    TooLarge,
    /// The server answered with an error.
    Refused,
}

/// The step that failed.
#[derive(Debug)]
pub(super) enum Step {
    Connect(DialError),
    /// The server closed the connection without a frame of HTTP/2.
    HungUp(Arc<Path>),
    /// The server sent no frame of HTTP/2 in time.
    Silent(Arc<Path>),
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
    Failed {
        method: &'static str,
        status: Box<Status>,
    },
}

impl Error {
    pub(super) fn from_status(method: &'static str, status: Status) -> Self {
        // Only a status that tonic made on our side has a source, and its code then says nothing.
        let is_local = status.source().is_some();
        let status = Box::new(status);
        if is_local {
            Self(Step::Broken { method, status })
        } else {
            Self(Step::Failed { method, status })
        }
    }

    /// What went wrong, for a caller that acts on it.
    pub fn kind(&self) -> ErrorKind {
        match &self.0 {
            Step::Connect(error) => kind_of_connect(error.io_error()),
            Step::HungUp(_) | Step::Broken { .. } => ErrorKind::Broken,
            Step::Silent(_) | Step::TimedOut { .. } => ErrorKind::TimedOut,
            Step::Failed { status, .. } => kind_of_status(status),
        }
    }

    /// The status with which the call ended, if it got that far. Its message is not escaped.
    pub fn status(&self) -> Option<&Status> {
        match &self.0 {
            Step::Failed { status, .. } => Some(status),
            _ => None,
        }
    }
}

fn kind_of_connect(error: &io::Error) -> ErrorKind {
    match Errno::from_io_error(error) {
        Some(Errno::NOENT | Errno::NOTDIR) => ErrorKind::Missing,
        Some(Errno::CONNREFUSED) => ErrorKind::NoListener,
        Some(Errno::PROTOTYPE) => ErrorKind::WrongSocketType,
        Some(Errno::MFILE | Errno::NFILE) => ErrorKind::OutOfDescriptors,
        // The listener's backlog is full.
        Some(Errno::AGAIN) => ErrorKind::TimedOut,
        Some(_) => ErrorKind::Inaccessible,
        None if disk::is_hang(error) => ErrorKind::TimedOut,
        // The error is not the kernel's, so it comes from starting HTTP/2.
        None => ErrorKind::Broken,
    }
}

fn kind_of_status(status: &Status) -> ErrorKind {
    match status.code() {
        Code::Unimplemented => ErrorKind::Unimplemented,
        // Only the exact words tell a decoder's error from a server's. A CSI driver answers with
        // the same code when a volume would be too large.
        Code::OutOfRange
            if [TONIC_SIZE_LIMIT, ENTRY_LIMIT]
                .iter()
                .any(|words| status.message().starts_with(words)) =>
        {
            ErrorKind::TooLarge
        }
        _ => ErrorKind::Refused,
    }
}

impl From<Step> for Error {
    fn from(step: Step) -> Self {
        Self(step)
    }
}

impl From<DialError> for Error {
    fn from(error: DialError) -> Self {
        Self(Step::Connect(error))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let message = match &self.0 {
            Step::Connect(error) => error.to_string(),
            Step::HungUp(path) => format!("{} hung up, or does not speak gRPC", path.display()),
            Step::Silent(path) => {
                format!("{} accepts connections but does not answer", path.display())
            }
            Step::TimedOut { method, deadline } => {
                format!("{method} gave no answer within {deadline:?}")
            }
            Step::Broken { method, .. } => {
                format!("{method} failed: the connection broke, or the peer does not speak gRPC")
            }
            Step::Failed { method, status } => match status.message() {
                "" => format!("{method} failed: {:?}", status.code()),
                message => format!("{method} failed: {:?}: {message}", status.code()),
            },
        };
        // A plugin chooses its endpoint's path, and the message of a status.
        f.write_str(&printable(&message))
    }
}

impl StdError for Error {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        match &self.0 {
            Step::Connect(error) => error.source(),
            Step::Broken { status, .. } => status.source(),
            _ => None,
        }
    }
}
