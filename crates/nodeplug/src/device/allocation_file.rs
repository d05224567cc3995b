//! Reads and atomically replaces one allocation file. These functions do blocking I/O.

use std::fmt::Display;
use std::io::{self, BufWriter, ErrorKind, Write};
use std::path::{Path, PathBuf};

use nodeplug_util::text::printable;

use super::file_content::FileContent;
use crate::runtime::{Revision, StateFile, WriteError};

/// Big enough to write a large file in few system calls, and small enough to stay in the CPU cache.
const WRITE_BUFFER: usize = 256 << 10;

/// The location of an allocation file, which may not exist.
#[derive(Debug, Clone)]
pub(super) struct AllocationFile(StateFile);

/// A message that names a file, explains why it cannot be used, and says how to fix it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Unusable(pub(super) String);

impl AllocationFile {
    pub(super) fn new(path: PathBuf) -> Self {
        Self(StateFile::new(path))
    }

    pub(super) fn path(&self) -> &Path {
        self.0.path()
    }

    pub(super) fn revision(&self) -> io::Result<Revision> {
        self.0.revision()
    }

    /// Reads the file. A missing file counts as empty. An unreadable or invalid file is an error,
    /// because the devices that it lists may be in use.
    pub(super) fn read(&self) -> Result<FileContent, Unusable> {
        match self.0.read(u64::MAX) {
            Ok(bytes) => FileContent::parse(&bytes).map_err(|error| self.unusable(error)),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(FileContent::default()),
            Err(error) => Err(self.unreadable(&error)),
        }
    }

    pub(super) fn unreadable(&self, error: &io::Error) -> Unusable {
        self.unusable(format!("cannot be read ({error}). Fix that error"))
    }

    /// `problem` states what is wrong with the file, followed by how to fix it.
    fn unusable(&self, problem: impl Display) -> Unusable {
        Unusable(printable(&format!(
            "{} {problem}, or move it away once nothing uses its devices; \
             until then, allocations are refused",
            self.path().display()
        )))
    }

    /// Replaces the file if it is still at the `expected` revision, and returns the new revision.
    ///
    /// Once this returns, the new content survives a crash. Until then, the old content does.
    pub(super) fn replace(
        &self,
        expected: Revision,
        content: &FileContent,
    ) -> Result<Revision, WriteError> {
        let revision = self.0.replace(expected, |file| {
            let mut writer = BufWriter::with_capacity(WRITE_BUFFER, file);
            content.write_json(&mut writer)?;
            writer.flush()
        })?;
        self.0.sync_dir()?;
        Ok(revision)
    }

    pub(super) fn remove(&self) -> io::Result<()> {
        self.0.remove()
    }
}
