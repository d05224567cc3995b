//! Reading and replacing the allocation file. All of this blocks on the disk.

use std::fmt::Display;
use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use nodeplug_wire::text::printable;

use super::error::Error;
use super::file_content::FileContent;

/// The place of the allocation file, whether or not one is there.
#[derive(Debug, Clone)]
pub(super) struct AllocationFile {
    path: PathBuf,
}

impl AllocationFile {
    pub(super) fn new(path: PathBuf) -> Self {
        Self {
            path: std::path::absolute(&path).unwrap_or(path),
        }
    }

    pub(super) fn exists(&self) -> bool {
        self.path.exists()
    }

    /// A file that is not there has no content. One that cannot be used is an error, since its
    /// devices may be in use.
    pub(super) fn read(&self) -> Result<FileContent, Error> {
        match self.read_bytes() {
            Ok(bytes) => FileContent::parse(&bytes).map_err(|error| self.unusable(error)),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(FileContent::default()),
            Err(error) => Err(self.unusable(format!("cannot be read ({error}). Mend that"))),
        }
    }

    fn read_bytes(&self) -> io::Result<Vec<u8>> {
        // Opening a FIFO would hang.
        if !fs::metadata(&self.path)?.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        fs::read(&self.path)
    }

    /// `problem` says what is wrong with the file, and then how to mend it.
    fn unusable(&self, problem: impl Display) -> Error {
        let message = format!(
            "{} {problem}, or move it away once nothing uses its devices; \
             until then, allocations are refused",
            self.path.display()
        );
        Error::UnusableFile(printable(&message))
    }

    /// After this returns, the content survives a crash. Before that, the old content does.
    pub(super) fn write(&self, content: &FileContent) -> Result<(), Error> {
        let temporary = self.path.with_added_extension("new");
        if let Err(error) = self.replace(content, &temporary) {
            // The failure may have come before it was made.
            let _ = fs::remove_file(&temporary);
            return Err(Error::Write(self.path.clone(), error));
        }
        Ok(())
    }

    fn replace(&self, content: &FileContent, temporary: &Path) -> io::Result<()> {
        let dir = self.path.parent().unwrap_or(Path::new("/"));
        fs::create_dir_all(dir)?;
        let mut file = OpenOptions::new()
            .write(true)
            .create(true)
            .truncate(true)
            .mode(0o600)
            .open(temporary)?;
        file.write_all(&content.to_json()?)?;
        file.sync_all()?;
        fs::rename(temporary, &self.path)?;
        // A rename is on disk only once its directory is synced.
        File::open(dir)?.sync_all()
    }
}
