//! The lock on one volume, and the saving of its record while the lock is held.

use std::sync::Arc;

use tokio::sync::OwnedMutexGuard;

use super::error::{Error, ErrorKind};
use super::layout::check_name;
use super::machine::{self, Goal, UnsavedChanges, Volume};
use super::node_request::NodeMountRequest;
use super::shared::Shared;
use super::table::Entry;
use crate::runtime::{Revision, lock};

/// The lock on a volume name, whether or not a volume of that name exists.
pub(super) struct NameGuard {
    shared: Arc<Shared>,
    name: String,
    _lock: OwnedMutexGuard<()>,
}

/// Exclusive access to an existing volume. Work that is unfinished when the guard is dropped is
/// retried in the background.
pub(super) struct VolumeGuard {
    name_guard: NameGuard,
    pub(super) entry: Entry,
    /// The settings and secrets of the current request, if it is a node-only mount.
    pub(super) node_request: Option<NodeMountRequest>,
    /// Whether the current request overrides the safety checks of a teardown.
    pub(super) is_forced: bool,
    /// The owner whose mount the current request has already found to be unused by containers.
    pub(super) owner_verified_unused: Option<String>,
    /// Whether the current request is an unmount that has verified that the mount at the target is
    /// the driver's.
    pub(super) has_verified_mount_identity: bool,
    /// Whether the current request has already searched for mounts that are not in the record.
    pub(super) has_searched_for_mounts: bool,
}

impl NameGuard {
    /// Waits for any work in progress on this name, and takes the lock. Dropping the future has no
    /// effect.
    pub(super) async fn lock(shared: &Arc<Shared>, name: &str) -> Result<Self, Error> {
        check_name("volume", name)?;
        let guard = shared.locks.lock(name.to_owned()).await;

        // A record may have been repaired or restored since it was last read.
        if lock(&shared.table).get(name).is_none() {
            let adopt = |volume, revision| shared.adopt(volume, revision);
            let loaded = shared.records.load(name, adopt).await;
            loaded.map_err(Error::disk)?;
        }

        Ok(Self {
            shared: shared.clone(),
            name: name.to_owned(),
            _lock: guard,
        })
    }

    pub(super) fn shared(&self) -> &Arc<Shared> {
        &self.shared
    }

    pub(super) fn name(&self) -> &str {
        &self.name
    }

    pub(super) fn has_volume(&self) -> bool {
        lock(&self.shared.table).get(&self.name).is_some()
    }

    pub(super) fn into_volume(self) -> Result<VolumeGuard, Error> {
        let entry = lock(&self.shared.table).get_cloned(&self.name)?;
        Ok(VolumeGuard::new(self, entry))
    }

    /// Returns a guard for a new volume under this name. Nothing is saved yet.
    pub(super) fn with_new_volume(self, volume: Volume) -> VolumeGuard {
        VolumeGuard::new(self, Entry::new(volume, Revision::Missing))
    }

    /// Adds a new volume under this name, and saves its record.
    pub(super) async fn insert(self, volume: Volume) -> Result<VolumeGuard, Error> {
        let mut guard = self.with_new_volume(volume);
        let saved = guard.reserve_and_save().await;
        if saved.is_err() {
            lock(&guard.shared().table).remove(&guard.name_guard.name);
        }
        saved.map(|()| guard)
    }
}

impl VolumeGuard {
    fn new(name: NameGuard, entry: Entry) -> Self {
        Self {
            name_guard: name,
            entry,
            node_request: None,
            is_forced: false,
            owner_verified_unused: None,
            has_verified_mount_identity: false,
            has_searched_for_mounts: false,
        }
    }

    pub(super) async fn lock(shared: &Arc<Shared>, name: &str) -> Result<Self, Error> {
        NameGuard::lock(shared, name).await?.into_volume()
    }

    pub(super) fn shared(&self) -> &Arc<Shared> {
        &self.name_guard.shared
    }

    pub(super) fn volume(&self) -> &Volume {
        &self.entry.volume
    }

    /// Changes the desired state and saves it. If either step fails, the change is rolled back.
    pub(super) async fn change_desired_state(
        &mut self,
        change: impl FnOnce(&mut Volume) -> Result<(), Error>,
    ) -> Result<(), Error> {
        machine::change_desired_state(self, change).await
    }

    /// Performs steps until the goal is reached or a step fails.
    pub(super) async fn drive(&mut self, goal: &Goal) -> Result<(), Error> {
        machine::drive(self, goal).await
    }

    /// Saves the record, unless another volume already has this volume's handle or one of its
    /// targets.
    pub(super) async fn reserve_and_save(&mut self) -> Result<(), Error> {
        {
            // Check and claim the handle and the targets under one table lock, because requests for
            // other volumes run concurrently.
            let mut table = lock(&self.name_guard.shared.table);
            table.check_conflicts(self.volume())?;
            table.insert(self.entry.clone());
        }
        self.save().await
    }

    /// Writes the record, if it has unsaved changes.
    pub(super) async fn save(&mut self) -> Result<(), Error> {
        if self.volume().unsaved == UnsavedChanges::Nothing {
            return Ok(());
        }

        let (volume, known_revision) = (self.volume().clone(), self.entry.revision);
        let saved = self.shared().records.save(volume, known_revision).await;
        self.entry.revision = saved.map_err(Error::disk)?;

        self.entry.volume.on_saved();
        self.entry
            .error
            .take_if(|error| error.kind() == ErrorKind::Disk);
        self.update_table();
        Ok(())
    }

    /// Copies the volume's state to the table, where other tasks can read it.
    pub(super) fn update_table(&self) {
        let mut table = lock(&self.shared().table);
        if self.volume().is_removed() && self.volume().unsaved == UnsavedChanges::Nothing {
            table.remove(&self.name_guard.name);
        } else {
            table.insert(self.entry.clone());
        }
    }
}

impl Drop for VolumeGuard {
    fn drop(&mut self) {
        if self.entry.has_work_left() || !self.entry.is_reconciled {
            self.shared().schedule_retry(&self.name_guard.name);
        }
    }
}
