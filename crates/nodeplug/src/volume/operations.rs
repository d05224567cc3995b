//! Each request about a volume that exists, from its checks to its answer. These futures must be
//! run to completion.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::calls::target_of;
use super::error::{Error, ErrorKind};
use super::locking::VolumeGuard;
use super::machine::{Goal, Mount, MountKind, Origin, Phase, Refusal, Side, Volume};
use super::places::{self, Content};
use super::request::{MountRequest, check_text, checked_path};
use super::shared::Shared;
use super::status::{MountStatus, Status};
use crate::csi::{self, AccessMode};

/// Podman gives up after 5 s. If the mount is kept, its next try finds it done.
const KEEP_UNUSED: Duration = Duration::from_secs(60);

/// Runs `work` as a task. If it could be dropped half way, a call would be in flight with no lock
/// held.
pub(super) async fn run_to_completion<T: Send + 'static>(
    work: impl Future<Output = Result<T, Error>> + Send + 'static,
) -> Result<T, Error> {
    let stopping = |_| Err(Error::new(ErrorKind::Uncertain, "the host is stopping"));
    tokio::spawn(work).await.unwrap_or_else(stopping)
}

/// `is_awaited` tells whether the caller is still there for the answer.
pub(super) async fn mount(
    shared: &Arc<Shared>,
    name: &str,
    request: MountRequest,
    is_awaited: impl Fn() -> bool,
) -> Result<MountStatus, Error> {
    let owner = &request.owner;
    check_text("owner", owner)?;
    if let Some(user) = &request.user {
        check_text("mount's ID", &user.id)?;
    }
    let mut guard = VolumeGuard::lock(shared, name).await?;
    check_not_of_pods(guard.volume())?;
    if request.user.is_some() && guard.volume().csi.access.mode == AccessMode::ReadWriteOncePod {
        return Err(Error::conflict(
            "its access mode allows one user, and containers share their mount; mount it for an \
             owner, and give that path to the container",
        ));
    }
    super::add::finish_creation(&mut guard).await?;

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
        Some(mount) => Ok(MountStatus::of(owner, mount)),
        None => Err(Error::refusal(Refusal::BeingUnmounted)),
    }
}

