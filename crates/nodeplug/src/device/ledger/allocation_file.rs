//! Reads and atomically replaces one allocation file. These functions do blocking I/O.

use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use nodeplug_util::records::{FileKind, RecordFile, UnusableError};

use crate::device::file_content::FileContent;
use crate::runtime::{Revision, WriteError};

/// Big enough to write a large file in few system calls, and small enough to stay in the CPU cache.
const WRITE_BUFFER_SIZE: usize = 256 << 10;

const FILE_KIND: FileKind = FileKind {
    // The file contains all allocations, and the host must be able to read whatever it has written.
    max_bytes: u64::MAX,
    removal_condition: "nothing uses its devices",
    effect_while_unusable: "allocations are refused",
};

/// The location of an allocation file, which may not exist.
#[derive(Debug, Clone)]
pub(super) struct AllocationFile(RecordFile);

impl AllocationFile {
    pub(super) fn new(path: PathBuf) -> Self {
        Self(RecordFile::new(path, FILE_KIND))
    }

    pub(super) fn path(&self) -> &Path {
        self.0.path()
    }

    #[expect(clippy::disallowed_methods, reason = "it runs on a blocking thread")]
    pub(super) fn revision(&self) -> io::Result<Revision> {
        self.0.state_file().revision()
    }

    /// Reads the file. A missing file counts as empty. An unreadable or invalid file is an error,
    /// because the devices that it lists may be in use.
    pub(super) fn read(&self) -> Result<FileContent, UnusableError> {
        let found = self.0.read(FileContent::parse)?;
        Ok(found.map(|(content, _)| content).unwrap_or_default())
    }

    pub(super) fn unreadable_error(&self, error: &io::Error) -> UnusableError {
        self.0.unreadable_error(error)
    }

    pub(super) fn unusable_error(&self, problem: String) -> UnusableError {
        self.0.unusable_error(problem)
    }

    /// Replaces the file if it is still at the `expected` revision, and returns the new revision.
    ///
    /// Once this returns, the new content survives a crash. Until then, the old content does.
    #[expect(clippy::disallowed_methods, reason = "it runs on a blocking thread")]
    pub(super) fn replace(
        &self,
        expected: Revision,
        content: &FileContent,
    ) -> Result<Revision, WriteError> {
        let revision = self.0.state_file().replace(expected, |file| {
            let mut writer = BufWriter::with_capacity(WRITE_BUFFER_SIZE, file);
            content.write_json(&mut writer)?;
            writer.flush()
        })?;
        self.0.state_file().sync_dir()?;
        Ok(revision)
    }

    #[expect(clippy::disallowed_methods, reason = "it runs on a blocking thread")]
    pub(super) fn remove(&self) -> io::Result<()> {
        self.0.state_file().remove()
    }
}
