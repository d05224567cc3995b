//! Writes and removes one host's files in a CDI directory. All of this blocks on the disk.
#![expect(
    clippy::disallowed_methods,
    reason = "the callers run on a thread for the disk"
)]

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use nodeplug::device::{self, Allocation};
use nodeplug_wire::disk::{self, Revision, StateFile};

use super::spec::Names;
use super::vendor::{self, VendorSpecs};

/// Why each file could not be written, by its name.
pub(super) type WriteFailures = BTreeMap<String, io::Error>;

/// What one [`Files::update`] has to do beyond the usual.
#[derive(Default)]
pub(super) struct Pass {
    /// A file to check even if it was written before.
    pub(super) verify: Option<String>,
    /// The files of allocations that are known to have been released.
    pub(super) released: BTreeSet<String>,
}

#[derive(Debug)]
pub(super) struct Files {
    dir: PathBuf,
    names: Names,
    /// The files that may exist, each with its allocation and revision if it was up to date then.
    present: BTreeMap<String, Option<(Allocation, Revision)>>,
}

impl Files {
    pub(super) fn new(dir: PathBuf, names: Names) -> Self {
        let present = BTreeMap::new();
        Self {
            dir,
            names,
            present,
        }
    }

    /// Removes the files of released allocations, and then writes those that are missing.
    ///
    /// Removing comes first, since it needs no free space. If it fails, nothing is written: a new
    /// file could give a second container the device that the old file still offers.
    pub(super) fn update(
        &mut self,
        devices: &device::Manager,
        pass: &Pass,
    ) -> io::Result<WriteFailures> {
        // While the allocation file cannot be used, a device that seems released may be in use.
        let are_allocations_complete = devices.warning().is_none();
        let allocations = devices.allocations().into_iter();
        let wanted = BTreeMap::from_iter(allocations.map(|one| (self.names.file(&one), one)));

        // Somebody may have deleted a file, or restored that of a released allocation.
        if !self.dir.is_dir() {
            disk::create_dir_all(&self.dir)?;
        }
        let mut present = BTreeMap::new();
        for name in list(&self.dir, &self.names)? {
            let written = self.present.remove(&name).flatten();
            present.insert(name, written);
        }
        let is_obsolete = |name: &String, _: &mut _| {
            !wanted.contains_key(name) && (are_allocations_complete || pass.released.contains(name))
        };
        for (name, _) in present.extract_if(.., is_obsolete) {
            remove(&self.dir.join(name))?;
        }

        let mut failures = WriteFailures::new();
        let vendor_specs = VendorSpecs::new(&self.dir, &self.names);
        for (name, allocation) in wanted {
            let written = present.entry(name.clone()).or_default();
            let file = StateFile::new(self.dir.join(&name));
            let is_unchanged = written.as_ref().is_some_and(|(known, revision)| {
                *known == allocation && file.revision().ok() == Some(*revision)
            });
            let may_be_outdated = !is_unchanged
                || pass.verify.as_ref() == Some(&name)
                || vendor::is_needed_by(&allocation);
            if !may_be_outdated {
                continue;
            }
            *written = match self.write(&name, &allocation, &vendor_specs) {
                Ok(()) => file.revision().ok().map(|revision| (allocation, revision)),
                Err(error) => {
                    failures.insert(name, error);
                    None
                }
            };
        }
        self.present = present;
        Ok(failures)
    }

    fn write(&self, name: &str, allocation: &Allocation, specs: &VendorSpecs) -> io::Result<()> {
        let path = self.dir.join(name);
        let edits = match specs.edits_for(allocation) {
            Ok(edits) => edits,
            Err(error) => {
                // The old file has edits that the plugin has withdrawn. With no file, the engine
                // refuses the name.
                remove(&path)?;
                return Err(error);
            }
        };
        let content = format!("{:#}\n", self.names.spec(allocation, &edits));
        let existing = StateFile::new(path.clone()).read(content.len() as u64);
        if existing.is_ok_and(|existing| existing == content.as_bytes()) {
            return Ok(());
        }

        // An engine reads only `.json` and `.yaml` files, so it never sees half of one.
        let temporary = path.with_extension("new");
        remove(&temporary)?;
        let mut options = File::options();
        let mut file = options
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(&temporary)?;
        let written = file.write_all(content.as_bytes());
        let result = written.and_then(|()| fs::rename(&temporary, path));
        if result.is_err() {
            // The first error is the one to report.
            let _ = remove(&temporary);
        }
        result
    }
}

/// Fails if every user can write to `dir`. Any user could then give a container the node's files.
pub(super) fn check_protected(dir: &Path) -> io::Result<()> {
    disk::check_not_world_writable(dir).map_err(io::Error::other)
}

/// Removes all of one host's files from `dir`, which need not exist.
pub(super) fn remove_all(dir: &Path, names: &Names) -> io::Result<()> {
    match list(dir, names) {
        Ok(files) => files.iter().try_for_each(|name| remove(&dir.join(name))),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        Err(error) => Err(error),
    }
}

fn list(dir: &Path, names: &Names) -> io::Result<Vec<String>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(dir)? {
        files.extend(entry?.file_name().into_string().ok());
    }
    files.retain(|name| names.is_own_file(name));
    Ok(files)
}

fn remove(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        result => result,
    }
}
