//! The mock's volumes: a directory for each, and a file that has its size. This blocks on the disk.
#![expect(
    clippy::disallowed_methods,
    reason = "the callers run on a thread for the disk"
)]

use std::fs;
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use nodeplug_sdk::Failure;
use nodeplug_wire::disk;

use super::failure::at;

/// No volume has this ID, since none starts with a dot.
const OWN_FILES: &str = ".own";

/// The directory that has all the volumes.
#[derive(Clone)]
pub(super) struct Store {
    dir: PathBuf,
}

/// The place of one volume, whether or not it exists.
pub(super) struct StoredVolume {
    pub(super) dir: PathBuf,
    size_file: PathBuf,
}

impl Store {
    pub(super) fn in_dir(dir: PathBuf) -> Self {
        Self { dir }
    }

    /// Refuses an ID that would lead elsewhere.
    pub(super) fn volume(&self, id: &str) -> Result<StoredVolume, Failure> {
        let is_one_name = Path::new(id).file_name().is_some_and(|name| name == id);
        if !is_one_name || id.starts_with('.') {
            return Err(Failure::invalid_argument(
                "the volume's ID must be the name of a directory, with no dot in front",
            ));
        }
        Ok(StoredVolume {
            dir: self.dir.join(id),
            size_file: self.dir.join(OWN_FILES).join("sizes").join(id),
        })
    }

    /// Where the mock may mount for a moment.
    pub(super) fn scratch_dir(&self) -> PathBuf {
        self.dir.join(OWN_FILES).join("scratch")
    }
}

impl StoredVolume {
    pub(super) fn require(&self) -> io::Result<()> {
        fs::metadata(&self.dir).map_err(|error| at(&self.dir, error))?;
        Ok(())
    }

    pub(super) fn create(&self) -> io::Result<()> {
        disk::create_dir_all(&self.dir).map_err(|error| at(&self.dir, error))
    }

    /// What it was given. Nothing holds a directory to that.
    pub(super) fn size(&self) -> Option<u64> {
        fs::read_to_string(&self.size_file).ok()?.parse().ok()
    }

    pub(super) fn set_size(&self, bytes: u64) -> io::Result<()> {
        let file = &self.size_file;
        disk::create_dir_all(file.parent().unwrap_or(file))
            .and_then(|()| write!(disk::create_file(file)?, "{bytes}"))
            .map_err(|error| at(file, error))
    }

    pub(super) fn delete(&self) -> io::Result<()> {
        unless_it_is_gone(fs::remove_dir_all(&self.dir), &self.dir)?;
        unless_it_is_gone(fs::remove_file(&self.size_file), &self.size_file)
    }
}

fn unless_it_is_gone(removed: io::Result<()>, path: &Path) -> io::Result<()> {
    match removed {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(at(path, error)),
        _ => Ok(()),
    }
}
