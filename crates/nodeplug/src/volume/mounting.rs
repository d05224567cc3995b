//! Validates the two kinds of mount request, and passes them to the state machine. These futures
//! must be run to completion.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use nodeplug_wire::names::check_driver_name;
use tokio::time::Instant;

use super::error::Error;
use super::locking::{NameGuard, VolumeGuard};
use super::machine::{self, Goal, Mount, Phase, Refusal, Volume, Wanted};
use super::node_request::{NodeMount, NodeMountRequest};
use super::operations::check_not_node_only;
use super::reconcile;
use super::request::{MountRequest, check_text, checked_path};
use super::shared::Shared;
use super::status::MountStatus;
use crate::csi::{self, AccessMode};

/// How long a mount is kept after its user has stopped waiting for it. Podman times out after 5 s,
/// and keeping the mount lets its next attempt find the volume already mounted.
const KEEP_UNUSED: Duration = Duration::from_secs(60);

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
    check_not_node_only(guard.volume())?;
    if request.user.is_some() && guard.volume().csi.access.mode == AccessMode::ReadWriteOncePod {
        return Err(Error::conflict(
            "its access mode allows one user, and containers share their mount; mount it for an \
             owner, and pass that path to the container",
        ));
    }
    super::add::finish_creation(&mut guard).await?;
    reconcile::reconcile_once(&mut guard).await?;

    let result = match wanted_by(&guard, &request).await {
        Ok(wanted) => machine::mount(&mut guard, owner, wanted).await,
        Err(error) => Err(error),
    };
    if result.is_ok() {
        guard.entry.faults.remove(owner);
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
    match guard.volume().mounts.get(owner) {
        Some(mount) => Ok(MountStatus::of(owner, mount, None)),
        None => Err(Error::refusal(Refusal::BeingUnmounted)),
    }
}

async fn wanted_by(guard: &VolumeGuard, request: &MountRequest) -> Result<Wanted, Error> {
    let volume = guard.volume();
    let target = match (&request.target, volume.mounts.get(&request.owner)) {
        (Some(path), _) => checked_path("target", path)?,
        (None, Some(mount)) if mount.phase != Phase::Unpublishing => mount.target.clone(),
        (None, _) => guard.shared().layout.target(&volume.name, &request.owner),
    };
    let is_read_only = request.is_read_only || volume.csi.access.mode == AccessMode::ReadOnlyMany;
    let mut mount = mount_at(guard.shared(), target, is_read_only).await?;
    if request.user.is_some() {
        mount.users = Some(BTreeMap::new());
    }
    Ok(Wanted {
        mount,
        adopts_target: false,
        is_inline: false,
    })
}

/// Stages and publishes a node-only volume. The volume is added if this is its first mount.
pub(super) async fn mount_on_node(
    locked: NameGuard,
    request: NodeMountRequest,
) -> Result<NodeMount, Error> {
    let wanted = wanted_on_node_by(locked.shared(), &request).await?;
    let client = locked.shared().client(&request.driver).await;
    let capabilities = client.node_capabilities().await.map_err(Error::call)?;

    let mut guard = node_only_volume(locked, &request)?;
    reconcile::reconcile_once(&mut guard).await?;
    let owner = request.owner.clone();
    guard.node_request = Some(request);
    machine::mount(&mut guard, &owner, wanted).await?;

    let mut mount = NodeMount::of(guard.volume(), &owner)
        .ok_or_else(|| Error::refusal(Refusal::BeingUnmounted))?;
    mount.has_mount_group = capabilities.sets_mount_group;
    Ok(mount)
}

async fn wanted_on_node_by(shared: &Shared, request: &NodeMountRequest) -> Result<Wanted, Error> {
    check_driver_name(&request.driver).map_err(Error::invalid)?;
    check_text("handle", &request.volume.handle)?;
    check_text("owner", &request.owner)?;
    if let Some(staging) = &request.staging {
        checked_path("staging path", staging)?;
    }
    let target = checked_path("target", &request.target)?;

    // The kubelet puts the targets of block volumes in a directory that is otherwise reserved.
    let mut mount = if request.is_like_kubelet() {
        Mount::new(target, request.is_read_only)
    } else {
        mount_at(shared, target, request.is_read_only).await?
    };
    mount.is_setup_pending = request.needs_setup;
    Ok(Wanted {
        mount,
        adopts_target: request.is_like_kubelet(),
        is_inline: request.is_inline,
    })
}

/// Returns the volume that a node-only request refers to, which may be new.
fn node_only_volume(locked: NameGuard, request: &NodeMountRequest) -> Result<VolumeGuard, Error> {
    // Record only what the teardown calls need. Attributes and mount flags may contain secrets.
    let access = csi::Access {
        is_block: request.volume.access.is_block,
        mode: request.volume.access.mode,
        ..csi::Access::default()
    };
    let recorded = csi::Volume::new(&request.volume.handle, access);
    if !locked.has_volume() {
        let volume = Volume::node_only(locked.name().to_owned(), request.driver.clone(), recorded);
        return Ok(locked.with_new_volume(volume));
    }

    let mut guard = locked.into_volume()?;
    let known = &mut guard.entry.volume;
    if !known.is_node_only()
        || known.driver != request.driver
        || known.csi.handle != recorded.handle
    {
        return Err(Error::conflict(format!(
            "a different volume already has the name {}; remove that volume",
            known.name
        )));
    }
    if known.csi.access.is_block != recorded.access.is_block {
        return Err(Error::conflict(
            "its handle is in use on this node with a different volumeMode; unmount that first",
        ));
    }
    known.csi = recorded;
    Ok(guard)
}

/// Returns a new mount at `target`, unless the target overlaps one of the host's own directories.
async fn mount_at(shared: &Shared, target: PathBuf, is_read_only: bool) -> Result<Mount, Error> {
    let resolved = shared.layout.resolve(&target).await?;
    if let Some(dir) = shared.layout.overlapping_reserved_dir(&resolved) {
        let dir = dir.display();
        return Err(Error::invalid(format!(
            "{dir} is the host's own directory; choose a target outside it"
        )));
    }
    let mut mount = Mount::new(target, is_read_only);
    mount.resolved_target = resolved;
    Ok(mount)
}
