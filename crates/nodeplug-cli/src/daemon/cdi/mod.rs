//! Keeps a CDI device for each allocation, for `podman run --device` and `docker run --device`.
//!
//! The allocation file is the truth, and these files are made from it. So none of them is synced,
//! and all are checked at each start.

mod files;
mod former;
mod spec;
mod vendor;

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Context;
use nodeplug::device::{self, Allocation};
use nodeplug_wire::text::{printable, with_causes};
use nodeplug_wire::{disk, lock};
use tokio::time::{sleep, timeout};

use files::{Files, Pass, WriteFailures};
pub(super) use former::clean_former_directories;
use spec::Names;

/// Any change of a device's health is a reason to look, and a look passes over all allocations.
const PAUSE: Duration = Duration::from_secs(1);
/// How often to retry after a failure, to list the directory, and to read the plugins' own CDI
/// files again.
const POLL_PERIOD: Duration = Duration::from_secs(5);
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
    /// Locked only on a thread for the disk.
    files: Mutex<Files>,
    warning: Mutex<Option<String>>,
}

impl Directory {
    pub(super) fn new(dir: PathBuf, root: &Path, devices: device::Manager) -> Self {
        let names = Names::of_host(root);
        Self(Arc::new(Shared {
            files: Mutex::new(Files::new(dir.clone(), names.clone())),
            dir,
            names,
            devices,
            warning: Mutex::default(),
        }))
    }

    /// Why the files are not as they should be.
    pub(super) fn warning(&self) -> Option<String> {
        lock(&self.0.warning).clone()
    }

    /// Writes every file at the start of the host.
    ///
    /// A full disk and a plugin's CDI file that has yet to appear are only warnings. The host has
    /// to run for devices to be released, and for plugins to register.
    pub(super) async fn start(&self) -> anyhow::Result<()> {
        let dir = self.0.dir.clone();
        let checking =
            disk::run_within(DEADLINE, &self.0.dir, move || files::check_protected(&dir));
        checking.await.flatten().context(self.failure())?;

        let failures = self.update(Pass::default()).await?;
        let mut errors = failures.into_values();
        let is_unwritable = |error: &io::Error| {
            matches!(
                error.kind(),
                ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem
            )
        };
        match errors.find(is_unwritable) {
            Some(error) => Err(error).context(self.failure()),
            None => Ok(()),
        }
    }

    /// Makes sure of an allocation's file, also if somebody has deleted it, and gives its name.
    pub(super) async fn provide(&self, allocation: &Allocation) -> anyhow::Result<String> {
        let file = self.0.names.file(allocation);
        let pass = Pass {
            verify: Some(file.clone()),
            ..Pass::default()
        };
        match self.update(pass).await?.remove(&file) {
            Some(error) => Err(error).context(self.failure()),
            None => Ok(self.0.names.qualified(allocation)),
        }
    }

    /// Removes the files of released allocations. It is no error if another file cannot be written.
    pub(super) async fn withdraw(&self, released: &[Allocation]) -> anyhow::Result<()> {
        let pass = Pass {
            released: released.iter().map(|one| self.0.names.file(one)).collect(),
            ..Pass::default()
        };
        self.update(pass).await.map(drop)
    }

    /// Follows the changes that no request has made, as when an allocation file is restored.
    pub(super) async fn keep(self) {
        let mut watch = self.0.devices.watch();
        loop {
            let _ = timeout(POLL_PERIOD, watch.changed()).await;
            // A failure shows in the warning.
            let _ = self.update(Pass::default()).await;
            sleep(PAUSE).await;
        }
    }

    async fn update(&self, pass: Pass) -> anyhow::Result<WriteFailures> {
        let shared = self.0.clone();
        let update = move || lock(&shared.files).update(&shared.devices, &pass);
        let result = disk::run_within(DEADLINE, &self.0.dir, update)
            .await
            .flatten();

        let first_error: Option<&io::Error> = match &result {
            Ok(failures) => failures.values().next(),
            Err(error) => Some(error),
        };
        let describe = |error| printable(&format!("{}: {}", self.failure(), with_causes(error)));
        *lock(&self.0.warning) = first_error.map(|error| describe(error));
        result.context(self.failure())
    }

    fn failure(&self) -> String {
        format!("cannot keep the CDI devices in {}", self.0.dir.display())
    }
}
