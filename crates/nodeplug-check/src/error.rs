//! The errors that prevent a check from producing a report.

use std::io;
use std::path::PathBuf;

use nodeplug_util::disk;
use nodeplug_util::text::with_causes;
use nodeplug_wire::{BindError, ErrorKind};

/// An error that prevented a check from producing a report.
///
/// The message names the step that failed, and `source()` returns the cause. Advice in the message
/// refers to flags of the `nodeplug` program. Each flag has a builder method with a similar name.
///
/// ```
/// use nodeplug_check::{Error, ErrorKind};
///
/// fn another_root_may_help(error: &Error) -> bool {
///     error.kind() == ErrorKind::InUse
/// }
/// ```
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct Error(FailedStep);

/// The step that failed.
#[derive(Debug, thiserror::Error)]
pub(crate) enum FailedStep {
    #[error("a live kubelet owns {}; choose another directory", dir.display())]
    KubeletAlreadyRunning { dir: PathBuf },
    #[error("another plugin is serving {}; stop it, or choose another --root-dir", socket.display())]
    PluginAlreadyRunning { socket: PathBuf },
    #[error("cannot create {}", path.display())]
    CreateDirectory { path: PathBuf, source: io::Error },
    #[error("cannot create a temporary directory")]
    CreateTemporaryRoot(#[source] io::Error),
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
    #[error(
        "the check would unstage or detach the volume {handle}, and cannot tell whether it is in \
         use. Stop everything that uses it, and add --assume-unused"
    )]
    VolumeMayBeInUse { handle: String },
    /// The check stopped early because of `cause`, and then failed to clean up. `remains` describes
    /// the volume or ResourceClaims that are left.
    #[error("{}, and {remains}; clean that up manually", with_causes(&**cause))]
    CleanupFailed { cause: Box<Self>, remains: String },
    #[error("interrupted")]
    Interrupted,

    /// A system call failed because of a problem in this process itself. For example, the process
    /// has run out of file descriptors, or its working directory has been deleted.
    #[error(transparent)]
    System(io::Error),
}

impl Error {
    /// Returns the kind of failure. [`Check::run`](crate::Check::run) lists the kinds.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind()
    }

    /// Returns whether the same check may succeed later without anyone fixing the cause.
    pub fn should_retry(&self) -> bool {
        match &self.0 {
            FailedStep::CleanupFailed { .. } | FailedStep::PullImage { .. } => false,
            FailedStep::CreateDirectory { source, .. }
            | FailedStep::CreateTemporaryRoot(source)
            | FailedStep::StartPlugin { source, .. }
            | FailedStep::System(source) => disk::is_transient(source),
            FailedStep::BindKubeletSocket(error) => error.should_retry(),
            step => step.kind().is_transient(),
        }
    }
}

impl FailedStep {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::KubeletAlreadyRunning { .. } | Self::PluginAlreadyRunning { .. } => {
                ErrorKind::InUse
            }
            Self::EmptyCommand
            | Self::StartPlugin { .. }
            | Self::UnknownCase { .. }
            | Self::UnknownEngine(_)
            | Self::VolumeMayBeInUse { .. } => ErrorKind::Invalid,
            Self::PullImage { .. } => ErrorKind::Absent,
            Self::Interrupted => ErrorKind::Interrupted,
            Self::CleanupFailed { cause, .. } => cause.kind(),
            Self::CreateDirectory { .. } => ErrorKind::Disk,
            Self::BindKubeletSocket(error) => error.kind(),
            Self::CreateTemporaryRoot(_) | Self::System(_) => ErrorKind::Local,
        }
    }
}

impl From<FailedStep> for Error {
    fn from(step: FailedStep) -> Self {
        Self(step)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_cleanup_keeps_the_error_that_stopped_the_check() {
        let cause = FailedStep::StartPlugin {
            program: "driver".into(),
            source: io::Error::other("it was deleted"),
        };
        let error = Error(FailedStep::CleanupFailed {
            cause: Box::new(cause),
            remains: "the volume is still staged".into(),
        });

        assert_eq!(error.kind(), ErrorKind::Invalid);
        assert_eq!(
            error.to_string(),
            "cannot start driver: it was deleted, and the volume is still staged; \
             clean that up manually"
        );
    }
}
