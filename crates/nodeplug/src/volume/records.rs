//! The directory that contains one record for each volume. Everything here blocks on the disk.
#![expect(
    clippy::disallowed_methods,
    reason = "its callers run on a blocking thread"
)]

use std::ffi::OsStr;
use std::fs;
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use nodeplug_util::disk;
use nodeplug_util::text::printable;
use nodeplug_wire::names::check_driver_name;

use super::layout::is_valid_name;
use super::machine::{Unsaved, Volume};
use super::record;
use crate::runtime::{Revision, StateFile, WriteError};

const SUFFIX: &str = ".json";
/// A record is about a kilobyte, plus about 200 bytes for each additional owner.
const MAX_BYTES: u64 = 16 << 20;
const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";
/// How many times a write is attempted when another program keeps replacing the file.
const MAX_TRIES: usize = 3;

#[derive(Debug, Clone)]
pub(super) struct Records {
    dir: PathBuf,
    boot_id: String,
}

/// The result of reading one volume's record.
pub(super) enum Found {
    Nothing,
    Volume(Box<Volume>, Revision),
    /// The message names the file, and says how to fix it.
    Unusable(String),
}

impl Records {
    pub(super) fn open(dir: PathBuf) -> Self {
        // Without a boot ID, a reboot is detected only through the missing mounts.
        let boot_id = fs::read_to_string(BOOT_ID).unwrap_or_default();
        let boot_id = boot_id.trim().to_owned();
        disk::remove_stale_temporaries(&dir, |file| Self::name_of(file.as_ref()).is_some());
        Self { dir, boot_id }
    }

    pub(super) fn dir(&self) -> &Path {
        &self.dir
    }

    /// Returns the name of the volume whose record has this file name.
    pub(super) fn name_of(file: &OsStr) -> Option<&str> {
        let name = file.to_str()?.strip_suffix(SUFFIX)?;
        is_valid_name(name).then_some(name)
    }

    /// Creates the directory if it is missing, and lists the volumes in it.
    pub(super) fn names(&self) -> io::Result<Vec<String>> {
        disk::create_dir_all(&self.dir)?;
        let mut names = Vec::new();
        for entry in fs::read_dir(&self.dir)? {
            names.extend(Self::name_of(&entry?.file_name()).map(String::from));
        }
        Ok(names)
    }

    pub(super) fn revision(&self, name: &str) -> io::Result<Revision> {
        self.file(name).revision()
    }

    pub(super) fn read(&self, name: &str) -> Found {
        let file = self.file(name);
        let unusable = |problem: String| {
            Found::Unusable(printable(&format!(
                "{} {problem}, or move it away once its volume is not mounted; \
                 until then, that volume is left untouched",
                file.path().display()
            )))
        };

        let (revision, bytes) = match file.read_with_revision(MAX_BYTES) {
            Ok(read) => read,
            Err(error) if error.kind() == ErrorKind::NotFound => return Found::Nothing,
            Err(error) => return unusable(format!("cannot be read ({error}). Fix that")),
        };
        match record::read(&bytes, &self.boot_id) {
            Ok(volume) if volume.name != name => {
                unusable("is the record of a volume with a different name. Rename it".into())
            }
            Ok(volume) if check_driver_name(&volume.driver).is_err() => {
                unusable("is damaged: its driver's name is not valid. Repair it".into())
            }
            Ok(volume) => Found::Volume(Box::new(volume), revision),
            Err(invalid) => unusable(invalid.to_string()),
        }
    }

    /// Writes a volume's record, or deletes it if the volume has been removed. Returns the new
    /// revision.
    ///
    /// The running host's state takes precedence over the file. A file that is not the `known`
    /// revision is therefore replaced, but is kept under another name.
    pub(super) fn save(&self, volume: &Volume, known: Revision) -> io::Result<Revision> {
        let file = self.file(&volume.name);
        let bytes = record::write(volume, &self.boot_id)?;
        for _ in 0..MAX_TRIES {
            let revision = file.set_aside_if_foreign(known, &bytes)?;
            if volume.is_removed() {
                file.remove()?;
                return Ok(Revision::Missing);
            }

            match file.replace(revision, |mut new| new.write_all(&bytes)) {
                // Results need no directory sync. If a power failure loses them, the previous
                // record still covers those calls.
                Ok(revision) if volume.unsaved == Unsaved::Results => return Ok(revision),
                Ok(revision) => return file.sync_dir().map(|()| revision),
                Err(WriteError::Io(error)) => return Err(error),
                Err(WriteError::Changed) => {}
            }
        }
        Err(io::Error::other("another program keeps changing it"))
    }

    pub(super) fn path(&self, name: &str) -> PathBuf {
        self.dir.join(format!("{name}{SUFFIX}"))
    }

    fn file(&self, name: &str) -> StateFile {
        StateFile::new(self.path(name))
    }
}
