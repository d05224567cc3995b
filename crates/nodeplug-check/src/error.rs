//! The errors that prevent a check from producing a report.

use std::io;
use std::path::PathBuf;

use nodeplug_wire::BindError;

/// An error that prevented a check from producing a report.
///
/// The message names the step that failed, and `source()` returns the cause. Advice in the message
/// refers to flags of the `nodeplug` program. Each flag has a builder method with a similar name.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct Error(Step);

/// The category of an [`Error`], for callers that handle errors differently.
///
/// ```
/// use nodeplug_check::{Error, ErrorKind};
///
/// fn another_root_may_help(error: &Error) -> bool {
///     error.kind() == ErrorKind::RootInUse
/// }
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A kubelet or another plugin is already running in the root directory given to `check`.
    RootInUse,
    /// `check` could not start the plugin's command, or was given an unknown case name.
    CannotStart,
    /// `check` was interrupted before its last case.
    Interrupted,
    /// Another system operation failed, such as creating a directory, a socket or a pipe.
    System,
}

/// The step that failed.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Step {
    #[error("a live kubelet owns {}; choose another directory", dir.display())]
    KubeletInRoot { dir: PathBuf },
    #[error("another plugin is serving {}; stop it, or choose another --root-dir", socket.display())]
    PluginInRoot { socket: PathBuf },
    #[error("cannot create {}", path.display())]
    CreateDirectory { path: PathBuf, source: io::Error },
    #[error(transparent)]
    BindKubeletSocket(BindError),
    #[error("the command is empty")]
    EmptyCommand,
    #[error("cannot start {program}")]
    StartPlugin { program: String, source: io::Error },
    #[error("unknown case {name:?}; the cases are {known}")]
    UnknownCase { name: String, known: String },
    #[error("{0:?} is not a supported container engine; use podman, docker or nerdctl")]
    UnknownEngine(String),
    #[error("the engine does not have the image {image}, and cannot pull it: {reason}")]
    PullImage { image: String, reason: String },
    #[error("interrupted, and {0}; clean that up manually")]
    CleanupFailed(String),
    #[error("interrupted")]
    Interrupted,

    /// A system call failed that only fails when this process itself is in trouble: it has run out
    /// of file descriptors, or its working directory has been deleted.
    #[error(transparent)]
    System(io::Error),
}

impl Error {
    /// Returns the category of this error.
    pub fn kind(&self) -> ErrorKind {
        match self.0 {
            Step::KubeletInRoot { .. } | Step::PluginInRoot { .. } => ErrorKind::RootInUse,
            Step::EmptyCommand
            | Step::StartPlugin { .. }
            | Step::UnknownCase { .. }
            | Step::UnknownEngine(_)
            | Step::PullImage { .. } => ErrorKind::CannotStart,
            Step::Interrupted | Step::CleanupFailed(_) => ErrorKind::Interrupted,
            Step::CreateDirectory { .. } | Step::BindKubeletSocket(_) | Step::System(_) => {
                ErrorKind::System
            }
        }
    }
}

impl From<Step> for Error {
    fn from(step: Step) -> Self {
        Self(step)
    }
}
