//! The state that all operations on volumes share.

use std::collections::{BTreeSet, HashSet};
use std::io;
use std::path::Path;
use std::sync::{Arc, Mutex};

use nodeplug_util::disk;
use nodeplug_util::text::printable;
use tokio::sync::{Notify, Semaphore};

use super::in_use;
use super::layout::Layout;
use super::records::{Found, Records};
use super::table::{Entry, Table};
use crate::csi;
use crate::registry::Registry;
use crate::runtime::{KeyedLock, Revision, lock};

/// All records are in one directory. If this many calls hang, more threads would only hang too.
const MAX_RECORD_THREADS: usize = 64;

#[derive(Debug)]
pub(super) struct Shared {
    pub(super) layout: Layout,
    pub(super) records: Records,
    pub(super) drivers: csi::Drivers,
    pub(super) registry: Registry,
    pub(super) table: Mutex<Table>,
    /// Only the holder of a name's lock may change that volume's entry or record.
    pub(super) locks: KeyedLock<String>,
    /// The volumes with pending work that `retries` has not picked up yet.
    pub(super) unfinished: Mutex<BTreeSet<String>>,
    pub(super) has_unfinished: Notify,
    /// See [`in_use::unordered_mounts`].
    pub(super) unordered_mounts: HashSet<u64>,
    record_threads: Arc<Semaphore>,
}

impl Shared {
    /// Reads every record, so this blocks on the disk.
    pub(super) fn open(root: &Path, drivers: csi::Drivers, registry: Registry) -> Self {
        let layout = Layout::new(root);
        let mut shared = Self {
            records: Records::open(layout.records()),
            layout,
            drivers,
            registry,
            table: Mutex::default(),
            locks: KeyedLock::default(),
            unfinished: Mutex::default(),
            has_unfinished: Notify::new(),
            unordered_mounts: HashSet::new(),
            record_threads: Arc::new(Semaphore::new(MAX_RECORD_THREADS)),
        };
        for name in shared.list_records() {
            shared.load(&name, shared.records.read(&name));
        }

        let saved_at = |entry: &Entry| match entry.revision {
            Revision::Present { modified, .. } if entry.volume.is_on_node() => modified,
            _ => None,
        };
        let mounted_by = lock(&shared.table).entries().filter_map(saved_at).min();
        if let Some(time) = mounted_by {
            shared.unordered_mounts = in_use::unordered_mounts(time);
        }
        shared
    }

    /// Reads or writes records on a blocking thread. The work continues if the future is dropped.
    pub(super) async fn with_records<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Records) -> T + Send + 'static,
    ) -> io::Result<T> {
        let permit = self.record_threads.clone().acquire_owned().await;
        let records = self.records.clone();
        disk::spawn(move || {
            let _permit = permit;
            work(&records)
        })
        .await
    }

    /// Returns the names of the volumes that have a record. This blocks on the disk.
    pub(super) fn list_records(&self) -> Vec<String> {
        let names = self.records.names();
        lock(&self.table).listing_error = names.as_ref().err().map(|error| {
            let dir = self.records.dir().display();
            printable(&format!("cannot list the volumes in {dir}: {error}"))
        });
        names.unwrap_or_default()
    }

    /// Adds the result of reading a record to the table, which must not contain the name yet.
    pub(super) fn load(&self, name: &str, found: Found) {
        let mut table = lock(&self.table);
        let before = table.unusable.remove(name);
        let problem = match found {
            Found::Nothing => return,
            Found::Unusable(problem) => problem,
            Found::Volume(volume, revision) => match table.check(&volume) {
                Ok(()) => {
                    let entry = Entry::new(*volume, revision);
                    if entry.has_work_left() {
                        self.schedule_retry(name);
                    }
                    table.put(entry);
                    return;
                }
                Err(conflict) => {
                    let path = self.records.path(name);
                    format!("{} is ignored, because {conflict}", path.display())
                }
            },
        };

        if before.as_ref() != Some(&problem) {
            tracing::warn!("{problem}");
        }
        table.unusable.insert(name.to_owned(), problem);
    }

    pub(super) fn schedule_retry(&self, name: &str) {
        lock(&self.unfinished).insert(name.to_owned());
        self.has_unfinished.notify_one();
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
