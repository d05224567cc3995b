//! The directory that has a record for each volume. All of this blocks on the disk.
#![expect(
    clippy::disallowed_methods,
    reason = "its callers run on a thread for the disk"
)]

use std::ffi::OsStr;
use std::fs;
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use nodeplug_wire::disk;
use nodeplug_wire::names::check_driver_name;
use nodeplug_wire::text::printable;

use super::layout::is_valid_name;
use super::machine::{Unsaved, Volume};
use super::record;
use crate::runtime::{Revision, StateFile, WriteError};

const SUFFIX: &str = ".json";
/// A record is about a kilobyte, and each further owner adds a fifth of that.
const MAX_BYTES: u64 = 16 << 20;
const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";
/// How often a write starts again because somebody has replaced the file meanwhile.
const MAX_TRIES: usize = 3;

#[derive(Debug, Clone)]
pub(super) struct Records {
    dir: PathBuf,
    boot_id: String,
}

/// What is under one name.
pub(super) enum Found {
    Nothing,
    Volume(Box<Volume>, Revision),
    /// The message names the file, and says what to do.
    Unusable(String),
}

impl Records {
    pub(super) fn open(dir: PathBuf) -> Self {
        // Without it, a reboot shows only in the mounts that are gone.
        let boot_id = fs::read_to_string(BOOT_ID).unwrap_or_default();
        let boot_id = boot_id.trim().to_owned();
        disk::remove_stale_temporaries(&dir, |file| Self::name_of(file.as_ref()).is_some());
        Self { dir, boot_id }
    }

    pub(super) fn dir(&self) -> &Path {
        &self.dir
    }

    /// The volume whose record has this file name.
    pub(super) fn name_of(file: &OsStr) -> Option<&str> {
        let name = file.to_str()?.strip_suffix(SUFFIX)?;
        is_valid_name(name).then_some(name)
    }

    /// Makes the directory if it is missing, and lists the volumes in it.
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
                 until then, that volume is left as it is",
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
                unusable("is the record of a volume with another name. Rename it".into())
            }
            Ok(volume) if check_driver_name(&volume.driver).is_err() => {
                unusable("is damaged: its driver's name is not valid. Repair it".into())
            }
            Ok(volume) => Found::Volume(Box::new(volume), revision),
            Err(invalid) => unusable(invalid.to_string()),
        }
    }

    /// Writes a volume's record, or removes it if the volume is gone. Gives the new revision.
    ///
    /// The host knows better than any file what it has done. So one that is not the `known`
    /// revision gives way, but is kept under another name.
    pub(super) fn save(&self, volume: &Volume, known: Revision) -> io::Result<Revision> {
        let file = self.file(&volume.name);
        let bytes = record::write(volume, &self.boot_id)?;
        for _ in 0..MAX_TRIES {
            let revision = file.set_aside_if_foreign(known, &bytes)?;
            if volume.is_gone() {
                file.remove()?;
                return Ok(Revision::Missing);
            }

            match file.replace(revision, |mut new| new.write_all(&bytes)) {
                // If a power failure takes back mere results, the record before still covers them.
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
