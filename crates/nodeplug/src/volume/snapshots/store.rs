//! The snapshots in memory, their records, and the lock on each name.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use nodeplug_util::records::RecordStore;
use nodeplug_util::retry::Supervisor;
use tokio::sync::OwnedMutexGuard;

use super::record::{Phase, Snapshot, SnapshotFormat};
use crate::runtime::{KeyedLock, Revision, lock};
use crate::volume::error::{Error, ErrorKind};
use crate::volume::layout::check_name;
use crate::volume::machine::Volume;
use crate::volume::shared::Shared;
use crate::volume::template::CopySource;

#[derive(Debug)]
pub(in crate::volume) struct Snapshots {
    pub(super) records: RecordStore<SnapshotFormat>,
    pub(super) table: Mutex<BTreeMap<String, Entry>>,
    /// Only the holder of a name's lock may change that snapshot's entry or record.
    locks: KeyedLock<String>,
    pub(super) retries: Supervisor<String>,
}

#[derive(Debug, Clone)]
pub(super) struct Entry {
    pub(super) snapshot: Snapshot,
    /// The revision of the record when the host last wrote or read it.
    pub(super) revision: Revision,
    /// Whether the last save has failed.
    pub(super) is_unsaved: bool,
    pub(super) error: Option<Error>,
}

impl Entry {
    pub(super) fn new(snapshot: Snapshot, revision: Revision) -> Self {
        Self {
            snapshot,
            revision,
            is_unsaved: false,
            error: None,
        }
    }

    pub(super) fn has_work_left(&self) -> bool {
        self.is_unsaved || self.snapshot.has_work_left()
    }
}

impl Snapshots {
    /// Loads the records in `dir`. This does blocking I/O.
    #[expect(clippy::disallowed_methods, reason = "documented as blocking")]
    pub(in crate::volume) fn open(dir: PathBuf) -> Self {
        let snapshots = Self {
            records: RecordStore::open(dir, SnapshotFormat),
            table: Mutex::default(),
            locks: KeyedLock::default(),
            retries: Supervisor::default(),
        };
        let adopt = |snapshot, revision| snapshots.adopt(snapshot, revision);
        snapshots.records.load_all(adopt);
        snapshots
    }

    fn adopt(&self, snapshot: Snapshot, revision: Revision) -> Result<(), String> {
        if snapshot.has_work_left() {
            self.retries.schedule(snapshot.name.clone());
        }
        let entry = Entry::new(snapshot, revision);
        lock(&self.table).insert(entry.snapshot.name.clone(), entry);
        Ok(())
    }

    pub(in crate::volume) fn warnings(&self) -> Vec<String> {
        self.records.warnings()
    }

    pub(super) fn get(&self, name: &str) -> Option<Entry> {
        lock(&self.table).get(name).cloned()
    }

    /// Returns the name of a snapshot that still needs the volume: the driver may still be reading
    /// it, or `CreateSnapshot` has to be repeated to learn the snapshot's handle.
    pub(in crate::volume) fn find_unfinished(&self, volume: &Volume) -> Option<String> {
        let table = lock(&self.table);
        let unfinished = table
            .values()
            .map(|entry| &entry.snapshot)
            .find(|snapshot| {
                (snapshot.phase == Phase::Creating || snapshot.handle.is_none())
                    && snapshot.driver == volume.driver
                    && (snapshot.created_as.iter()).any(|it| it.volume_handle == volume.csi.handle)
            });
        unfinished.map(|snapshot| snapshot.name.clone())
    }

    /// Returns a snapshot as the source of a new volume.
    pub(in crate::volume) fn copy_source(&self, name: &str) -> Result<CopySource, Error> {
        let Some(Entry { snapshot, .. }) = self.get(name) else {
            let missing = || format!("there is no snapshot {name}; see `nodeplug snapshot list`");
            return Err(Error::invalid(
                self.records.load_error(name).unwrap_or_else(missing),
            ));
        };
        match snapshot.handle {
            Some(handle) if snapshot.phase == Phase::Ready && !snapshot.removing => {
                Ok(CopySource {
                    driver: snapshot.driver,
                    handle,
                    min_size: snapshot.size,
                    template: snapshot.template,
                })
            }
            _ => Err(Error::conflict(format!(
                "the snapshot {name} is not ready to use; see `nodeplug snapshot list`"
            ))),
        }
    }
}

/// The lock on a snapshot's name, whether or not the snapshot exists. Work that is unfinished when
/// the guard is dropped is retried in the background.
pub(super) struct SnapshotGuard {
    pub(super) shared: Arc<Shared>,
    pub(super) name: String,
    _lock: OwnedMutexGuard<()>,
}

impl SnapshotGuard {
    /// Dropping the future has no effect.
    pub(super) async fn lock(shared: &Arc<Shared>, name: &str) -> Result<Self, Error> {
        check_name("snapshot", name)?;
        let snapshots = &shared.snapshots;
        let guard = snapshots.locks.lock(name.to_owned()).await;
        // A record may have been repaired or restored since it was last read.
        if snapshots.get(name).is_none() {
            let adopt = |snapshot, revision| snapshots.adopt(snapshot, revision);
            snapshots
                .records
                .load(name, adopt)
                .await
                .map_err(Error::disk)?;
        }
        Ok(Self {
            shared: shared.clone(),
            name: name.to_owned(),
            _lock: guard,
        })
    }

    pub(super) fn entry(&self) -> Result<Entry, Error> {
        let entry = self.shared.snapshots.get(&self.name);
        entry.ok_or_else(|| Error::new(ErrorKind::NotFound, "there is no such snapshot"))
    }

    /// Writes or deletes the record, and updates the table only if that succeeds.
    pub(super) async fn save_intent(&self, entry: &mut Entry) -> Result<(), Error> {
        let records = &self.shared.snapshots.records;
        let saving = records.save(entry.snapshot.clone(), entry.revision);
        entry.revision = saving.await.map_err(Error::disk)?;
        entry.is_unsaved = false;
        self.update_table(entry);
        Ok(())
    }

    /// Like `save_intent`, for a change that takes effect even if the disk is full. A failed save
    /// is retried in the background.
    pub(super) async fn save_eventually(&self, entry: &mut Entry) {
        if let Err(error) = self.save_intent(entry).await {
            (entry.is_unsaved, entry.error) = (true, Some(error));
            self.update_table(entry);
        }
    }

    pub(super) fn update_table(&self, entry: &Entry) {
        let mut table = lock(&self.shared.snapshots.table);
        if entry.snapshot.is_removed && !entry.is_unsaved {
            table.remove(&self.name);
        } else {
            table.insert(self.name.clone(), entry.clone());
        }
    }
}

impl Drop for SnapshotGuard {
    fn drop(&mut self) {
        if self.entry().is_ok_and(|entry| entry.has_work_left()) {
            self.shared.snapshots.retries.schedule(self.name.clone());
        }
    }
}
