//! Mounts a volume for an owner, or repairs that mount. These futures must be run to completion.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use tokio::time::Instant;

use super::error::{Error, ErrorKind};
use super::health::{Checker, Health};
use super::locking::VolumeGuard;
use super::machine::{Goal, Mount, MountKind, Phase, Refusal, Unsaved, Volume};
use super::operations::{check_not_pod_volume, note_background_retry};
use super::paths::{self, Content};
use super::reconcile;
use super::request::{MountRequest, check_text, checked_path};
use super::status::MountStatus;
use crate::csi::AccessMode;

/// How long a mount is kept after its user has stopped waiting for it. Podman times out after 5 s,
/// and its next attempt then finds the volume mounted.
const KEEP_UNUSED: Duration = Duration::from_secs(60);
/// How long an existing mount may take to respond before it is returned to its owner again.
const RESPONSE_DEADLINE: Duration = Duration::from_secs(10);

/// Mounts the volume as requested. `is_awaited` returns whether the caller is still waiting for the
/// result.
pub(super) async fn mount(
    mut guard: VolumeGuard,
    request: MountRequest,
    is_awaited: impl Fn() -> bool,
) -> Result<MountStatus, Error> {
    let owner = &request.owner;
    check_text("owner", owner)?;
    if let Some(user) = &request.user {
        check_text("mount ID", &user.id)?;
    }
    check_not_pod_volume(guard.volume())?;
    if request.user.is_some() && guard.volume().csi.access.mode == AccessMode::ReadWriteOncePod {
        return Err(Error::conflict(
            "its access mode allows one user, and containers share their mount; mount it for an \
             owner, and pass that path to the container",
        ));
    }
    super::add::finish_creation(&mut guard).await?;
    reconcile::reconcile_once(&mut guard).await?;

    let result = ensure_mounted(&mut guard, &request).await;
    if result.is_ok() {
        // The mount works even if the expansion fails, and the volume's status shows the error.
        let _ = guard.drive(&Goal::Expand).await;
    }

    // Count the user last, because an engine sends no unmount for a mount that it has not seen
    // succeed.
    if let Some(user) = &request.user {
        if result.is_ok() && is_awaited() {
            let count = |volume: &mut Volume| {
                volume.add_user(owner, &user.id, user.counts_each);
                Ok(())
            };
            guard.begin(count).await?;
        } else {
            guard.entry.keep_unused_until = Some(Instant::now() + KEEP_UNUSED);
            guard.update_table();
        }
    }
    result?;
    status_of_mount(&guard, owner)
}

pub(super) fn status_of_mount(guard: &VolumeGuard, owner: &str) -> Result<MountStatus, Error> {
    match guard.volume().mounts.get(owner) {
        Some(mount) => Ok(MountStatus::of(owner, mount, None)),
        None => Err(Error::refusal(Refusal::BeingUnmounted)),
    }
}

async fn ensure_mounted(guard: &mut VolumeGuard, request: &MountRequest) -> Result<(), Error> {
    let owner = &request.owner;
    let wanted = mount_of(guard, request).await?;
    let is_wanted = |mount: &Mount| {
        mount.resolved_target == wanted.resolved_target && mount.is_read_only == wanted.is_read_only
    };

    let mut health = Health::NotMounted;
    if let Some(mount) = guard.volume().mounts.get(owner) {
        health = Checker::with_deadline(RESPONSE_DEADLINE)
            .check(mount)
            .await?;
        if matches!(
            health,
            Health::Foreign | Health::Unresponsive | Health::Failing(_)
        ) {
            return Err(Error::from_health(health, &mount.target));
        }
    }

    match guard.volume().mounts.get(owner) {
        None => check_target_is_free(guard.volume(), &wanted.target).await?,
        // Finish the unmount first. A driver that has the target in its own records would not mount
        // it again.
        Some(mount)
            if mount.phase == Phase::Unpublishing
                && !(is_wanted(mount) && health == Health::Working) =>
        {
            guard.drive(&Goal::Unmount(owner.clone())).await?;
            check_target_is_free(guard.volume(), &wanted.target).await?;
        }
        Some(mount) if is_wanted(mount) => {
            if mount.phase == Phase::Published && health == Health::Working {
                guard.entry.faults.remove(owner);
                guard.update_table();
                return guard.save().await;
            }
            // Files that the driver has written are still there, and the owner may be reading them.
            if mount.kind != MountKind::Files {
                clear_lost(guard, owner).await?;
            }
        }
        Some(mount) => {
            let mode = if mount.is_read_only {
                "read-only"
            } else {
                "writable"
            };
            return Err(Error::conflict(format!(
                "it is already mounted for {owner:?} at {}, {mode}; unmount that first, or use \
                 another owner",
                mount.target.display()
            )));
        }
    }

    check_staging(guard, matches!(health, Health::Dead(_))).await?;
    publish(guard, owner, wanted).await?;
    // Publish the other owners' mounts again if this repair, or an earlier attempt, had to
    // unpublish them. A mount whose publish fails stays lost.
    for (other, mount) in guard.volume().mounts.clone() {
        if mount.phase == (Phase::Lost { is_cleared: true }) && !mount.has_no_user_left() {
            let _ = publish(guard, &other, mount).await;
        }
    }
    Ok(())
}