async fn ensure_mounted(guard: &mut VolumeGuard, request: &MountRequest) -> Result<(), Error> {
    let owner = &request.owner;
    let wanted = mount_of(guard, request)?;
    let is_wanted =
        |mount: &Mount| mount.target == wanted.target && mount.is_read_only == wanted.is_read_only;

    match guard.volume().mounts.get(owner) {
        None => check_vacant(guard.volume(), &wanted.target).await?,
        // A driver that has the target in its own records would not mount it again.
        Some(mount)
            if mount.phase == Phase::Unpublishing
                && !(is_wanted(mount) && places::is_still_mounted(&mount.target).await?) =>
        {
            guard.drive(&Goal::Unmount(owner.clone())).await?;
            check_vacant(guard.volume(), &wanted.target).await?;
        }
        Some(mount) if is_wanted(mount) => {
            if mount.phase == Phase::Published && places::is_still_mounted(&mount.target).await? {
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

    let required = guard.required_steps().await?;
    guard.check_staging().await?;
    let begin = |volume: &mut Volume| {
        volume
            .begin_mount(owner, wanted, &required)
            .map_err(Error::refusal)
    };
    guard.begin(begin).await?;

    if let Err(error) = guard.drive(&Goal::Mount(owner.clone())).await {
        // If the machine has given the mount up, this undoes it. If that fails, it is retried.
        let _ = guard.drive(&Goal::Unmount(owner.clone())).await;
        return Err(note_background_retry(error, guard));
    }
    Ok(())
}

pub(super) async fn clear_lost(guard: &mut VolumeGuard, owner: &str) -> Result<(), Error> {
    guard.entry.volume.on_mount_gone(owner);
    match guard.drive(&Goal::Clear(owner.to_owned())).await {
        // Some drivers refuse to unpublish what is not mounted. The publish may still mend it.
        Err(error) if error.kind() == ErrorKind::Refused => Ok(()),
        result => result,
    }
}

fn mount_of(guard: &VolumeGuard, request: &MountRequest) -> Result<Mount, Error> {
    let volume = guard.volume();
    let target = match (&request.target, volume.mounts.get(&request.owner)) {
        (Some(path), _) => checked_path("target", path)?,
        (None, Some(mount)) if mount.phase != Phase::Unpublishing => mount.target.clone(),
        (None, _) => guard.shared().layout.target(&volume.name, &request.owner),
    };

    if let Some(dir) = guard.shared().layout.reserved_dir_around(&target) {
        let dir = dir.display();
        return Err(Error::invalid(format!(
            "{dir} is the host's own directory; choose a target outside it"
        )));
    }

    let is_read_only = request.is_read_only || volume.csi.access.mode == AccessMode::ReadOnlyMany;
    let mut mount = Mount::new(target, is_read_only);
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

pub(super) async fn expand(shared: &Arc<Shared>, name: &str, size: u64) -> Result<Status, Error> {
    let mut guard = VolumeGuard::lock(shared, name).await?;
    check_not_of_pods(guard.volume())?;
    let client = shared.client(&guard.volume().driver).await;
    let capabilities = client.capabilities().await.map_err(Error::call)?;
    let side = if capabilities.expands() {
        Side::Controller
    } else if capabilities.expands_on_node() {
        Side::Node
    } else {
        return Err(unsupported(guard.volume(), "does not expand volumes"));
    };

    guard
        .begin(|volume| volume.begin_expand(size, side).map_err(Error::refusal))
        .await?;
    guard
        .drive(&Goal::Expand)
        .await
        .map_err(|error| note_background_retry(error, &guard))?;
    Ok(guard.entry.status())
}

pub(super) async fn stats(shared: &Arc<Shared>, name: &str) -> Result<csi::Stats, Error> {
    let guard = VolumeGuard::lock(shared, name).await?;
    let volume = guard.volume();
    let Some(owner) = volume.any_published() else {
        return Err(Error::conflict(
            "a driver measures only what is mounted; mount it first",
        ));
    };
    let client = shared.client(&volume.driver).await;
    if !client
        .node_capabilities()
        .await
        .map_err(Error::call)?
        .has_stats
    {
        return Err(unsupported(volume, "does not measure volumes; try df"));
    }

    let target = target_of(volume, Some(owner));
    if let Some(mount) = volume.mounts.get(owner)
        && has_vanished(mount).await
    {
        return Err(Error::conflict(format!(
            "its mount for {owner:?} is lost; mount it again"
        )));
    }
    client
        .stats(&volume.csi, &target)
        .await
        .map_err(Error::call)
}

/// Whether somebody has unmounted a target under its owner.
pub(super) async fn has_vanished(mount: &Mount) -> bool {
    let was_in_place = mount.phase == Phase::Published && mount.kind == MountKind::MountPoint;
    was_in_place
        && places::look(&mount.target)
            .await
            .is_ok_and(|found| !found.is_mounted())
}

/// Says that the host has not given up, where that is so.
pub(super) fn note_background_retry(error: Error, guard: &VolumeGuard) -> Error {
    if error.is_unimplemented || guard.volume().unfinished().is_empty() {
        return error;
    }
    error.with_remark("the host keeps trying, and asking again is safe")
}

fn check_not_of_pods(volume: &Volume) -> Result<(), Error> {
    if volume.origin == Origin::Pod {
        return Err(Error::conflict(
            "it is a pod's, and only the cluster has its settings; do that through Kubernetes",
        ));
    }
    Ok(())
}

pub(super) fn unsupported(volume: &Volume, what: &str) -> Error {
    Error::new(ErrorKind::Refused, format!("{} {what}", volume.driver))
}
