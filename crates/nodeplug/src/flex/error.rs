use std::io;
use std::path::PathBuf;
use std::time::Duration;

use rustix::io::Errno;

/// A driver could not be installed or run, or its call failed. The message holds no secret.
#[derive(Debug, thiserror::Error)]
#[error("{}: {fault}", path.display())]
pub struct Error {
    pub(super) path: PathBuf,
    pub(super) fault: Fault,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum Fault {
    #[error(transparent)]
    Name(nodeplug_wire::names::InvalidName),
    #[error("{0}")]
    Unfit(String),
    #[error("cannot {0} it: {1}")]
    Io(&'static str, io::Error),
    #[error("{call} did not end within {deadline:?}, and was killed")]
    TimedOut { call: String, deadline: Duration },
    #[error("{call} {reason}")]
    Call { call: String, reason: String },
}

impl Error {
    /// Whether the driver was killed at its deadline, so that its work may be half done.
    pub fn is_timeout(&self) -> bool {
        matches!(self.fault, Fault::TimedOut { .. })
    }

    /// Whether the driver never ran, for a reason that passes with no change on disk.
    pub(super) fn is_passing(&self) -> bool {
        let passing = [
            Errno::TXTBSY,
            Errno::MFILE,
            Errno::NFILE,
            Errno::AGAIN,
            Errno::NOMEM,
        ];
        matches!(&self.fault, Fault::Io(_, error) if Errno::from_io_error(error).is_some_and(|e| passing.contains(&e)))
    }
}
