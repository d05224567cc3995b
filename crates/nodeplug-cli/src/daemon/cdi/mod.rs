//! Maintains a Container Device Interface (CDI) device for each allocation, so that users can pass
//! the allocation to `podman run --device` or `docker run --device`.
//!
//! The device manager's allocation file is the source of truth, and the CDI files are derived from
//! it. The CDI files are therefore not synced to disk, and all of them are checked at each start.

mod files;
mod previous_directories;
mod spec;
mod vendor;

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Context;
use nodeplug::device::{self, Allocation};
use nodeplug_util::text::{printable, with_causes};
use nodeplug_util::{disk, lock};
use tokio::time::{sleep, timeout};

use files::{Files, UpdateOptions, WriteFailures};
pub(super) use previous_directories::clean_previous_directories;
use spec::Names;

/// The minimum interval between background updates. Any change in a device's health triggers an
/// update, and each update goes through all allocations.
const MIN_UPDATE_INTERVAL: Duration = Duration::from_secs(1);
/// How often to retry after a failure, list the directory, and re-read the plugins' own CDI files.
const POLL_PERIOD: Duration = Duration::from_secs(5);
/// The deadline for one blocking disk operation. It is long because the first update may write
/// thousands of files.
const DISK_DEADLINE: Duration = Duration::from_secs(30);

/// The CDI directory that the container engines read. Clones share the same state.
#[derive(Debug, Clone)]
pub(super) struct Directory(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    dir: PathBuf,
    names: Names,
    devices: device::Manager,
    /// Locked only on a blocking thread.
    files: Mutex<Files>,
    warning: Mutex<Option<String>>,
}

impl Directory {
    pub(super) fn new(dir: PathBuf, root: &Path, devices: device::Manager) -> Self {
        let names = Names::from_root(root);
        Self(Arc::new(Shared {
            files: Mutex::new(Files::new(dir.clone(), names.clone())),
            dir,
            names,
            devices,
            warning: Mutex::default(),
        }))
    }

    /// Returns the first error of the last update, if any file could not be written or removed.
    pub(super) fn warning(&self) -> Option<String> {
        lock(&self.0.warning).clone()
    }

    /// Writes every file when the host starts.
    ///
    /// A full disk, or a plugin's CDI file that does not exist yet, is only a warning. The host
    /// must run so that devices can be released and plugins can register.
    pub(super) async fn start(&self) -> anyhow::Result<()> {
        let dir = self.0.dir.clone();
        let permission_check = disk::run_within(DISK_DEADLINE, &self.0.dir, move || {
            files::check_not_world_writable(&dir)
        });
        permission_check
            .await
            .flatten()
            .context(self.error_context())?;

        let failures = self.update(UpdateOptions::default()).await?;
        let mut errors = failures.into_values();
        let is_unwritable = |error: &io::Error| {
            matches!(
                error.kind(),
                ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem
            )
        };
        match errors.find(is_unwritable) {
            Some(error) => Err(error).context(self.error_context()),
            None => Ok(()),
        }
    }

    /// Ensures that an allocation's CDI file exists and is correct, even if it was deleted. Returns
    /// the qualified name of its CDI device.
    pub(super) async fn ensure_file(&self, allocation: &Allocation) -> anyhow::Result<String> {
        let file = self.0.names.file_name(allocation);
        let update_options = UpdateOptions {
            file_to_verify: Some(file.clone()),
            ..UpdateOptions::default()
        };
        match self.update(update_options).await?.remove(&file) {
            Some(error) => Err(error).context(self.error_context()),
            None => Ok(self.0.names.qualified_name(allocation)),
        }
    }

    /// Removes the CDI files of released allocations. A failure to write another file is not an
    /// error.
    pub(super) async fn remove_files(&self, released: &[Allocation]) -> anyhow::Result<()> {
        let update_options = UpdateOptions {
            released_files: released
                .iter()
                .map(|allocation| self.0.names.file_name(allocation))
                .collect(),
            ..UpdateOptions::default()
        };
        self.update(update_options).await.map(drop)
    }

    /// Keeps the files up to date with changes that no request caused, such as a restored
    /// allocation file.
    pub(super) async fn keep_updated(self) {
        let mut watch = self.0.devices.watch();
        loop {
            let _ = timeout(POLL_PERIOD, watch.changed()).await;
            // A failure is reported through `warning`.
            let _ = self.update(UpdateOptions::default()).await;
            sleep(MIN_UPDATE_INTERVAL).await;
        }
    }

    async fn update(&self, update_options: UpdateOptions) -> anyhow::Result<WriteFailures> {
        let shared = self.0.clone();
        let update = move || lock(&shared.files).update(&shared.devices, &update_options);
        let result = disk::run_within(DISK_DEADLINE, &self.0.dir, update)
            .await
            .flatten();

        let first_error: Option<&io::Error> = match &result {
            Ok(failures) => failures.values().next(),
            Err(error) => Some(error),
        };
        let describe =
            |error| printable(&format!("{}: {}", self.error_context(), with_causes(error)));
        *lock(&self.0.warning) = first_error.map(|error| describe(error));
        result.context(self.error_context())
    }

    fn error_context(&self) -> String {
        format!("cannot update the CDI files in {}", self.0.dir.display())
    }
}
