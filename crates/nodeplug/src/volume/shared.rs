//! The state that all operations on volumes share.

use std::collections::HashSet;
use std::path::Path;
use std::sync::{Mutex, OnceLock};

use nodeplug_util::retry::Supervisor;

use super::in_use;
use super::layout::Layout;
use super::machine::Volume;
use super::record_store::{self, Records};
use super::secrets::SecretStore;
use super::snapshots::Snapshots;
use super::table::{Entry, Table};
use crate::csi;
use crate::registry::Registry;
use crate::runtime::{KeyedLock, Revision, lock};

#[derive(Debug)]
pub(super) struct Shared {
    pub(super) layout: Layout,
    pub(super) records: Records,
    pub(super) snapshots: Snapshots,
    pub(super) secret_store: OnceLock<Box<dyn SecretStore>>,
    pub(super) drivers: csi::Drivers,
    pub(super) registry: Registry,
    pub(super) table: Mutex<Table>,
    /// One lock for each volume name. Only the lock's holder may change that volume's entry or
    /// record.
    pub(super) locks: KeyedLock<String>,
    /// Runs a job for each volume that has pending work.
    pub(super) retries: Supervisor<String>,
    /// The IDs of the mounts whose position in the mount table does not reflect their age. See
    /// [`in_use::unordered_mounts`].
    pub(super) unordered_mounts: HashSet<u64>,
}

impl Shared {
    /// Loads the state from the records under `root`. This does blocking I/O.
    #[expect(clippy::disallowed_methods, reason = "documented as blocking")]
    pub(super) fn open(root: &Path, drivers: csi::Drivers, registry: Registry) -> Self {
        let layout = Layout::new(root);
        let mut shared = Self {
            records: record_store::open(layout.records_dir()),
            snapshots: Snapshots::open(layout.snapshot_records_dir()),
            secret_store: OnceLock::new(),
            layout,
            drivers,
            registry,
            table: Mutex::default(),
            locks: KeyedLock::default(),
            retries: Supervisor::default(),
            unordered_mounts: HashSet::new(),
        };
        let adopt = |volume, revision| shared.adopt(volume, revision);
        shared.records.load_all(adopt);

        let save_time_if_on_node = |entry: &Entry| match entry.revision {
            Revision::Present {
                mtime: modified, ..
            } if entry.volume.is_on_node() => modified,
            _ => None,
        };
        let earliest_save_time = lock(&shared.table)
            .entries()
            .filter_map(save_time_if_on_node)
            .min();
        if let Some(time) = earliest_save_time {
            shared.unordered_mounts = in_use::unordered_mounts(time);
        }
        shared
    }

    /// Adds a volume to the table after its record has been read. The table must not contain the
    /// volume's name yet. Returns an error message if the volume conflicts with another volume.
    pub(super) fn adopt(&self, volume: Volume, revision: Revision) -> Result<(), String> {
        let mut table = lock(&self.table);
        table
            .check_conflicts(&volume)
            .map_err(|error| error.to_string())?;
        let entry = Entry::new(volume, revision);
        if entry.has_work_left() {
            self.schedule_retry(&entry.volume.name);
        }
        table.insert(entry);
        Ok(())
    }

    pub(super) fn schedule_retry(&self, name: &str) {
        self.retries.schedule(name.to_owned());
    }

    /// Returns the client for a driver. This waits for the host's first scan, so that a host that
    /// has just started does not report the driver as absent.
    pub(super) async fn client(&self, driver: &str) -> csi::Client {
        if !self.registry.is_synced() {
            self.registry.active(csi::PLUGIN_TYPE, driver).await;
        }
        self.drivers.client(driver)
    }
}
