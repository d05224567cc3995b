//! The mock's storage: each volume has a directory, and a file that records its size. A snapshot is
//! stored like a volume, and has another file that names its source. Every method that returns an
//! `io::Result` does blocking I/O.
#![expect(
    clippy::disallowed_methods,
    reason = "the callers run on a blocking thread"
)]

use std::fs;
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use nodeplug_sdk::Failure;
use nodeplug_util::disk;

use super::copy::copy_tree;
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
    /// Contains the ID of the volume or the snapshot that this is a copy of.
    source_file: PathBuf,
    /// Where a copy is built before it is renamed to `dir`.
    unfinished_dir: PathBuf,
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
                "the ID must be the name of a directory, without a leading dot",
            ));
        }
        let internal_path = |kind: &str| self.dir.join(INTERNAL_DIR).join(kind).join(id);
        Ok(StoredVolume {
            dir: self.dir.join(id),
            size_file: internal_path("sizes"),
            source_file: internal_path("sources"),
            unfinished_dir: internal_path("unfinished"),
        })
    }

    /// Returns the store that contains the snapshots.
    pub(super) fn snapshots(&self) -> Self {
        Self::new(self.dir.join(INTERNAL_DIR).join("snapshots"))
    }

    /// Returns every volume with its ID.
    pub(super) fn list(&self) -> io::Result<Vec<(String, StoredVolume)>> {
        disk::create_dir_all(&self.dir)?;
        let mut volumes = Vec::new();
        for entry in fs::read_dir(&self.dir)? {
            if let Ok(id) = entry?.file_name().into_string()
                && let Ok(volume) = self.volume(&id)
            {
                volumes.push((id, volume));
            }
        }
        Ok(volumes)
    }

    pub(super) fn available_bytes(&self) -> io::Result<u64> {
        disk::create_dir_all(&self.dir)?;
        let stats = rustix::fs::statvfs(&self.dir)?;
        Ok(stats.f_bavail.saturating_mul(stats.f_frsize))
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
        write_file(&self.size_file, &bytes.to_string())
    }

    /// Returns the ID of a copy's source, and the time at which the copy was made.
    pub(super) fn source(&self) -> io::Result<(String, SystemTime)> {
        let file = &self.source_file;
        Ok((fs::read_to_string(file)?, fs::metadata(file)?.modified()?))
    }

    pub(super) fn set_source(&self, volume_id: &str) -> io::Result<()> {
        write_file(&self.source_file, volume_id)
    }

    /// Creates the directory as a copy of `source`. It appears only when the copy is complete.
    pub(super) fn copy_from(&self, source: &Self) -> io::Result<()> {
        source.check_exists()?;
        let unfinished = &self.unfinished_dir;
        ignore_not_found(fs::remove_dir_all(unfinished), unfinished)?;
        copy_tree(&source.dir, unfinished)
            .and_then(|()| fs::rename(unfinished, &self.dir))
            .map_err(|error| error_with_path(&self.dir, error))
    }

    pub(super) fn delete(&self) -> io::Result<()> {
        for dir in [&self.dir, &self.unfinished_dir] {
            ignore_not_found(fs::remove_dir_all(dir), dir)?;
        }
        ignore_not_found(fs::remove_file(&self.source_file), &self.source_file)?;
        ignore_not_found(fs::remove_file(&self.size_file), &self.size_file)
    }
}

fn write_file(file: &Path, text: &str) -> io::Result<()> {
    disk::create_dir_all(file.parent().unwrap_or(file))
        .and_then(|()| disk::create_file(file)?.write_all(text.as_bytes()))
        .map_err(|error| error_with_path(file, error))
}

fn ignore_not_found(result: io::Result<()>, path: &Path) -> io::Result<()> {
    match result {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(error_with_path(path, error)),
        _ => Ok(()),
    }
}
