//! The reasons why the allocation file cannot be synced.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use nodeplug_util::records::UnusableError;
use nodeplug_util::text::printable;

use super::allocation_file::AllocationFile;
use crate::runtime::WriteError;

/// Why none of the changes was applied.
#[derive(Debug, Clone)]
pub(in crate::device) enum SyncError {
    Unusable(String),
    Write {
        path: PathBuf,
        error: Arc<io::Error>,
    },
}

impl From<UnusableError> for SyncError {
    fn from(UnusableError(message): UnusableError) -> Self {
        Self::Unusable(message)
    }
}

/// Why one attempt to sync has failed.
pub(super) enum AttemptError {
    FileChanged,
    Failed(SyncError),
}

impl AttemptError {
    pub(super) fn is_disk_full(&self) -> bool {
        let Self::Failed(SyncError::Write { error, .. }) = self else {
            return false;
        };
        matches!(
            error.kind(),
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded
        )
    }
}

impl<P: Into<SyncError>> From<P> for AttemptError {
    fn from(error: P) -> Self {
        Self::Failed(error.into())
    }
}

pub(super) fn keeps_changing_error(file: &AllocationFile) -> SyncError {
    SyncError::Unusable(printable(&format!(
        "{} keeps changing; stop the other program that writes it",
        file.path().display()
    )))
}

pub(super) fn to_attempt_error(file: &AllocationFile, error: WriteError) -> AttemptError {
    match error {
        WriteError::Changed => AttemptError::FileChanged,
        WriteError::Io(error) => write_error(file, error).into(),
    }
}

fn write_error(file: &AllocationFile, error: io::Error) -> SyncError {
    SyncError::Write {
        path: file.path().to_owned(),
        error: Arc::new(error),
    }
}
