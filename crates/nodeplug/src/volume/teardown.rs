//! Unmounts and removes a volume. The futures in this module must be run to completion.
//!
//! Both operations continue if the record cannot be saved. See the rules in
//! [`machine`].

use super::error::{Error, ErrorKind};
use super::health::{Health, MountChecker};
use super::locking::VolumeGuard;
use super::machine::{
    self, Effects, Goal, Origin, Progress, RequiredSteps, Volume, with_background_retry_hint,
};
use super::options::ReclaimPolicy;
use super::request::{DataAction, Removal, RemoveRequest};
use super::{fs_ops, in_use, leftover_mounts, reconcile};
use crate::runtime::lock;

pub(super) async fn unmount(guard: &mut VolumeGuard, owner: &str) -> Result<(), Error> {
    let reconciled = reconcile::reconcile_once(guard).await;
    match guard.volume().mounts.get(owner) {
        // If the kernel's mounts could not be checked, the owner may have an unrecorded mount.
        None => reconciled?,
        Some(mount) if !guard.is_forced && MountChecker::default().is_foreign(mount).await => {
            return Err(Error::from_health(Health::Foreign, &mount.target));
        }
        Some(_) => {
            in_use::check_safe_to_unmount(guard, owner).await?;
            guard.has_verified_mount_identity = true;
        }
    }
    machine::unmount(guard, owner).await
}

/// Removes one user from an owner's mount, and unmounts the volume after the last user. If the
/// driver fails, the volume's status shows the error, and the unmount is retried in the background.
pub(super) async fn unmount_for_user(guard: &mut VolumeGuard, owner: &str, user: &str) {
    let _ = reconcile::reconcile_once(guard).await;
    guard.entry.volume.remove_user(owner, user);
    let _ = guard.drive(&Goal::Unmount(owner.to_owned())).await;
}

fn check_creator(volume: &Volume, creator: &str) -> Result<(), Error> {
    if volume.creator.as_deref() == Some(creator) {
        return Ok(());
    }
    let condition = match volume.origin {
        Origin::Imported => "To drop the host's record and keep the data",
        _ => "If its data is no longer needed",
    };
    Err(Error::conflict(format!(
        "it is not known to have been created by {creator}, and only the creator may remove it. \
         {condition}, run `nodeplug volume remove {}`",
        volume.name
    )))
}

pub(super) async fn remove(
    guard: &mut VolumeGuard,
    request: RemoveRequest,
) -> Result<Removal, Error> {
    // A retained volume keeps its data and its record, so anyone may remove it.
    if let Some(creator) = &request.creator
        && !matches!(
            choose_removal(guard.volume(), request.data),
            Ok(Removal::Retained)
        )
    {
        check_creator(guard.volume(), creator)?;
    }
    guard.is_forced = request.is_forced;
    reconcile::reconcile_once(guard).await?;
    reconcile::adopt_unrecorded_mounts(guard).await?;
    if let Some(owner) = &request.owner_to_unmount {
        unmount_if_idle(guard, owner).await?;
    }
    guard.entry.volume.drop_unused_mounts();
    for goal in guard.volume().unfinished_goals() {
        if matches!(goal, Goal::Unmount(_) | Goal::Release) {
            guard.drive(&goal).await?;
        }
    }

    let volume = &mut guard.entry.volume;
    let removal = choose_removal(volume, request.data)?;
    match removal {
        Removal::Deleted => return delete(guard).await,
        Removal::Retained => volume.retain(),
        Removal::Forgotten => volume.forget(),
    }
    .map_err(Error::from_state_error)?;
    guard.drive(&Goal::Remove).await?;
    Ok(removal)
}

/// Unmounts the volume for `owner`, if that is its only owner. The unmount checks that no process
/// has the volume mounted.
async fn unmount_if_idle(guard: &mut VolumeGuard, owner: &str) -> Result<(), Error> {
    let mounts = &mut guard.entry.volume.mounts;
    let is_only_owner = mounts.len() == 1;
    let Some(mount) = mounts.get_mut(owner).filter(|_| is_only_owner) else {
        return Ok(());
    };
    // An unmount cannot check a lost mount, and would refuse because of the recorded users. Drop
    // them, because the search before the deletion finds their containers.
    if !fs_ops::inspect(&mount.target).await?.is_mounted()
        && let Some(users) = &mut mount.users
    {
        users.clear();
    }
    unmount(guard, owner).await
}

