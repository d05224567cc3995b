//! The small operations, such as expand and stats, and helpers that all operations share.

use nodeplug_util::Interrupted;

use super::calls::build_target;
use super::error::{Error, ErrorKind};
use super::health::{Health, MountChecker};
use super::locking::VolumeGuard;
use super::machine::{
    ExpansionService, Goal, MountKind, Origin, Phase, UnsavedChanges, Volume,
    with_background_retry_hint,
};
use super::options::ReclaimPolicy;
use super::reconcile;
use super::shared::Shared;
use super::status::Status;
use crate::csi;
use crate::runtime::lock;

/// Returns the error for a request whose task has panicked, or has been stopped by a shutdown.
pub(super) fn interrupted_error<T>(reason: Interrupted) -> Result<T, Error> {
    Err(Error::new(ErrorKind::Uncertain, reason))
}

pub(super) async fn expand(guard: &mut VolumeGuard, size: u64) -> Result<Status, Error> {
    reconcile::reconcile_once(guard).await?;
    check_not_node_only(guard.volume())?;
    let client = guard.shared().client(&guard.volume().driver).await;
    let capabilities = client.capabilities().await.map_err(Error::from_csi_error)?;
    let side = if capabilities.expands() {
        ExpansionService::Controller
    } else if capabilities.expands_on_node() {
        ExpansionService::Node
    } else {
        return Err(unsupported_error(guard.volume(), "does not expand volumes"));
    };

    guard
        .change_desired_state(|volume| {
            volume
                .begin_expand(size, side)
                .map_err(Error::from_state_error)
        })
        .await?;
    guard
        .drive(&Goal::Expand)
        .await
        .map_err(|error| with_background_retry_hint(error, guard.volume()))?;
    Ok(guard.entry.status())
}

/// Calls `NodeGetVolumeStats`. This changes nothing and takes no lock, so a driver that hangs in
/// the call does not block an unmount. Dropping the future cancels the call.
/// Measures the mount of `owner`, or else any mount.
pub(super) async fn stats(
    shared: &Shared,
    name: &str,
    owner: Option<&str>,
) -> Result<csi::Stats, Error> {
    if let Some(problem) = shared.records.load_error(name) {
        return Err(Error::disk(problem));
    }
    let volume = lock(&shared.table).get_cloned(name)?.volume;
    let volume = &volume;
    let Some(owner) = owner.or_else(|| volume.any_published_owner()) else {
        return Err(Error::conflict(
            "usage is available only for a mounted volume; mount it first",
        ));
    };
    let client = shared.client(&volume.driver).await;
    if !client
        .node_capabilities()
        .await
        .map_err(Error::from_csi_error)?
        .has_stats
    {
        return Err(unsupported_error(
            volume,
            "does not report volume usage; try df",
        ));
    }

    check_mounted(volume, owner).await?;
    let mut target = build_target(volume, Some(owner));
    // The kubelet sends no staging path, and drivers must get the same requests for pods' volumes.
    target.staging.take_if(|_| volume.is_node_only());
    client
        .stats(&volume.csi, &target)
        .await
        .map_err(Error::from_csi_error)
}

/// Returns an error if the owner's mount is missing or dead.
pub(super) async fn check_mounted(volume: &Volume, owner: &str) -> Result<(), Error> {
    let lost_error = || Error::conflict(format!("its mount for {owner:?} is lost; mount it again"));
    let mount = volume
        .mounts
        .get(owner)
        .filter(|mount| mount.phase == Phase::Published);
    let mount = mount.ok_or_else(lost_error)?;
    if mount.kind != MountKind::MountPoint {
        return Ok(());
    }
    match MountChecker::default().check(mount).await? {
        health if health.is_alive() => Ok(()),
        Health::NotMounted => Err(lost_error()),
        health => Err(Error::from_health(health, &mount.target)),
    }
}

pub(super) async fn set_reclaim_policy(
    guard: &mut VolumeGuard,
    policy: ReclaimPolicy,
) -> Result<Status, Error> {
    let change = |volume: &mut Volume| {
        if volume.removal.is_some() {
            return Err(Error::conflict("it is being removed"));
        }
        if policy == ReclaimPolicy::Delete && !matches!(volume.origin, Origin::Created { .. }) {
            return Err(Error::conflict(
                "it was imported, and the host deletes only volumes that it has created",
            ));
        }
        volume.options.reclaim_policy = policy;
        volume.mark_unsaved(UnsavedChanges::Intent);
        Ok(())
    };
    guard.change_desired_state(change).await?;
    Ok(guard.entry.status())
}

pub(super) async fn list_unknown(shared: &Shared, driver: &str) -> Result<Vec<csi::Volume>, Error> {
    let client = shared.client(driver).await;
    let capabilities = client.capabilities().await.map_err(Error::from_csi_error)?;
    if !capabilities.controller.lists_volumes {
        return Err(Error::new(
            ErrorKind::Refused,
            format!("{driver} cannot list its volumes"),
        ));
    }
    let mut volumes = client.list_volumes().await.map_err(Error::from_csi_error)?;
    let table = lock(&shared.table);
    volumes.retain(|volume| table.name_for_handle(driver, &volume.handle).is_none());
    for volume in &mut volumes {
        volume.attributes = csi::redact_settings(&volume.attributes);
    }
    Ok(volumes)
}

pub(super) fn check_not_node_only(volume: &Volume) -> Result<(), Error> {
    if volume.is_node_only() {
        return Err(Error::conflict(
            "it belongs to a pod or to another program, and only that owner has its settings; \
             for a pod, use Kubernetes instead",
        ));
    }
    Ok(())
}

pub(super) fn unsupported_error(volume: &Volume, limitation: &str) -> Error {
    let mut error = Error::new(
        ErrorKind::Refused,
        format!("{} {limitation}", volume.driver),
    );
    error.is_unimplemented = true;
    error
}
