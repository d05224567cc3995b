//! Mounts, repairs and unmounts one owner's mount. Every caller uses this code: the command line, a
//! container engine, a pod and the background retries.

use nodeplug_util::disk::mount_point::Content;
use rustix::io::Errno;

use super::effects::{
    Effects, change_desired_state, drive, mark_lost_mounts, with_background_retry_hint,
};
use super::health::Health;
use super::state::{Mount, MountKind, Phase, UnsavedChanges, Volume};
use super::steps::Goal;
use crate::volume::error::{Error, ErrorKind};

/// The mount that a request asks for.
pub(crate) struct DesiredMount {
    pub(crate) mount: Mount,
    /// Whether the request takes over whatever is at the target, such as a kubelet's mount.
    pub(crate) adopts_target: bool,
    /// Whether the volume exists only while it is published, so that an unpublish deletes it.
    pub(crate) is_inline: bool,
}

/// How a request gets from the owner's existing mount, if there is one, to the wanted mount.
enum Plan {
    /// The mount works.
    Keep,
    /// The mount exists, and the request has new secrets for the driver.
    Republish,
    /// The owner has no mount.
    Create,
    /// The owner's earlier unmount is unfinished, and has to finish first. Until then, the driver
    /// may list the target as published in its own state, and would not mount it again.
    Recreate,
    /// The remains of the mount have to be unpublished first. See [`Goal::ClearLostMount`].
    ClearAndRepair,
    /// Every call of the mount is repeated, and nothing is unpublished first.
    Repair,
}

/// Mounts the volume for `owner`, or repairs the mount that the owner has.
pub(crate) async fn mount(
    host: &mut impl Effects,
    owner: &str,
    mut desired: DesiredMount,
) -> Result<(), Error> {
    let health = check_existing_mount(host, owner).await?;
    match plan(host.volume(), owner, &desired, health)? {
        Plan::Keep => return host.save().await,
        Plan::Republish => {
            // Call the driver before saving the record. Otherwise a full disk would keep the new
            // secrets from reaching the driver before the old secrets expire.
            host.republish(owner).await?;
            return host.save().await;
        }
        Plan::Create => check_target(host, &mut desired).await?,
        Plan::Recreate => {
            drive(host, &Goal::Unmount(owner.to_owned())).await?;
            check_target(host, &mut desired).await?;
        }
        Plan::ClearAndRepair => clear_lost_mount(host, owner).await?,
        Plan::Repair => {}
    }
    schedule_restage_if_lost(host, matches!(health, Health::Dead(_))).await?;
    publish(host, owner, desired.mount).await?;
    restore_other_mounts(host).await;
    Ok(())
}

/// Unpublishes the volume for `owner`. If that was the last owner, also unstages and detaches it.
pub(crate) async fn unmount(host: &mut impl Effects, owner: &str) -> Result<(), Error> {
    host.volume_mut().begin_unmount(owner);
    let result = drive(host, &Goal::Unmount(owner.to_owned())).await;
    result.map_err(|error| with_background_retry_hint(error, host.volume()))
}

/// Continues towards a goal that an earlier request has started, possibly before the host
/// restarted.
pub(crate) async fn resume(host: &mut impl Effects, goal: &Goal) -> Result<(), Error> {
    if let Goal::Mount(owner) = goal {
        if let Some(mount) = host.volume().mounts.get(owner)
            && host.is_foreign(mount).await
        {
            return Err(Error::from_health(Health::Foreign, &mount.target));
        }
        let volume = host.volume_mut();
        let mount = volume.mounts.get_mut(owner);
        if mount.and_then(|mount| mount.identity.take()).is_some() {
            volume.mark_unsaved(UnsavedChanges::Intent);
        }
        schedule_restage_if_lost(host, false).await?;
    }
    drive(host, goal).await
}

async fn check_existing_mount(host: &impl Effects, owner: &str) -> Result<Health, Error> {
    let volume = host.volume();
    let Some(mount) = volume.mounts.get(owner) else {
        return Ok(Health::NotMounted);
    };
    // A driver that only writes files has no mount that could fail, and a republish refreshes the
    // files.
    let has_only_files = mount.phase == Phase::Published && mount.kind != MountKind::MountPoint;
    if has_only_files && volume.is_node_only() {
        return Ok(Health::Working);
    }
    host.check_mount(mount).await
}

