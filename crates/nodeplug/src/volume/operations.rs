//! Expands and measures a volume, and has what all requests share.

use super::calls::target_of;
use super::error::{Error, ErrorKind};
use super::health::{Checker, Health};
use super::locking::VolumeGuard;
use super::machine::{Goal, MountKind, Origin, Side, Volume};
use super::reconcile;
use super::shared::Shared;
use super::status::Status;
use crate::csi;
use crate::runtime::lock;

/// Runs `work` as a task. If it could be dropped half way, a call would be in flight with no lock
/// held.
pub(super) async fn run_to_completion<T: Send + 'static>(
    work: impl Future<Output = Result<T, Error>> + Send + 'static,
) -> Result<T, Error> {
    let stopping = |_| Err(Error::new(ErrorKind::Uncertain, "the host is stopping"));
    tokio::spawn(work).await.unwrap_or_else(stopping)
}

pub(super) async fn expand(mut guard: VolumeGuard, size: u64) -> Result<Status, Error> {
    reconcile::reconcile_once(&mut guard).await?;
    check_not_of_pods(guard.volume())?;
    let client = guard.shared().client(&guard.volume().driver).await;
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

/// This changes nothing, so it takes no lock: a driver that hangs in it holds up no unmount.
/// Dropping the future cancels the call.
pub(super) async fn stats(shared: &Shared, name: &str) -> Result<csi::Stats, Error> {
    let volume = lock(&shared.table).find(name)?.volume;
    let volume = &volume;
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
    let mount = &volume.mounts[owner];
    if mount.kind == MountKind::MountPoint {
        match Checker::default().check(mount).await? {
            health if health.is_in_place() => {}
            Health::Gone => {
                return Err(Error::conflict(format!(
                    "its mount for {owner:?} is lost; mount it again"
                )));
            }
            health => return Err(Error::of_health(health, &mount.target)),
        }
    }
    client
        .stats(&volume.csi, &target)
        .await
        .map_err(Error::call)
}

/// Says that the host has not given up, where that is so.
pub(super) fn note_background_retry(error: Error, guard: &VolumeGuard) -> Error {
    if error.is_unimplemented || guard.volume().unfinished().is_empty() {
        return error;
    }
    error.with_remark("the host keeps trying, and asking again is safe")
}

pub(super) fn check_not_of_pods(volume: &Volume) -> Result<(), Error> {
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
