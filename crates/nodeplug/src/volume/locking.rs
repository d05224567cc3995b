//! The sole right to work on one volume, and the loop that takes the machine's steps.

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

/// The lock on a name, whether or not a volume has it.
pub(super) struct NameGuard {
    shared: Arc<Shared>,
    name: String,
    _lock: OwnedMutexGuard<()>,
}

/// A volume that nobody else works on. What is left unfinished when this is dropped is retried.
pub(super) struct VolumeGuard {
    name: NameGuard,
    pub(super) entry: Entry,
    /// What the request at hand has brought, if it is a pod's.
    pub(super) publication: Option<Publication>,
    /// Whether the request at hand overrides the checks that guard a teardown.
    pub(super) is_forced: bool,
    /// The owner whose mount no container uses, as the request at hand has found.
    pub(super) unused_owner: Option<String>,
    /// Whether the request at hand is an unmount, and has found the driver's own mount at the target.
    pub(super) has_identified_target: bool,
}

impl NameGuard {
    /// Waits for the work that is under way on this name. Dropping the future has no effect.
    pub(super) async fn lock(shared: &Arc<Shared>, name: &str) -> Result<Self, Error> {
        if !is_valid_name(name) {
            return Err(Error::invalid(
                "a volume's name has up to 128 letters, digits and _.-, and starts with one of \
                 the first two",
            ));
        }
        let guard = shared.locks.lock(name.to_owned()).await;

        // A record may have been repaired or restored since it was last read.
        if lock(&shared.table).get(name).is_none() {
            let owned = name.to_owned();
            let found = shared
                .with_records(move |records| records.read(&owned))
                .await;
            shared.load(name, found.map_err(Error::disk)?);
        }
        if let Some(problem) = lock(&shared.table).unusable.get(name) {
            return Err(Error::disk(problem));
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

    /// Gives the name to a new volume, and saves that.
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

    /// Changes what is wanted, and saves that. If either fails, nothing has changed.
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
            // The check and the claim are one step, since other volumes do not wait for this one.
            let mut table = lock(&self.name.shared.table);
            table.check(self.volume())?;
            table.put(self.entry.clone());
        }
        self.save().await
    }

    /// What the driver, as it is now, needs before it publishes the volume.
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

    /// Takes steps until the goal is reached, or one fails.
    pub(super) async fn drive(&mut self, goal: &Goal) -> Result<(), Error> {
        let result = self.take_steps(goal).await;
        if let Err(error) = &result {
            // If this fails too, the retries save it.
            let _ = self.save().await;
            self.entry.error = Some(error.clone());
        }
        self.update_table();
        result
    }

    async fn take_steps(&mut self, goal: &Goal) -> Result<(), Error> {
        loop {
            if let Goal::Mount(owner) = goal {
                self.follow_driver(owner).await?;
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

    /// Tells the machine what the driver requires at this moment, if the owner has a call ahead.
    async fn follow_driver(&mut self, owner: &str) -> Result<(), Error> {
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
                "{error}; the teardown goes on without the record"
            );
        }
        self.entry.volume.on_save_failed();
        self.entry.error = Some(error);
    }

    async fn call(&mut self, call: &Call) -> Result<(), Error> {
        in_use::check_call(self, call).await?;
        if *call == Call::Delete {
            // The order to delete may come from a restored record.
            reconcile::adopt_unrecorded_mounts(self).await?;
            if self.volume().removal.is_none() {
                return Err(Error::conflict("it is still mounted; unmount it first"));
            }
        }

        self.entry.call = Some(call.method());
        self.update_table();
        let result = calls::make(self, call).await;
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

    /// Writes what the record lacks, if anything.
    pub(super) async fn save(&mut self) -> Result<(), Error> {
        if self.volume().unsaved == Unsaved::Nothing {
            return Ok(());
        }

        let (volume, known) = (self.volume().clone(), self.entry.revision);
        let saved = self
            .shared()
            .with_records(move |records| records.save(&volume, known))
            .await;
        self.entry.revision = saved.flatten().map_err(|error| {
            let path = self.shared().records.path(&self.name.name);
            Error::disk(format!("cannot write {}: {error}", path.display()))
        })?;

        self.entry.volume.on_saved();
        self.entry
            .error
            .take_if(|error| error.kind() == ErrorKind::Disk);
        self.update_table();
        Ok(())
    }

    /// Lets others see how the volume is.
    pub(super) fn update_table(&self) {
        let mut table = lock(&self.shared().table);
        if self.volume().is_gone() && self.volume().unsaved == Unsaved::Nothing {
            table.remove(&self.name.name);
        } else {
            table.put(self.entry.clone());
        }
    }
}

impl Drop for VolumeGuard {
    fn drop(&mut self) {
        if self.entry.has_work_left() || !self.entry.is_reconciled {
            self.shared().note_unfinished(&self.name.name);
        }
    }
}
