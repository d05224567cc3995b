//! The mock's storage: each volume has a directory, and a file that records its size.
//! The methods of `StoredVolume` do blocking I/O.
#![expect(
    clippy::disallowed_methods,
    reason = "the callers run on a blocking thread"
)]

use std::fs;
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use nodeplug_sdk::Failure;
use nodeplug_util::disk;

use super::failure::error_with_path;

/// The directory for the mock's own files. It cannot collide with a volume, because no volume ID
/// starts with a dot.
const INTERNAL_DIR: &str = ".own";

/// The directory that contains all volumes.
#[derive(Clone)]
pub(super) struct Store {
    dir: PathBuf,
}

/// The paths of one volume, whether or not the volume exists.
pub(super) struct StoredVolume {
    pub(super) dir: PathBuf,
    size_file: PathBuf,
}

impl Store {
    pub(super) fn new(dir: PathBuf) -> Self {
        Self { dir }
    }

    /// Returns a volume's paths. Rejects an ID that would escape the store's directory.
    pub(super) fn volume(&self, id: &str) -> Result<StoredVolume, Failure> {
        let is_single_component = Path::new(id).file_name().is_some_and(|name| name == id);
        if !is_single_component || id.starts_with('.') {
            return Err(Failure::invalid_argument(
                "the volume's ID must be the name of a directory, without a leading dot",
            ));
        }
        Ok(StoredVolume {
            dir: self.dir.join(id),
            size_file: self.dir.join(INTERNAL_DIR).join("sizes").join(id),
        })
    }

    /// Returns the directory for the mock's temporary mounts.
    pub(super) fn scratch_dir(&self) -> PathBuf {
        self.dir.join(INTERNAL_DIR).join("scratch")
    }
}

impl StoredVolume {
    pub(super) fn check_exists(&self) -> io::Result<()> {
        fs::metadata(&self.dir).map_err(|error| error_with_path(&self.dir, error))?;
        Ok(())
    }

    pub(super) fn create(&self) -> io::Result<()> {
        disk::create_dir_all(&self.dir).map_err(|error| error_with_path(&self.dir, error))
    }

    /// Returns the recorded size. The size is not enforced.
    pub(super) fn size(&self) -> Option<u64> {
        fs::read_to_string(&self.size_file).ok()?.parse().ok()
    }

    pub(super) fn set_size(&self, bytes: u64) -> io::Result<()> {
        let file = &self.size_file;
        disk::create_dir_all(file.parent().unwrap_or(file))
            .and_then(|()| write!(disk::create_file(file)?, "{bytes}"))
            .map_err(|error| error_with_path(file, error))
    }

    pub(super) fn delete(&self) -> io::Result<()> {
        ignore_not_found(fs::remove_dir_all(&self.dir), &self.dir)?;
        ignore_not_found(fs::remove_file(&self.size_file), &self.size_file)
    }
}

fn ignore_not_found(result: io::Result<()>, path: &Path) -> io::Result<()> {
    match result {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(error_with_path(path, error)),
        _ => Ok(()),
    }
}