fn choose_removal(volume: &Volume, data: DataAction) -> Result<Removal, Error> {
    let is_own = matches!(volume.origin, Origin::Created { .. });
    let is_created = volume.creation == Progress::Done;
    Ok(match data {
        DataAction::Delete if !is_own => {
            return Err(Error::conflict(
                "it was imported, and the host deletes only volumes that it has created; delete it \
                 on the storage system",
            ));
        }
        DataAction::Keep => Removal::Forgotten,
        _ if !is_own => Removal::Forgotten,
        DataAction::Delete => Removal::Deleted,
        // This host has never received the volume. Under a stable name it may be an earlier volume
        // that contains data, and the next creation finds it again.
        _ if !is_created && volume.may_have_earlier_data() => Removal::Forgotten,
        _ if !is_created || volume.removal.is_some() => Removal::Deleted,
        _ if volume.options.reclaim_policy == ReclaimPolicy::Retain => Removal::Retained,
        _ => Removal::Deleted,
    })
}

/// Returns an error if another record has the same handle, or if the driver is still copying the
/// volume's data.
fn check_not_needed_by_others(guard: &VolumeGuard) -> Result<(), Error> {
    let (shared, volume) = (guard.shared(), guard.volume());
    if let Some(snapshot) = shared.snapshots.find_unfinished(volume) {
        return Err(Error::conflict(format!(
            "its snapshot {snapshot} is unfinished or has failed; wait until that snapshot is ready, \
             or run `nodeplug snapshot remove {snapshot}`"
        )));
    }
    let table = lock(&shared.table);
    table.check_conflicts(volume)?;
    table.check_not_being_copied(&volume.driver, &volume.csi.handle)
}

async fn delete(guard: &mut VolumeGuard) -> Result<Removal, Error> {
    if !guard.is_forced {
        check_not_needed_by_others(guard)?;
        leftover_mounts::check_safe_to_delete(guard).await?;
        ensure_detached_everywhere(guard).await?;
    }

    guard
        .entry
        .volume
        .begin_remove()
        .map_err(Error::from_state_error)?;
    let Err(error) = guard.drive(&Goal::Remove).await else {
        return Ok(Removal::Deleted);
    };
    if guard.is_forced {
        let volume = guard.volume();
        if let (Origin::Created { request_name, .. }, false) =
            (&volume.origin, volume.creation == Progress::Done)
        {
            tracing::warn!(
                volume = volume.name,
                "abandoned the creation; the storage system may have a volume named {request_name}"
            );
        }
        guard.entry.volume.abandon_creation();
    }
    if guard.volume().is_removed() {
        // Either the driver's error proves that it never created the volume, or the creation was
        // abandoned.
        guard.drive(&Goal::Remove).await?;
        return Ok(if guard.is_forced {
            Removal::Forgotten
        } else {
            Removal::Deleted
        });
    }
    if error.lacks_secrets {
        return Err(
            error.with_hint("to drop the record and keep the data, run `nodeplug volume forget`")
        );
    }
    Err(with_background_retry_hint(error, guard.volume()))
}

/// Returns an error if the driver reports the volume on another node. Another host may have
/// imported the volume, and not every driver refuses to delete a volume that is in use. If the
/// driver reports the volume only on this node, detaches it.
async fn ensure_detached_everywhere(guard: &mut VolumeGuard) -> Result<(), Error> {
    let volume = guard.volume();
    let would_delete = matches!(volume.origin, Origin::Created { .. })
        && volume.creation == Progress::Done
        && volume.removal.is_none()
        && !volume.is_on_node();
    if !would_delete {
        return Ok(());
    }

    let client = guard.shared().client(&volume.driver).await;
    let nodes = client.published_nodes(&volume.csi).await.map_err(|error| {
        let error = Error::from_csi_error(error);
        match error.kind() {
            ErrorKind::DriverAbsent => error,
            _ => error.with_hint(
                "it may be in use. To delete it anyway, run `nodeplug volume remove` with --force",
            ),
        }
    })?;
    if nodes.is_empty() {
        return Ok(());
    }

    let own_node_id = client
        .driver()
        .map_err(Error::from_csi_error)?
        .node_id()
        .to_owned();
    if let Some(other) = nodes.iter().find(|id| **id != own_node_id) {
        return Err(Error::conflict(format!(
            "{} reports it as published on the node {other:?}; unmount it there first. If that \
             node no longer exists, run `nodeplug volume remove` with --force",
            volume.driver
        )));
    }
    // The volume is attached to this node, but the record predates that attachment. Record the
    // attachment, and then detach the volume.
    let attach_only = RequiredSteps {
        staging: None,
        ..guard.required_steps().await?
    };
    guard.entry.volume.adopt_unrecorded_state([], &attach_only);
    guard.drive(&Goal::Release).await
}
