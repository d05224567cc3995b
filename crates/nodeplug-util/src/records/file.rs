//! Reads and writes the file of one record. Everything in this module does blocking I/O.

use std::fmt::Display;
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use crate::disk::{Revision, StateFile, WriteError};
use crate::text::printable;

/// How many times a write is attempted when another program keeps replacing the file.
const MAX_ATTEMPTS: usize = 3;

/// The settings that all files of one kind share.
#[derive(Debug, Clone, Copy)]
pub struct FileKind {
    /// The size above which a file is not read.
    pub max_bytes: u64,
    /// When an operator may safely move an unusable file away, such as "its volume is not mounted".
    pub removal_condition: &'static str,
    /// What the host does while a file is unusable, such as "allocations are refused".
    pub effect_while_unusable: &'static str,
}

/// A message that names a file, explains why it cannot be used, and says how to fix it. The message
/// is safe to print.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct UnusableError(pub String);

/// The location of a record's file, which does not have to exist.
#[derive(Debug, Clone)]
pub struct RecordFile {
    file: StateFile,
    kind: FileKind,
}

impl RecordFile {
    /// Refers to the file at `path`, without accessing the disk.
    pub fn new(path: PathBuf, kind: FileKind) -> Self {
        let file = StateFile::new(path);
        Self { file, kind }
    }

    /// Returns the path of the file.
    pub fn path(&self) -> &Path {
        self.file.path()
    }

    /// Returns the underlying file, for a caller that merges another program's changes instead of
    /// moving the changed file aside.
    pub fn state_file(&self) -> &StateFile {
        &self.file
    }

    /// Reads and parses the file. Returns `None` if the file does not exist.
    ///
    /// # Errors
    ///
    /// Returns an error if the file is unreadable or too large, or if `parse` fails. The message of
    /// an error from `parse` must continue a sentence that starts with the file's path, as the
    /// messages of [`InvalidRecordError`](super::InvalidRecordError) do.
    #[expect(clippy::disallowed_methods, reason = "it runs on a blocking thread")]
    pub fn read<T, E: Display>(
        &self,
        parse: impl FnOnce(&[u8]) -> Result<T, E>,
    ) -> Result<Option<(T, Revision)>, UnusableError> {
        let (revision, bytes) = match self.file.read_with_revision(self.kind.max_bytes) {
            Ok(read) => read,
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            Err(error) => return Err(self.unreadable_error(&error)),
        };
        let record = parse(&bytes).map_err(|invalid| self.unusable_error(invalid))?;
        Ok(Some((record, revision)))
    }

    /// Returns the error to report when a system call on this file has failed.
    pub fn unreadable_error(&self, error: &io::Error) -> UnusableError {
        self.unusable_error(format!("cannot be read ({error}). Fix that error"))
    }

    /// Returns an error that names this file and includes the advice from its [`FileKind`].
    /// `problem` must say what is wrong, and then how to fix it.
    pub fn unusable_error(&self, problem: impl Display) -> UnusableError {
        UnusableError(printable(&format!(
            "{} {problem}, or move it away once {}; until then, {}",
            self.path().display(),
            self.kind.removal_condition,
            self.kind.effect_while_unusable,
        )))
    }

    /// Replaces the file's content without syncing its directory, and returns the new revision.
    ///
    /// If another program has changed the file since the `known` revision, the changed file is
    /// first moved aside under a new name, so that its content is not lost.
    #[expect(clippy::disallowed_methods, reason = "it runs on a blocking thread")]
    pub(super) fn overwrite(&self, known: Revision, content: &[u8]) -> io::Result<Revision> {
        for _ in 0..MAX_ATTEMPTS {
            let revision = self.file.set_aside_if_foreign(known, content)?;
            match self
                .file
                .replace(revision, |mut new| new.write_all(content))
            {
                Ok(revision) => return Ok(revision),
                Err(WriteError::Io(error)) => return Err(error),
                Err(WriteError::Changed) => {}
            }
        }
        Err(io::Error::other("another program keeps changing it"))
    }
}
