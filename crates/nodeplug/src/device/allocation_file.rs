//! Reading and replacing one file of allocations. All of this blocks on the disk.

use std::fmt::Display;
use std::io::{self, BufWriter, ErrorKind, Write};
use std::path::{Path, PathBuf};

use nodeplug_wire::text::printable;

use super::file_content::FileContent;
use crate::runtime::{Revision, StateFile, WriteError};

/// Few calls write a large file, and the buffer stays in the processor's cache.
const WRITE_BUFFER: usize = 256 << 10;

/// The place of a file, whether or not one is there.
#[derive(Debug, Clone)]
pub(super) struct AllocationFile(StateFile);

/// Why a file cannot be used, as a message that names it and says what to do.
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

    /// A file that is not there has no content. One that cannot be used is an error, since its
    /// devices may be in use.
    pub(super) fn read(&self) -> Result<FileContent, Unusable> {
        match self.0.read(u64::MAX) {
            Ok(bytes) => FileContent::parse(&bytes).map_err(|error| self.unusable(error)),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(FileContent::default()),
            Err(error) => Err(self.unreadable(&error)),
        }
    }

    pub(super) fn unreadable(&self, error: &io::Error) -> Unusable {
        self.unusable(format!("cannot be read ({error}). Mend that"))
    }

    /// `problem` says what is wrong with the file, and then how to mend it.
    fn unusable(&self, problem: impl Display) -> Unusable {
        Unusable(printable(&format!(
            "{} {problem}, or move it away once nothing uses its devices; \
             until then, allocations are refused",
            self.path().display()
        )))
    }

    /// Replaces the file if it is still the `expected` revision, and gives the new one.
    ///
    /// After this returns, the content survives a crash. Before that, the old content does.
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
