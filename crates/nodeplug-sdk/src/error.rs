//! The errors that stop a plugin from serving.

use std::io;
use std::path::PathBuf;

use nodeplug_util::disk;
use nodeplug_wire::{BindError, ErrorKind};

/// An error that stops a plugin from serving. The message names the step that failed, and
/// `source()` returns the cause.
///
/// A host that is not running, or that rejects the plugin, does not cause an error.
/// [`Status`](crate::Status) reports those states.
///
/// ```no_run
/// use nodeplug_sdk::{ErrorKind, Registration};
///
/// # async fn example(registration: Registration) {
/// match registration.run("/registration", std::future::pending()).await {
///     Ok(()) => {}
///     Err(error) if error.kind() == ErrorKind::Disk => {
///         eprintln!("{error}: is /registration mounted?");
///     }
///     Err(error) => eprintln!("{error}"),
/// }
/// # }
/// ```
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct Error(FailedStep);

/// The step that failed.
#[derive(Debug, thiserror::Error)]
pub(crate) enum FailedStep {
    #[error(
        "{0:?} is not a valid socket name: it must not be empty, start with '.', contain '/' or \
         be kubelet.sock"
    )]
    SocketName(String),
    #[error(transparent)]
    Bind(BindError),
    #[error("cannot remove {}", .0.display())]
    Remove(PathBuf, #[source] io::Error),
}

impl Error {
    /// Returns the kind of failure.
    ///
    /// | Kind | Meaning |
    /// | --- | --- |
    /// | [`Invalid`](ErrorKind::Invalid) | A host would not find a socket with this name |
    /// | [`Conflict`](ErrorKind::Conflict) | A file that is not a socket is at the socket's path |
    /// | [`Disk`](ErrorKind::Disk) | The socket cannot be created at the start, or removed at shutdown |
    /// | `Local` | Binding failed because this process is out of file descriptors or memory |
    pub fn kind(&self) -> ErrorKind {
        match &self.0 {
            FailedStep::SocketName(_) => ErrorKind::Invalid,
            FailedStep::Bind(error) => error.kind(),
            FailedStep::Remove(..) => ErrorKind::Disk,
        }
    }

    /// Returns whether running the plugin again may succeed without anyone fixing the cause.
    pub fn should_retry(&self) -> bool {
        match &self.0 {
            FailedStep::SocketName(_) => false,
            FailedStep::Bind(error) => error.should_retry(),
            FailedStep::Remove(_, error) => disk::is_transient(error),
        }
    }
}

impl From<FailedStep> for Error {
    fn from(step: FailedStep) -> Self {
        Self(step)
    }
}

impl From<BindError> for Error {
    fn from(error: BindError) -> Self {
        Self(FailedStep::Bind(error))
    }
}
