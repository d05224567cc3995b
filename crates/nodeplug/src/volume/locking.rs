//! The lock on one volume, and the loop that performs the state machine's steps while it is held.

use std::sync::Arc;

use tokio::sync::OwnedMutexGuard;

use super::error::{Error, ErrorKind};
use super::layout::is_valid_name;
use super::machine::{Call, Failure, Goal, Mount, Origin, RequiredSteps, Step, Unsaved, Volume};
use super::request::Publication;
use super::shared::Shared;
use super::table::Entry;
use super::{calls, in_use, reconcile};
use crate::runtime::{Revision, lock, may_log};

/// The lock on a volume name, whether or not a volume of that name exists.
pub(super) struct NameGuard {
    shared: Arc<Shared>,
    name: String,
    _lock: OwnedMutexGuard<()>,
}

/// Exclusive access to an existing volume. Work that is unfinished when the guard is dropped is
/// retried in the background.
pub(super) struct VolumeGuard {
    name: NameGuard,
    pub(super) entry: Entry,
    /// The settings and secrets of the current request, if it is for a pod.
    pub(super) publication: Option<Publication>,
    /// Whether the current request overrides the safety checks of a teardown.
    pub(super) is_forced: bool,
    /// The owner whose mount the current request has already found to be unused by containers.
    pub(super) unused_owner: Option<String>,
    /// Whether the current request is an unmount that has verified that the mount at the target is
    /// the driver's.
    pub(super) has_identified_target: bool,
}

impl NameGuard {
    /// Waits for any work in progress on this name, and takes the lock. Dropping the future has no
    /// effect.
    pub(super) async fn lock(shared: &Arc<Shared>, name: &str) -> Result<Self, Error> {
        if !is_valid_name(name) {
            return Err(Error::invalid(
                "a volume name consists of up to 128 letters, digits and _.-, and starts with a \
                 letter or a digit",
            ));
        }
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
        let entry = lock(&self.shared.table).find(&self.name)?;
        Ok(VolumeGuard::new(self, entry))
    }

    /// Adds a new volume under this name, and saves its record.
    pub(super) async fn insert(self, volume: Volume) -> Result<VolumeGuard, Error> {
        let entry = Entry::new(volume, Revision::Missing);
        let mut guard = VolumeGuard::new(self, entry);
        let saved = guard.claim_and_save().await;
        if saved.is_err() {
            lock(&guard.shared().table).remove(&guard.name.name);
        }
        saved.map(|()| guard)
    }
}

impl VolumeGuard {
    fn new(name: NameGuard, entry: Entry) -> Self {
        Self {
            name,
            entry,
            publication: None,
            is_forced: false,
            unused_owner: None,
            has_identified_target: false,
        }
    }

    pub(super) async fn lock(shared: &Arc<Shared>, name: &str) -> Result<Self, Error> {
        NameGuard::lock(shared, name).await?.into_volume()
    }

    pub(super) fn shared(&self) -> &Arc<Shared> {
        &self.name.shared
    }

    pub(super) fn volume(&self) -> &Volume {
        &self.entry.volume
    }

    /// Changes the desired state and saves it. If either step fails, the change is rolled back.
    pub(super) async fn begin(
        &mut self,
        change: impl FnOnce(&mut Volume) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let before = self.volume().clone();
        let mut result = change(&mut self.entry.volume);
        if result.is_ok() {
            result = self.claim_and_save().await;
        }
        if result.is_err() {
            self.entry.volume = before;
            self.update_table();
        }
        result
    }

    async fn claim_and_save(&mut self) -> Result<(), Error> {
        {
            // Check and claim the handle and the targets under one table lock, because requests for
            // other volumes run concurrently.
            let mut table = lock(&self.name.shared.table);
            table.check(self.volume())?;
            table.put(self.entry.clone());
        }
        self.save().await
    }

