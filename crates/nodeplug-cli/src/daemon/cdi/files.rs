//! Writes and removes one host's files in a CDI directory. These functions do blocking I/O.
#![expect(
    clippy::disallowed_methods,
    reason = "the callers run on a blocking thread"
)]

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use nodeplug::device::{self, Allocation};
use nodeplug_util::disk::{self, Revision, StateFile};

use super::spec::Names;
use super::vendor::{self, VendorSpecs};

/// The error for each file that could not be written, keyed by file name.
pub(super) type WriteFailures = BTreeMap<String, io::Error>;

/// Additional work for one call of [`Files::update`].
#[derive(Default)]
pub(super) struct UpdateOptions {
    /// A file whose content must be checked even if it seems up to date.
    pub(super) file_to_verify: Option<String>,
    /// The files of allocations that are known to have been released.
    pub(super) released_files: BTreeSet<String>,
}

#[derive(Debug)]
pub(super) struct Files {
    dir: PathBuf,
    names: Names,
    /// The files that may exist, keyed by name. If a file was up to date after the last update, the
    /// value holds the allocation that the file describes, and the file's revision.
    known_files: BTreeMap<String, Option<(Allocation, Revision)>>,
}

impl Files {
    pub(super) fn new(dir: PathBuf, names: Names) -> Self {
        let known_files = BTreeMap::new();
        Self {
            dir,
            names,
            known_files,
        }
    }

    /// Removes the files of released allocations, and then writes each file that is missing or
    /// outdated.
    ///
    /// Removal comes first, because it needs no free space. If a removal fails, nothing is written:
    /// a new file could give a second container the device that the old file still exposes.
    pub(super) fn update(
        &mut self,
        devices: &device::Manager,
        update_options: &UpdateOptions,
    ) -> io::Result<WriteFailures> {
        // While the device manager's allocation file is unusable, its list of allocations may be
        // incomplete. A device that is not in the list may still be in use, so its CDI file is
        // removed only if it is in `released_files`.
        let are_allocations_complete = devices.warning().is_none();
        let allocations = devices.allocations().into_iter();
        let wanted_files = BTreeMap::from_iter(
            allocations.map(|allocation| (self.names.file_name(&allocation), allocation)),
        );

        // List the directory each time. A file may have been deleted, or the file of a released
        // allocation may have been restored.
        if !self.dir.is_dir() {
            disk::create_dir_all(&self.dir)?;
        }
        let mut known_files = BTreeMap::new();
        for name in list_own_files(&self.dir, &self.names)? {
            let last_written = self.known_files.remove(&name).flatten();
            known_files.insert(name, last_written);
        }
        let is_obsolete = |name: &String, _: &mut _| {
            !wanted_files.contains_key(name)
                && (are_allocations_complete || update_options.released_files.contains(name))
        };
        for (name, _) in known_files.extract_if(.., is_obsolete) {
            remove_if_exists(&self.dir.join(name))?;
        }

        let mut failures = WriteFailures::new();
        let vendor_specs = VendorSpecs::new(&self.dir, &self.names);
        for (name, allocation) in wanted_files {
            let last_written = known_files.entry(name.clone()).or_default();
            let file = StateFile::new(self.dir.join(&name));
            let is_unchanged =
                last_written
                    .as_ref()
                    .is_some_and(|(written_allocation, revision)| {
                        *written_allocation == allocation && file.revision().ok() == Some(*revision)
                    });
            let may_be_outdated = !is_unchanged
                || update_options.file_to_verify.as_ref() == Some(&name)
                || vendor::uses_vendor_specs(&allocation);
            if !may_be_outdated {
                continue;
            }
            *last_written = match self.write(&name, &allocation, &vendor_specs) {
                Ok(()) => file.revision().ok().map(|revision| (allocation, revision)),
                Err(error) => {
                    failures.insert(name, error);
                    None
                }
            };
        }
        self.known_files = known_files;
        Ok(failures)
    }

    fn write(&self, name: &str, allocation: &Allocation, specs: &VendorSpecs) -> io::Result<()> {
        let path = self.dir.join(name);
        let edits = match specs.collect_edits(allocation) {
            Ok(edits) => edits,
            Err(error) => {
                // Remove the old file, because it contains edits that the plugin no longer defines.
                // The container engine then rejects the device name instead of applying stale
                // edits.
                remove_if_exists(&path)?;
                return Err(error);
            }
        };
        let content = format!("{:#}\n", self.names.build_spec(allocation, &edits));
        let existing = StateFile::new(path.clone()).read(content.len() as u64);
        if existing.is_ok_and(|existing| existing == content.as_bytes()) {
            return Ok(());
        }

        // Write to a `.new` file and rename it. Container engines read only `.json` and `.yaml`
        // files, so they never see a partial file.
        let temporary = path.with_extension("new");
        remove_if_exists(&temporary)?;
        let mut options = File::options();
        let mut file = options
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(&temporary)?;
        let write_result = file.write_all(content.as_bytes());
        let result = write_result.and_then(|()| fs::rename(&temporary, path));
        if result.is_err() {
            // Ignore a failure to clean up, and report the error of the write or the rename.
            let _ = remove_if_exists(&temporary);
        }
        result
    }
}

/// Fails if `dir` is world-writable. Any user could then expose the node's files to a container.
pub(super) fn check_not_world_writable(dir: &Path) -> io::Result<()> {
    disk::check_not_world_writable(dir).map_err(io::Error::other)
}

/// Removes all of one host's files from `dir`, which need not exist.
pub(super) fn remove_own_files(dir: &Path, names: &Names) -> io::Result<()> {
    match list_own_files(dir, names) {
        Ok(files) => files
            .iter()
            .try_for_each(|name| remove_if_exists(&dir.join(name))),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        Err(error) => Err(error),
    }
}

fn list_own_files(dir: &Path, names: &Names) -> io::Result<Vec<String>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(dir)? {
        files.extend(entry?.file_name().into_string().ok());
    }
    files.retain(|name| names.is_own_file(name));
    Ok(files)
}

fn remove_if_exists(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        result => result,
    }
}
