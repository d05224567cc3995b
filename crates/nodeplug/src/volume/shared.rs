//! What all the work on volumes shares.

use std::collections::{BTreeSet, HashSet};
use std::io;
use std::path::Path;
use std::sync::{Arc, Mutex};

use nodeplug_wire::disk;
use nodeplug_wire::text::printable;
use tokio::sync::{Notify, Semaphore};

use super::in_use;
use super::layout::Layout;
use super::records::{Found, Records};
use super::table::{Entry, Table};
use crate::csi;
use crate::registry::Registry;
use crate::runtime::{KeyedLock, Revision, lock};

/// All records are in one directory, so a call that waits for a thread would hang too if it had one.
const MAX_RECORD_THREADS: usize = 64;

#[derive(Debug)]
pub(super) struct Shared {
    pub(super) layout: Layout,
    pub(super) records: Records,
    pub(super) drivers: csi::Drivers,
    pub(super) registry: Registry,
    pub(super) table: Mutex<Table>,
    /// Only the holder of a name's lock changes its entry or its record.
    pub(super) locks: KeyedLock<String>,
    /// The volumes that have work left, until the retries take them.
    pub(super) unfinished: Mutex<BTreeSet<String>>,
    pub(super) has_unfinished: Notify,
    /// See [`in_use::unordered_mounts`].
    pub(super) unordered_mounts: HashSet<u64>,
    record_threads: Arc<Semaphore>,
}

impl Shared {
    /// Reads every record, and so blocks on the disk.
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

    /// Reads or writes records on a thread for the disk. That goes on if the future is dropped.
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

    /// The names that have a record. This blocks on the disk.
    pub(super) fn list_records(&self) -> Vec<String> {
        let names = self.records.names();
        lock(&self.table).unlisted = names.as_ref().err().map(|error| {
            let dir = self.records.dir().display();
            printable(&format!("cannot list the volumes in {dir}: {error}"))
        });
        names.unwrap_or_default()
    }

    /// Takes what was found under a name that the table does not have.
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
                        self.note_unfinished(name);
                    }
                    table.put(entry);
                    return;
                }
                Err(conflict) => {
                    let path = self.records.path(name);
                    format!("{} is not used, since {conflict}", path.display())
                }
            },
        };

        if before.as_ref() != Some(&problem) {
            tracing::warn!("{problem}");
        }
        table.unusable.insert(name.to_owned(), problem);
    }

    pub(super) fn note_unfinished(&self, name: &str) {
        lock(&self.unfinished).insert(name.to_owned());
        self.has_unfinished.notify_one();
    }

    /// A host that has just started must not call a driver absent, so this waits for its first scan.
    pub(super) async fn client(&self, driver: &str) -> csi::Client {
        if !self.registry.is_synced() {
            self.registry.active(csi::PLUGIN_TYPE, driver).await;
        }
        self.drivers.client(driver)
    }
}
