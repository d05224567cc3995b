//! The allocation file. All of this blocks on the disk.

use std::collections::{BTreeSet, HashSet};
use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use nodeplug_wire::names::check_resource_name;
use nodeplug_wire::text::printable;

use super::record::{AllocationRecord, FileRecord, Header, VERSION};
use super::{Allocation, Error};

#[derive(Debug)]
pub(super) struct Content {
    pub(super) resources: BTreeSet<String>,
    pub(super) allocations: Vec<Arc<Allocation>>,
}

impl Content {
    pub(super) fn new(resources: BTreeSet<String>, allocations: Vec<Arc<Allocation>>) -> Self {
        Self {
            resources,
            allocations,
        }
    }

    pub(super) fn to_json(&self) -> serde_json::Result<Vec<u8>> {
        let records = self
            .allocations
            .iter()
            .map(|allocation| AllocationRecord::from(Allocation::clone(allocation)));
        serde_json::to_vec(&FileRecord {
            version: VERSION,
            resources: self.resources.clone(),
            allocations: records.collect(),
        })
    }

    /// The error continues a sentence that starts with the file's name.
    pub(super) fn parse(bytes: &[u8]) -> Result<Self, String> {
        let damaged = |reason: &dyn std::fmt::Display| format!("is damaged ({reason}). Restore it");
        match serde_json::from_slice::<Header>(bytes)
            .map_err(|error| damaged(&error))?
            .version
        {
            VERSION => {}
            0 => return Err(damaged(&"there is no version 0")),
            newer => {
                return Err(format!(
                    "has the newer format {newer}. Run the nodeplug that wrote it"
                ));
            }
        }
        let file: FileRecord = serde_json::from_slice(bytes).map_err(|error| damaged(&error))?;
        let allocations = file
            .allocations
            .into_iter()
            .map(|record| Arc::new(record.into_allocation()));
        let content = Self::new(file.resources, allocations.collect());
        let mut names = content
            .resources
            .iter()
            .map(String::as_str)
            .chain(content.allocations.iter().map(|a| a.resource()));
        names
            .try_for_each(check_resource_name)
            .map_err(|error| damaged(&error))?;
        let (mut owners, mut devices) = (HashSet::new(), HashSet::new());
        for allocation in &content.allocations {
            let is_new = |id| devices.insert((allocation.resource(), id));
            if !owners.insert(allocation.key()) || !allocation.device_ids().iter().all(is_new) {
                return Err(damaged(&format!(
                    "an owner or a device of {} is listed twice",
                    allocation.resource()
                )));
            }
        }
        Ok(content)
    }
}

#[derive(Debug)]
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

    pub(super) fn read(&self) -> Result<Content, Error> {
        // Opening a FIFO would hang.
        let is_file = |file: fs::Metadata| {
            if file.is_file() {
                Ok(())
            } else {
                Err(io::Error::other("it is not a regular file"))
            }
        };
        let content = match fs::metadata(&self.path)
            .and_then(is_file)
            .and_then(|()| fs::read(&self.path))
        {
            Ok(bytes) => Content::parse(&bytes),
            Err(error) if error.kind() == ErrorKind::NotFound => {
                Ok(Content::new(BTreeSet::new(), Vec::new()))
            }
            Err(error) => Err(format!("cannot be read ({error}). Mend that")),
        };
        let way_out =
            "or move it away once nothing uses its devices; until then, allocations are refused";
        content.map_err(|fault| {
            Error::UnusableFile(printable(&format!(
                "{} {fault}, {way_out}",
                self.path.display()
            )))
        })
    }

    /// After this returns, the content survives a crash. Before that, the old content does.
    pub(super) fn write(&self, content: &Content) -> Result<(), Error> {
        let (dir, staged) = (
            self.path.parent().unwrap_or(Path::new("/")),
            self.path.with_added_extension("new"),
        );
        let replace = || {
            fs::create_dir_all(dir)?;
            let mut file = OpenOptions::new()
                .write(true)
                .create(true)
                .truncate(true)
                .mode(0o600)
                .open(&staged)?;
            file.write_all(&content.to_json()?)?;
            file.sync_all()?;
            fs::rename(&staged, &self.path)?;
            File::open(dir)?.sync_all()
        };
        replace().map_err(|error| {
            let _ = fs::remove_file(&staged);
            Error::Write(self.path.clone(), error)
        })
    }
}