    /// Returns the steps that the driver currently requires before it publishes the volume.
    pub(super) async fn required_steps(&self) -> Result<RequiredSteps, Error> {
        let volume = self.volume();
        if let (Origin::Pod, Some(publication)) = (&volume.origin, &self.publication) {
            return publication.required_steps(self.shared()).await;
        }

        let client = self.shared().client(&volume.driver).await;
        let capabilities = client.capabilities().await.map_err(Error::call)?;
        let mut required = RequiredSteps::default();
        if capabilities.attaches() {
            required.node_id = Some(client.driver().map_err(Error::call)?.node_id().to_owned());
        }
        if capabilities.stages() {
            let layout = &self.shared().layout;
            required.staging = Some(layout.staging(&volume.driver, &volume.csi.handle));
        }
        Ok(required)
    }

    /// Performs steps until the goal is reached or a step fails.
    pub(super) async fn drive(&mut self, goal: &Goal) -> Result<(), Error> {
        let result = self.run_steps(goal).await;
        if let Err(error) = &result {
            // If this save fails too, the background retries save the record.
            let _ = self.save().await;
            self.entry.error = Some(error.clone());
        }
        self.update_table();
        result
    }

    async fn run_steps(&mut self, goal: &Goal) -> Result<(), Error> {
        loop {
            if let Goal::Mount(owner) = goal {
                self.refresh_required_steps(owner).await?;
            }
            match self.volume().next_step(goal) {
                None => return Ok(()),
                Some(Step::Call(call)) => self.call(&call).await?,
                Some(Step::Save) => match self.save().await {
                    Err(error) if goal.is_teardown() => self.defer_save(error),
                    result => result?,
                },
            }
        }
    }

    /// Passes the driver's current requirements to the state machine, if the owner's mount is still
    /// being published.
    async fn refresh_required_steps(&mut self, owner: &str) -> Result<(), Error> {
        if !self
            .volume()
            .mounts
            .get(owner)
            .is_some_and(Mount::is_publishing)
        {
            return Ok(());
        }
        let required = self.required_steps().await;
        let volume = &mut self.entry.volume;
        match &required {
            Ok(required) => volume.require(required),
            Err(_) => volume.on_failure(&Call::Publish(owner.to_owned()), Failure::NotSent),
        }
        required.map(drop)
    }

    fn defer_save(&mut self, error: Error) {
        let name = self.volume().name.as_str();
        if may_log(name) {
            tracing::warn!(
                volume = name,
                "{error}; continuing the teardown without saving the record"
            );
        }
        self.entry.volume.on_save_failed();
        self.entry.error = Some(error);
    }

    async fn call(&mut self, call: &Call) -> Result<(), Error> {
        in_use::check_call(self, call).await?;
        if *call == Call::Delete {
            // The pending deletion may come from a restored record, so check for mounts first.
            reconcile::adopt_unrecorded_mounts(self).await?;
            if self.volume().removal.is_none() {
                return Err(Error::conflict("it is still mounted; unmount it first"));
            }
        }

        self.entry.call = Some(call.method());
        self.update_table();
        let result = calls::send(self, call).await;
        self.entry.call = None;

        match result {
            Ok(reply) => {
                self.entry.volume.on_reply(reply);
                self.entry.error = None;
                if let Call::Publish(owner) | Call::Unpublish(owner) = call {
                    self.entry.faults.remove(owner);
                }
                Ok(())
            }
            Err(calls::Failed { failure, error }) => {
                self.entry.volume.on_failure(call, failure);
                Err(error)
            }
        }
    }

    /// Writes the record, if it has unsaved changes.
    pub(super) async fn save(&mut self) -> Result<(), Error> {
        if self.volume().unsaved == Unsaved::Nothing {
            return Ok(());
        }

        let (volume, known) = (self.volume().clone(), self.entry.revision);
        let saved = self.shared().records.save(volume, known).await;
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
        if self.volume().is_removed() && self.volume().unsaved == Unsaved::Nothing {
            table.remove(&self.name.name);
        } else {
            table.put(self.entry.clone());
        }
    }
}

impl Drop for VolumeGuard {
    fn drop(&mut self) {
        if self.entry.has_work_left() || !self.entry.is_reconciled {
            self.shared().schedule_retry(&self.name.name);
        }
    }
}
