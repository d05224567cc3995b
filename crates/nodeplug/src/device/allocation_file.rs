//! Reading and replacing one file of allocations. All of this blocks on the disk.
#![expect(
    clippy::disallowed_methods,
    reason = "its callers run on a thread for the disk"
)]

use std::fmt::Display;
use std::fs::{self, File, Metadata, OpenOptions};
use std::io::{self, BufWriter, ErrorKind, Read};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use nodeplug_wire::text::printable;
use nodeplug_wire::{FileId, disk};

use super::file_content::FileContent;

/// Few calls write a large file, and the buffer stays in the processor's cache.
const WRITE_BUFFER: usize = 256 << 10;

/// The place of a file, whether or not one is there.
#[derive(Debug, Clone)]
pub(super) struct AllocationFile {
    path: PathBuf,
}

/// Tells what a file holds now from what it held before, without reading it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Revision {
    Missing,
    Present {
        file: FileId,
        size: u64,
        modified: Option<SystemTime>,
        /// `cp -p` sets the time of modification back, and cannot do that to this one.
        changed: (i64, i64),
    },
}

impl Revision {
    pub(super) fn of(metadata: &Metadata) -> Self {
        Self::Present {
            file: FileId::of(metadata),
            size: metadata.size(),
            modified: metadata.modified().ok(),
            changed: (metadata.ctime(), metadata.ctime_nsec()),
        }
    }
}

/// Why a file cannot be used, as a message that names it and says what to do.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Unusable(pub(super) String);

/// Why a file was not replaced.
#[derive(Debug)]
pub(super) enum WriteError {
    /// It is not the revision that was expected, so it holds what has not been taken in.
    Changed,
    Io(io::Error),
}

impl From<io::Error> for WriteError {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

impl AllocationFile {
    pub(super) fn new(path: PathBuf) -> Self {
        Self { path }
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    pub(super) fn revision(&self) -> io::Result<Revision> {
        match fs::metadata(&self.path) {
            Ok(metadata) => Ok(Revision::of(&metadata)),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Revision::Missing),
            Err(error) => Err(error),
        }
    }

    /// A file that is not there has no content. One that cannot be used is an error, since its
    /// devices may be in use.
    pub(super) fn read(&self) -> Result<FileContent, Unusable> {
        match self.read_bytes() {
            Ok(bytes) => FileContent::parse(&bytes).map_err(|error| self.unusable(error)),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(FileContent::default()),
            Err(error) => Err(self.unreadable(&error)),
        }
    }

    fn read_bytes(&self) -> io::Result<Vec<u8>> {
        // Opening a FIFO would hang.
        if !fs::metadata(&self.path)?.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        let mut bytes = Vec::new();
        File::open(&self.path)?.read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    pub(super) fn unreadable(&self, error: &io::Error) -> Unusable {
        self.unusable(format!("cannot be read ({error}). Mend that"))
    }

    /// `problem` says what is wrong with the file, and then how to mend it.
    fn unusable(&self, problem: impl Display) -> Unusable {
        Unusable(printable(&format!(
            "{} {problem}, or move it away once nothing uses its devices; \
             until then, allocations are refused",
            self.path.display()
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
        let temporary = self.path.with_added_extension("new");
        let result = self.replace_through(&temporary, expected, content);
        if result.is_err() {
            // The failure may have come before it was made.
            let _ = fs::remove_file(&temporary);
        }
        result
    }

    fn replace_through(
        &self,
        temporary: &Path,
        expected: Revision,
        content: &FileContent,
    ) -> Result<Revision, WriteError> {
        disk::create_dir_all(self.dir())?;
        let file = create(temporary)?;
        let mut writer = BufWriter::with_capacity(WRITE_BUFFER, &file);
        content.write_json(&mut writer)?;
        writer.into_inner().map_err(io::Error::from)?;
        file.sync_all()?;

        // The sync takes long enough for somebody to put a backup in place.
        if self.revision()? != expected {
            return Err(WriteError::Changed);
        }
        fs::rename(temporary, &self.path)?;
        let revision = Revision::of(&file.metadata()?);
        self.sync_dir()?;
        Ok(revision)
    }

    pub(super) fn remove(&self) -> io::Result<()> {
        match fs::remove_file(&self.path) {
            Ok(()) => self.sync_dir(),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            Err(error) => Err(error),
        }
    }

    pub(super) fn dir(&self) -> &Path {
        self.path.parent().unwrap_or(Path::new("/"))
    }

    /// A rename or a removal is on disk only once its directory is synced.
    fn sync_dir(&self) -> io::Result<()> {
        File::open(self.dir())?.sync_all()
    }
}

/// What a crash has left at the path is not opened, since it may be a symlink or another's file.
fn create(path: &Path) -> io::Result<File> {
    let _ = fs::remove_file(path);
    OpenOptions::new()
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(path)
}
