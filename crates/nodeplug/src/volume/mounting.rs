//! Validates a `MountRequest` or a `NodeMountRequest`, and passes it to the state machine. The
//! futures in this module must be run to completion.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use nodeplug_wire::names::check_driver_name;
use tokio::time::Instant;

use super::error::Error;
use super::locking::{NameGuard, VolumeGuard};
use super::machine::{self, DesiredMount, Goal, Mount, Phase, StateError, Volume};
use super::node_request::{NodeMount, NodeMountRequest};
use super::operations::check_not_node_only;
use super::reconcile;
use super::request::{MountRequest, check_text_length, validate_and_normalize_path};
use super::shared::Shared;
use super::status::MountStatus;
use crate::csi::{self, AccessMode};

/// How long a mount is kept after its user has stopped waiting for it. Podman times out after 5 s,
/// and keeping the mount lets its next attempt find the volume already mounted.
const UNUSED_MOUNT_GRACE_PERIOD: Duration = Duration::from_secs(60);

/// Mounts the volume as requested. `is_caller_waiting` returns whether the caller is still waiting
/// for the result.
pub(super) async fn mount(
    mut guard: VolumeGuard,
    request: MountRequest,
    is_caller_waiting: impl Fn() -> bool,
) -> Result<MountStatus, Error> {
    let owner = &request.owner;
    check_text_length("owner", owner)?;
    if let Some(user) = &request.user {
        check_text_length("mount ID", &user.id)?;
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

    let result = match build_desired_mount(&guard, &request).await {
        Ok(desired) => machine::mount(&mut guard, owner, desired).await,
        Err(error) => Err(error),
    };
    if result.is_ok() {
        guard.entry.faults.remove(owner);
        // The mount works even if the expansion fails, and the volume's status shows the error.
        let _ = guard.drive(&Goal::Expand).await;
    }

    // Add the user only if the mount has succeeded and the caller is still waiting. A container
    // engine sends no unmount for a mount that it has not seen succeed, so the user would otherwise
    // never be removed.
    if let Some(user) = &request.user {
        if result.is_ok() && is_caller_waiting() {
            let add_user = |volume: &mut Volume| {
                volume.add_user(owner, &user.id, user.is_counted);
                Ok(())
            };
            guard.change_desired_state(add_user).await?;
        } else {
            guard.entry.keep_unused_until = Some(Instant::now() + UNUSED_MOUNT_GRACE_PERIOD);
            guard.update_table();
        }
    }
    result?;
    match guard.volume().mounts.get(owner) {
        Some(mount) => Ok(MountStatus::new(owner, mount, None)),
        None => Err(Error::from_state_error(StateError::BeingUnmounted)),
    }
}

async fn build_desired_mount(
    guard: &VolumeGuard,
    request: &MountRequest,
) -> Result<DesiredMount, Error> {
    let volume = guard.volume();
    let target = match (&request.target, volume.mounts.get(&request.owner)) {
        (Some(path), _) => validate_and_normalize_path("target", path)?,
        (None, Some(mount)) if mount.phase != Phase::Unpublishing => mount.target.clone(),
        (None, _) => guard
            .shared()
            .layout
            .default_target(&volume.name, &request.owner),
    };
    let is_read_only = request.is_read_only || volume.csi.access.mode == AccessMode::ReadOnlyMany;
    let mut mount = new_mount_at(guard.shared(), target, is_read_only).await?;
    if request.user.is_some() {
        mount.users = Some(BTreeMap::new());
    }
    Ok(DesiredMount {
        mount,
        adopts_target: false,
        is_inline: false,
    })
}

/// Stages and publishes a node-only volume. The volume is added if this is its first mount.
pub(super) async fn mount_on_node(
    name_guard: NameGuard,
    request: NodeMountRequest,
) -> Result<NodeMount, Error> {
    let desired = build_desired_node_mount(name_guard.shared(), &request).await?;
    let client = name_guard.shared().client(&request.driver).await;
    let capabilities = client
        .node_capabilities()
        .await
        .map_err(Error::from_csi_error)?;

    let mut guard = get_or_create_node_only_volume(name_guard, &request)?;
    reconcile::reconcile_once(&mut guard).await?;
    if let Some(path) = request.staging.as_ref().filter(|_| request.adopts_staging)
        && let Some(other) = guard.entry.volume.staging_other_than(path)
    {
        return Err(Error::conflict(format!(
            "the driver has been asked to stage it at {}, and not at {}; to change that, unmount it for every owner",
            other.display(),
            path.display()
        )));
    }
    let owner = request.owner.clone();
    guard.node_request = Some(request);
    machine::mount(&mut guard, &owner, desired).await?;

    let mut mount = NodeMount::from_volume(guard.volume(), &owner)
        .ok_or_else(|| Error::from_state_error(StateError::BeingUnmounted))?;
    mount.driver_applied_mount_group = capabilities.sets_mount_group;
    Ok(mount)
}

async fn build_desired_node_mount(
    shared: &Shared,
    request: &NodeMountRequest,
) -> Result<DesiredMount, Error> {
    check_driver_name(&request.driver).map_err(Error::invalid)?;
    check_text_length("handle", &request.volume.handle)?;
    check_text_length("owner", &request.owner)?;
    if let Some(staging) = &request.staging {
        validate_and_normalize_path("staging path", staging)?;
    }
    let target = validate_and_normalize_path("target", &request.target)?;

    // Skip the check for reserved directories if the target is in the kubelet's layout. The kubelet
    // puts the targets of block volumes under `plugins/kubernetes.io`, which is reserved.
    let mut mount = if request.is_like_kubelet() {
        Mount::new(target, request.is_read_only)
    } else {
        new_mount_at(shared, target, request.is_read_only).await?
    };
    mount.is_setup_pending = request.needs_setup;
    Ok(DesiredMount {
        mount,
        adopts_target: request.adopts_target,
        is_inline: request.is_inline,
    })
}

/// Returns the volume that a node-only request refers to, which may be new.
fn get_or_create_node_only_volume(
    name_guard: NameGuard,
    request: &NodeMountRequest,
) -> Result<VolumeGuard, Error> {
    // Record only what the teardown calls need. Attributes and mount flags may contain secrets.
    let access = csi::Access {
        is_block: request.volume.access.is_block,
        mode: request.volume.access.mode,
        ..csi::Access::default()
    };
    let recorded = csi::Volume::new(&request.volume.handle, access);
    if !name_guard.has_volume() {
        let volume = Volume::node_only(
            name_guard.name().to_owned(),
            request.driver.clone(),
            recorded,
        );
        return Ok(name_guard.with_new_volume(volume));
    }

    let mut guard = name_guard.into_volume()?;
    let existing = &mut guard.entry.volume;
    if !existing.is_node_only()
        || existing.driver != request.driver
        || existing.csi.handle != recorded.handle
    {
        return Err(Error::conflict(format!(
            "a different volume already has the name {}; remove that volume",
            existing.name
        )));
    }
    if existing.csi.access.is_block != recorded.access.is_block {
        return Err(Error::conflict(
            "its handle is in use on this node with a different volumeMode; unmount that first",
        ));
    }
    existing.csi = recorded;
    Ok(guard)
}

/// Returns a new mount at `target`, unless the target overlaps one of the host's own directories.
async fn new_mount_at(
    shared: &Shared,
    target: PathBuf,
    is_read_only: bool,
) -> Result<Mount, Error> {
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
