//! Reads and atomically replaces files that must survive a crash. Everything in this module does
//! blocking I/O.
#![expect(
    clippy::disallowed_methods,
    reason = "the callers run on a blocking thread"
)]

use std::fs::{self, File, Metadata, OpenOptions};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::create::create_dir_all;
use crate::FileId;

/// The new content is written to a temporary file with this extra extension, which is then renamed.
const TEMPORARY_EXTENSION: &str = "new";

/// The path of a state file. The file does not have to exist.
#[derive(Debug, Clone)]
pub struct StateFile {
    path: PathBuf,
}

/// A fingerprint of a file's metadata, used to detect that the file has changed without reading it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Revision {
    /// The file does not exist.
    Missing,
    /// The file exists.
    Present {
        /// The inode, which changes when the file is replaced.
        file: FileId,
        /// The size in bytes.
        size: u64,
        /// The time of the last change to the content.
        mtime: Option<SystemTime>,
        /// The time of the last change to the inode, in seconds and nanoseconds. `cp -p` can
        /// restore an old mtime, but not an old ctime.
        ctime: (i64, i64),
    },
}

impl Revision {
    /// Returns the revision of the file that `metadata` describes.
    pub fn from_metadata(metadata: &Metadata) -> Self {
        Self::Present {
            file: FileId::from_metadata(metadata),
            size: metadata.size(),
            mtime: metadata.modified().ok(),
            ctime: (metadata.ctime(), metadata.ctime_nsec()),
        }
    }
}

/// The reason why a file was not replaced.
#[derive(Debug)]
pub enum WriteError {
    /// The file is not at the expected revision, so it contains changes that the caller has not
    /// read.
    Changed,
    /// A system call failed.
    Io(io::Error),
}

impl From<io::Error> for WriteError {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

impl StateFile {
    /// Refers to the file at `path`, without accessing the disk.
    pub fn new(path: PathBuf) -> Self {
        Self { path }
    }

    /// Returns the path of the file.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Returns the directory that contains the file.
    pub fn dir(&self) -> &Path {
        self.path.parent().unwrap_or(Path::new("/"))
    }

    /// Returns the current revision of the file.
    pub fn revision(&self) -> io::Result<Revision> {
        match fs::metadata(&self.path) {
            Ok(metadata) => Ok(Revision::from_metadata(&metadata)),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Revision::Missing),
            Err(error) => Err(error),
        }
    }

    /// Like [`read`](Self::read), but also returns the revision to pass to
    /// [`replace`](Self::replace).
    pub fn read_with_revision(&self, limit: u64) -> io::Result<(Revision, Vec<u8>)> {
        // Get the revision first, so that a change during the read is detected later.
        Ok((self.revision()?, self.read(limit)?))
    }

    /// Reads the whole file. Returns an error if it is not a regular file, or is larger than
    /// `limit` bytes.
    pub fn read(&self, limit: u64) -> io::Result<Vec<u8>> {
        let metadata = fs::metadata(&self.path)?;
        // Opening a FIFO would hang.
        if !metadata.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        if metadata.len() > limit {
            return Err(io::Error::other(format!("it is larger than {limit} bytes")));
        }
        let mut bytes = Vec::new();
        File::open(&self.path)?.read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    /// Replaces the file if it is still at the `expected` revision, and returns the new revision.
    ///
    /// After a power failure, the file has either the old content or the new content. Once
    /// [`sync_dir`](Self::sync_dir) has returned, it is guaranteed to have the new content.
    pub fn replace(
        &self,
        expected: Revision,
        write: impl FnOnce(&File) -> io::Result<()>,
    ) -> Result<Revision, WriteError> {
        let temporary = self.path.with_added_extension(TEMPORARY_EXTENSION);
        let result = self.replace_through(&temporary, expected, write);
        if result.is_err() {
            // Ignore errors, since the temporary file may not have been created.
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
        let file = create_fresh_file(temporary)?;
        write(&file)?;
        file.sync_all()?;

        // Check the revision after the sync, which takes long enough for someone to restore a
        // backup in the meantime.
        if self.revision()? != expected {
            return Err(WriteError::Changed);
        }
        super::swap::swap_in(temporary, &self.path, expected)?;
        // The temporary path now refers to the old file. If this removal fails, the next write
        // removes the file.
        let _ = fs::remove_file(temporary);
        Ok(Revision::from_metadata(&file.metadata()?))
    }

    /// Moves the file aside if someone else has written it, and returns the revision to pass to
    /// [`replace`](Self::replace).
    ///
    /// The file counts as someone else's if it is not at the `known` revision and does not contain
    /// `our_content`. It is then renamed with a `found-…` extension, so that it is not overwritten.
    pub fn set_aside_if_foreign(
        &self,
        known: Revision,
        our_content: &[u8],
    ) -> io::Result<Revision> {
        let revision = self.revision()?;
        if revision == known || revision == Revision::Missing {
            return Ok(revision);
        }
        // The revision also changes if only the file's timestamps or mode were modified, so compare
        // the content too.
        if self
            .read(our_content.len() as u64)
            .is_ok_and(|found| found == our_content)
        {
            return Ok(revision);
        }

        let extension = format!("found-{:08x}", fastrand::u32(..));
        let aside = self.path.with_added_extension(extension);
        fs::rename(&self.path, &aside)?;
        tracing::warn!(
            path = ?aside,
            "another process changed a record while the host was running; the changed file was moved aside"
        );
        Ok(Revision::Missing)
    }

    /// Removes the file, and syncs its directory. A missing file is not an error.
    pub fn remove(&self) -> io::Result<()> {
        match fs::remove_file(&self.path) {
            Ok(()) => self.sync_dir(),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            Err(error) => Err(error),
        }
    }

    /// Syncs the parent directory. A rename or a removal is durable only after this.
    pub fn sync_dir(&self) -> io::Result<()> {
        File::open(self.dir())?.sync_all()
    }
}

/// Removes the temporary files left in `dir` by processes that were killed during a write. Call
/// this before the first write to that directory.
///
/// `is_state_file` receives the name of the file that each temporary file was meant to replace. The
/// temporary file is removed only if that returns `true`, which protects other programs' files in
/// the same directory. Errors are ignored, since a leftover file only wastes space.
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

/// Creates a new file at `path`. An existing file is removed and not opened, since it may be a
/// symlink or belong to another user.
fn create_fresh_file(path: &Path) -> io::Result<File> {
    let _ = fs::remove_file(path);
    OpenOptions::new()
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(path)
}