fn plan(
    volume: &Volume,
    owner: &str,
    desired: &DesiredMount,
    health: Health,
) -> Result<Plan, Error> {
    let Some(mount) = volume.mounts.get(owner) else {
        return Ok(Plan::Create);
    };
    let matches_request = mount.resolved_target == desired.mount.resolved_target
        && mount.is_read_only == desired.mount.is_read_only;

    // Expired credentials can be enough to make a mount hang or fail, and a node-only request
    // brings new secrets. New secrets cannot repair a disk that has become read-only.
    let may_recover_with_new_secrets = matches_request
        && volume.is_node_only()
        && matches!(health, Health::Unresponsive | Health::Failing(_))
        && health != Health::Failing(Errno::ROFS);

    match (mount.phase, health) {
        (Phase::Published, Health::Working) if matches_request && volume.is_node_only() => {
            Ok(Plan::Republish)
        }
        (Phase::Published, _) if may_recover_with_new_secrets => Ok(Plan::Republish),
        (Phase::Unpublishing, _) if may_recover_with_new_secrets => Ok(Plan::Recreate),
        // The mount may be in use, so the calls are repeated without an unpublish.
        _ if may_recover_with_new_secrets => Ok(Plan::Repair),
        (_, Health::Foreign | Health::Unresponsive | Health::Failing(_)) => {
            Err(Error::from_health(health, &mount.target))
        }
        (Phase::Published, Health::Working) if matches_request => Ok(Plan::Keep),
        (Phase::Unpublishing, Health::Working) if matches_request => Ok(Plan::Repair),
        (Phase::Unpublishing, _) => Ok(Plan::Recreate),
        _ if !matches_request => Err(mounted_differently_error(owner, mount)),
        _ => Ok(match mount.kind {
            // Files that the driver has written are still there, and the owner may be reading them.
            MountKind::Files => Plan::Repair,
            // The mount may have been taken over from a kubelet or another host, and may be in use.
            // So do not unpublish it.
            MountKind::NotVisible if desired.adopts_target => Plan::Repair,
            // An unpublish would delete an inline volume, so such a volume is unpublished only if
            // its mount is dead.
            _ if desired.is_inline && health == Health::NotMounted => Plan::Repair,
            _ => Plan::ClearAndRepair,
        }),
    }
}

fn mounted_differently_error(owner: &str, mount: &Mount) -> Error {
    let mode = if mount.is_read_only {
        "read-only"
    } else {
        "writable"
    };
    Error::conflict(format!(
        "it is already mounted for {owner:?} at {}, {mode}; unmount that first, or use another \
         owner",
        mount.target.display()
    ))
}

/// Returns an error unless a new mount can use the target. If the request adopts an existing mount
/// at the target, this marks the desired mount as having been published.
async fn check_target(host: &impl Effects, desired: &mut DesiredMount) -> Result<(), Error> {
    let content = host.inspect(&desired.mount.target).await?;
    if desired.adopts_target {
        // A mount that another host created may be in use, so a failed call must not undo it.
        desired.mount.was_published = content.is_mounted();
        return Ok(());
    }
    let reason = match content {
        Content::Empty if host.volume().csi.access.is_block => {
            "exists, and a block volume needs a new path"
        }
        Content::Missing | Content::Empty => return Ok(()),
        Content::NonEmpty => "is not empty, and the driver might delete its contents",
        Content::MountPoint => "is already a mount point",
        Content::Symlink => "is a symlink",
    };
    let target = desired.mount.target.display();
    Err(Error::conflict(format!(
        "{target} {reason}; choose another target"
    )))
}

async fn clear_lost_mount(host: &mut impl Effects, owner: &str) -> Result<(), Error> {
    host.volume_mut().on_mount_lost(owner);
    match drive(host, &Goal::ClearLostMount(owner.to_owned())).await {
        // The driver may have removed the dead mount before it failed. Continuing is safe, because
        // the result of the publish is verified.
        Err(error) if error.kind() == ErrorKind::Refused => Ok(()),
        result => result,
    }
}

/// Schedules a new stage if the staged mount is missing or dead. A publish from an empty staging
/// directory would give the owner a directory on the node's own disk.
async fn schedule_restage_if_lost(
    host: &mut impl Effects,
    has_dead_target: bool,
) -> Result<(), Error> {
    let Some(staging) = &host.volume().staging else {
        return Ok(());
    };
    match host.check_path(&staging.path).await? {
        Health::Dead(_) => {}
        // The driver mounts nothing at the staging path, so only the target shows whether the
        // staged volume works.
        Health::NotMounted if has_dead_target && !staging.is_mount_point => {}
        Health::NotMounted => {
            if staging.is_mount_point || host.inspect(&staging.path).await? == Content::Missing {
                host.volume_mut().remember_unchecked_identities();
                host.volume_mut().mark_shared_steps_uncertain();
            }
            return Ok(());
        }
        _ => return Ok(()),
    }
    mark_lost_mounts(host).await?;
    host.volume_mut().on_staging_dead();
    Ok(())
}

async fn publish(host: &mut impl Effects, owner: &str, mount: Mount) -> Result<(), Error> {
    let required = host.required_steps().await?;
    let begin_mount = |volume: &mut Volume| {
        volume
            .begin_mount(owner, mount, &required)
            .map_err(Error::from_state_error)
    };
    change_desired_state(host, begin_mount).await?;

    let Err(error) = drive(host, &Goal::Mount(owner.to_owned())).await else {
        return Ok(());
    };
    // If the state machine has abandoned the mount because of the failure, undo the calls that were
    // sent. If the undo fails too, it is retried in the background.
    let _ = drive(host, &Goal::Unmount(owner.to_owned())).await;
    if host.volume().is_node_only() {
        return Err(error);
    }
    Err(with_background_retry_hint(error, host.volume()))
}

/// Publishes the other owners' mounts again if this repair, or an earlier attempt, had to unpublish
/// them. A mount whose publish fails stays lost.
async fn restore_other_mounts(host: &mut impl Effects) {
    // Each node-only mount needs its own secrets, so only its owner's request can repair it.
    if host.volume().is_node_only() {
        return;
    }
    for (owner, mount) in host.volume().mounts.clone() {
        if mount.phase == (Phase::Lost { is_cleared: true }) && !mount.has_no_user_left() {
            let _ = publish(host, &owner, mount).await;
        }
    }
}
