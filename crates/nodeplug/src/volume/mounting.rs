//! Mounts a volume for an owner, or repairs that mount. These futures must be run to completion.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use tokio::time::Instant;

use super::error::{Error, ErrorKind};
use super::health::{Checker, Health};
use super::locking::VolumeGuard;
use super::machine::{Goal, Mount, MountKind, Phase, Refusal, Unsaved, Volume};
use super::operations::{check_not_of_pods, note_background_retry};
use super::places::{self, Content};
use super::reconcile;
use super::request::{MountRequest, check_text, checked_path};
use super::status::MountStatus;
use crate::csi::AccessMode;

/// Podman gives up after 5 s. If the mount is kept, its next try finds it done.
const KEEP_UNUSED: Duration = Duration::from_secs(60);
/// How long a mount that is in place has to answer, before it is handed out again.
const ANSWER_DEADLINE: Duration = Duration::from_secs(10);

/// `is_awaited` tells whether the caller is still there for the answer.
pub(super) async fn mount(
    mut guard: VolumeGuard,
    request: MountRequest,
    is_awaited: impl Fn() -> bool,
) -> Result<MountStatus, Error> {
    let owner = &request.owner;
    check_text("owner", owner)?;
    if let Some(user) = &request.user {
        check_text("mount's ID", &user.id)?;
    }
    check_not_of_pods(guard.volume())?;
    if request.user.is_some() && guard.volume().csi.access.mode == AccessMode::ReadWriteOncePod {
        return Err(Error::conflict(
            "its access mode allows one user, and containers share their mount; mount it for an \
             owner, and give that path to the container",
        ));
    }
    super::add::finish_creation(&mut guard).await?;
    reconcile::reconcile_once(&mut guard).await?;

    let result = ensure_mounted(&mut guard, &request).await;
    if result.is_ok() {
        // The mount is good without it, and the failure shows in the volume's status.
        let _ = guard.drive(&Goal::Expand).await;
    }

    // This comes last, since no engine unmounts after a mount that it has not seen succeed.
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

    let mut health = Health::Gone;
    if let Some(mount) = guard.volume().mounts.get(owner) {
        health = Checker::with_deadline(ANSWER_DEADLINE).check(mount).await?;
        if matches!(
            health,
            Health::Foreign | Health::Unresponsive | Health::Failing(_)
        ) {
            return Err(Error::of_health(health, &mount.target));
        }
    }

    match guard.volume().mounts.get(owner) {
        None => check_vacant(guard.volume(), &wanted.target).await?,
        // A driver that has the target in its own records would not mount it again.
        Some(mount)
            if mount.phase == Phase::Unpublishing
                && !(is_wanted(mount) && health == Health::Working) =>
        {
            guard.drive(&Goal::Unmount(owner.clone())).await?;
            check_vacant(guard.volume(), &wanted.target).await?;
        }
        Some(mount) if is_wanted(mount) => {
            if mount.phase == Phase::Published && health == Health::Working {
                guard.entry.faults.remove(owner);
                guard.update_table();
                return guard.save().await;
            }
            // Files that the driver has written are not gone, and the owner may be reading them.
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
                "{owner:?} has it at {}, {mode}; unmount that first, or use another owner",
                mount.target.display()
            )));
        }
    }

    check_staging(guard, matches!(health, Health::Dead(_))).await?;
    publish(guard, owner, wanted).await?;
    // This repair, or an earlier try of it, has had to unpublish them. One that fails stays lost.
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
        // If the machine has given the mount up, this undoes it. If that fails, it is retried.
        let _ = guard.drive(&Goal::Unmount(owner.to_owned())).await;
    }
    result
}

/// Goes on with a mount that an earlier request or host has begun.
pub(super) async fn resume(guard: &mut VolumeGuard, owner: &str) -> Result<(), Error> {
    if let Some(mount) = guard.entry.volume.mounts.get_mut(owner)
        && mount.identity.is_some()
    {
        if Checker::default().is_foreign(mount).await {
            return Err(Error::of_health(Health::Foreign, &mount.target));
        }
        mount.identity = None;
        guard.entry.volume.note(Unsaved::Intent);
    }
    check_staging(guard, false).await?;
    guard.drive(&Goal::Mount(owner.to_owned())).await
}

/// Has the volume staged again if its staging has gone or died. A publish from an empty staging
/// directory would give the owner the node's own disk.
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
        // What the driver has staged cannot be seen, so it is judged by the target.
        Health::Gone if has_dead_target && !staging.is_mount_point => {}
        Health::Gone => {
            if staging.is_mount_point || places::look(&staging.path).await? == Content::Missing {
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
        if !checker.check(&mount).await?.is_in_place() {
            guard.entry.volume.on_mount_gone(&owner);
        }
    }
    guard.entry.volume.on_staging_dead();
    Ok(())
}

pub(super) async fn clear_lost(guard: &mut VolumeGuard, owner: &str) -> Result<(), Error> {
    guard.entry.volume.on_mount_gone(owner);
    match guard.drive(&Goal::Clear(owner.to_owned())).await {
        // The driver may have removed the dead mount before it failed. The publish is checked.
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
    if let Some(dir) = layout.reserved_dir_around(&resolved) {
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

async fn check_vacant(volume: &Volume, target: &Path) -> Result<(), Error> {
    let reason = match places::look(target).await? {
        Content::Empty if volume.csi.access.is_block => {
            "exists, and a block volume needs a new path"
        }
        Content::Missing | Content::Empty => return Ok(()),
        Content::Files => "is not empty, and the driver might delete what is in it",
        Content::MountPoint => "is a mount point already",
        Content::Symlink => "is a symlink",
    };
    let target = target.display();
    Err(Error::conflict(format!(
        "{target} {reason}; choose another target"
    )))
}
