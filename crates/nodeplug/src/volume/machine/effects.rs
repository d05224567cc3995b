//! The interface through which the state machine affects the node, and the loop that performs its
//! steps.

use std::path::Path;

use nodeplug_util::disk::mount_point::Content;

use super::events::RequiredSteps;
use super::health::Health;
use super::results::Failure;
use super::state::{Mount, Volume};
use super::steps::{Call, Goal, Step};
use crate::volume::error::Error;

/// All the I/O that a request for one volume needs. `VolumeGuard` implements this trait, and so
/// does the simulation. An implementation only performs the I/O, and the state machine makes every
/// decision.
pub(crate) trait Effects {
    fn volume(&self) -> &Volume;
    fn volume_mut(&mut self) -> &mut Volume;

    /// Returns the steps that the driver currently requires before it publishes the volume.
    async fn required_steps(&self) -> Result<RequiredSteps, Error>;
    /// Sends a call, and passes its result to `on_reply` or `on_failure`.
    async fn call(&mut self, call: &Call) -> Result<(), Error>;
    /// Repeats `NodePublishVolume` for a working mount. The result does not change the volume.
    async fn republish(&mut self, owner: &str) -> Result<(), Error>;

    /// Writes the record, if it has unsaved changes.
    async fn save(&mut self) -> Result<(), Error>;
    /// Like `save`, but first reserves the volume's handle and targets. Fails if another volume
    /// already has one of them.
    async fn reserve_and_save(&mut self) -> Result<(), Error>;

    async fn inspect(&self, path: &Path) -> Result<Content, Error>;
    /// Returns the health of whatever is mounted at `path`.
    async fn check_path(&self, path: &Path) -> Result<Health, Error>;
    async fn check_mount(&self, mount: &Mount) -> Result<Health, Error>;
    /// Returns whether the mount at the target is not the driver's.
    async fn is_foreign(&self, mount: &Mount) -> bool;
    /// Returns the owners whose published mounts are missing, dead or replaced.
    async fn find_lost_mounts(&self) -> Result<Vec<String>, Error>;

    /// Makes the volume's state visible to other tasks, with the error if there is one.
    fn update_status(&mut self, error: Option<&Error>);
    /// Reports that a teardown continues although its record could not be saved.
    fn report_deferred_save(&mut self, error: Error);
}

/// Changes the desired state and saves it. If either step fails, the change is rolled back.
pub(crate) async fn change_desired_state(
    host: &mut impl Effects,
    change: impl FnOnce(&mut Volume) -> Result<(), Error>,
) -> Result<(), Error> {
    let before = host.volume().clone();
    let mut result = change(host.volume_mut());
    if result.is_ok() {
        result = host.reserve_and_save().await;
    }
    if result.is_err() {
        *host.volume_mut() = before;
        host.update_status(None);
    }
    result
}

/// Performs steps until the goal is reached or a step fails.
pub(crate) async fn drive(host: &mut impl Effects, goal: &Goal) -> Result<(), Error> {
    let result = run_steps(host, goal).await;
    if result.is_err() {
        // If this save fails too, the background retries save the record.
        let _ = host.save().await;
    }
    host.update_status(result.as_ref().err());
    result
}

async fn run_steps(host: &mut impl Effects, goal: &Goal) -> Result<(), Error> {
    loop {
        if let Goal::Mount(owner) = goal
            && let Some(mount) = host.volume().mounts.get(owner)
            && mount.is_publishing()
            && let Err(error) = refresh_required_steps(host).await
        {
            let call = Call::Publish(owner.clone());
            host.volume_mut().on_failure(&call, Failure::NotSent);
            return Err(error);
        }
        match host.volume().next_step(goal) {
            None => return Ok(()),
            Some(Step::Call(call)) => host.call(&call).await?,
            Some(Step::Save) => match host.save().await {
                Err(error) if goal.is_teardown() => {
                    host.volume_mut().on_save_failed();
                    host.report_deferred_save(error);
                }
                result => result?,
            },
        }
    }
}

/// Adapts the shared steps to the driver's current requirements.
async fn refresh_required_steps(host: &mut impl Effects) -> Result<(), Error> {
    let required = host.required_steps().await?;
    // An outdated step is kept only if another owner's mount still works, so first find out which
    // mounts are lost.
    if host.volume().outdated_steps(&required).is_some() {
        mark_lost_mounts(host).await?;
    }
    host.volume_mut().apply_required_steps(&required);
    Ok(())
}

pub(super) async fn mark_lost_mounts(host: &mut impl Effects) -> Result<(), Error> {
    for owner in host.find_lost_mounts().await? {
        host.volume_mut().on_mount_lost(&owner);
    }
    Ok(())
}

/// Adds a note to the error if the host keeps retrying in the background.
pub(crate) fn with_background_retry_hint(error: Error, volume: &Volume) -> Error {
    if error.is_unimplemented || volume.unfinished_goals().is_empty() {
        return error;
    }
    error.with_hint("the host keeps trying, and the request is safe to repeat")
}
