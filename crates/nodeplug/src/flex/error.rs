//! The errors of installing, running and calling a driver.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use nodeplug_util::disk;
use nodeplug_wire::ErrorKind;
use nodeplug_wire::names::InvalidName;
use rustix::io::Errno;

use super::reply::ReplyError;

/// A driver could not be installed or run, or its call failed.
///
/// The message names the file and the cause, and contains no secrets.
///
/// ```
/// use nodeplug::ErrorKind;
/// use nodeplug::flex::Executable;
///
/// let executable = Executable::new("/no/such/directory", "example.com/nfs")?;
/// let error = executable.check("/".as_ref()).unwrap_err();
/// assert_eq!(error.kind(), ErrorKind::Absent);
/// # Ok::<(), nodeplug::flex::Error>(())
/// ```
#[derive(Debug, thiserror::Error)]
#[error("{}: {problem}", path.display())]
pub struct Error {
    path: PathBuf,
    problem: Problem,
}

/// The kind of failure. Its message is printed after the file's path, and includes the cause.
#[derive(Debug, thiserror::Error)]
pub(super) enum Problem {
    #[error(transparent)]
    InvalidName(InvalidName),
    #[error(transparent)]
    NotRunnable(NotRunnableError),
    #[error("cannot install the driver: {0}")]
    Install(io::Error),
    #[error("cannot read the driver: {0}")]
    Read(io::Error),
    #[error("cannot run the driver: {0}")]
    Run(io::Error),
    #[error("{call} timed out after {deadline:?}, and the driver was killed")]
    TimedOut { call: String, deadline: Duration },
    #[error("{call} printed over 1 MiB, and the driver was killed")]
    TooMuchOutput { call: String },
    #[error("{call} {error}")]
    Reply { call: String, error: ReplyError },
    #[error("init answered Not supported, but every driver must support it")]
    InitNotSupported,
}

/// Why a file cannot or must not be run, and how to fix that.
#[derive(Debug, thiserror::Error)]
pub(super) enum NotRunnableError {
    #[error("the file is missing; install the driver under this name")]
    Missing,
    #[error("it is not a regular file; install the driver under this name")]
    NotAFile,
    #[error("the file is not executable; run chmod +x on it")]
    NotExecutable,
    #[error("the file is empty")]
    Empty,
    #[error("the file is not an ELF binary and has no #! line; start it with #!/bin/sh")]
    NoShebang,
    #[error("its #! line ends in CRLF; convert the file with dos2unix")]
    Crlf,
    #[error("a byte order mark hides its #! line; convert the file with dos2unix")]
    ByteOrderMark,
    #[error("its interpreter {0} is missing; install the interpreter, or change the #! line")]
    MissingInterpreter(String),
    #[error("refusing to run the driver, because {0}")]
    WorldWritable(disk::WorldWritableError),
}

impl From<NotRunnableError> for Problem {
    fn from(reason: NotRunnableError) -> Self {
        Self::NotRunnable(reason)
    }
}

impl Error {
    pub(super) fn new(path: impl Into<PathBuf>, problem: Problem) -> Self {
        Self {
            path: path.into(),
            problem,
        }
    }

    /// Classifies the error, for callers that handle the cases differently.
    ///
    /// | Kind | Meaning |
    /// | --- | --- |
    /// | [`Absent`](ErrorKind::Absent) | The file is missing, cannot be run, or is world-writable |
    /// | [`TimedOut`](ErrorKind::TimedOut) | The driver was killed at its deadline |
    /// | [`Refused`](ErrorKind::Refused) | The driver replied `Failure`, or replied `Not supported` to `init` |
    /// | [`Broken`](ErrorKind::Broken) | The driver ran, but printed no valid reply |
    /// | [`Local`](ErrorKind::Local) | A system call failed in this process |
    /// | [`Invalid`](ErrorKind::Invalid) | The driver's name is invalid |
    pub fn kind(&self) -> ErrorKind {
        match &self.problem {
            Problem::NotRunnable(_) => ErrorKind::Absent,
            // The file was removed after the check, or its dynamic loader is missing.
            Problem::Run(error) if error.kind() == io::ErrorKind::NotFound => ErrorKind::Absent,
            Problem::TimedOut { .. } => ErrorKind::TimedOut,
            Problem::InitNotSupported => ErrorKind::Refused,
            Problem::Reply { error, .. } if error.is_failure_reply() => ErrorKind::Refused,
            Problem::Reply { .. } | Problem::TooMuchOutput { .. } => ErrorKind::Broken,
            Problem::Install(_) | Problem::Read(_) | Problem::Run(_) => ErrorKind::Local,
            Problem::InvalidName(_) => ErrorKind::Invalid,
        }
    }

    /// Returns whether the same call may succeed later without anyone fixing the driver.
    pub fn should_retry(&self) -> bool {
        match &self.problem {
            // The driver may not have been installed yet.
            Problem::NotRunnable(NotRunnableError::Missing) | Problem::TimedOut { .. } => true,
            Problem::Install(error) => disk::is_transient(error),
            _ => self.is_transient(),
        }
    }

    pub(super) fn is_world_writable(&self) -> bool {
        matches!(
            self.problem,
            Problem::NotRunnable(NotRunnableError::WorldWritable(_))
        )
    }

    /// Whether the driver could not be started, for a reason that can clear up without any change
    /// on disk.
    pub(super) fn is_transient(&self) -> bool {
        let (Problem::Read(error) | Problem::Run(error)) = &self.problem else {
            return false;
        };
        // The kernel refuses with `ETXTBSY` to run a file that is still open for writing.
        disk::is_transient(error) || Errno::from_io_error(error) == Some(Errno::TXTBSY)
    }
}