async fn publish(guard: &mut VolumeGuard, owner: &str, wanted: Mount) -> Result<(), Error> {
    let required = guard.required_steps().await?;
    let begin = |volume: &mut Volume| {
        volume
            .begin_mount(owner, wanted, &required)
            .map_err(Error::refusal)
    };
    guard.begin(begin).await?;
    let result = finish_or_undo(guard, owner).await;
    result.map_err(|error| note_background_retry(error, guard))
}

pub(super) async fn finish_or_undo(guard: &mut VolumeGuard, owner: &str) -> Result<(), Error> {
    let result = guard.drive(&Goal::Mount(owner.to_owned())).await;
    if result.is_err() {
        // If the state machine has abandoned the mount, this undoes it. A failure is retried in the
        // background.
        let _ = guard.drive(&Goal::Unmount(owner.to_owned())).await;
    }
    result
}

/// Resumes a mount that an earlier request or an earlier host has started.
pub(super) async fn resume(guard: &mut VolumeGuard, owner: &str) -> Result<(), Error> {
    if let Some(mount) = guard.entry.volume.mounts.get_mut(owner)
        && mount.identity.is_some()
    {
        if Checker::default().is_foreign(mount).await {
            return Err(Error::from_health(Health::Foreign, &mount.target));
        }
        mount.identity = None;
        guard.entry.volume.mark_unsaved(Unsaved::Intent);
    }
    check_staging(guard, false).await?;
    guard.drive(&Goal::Mount(owner.to_owned())).await
}

/// Schedules a new stage if the staged mount is missing or dead. A publish from an empty staging
/// directory would give the owner a directory on the node's own disk.
pub(super) async fn check_staging(
    guard: &mut VolumeGuard,
    has_dead_target: bool,
) -> Result<(), Error> {
    let Some(staging) = guard.volume().staging.clone() else {
        return Ok(());
    };
    let checker = Checker::default();
    match checker.check_path(&staging.path).await? {
        Health::Dead(_) => {}
        // The driver mounts nothing at the staging path, so only the target shows whether the
        // staged volume works.
        Health::NotMounted if has_dead_target && !staging.is_mount_point => {}
        Health::NotMounted => {
            if staging.is_mount_point || paths::inspect(&staging.path).await? == Content::Missing {
                guard.entry.volume.mark_shared_steps_uncertain();
            }
            return Ok(());
        }
        _ => return Ok(()),
    }

    for (owner, mount) in guard.volume().mounts.clone() {
        if mount.phase != Phase::Published || mount.kind != MountKind::MountPoint {
            continue;
        }
        if !checker.check(&mount).await?.is_present() {
            guard.entry.volume.on_mount_lost(&owner);
        }
    }
    guard.entry.volume.on_staging_dead();
    Ok(())
}

pub(super) async fn clear_lost(guard: &mut VolumeGuard, owner: &str) -> Result<(), Error> {
    guard.entry.volume.on_mount_lost(owner);
    match guard.drive(&Goal::Clear(owner.to_owned())).await {
        // The driver may have removed the dead mount before it failed. Continuing is safe, because
        // the result of the publish is verified.
        Err(error) if error.kind() == ErrorKind::Refused => Ok(()),
        result => result,
    }
}

async fn mount_of(guard: &VolumeGuard, request: &MountRequest) -> Result<Mount, Error> {
    let volume = guard.volume();
    let target = match (&request.target, volume.mounts.get(&request.owner)) {
        (Some(path), _) => checked_path("target", path)?,
        (None, Some(mount)) if mount.phase != Phase::Unpublishing => mount.target.clone(),
        (None, _) => guard.shared().layout.target(&volume.name, &request.owner),
    };

    let layout = &guard.shared().layout;
    let resolved = layout.resolve(&target).await?;
    if let Some(dir) = layout.overlapping_reserved_dir(&resolved) {
        let dir = dir.display();
        return Err(Error::invalid(format!(
            "{dir} is the host's own directory; choose a target outside it"
        )));
    }

    let is_read_only = request.is_read_only || volume.csi.access.mode == AccessMode::ReadOnlyMany;
    let mut mount = Mount::new(target, is_read_only);
    mount.resolved_target = resolved;
    if request.user.is_some() {
        mount.users = Some(BTreeMap::new());
    }
    Ok(mount)
}

async fn check_target_is_free(volume: &Volume, target: &Path) -> Result<(), Error> {
    let reason = match paths::inspect(target).await? {
        Content::Empty if volume.csi.access.is_block => {
            "exists, and a block volume needs a new path"
        }
        Content::Missing | Content::Empty => return Ok(()),
        Content::Files => "is not empty, and the driver might delete its contents",
        Content::MountPoint => "is already a mount point",
        Content::Symlink => "is a symlink",
    };
    let target = target.display();
    Err(Error::conflict(format!(
        "{target} {reason}; choose another target"
    )))
}
