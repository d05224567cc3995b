//! Keeps a CDI device for each allocation, for `podman run --device` and `docker run --device`.
//!
//! The allocation file is the truth, and these files are made from it. So none of them is synced,
//! and all are written again at each start.

mod spec;

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{fs, mem};

use anyhow::Context;
use nodeplug::device::{self, Allocation};
use nodeplug_wire::text::with_causes;
use nodeplug_wire::{disk, lock};
use tokio::time::{sleep, timeout};

use spec::Names;

/// Any change of a device's health is a reason to look, and a look passes over all allocations.
const PAUSE: Duration = Duration::from_secs(1);
const RETRY_PERIOD: Duration = Duration::from_secs(5);
/// The first pass may write thousands of files.
const DEADLINE: Duration = Duration::from_secs(30);

/// The directory in which the engines look. Clones share it.
#[derive(Debug, Clone)]
pub(super) struct Directory(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    dir: PathBuf,
    names: Names,
    devices: device::Manager,
    /// What each file has, by its name. `None` until the directory has been listed.
    written: Mutex<Option<BTreeMap<String, Allocation>>>,
    warning: Mutex<Option<String>>,
}

impl Directory {
    pub(super) fn new(dir: PathBuf, root: &Path, devices: device::Manager) -> Self {
        Self(Arc::new(Shared {
            dir,
            names: Names::of_host(root),
            devices,
            written: Mutex::default(),
            warning: Mutex::default(),
        }))
    }

    /// Why the files are not as they should be.
    pub(super) fn warning(&self) -> Option<String> {
        lock(&self.0.warning).clone()
    }

    /// Makes sure of an allocation's file, also if somebody has deleted it, and gives its name.
    pub(super) async fn provide(&self, allocation: &Allocation) -> anyhow::Result<String> {
        self.update(Some(self.0.names.file(allocation))).await?;
        Ok(self.0.names.qualified(allocation))
    }

    /// Writes the files that are missing, and removes those of released allocations.
    pub(super) async fn sync(&self) -> anyhow::Result<()> {
        self.update(None).await
    }

    /// Follows the changes that no request has made, as when an allocation file is restored.
    pub(super) async fn keep(self) {
        let mut watch = self.0.devices.watch();
        loop {
            if self.warning().is_some() {
                let _ = timeout(RETRY_PERIOD, watch.changed()).await;
            } else {
                watch.changed().await;
            }
            // A failure shows in the warning.
            let _ = self.sync().await;
            sleep(PAUSE).await;
        }
    }

    async fn update(&self, rewrite: Option<String>) -> anyhow::Result<()> {
        let shared = self.0.clone();
        let result = disk::run_within(DEADLINE, &self.0.dir, move || shared.update(rewrite)).await;
        let result = result
            .flatten()
            .with_context(|| format!("cannot keep the CDI devices in {}", self.0.dir.display()));
        *lock(&self.0.warning) = result
            .as_ref()
            .err()
            .map(|error| with_causes(error.as_ref()));
        result
    }
}

#[expect(
    clippy::disallowed_methods,
    reason = "it runs on a thread for the disk"
)]
impl Shared {
    fn update(&self, rewrite: Option<String>) -> io::Result<()> {
        // The allocations are read under this lock, so that an older view never wins.
        let mut written = lock(&self.written);
        let allocations = self.devices.allocations().into_iter();
        let wanted = BTreeMap::from_iter(allocations.map(|one| (self.names.file(&one), one)));

        // After a failure, nothing is taken as written.
        let (known, present) = match mem::take(&mut *written) {
            Some(known) if self.dir.is_dir() => {
                let present = known.keys().cloned().collect();
                (known, present)
            }
            _ => (BTreeMap::new(), self.list()?),
        };
        for (name, allocation) in &wanted {
            if known.get(name) != Some(allocation) || rewrite.as_ref() == Some(name) {
                self.write(name, allocation)?;
            }
        }

        // While the allocation file cannot be used, a device that seems released may be in use.
        if self.devices.warning().is_some() {
            return Ok(());
        }
        for name in present.iter().filter(|name| !wanted.contains_key(*name)) {
            match fs::remove_file(self.dir.join(name)) {
                Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
                _ => {}
            }
        }
        *written = Some(wanted);
        Ok(())
    }

    fn list(&self) -> io::Result<BTreeSet<String>> {
        disk::create_dir_all(&self.dir)?;
        let mut names = BTreeSet::new();
        for entry in fs::read_dir(&self.dir)? {
            names.extend(entry?.file_name().into_string().ok());
        }
        names.retain(|name| self.names.is_own_file(name));
        Ok(names)
    }

    /// An engine reads no file that lacks the suffix, so it never sees half of one.
    fn write(&self, name: &str, allocation: &Allocation) -> io::Result<()> {
        let file = tempfile::NamedTempFile::new_in(&self.dir)?;
        fs::write(&file, format!("{:#}\n", self.names.spec(allocation)))?;
        file.persist(self.dir.join(name))?;
        Ok(())
    }
}
