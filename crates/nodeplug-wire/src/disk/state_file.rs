//! Reads and replaces a file that has to survive a crash. All of this blocks on the disk.
#![expect(
    clippy::disallowed_methods,
    reason = "its callers run on a thread for the disk"
)]

use std::fs::{self, File, Metadata, OpenOptions};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::create::create_dir_all;
use crate::FileId;

/// A file's new content is written under its name with this extension added, and then renamed.
const TEMPORARY_EXTENSION: &str = "new";

/// The place of a file, whether or not one is there.
#[derive(Debug, Clone)]
pub struct StateFile {
    path: PathBuf,
}

/// Tells what a file holds now from what it held before, without reading it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Revision {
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
    pub fn of(metadata: &Metadata) -> Self {
        Self::Present {
            file: FileId::of(metadata),
            size: metadata.size(),
            modified: metadata.modified().ok(),
            changed: (metadata.ctime(), metadata.ctime_nsec()),
        }
    }
}

/// Why a file was not replaced.
#[derive(Debug)]
pub enum WriteError {
    /// It is not the revision that was expected, so it holds what has not been taken in.
    Changed,
    Io(io::Error),
}

impl From<io::Error> for WriteError {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

impl StateFile {
    pub fn new(path: PathBuf) -> Self {
        Self { path }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn dir(&self) -> &Path {
        self.path.parent().unwrap_or(Path::new("/"))
    }

    pub fn revision(&self) -> io::Result<Revision> {
        match fs::metadata(&self.path) {
            Ok(metadata) => Ok(Revision::of(&metadata)),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Revision::Missing),
            Err(error) => Err(error),
        }
    }

    /// Like [`read`](Self::read), with the revision to replace it by.
    pub fn read_with_revision(&self, limit: u64) -> io::Result<(Revision, Vec<u8>)> {
        // The revision comes first, so that a change during the read shows later.
        Ok((self.revision()?, self.read(limit)?))
    }

    /// Reads it whole, if it has at most `limit` bytes.
    pub fn read(&self, limit: u64) -> io::Result<Vec<u8>> {
        let metadata = fs::metadata(&self.path)?;
        // Opening a FIFO would hang.
        if !metadata.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        if metadata.len() > limit {
            return Err(io::Error::other(format!("it is over {limit} bytes")));
        }
        let mut bytes = Vec::new();
        File::open(&self.path)?.read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    /// Replaces the file if it is still the `expected` revision, and gives the new one.
    ///
    /// A power failure leaves the old content or the new one. After [`sync_dir`](Self::sync_dir),
    /// it leaves the new one.
    pub fn replace(
        &self,
        expected: Revision,
        write: impl FnOnce(&File) -> io::Result<()>,
    ) -> Result<Revision, WriteError> {
        let temporary = self.path.with_added_extension(TEMPORARY_EXTENSION);
        let result = self.replace_through(&temporary, expected, write);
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
        write: impl FnOnce(&File) -> io::Result<()>,
    ) -> Result<Revision, WriteError> {
        create_dir_all(self.dir())?;
        let file = create(temporary)?;
        write(&file)?;
        file.sync_all()?;

        // The sync takes long enough for somebody to put a backup in place.
        if self.revision()? != expected {
            return Err(WriteError::Changed);
        }
        super::swap::swap_in(temporary, &self.path, expected)?;
        // This is now the old file. If it stays, the next write removes it.
        let _ = fs::remove_file(temporary);
        Ok(Revision::of(&file.metadata()?))
    }

    /// Gives the revision to replace. A file that is neither the `known` one nor has `our` content
    /// is somebody else's, and is kept under another name.
    pub fn set_aside_if_foreign(&self, known: Revision, our: &[u8]) -> io::Result<Revision> {
        let revision = self.revision()?;
        if revision == known || revision == Revision::Missing {
            return Ok(revision);
        }
        // Only its times or its mode may have changed.
        if self.read(our.len() as u64).is_ok_and(|found| found == our) {
            return Ok(revision);
        }

        let ending = format!("found-{:08x}", fastrand::u32(..));
        let aside = self.path.with_added_extension(ending);
        fs::rename(&self.path, &aside)?;
        tracing::warn!(
            path = ?aside,
            "somebody has changed a record under the host, and their file is kept aside"
        );
        Ok(Revision::Missing)
    }

    pub fn remove(&self) -> io::Result<()> {
        match fs::remove_file(&self.path) {
            Ok(()) => self.sync_dir(),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            Err(error) => Err(error),
        }
    }

    /// A rename or a removal is on disk only once its directory is synced.
    pub fn sync_dir(&self) -> io::Result<()> {
        File::open(self.dir())?.sync_all()
    }
}

/// Removes the temporary files that killed writers have left in `dir`. Call it before the first
/// write there.
///
/// `is_state_file` gets the name of the file that each was to replace, so that other programs'
/// files in the same directory stay. Errors are ignored, since such a file only wastes space.
pub fn remove_stale_temporaries(dir: &Path, is_state_file: impl Fn(&str) -> bool) {
    for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
        if let Some(name) = entry.file_name().to_str()
            && let Some((replaced, TEMPORARY_EXTENSION)) = name.rsplit_once('.')
            && is_state_file(replaced)
        {
            let _ = fs::remove_file(entry.path());
        }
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
