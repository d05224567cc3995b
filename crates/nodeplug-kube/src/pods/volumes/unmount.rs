//! Unmounts all volumes of a pod, without any request to the API server. The caller must hold the
//! lock for the pod's volumes.

use std::path::PathBuf;

use futures_util::future::join_all;
use nodeplug_util::disk::mount_point;

use super::{cleanup, flex, in_use, paths};
use crate::pods::error::Error;
use crate::pods::record::{Plugin, Record, VolumeRecord};
use crate::pods::shared::{LockKey, Shared};

/// One of a pod's mounts, as recorded by the volume manager.
struct ManagedMount {
    uid: String,
    volume: String,
    owner: String,
    path: PathBuf,
    /// The name that the volume would have in the Node's `volumesInUse`.
    unique_name: String,
}

pub(in crate::pods) async fn unmount(shared: &Shared, uid: &str) -> Result<(), Error> {
    shared.records.check(uid).await?;
    let mark_unmounting = |record: &mut Record| {
        record.unmounting = !record.volumes.is_empty();
        for volume in record.volumes.values_mut() {
            volume.ready = false;
        }
    };
    shared.records.edit_for_teardown(uid, mark_unmounting).await;

    let volumes = shared.records.get(uid).map(|record| record.volumes);
    let volumes = volumes.unwrap_or_default();
    let results = volumes.iter().map(async |(name, volume)| {
        let result = unmount_one(shared, uid, name, volume).await;
        result.map_err(|error| error.context(format!("volume {name}")))
    });
    Error::join(join_all(results).await)?;

    // The volume manager has further mounts for this pod only if the pod's record was deleted.
    for mount in managed_mounts(shared) {
        if mount.uid == uid {
            // Record this first, since the volume manager may finish a failed unmount in the
            // background.
            let mark_unused =
                |record: &mut Record| record.no_longer_in_use.extend([mount.unique_name]);
            shared.records.add_for_teardown(uid, mark_unused).await;

            let manager = &shared.parts.volumes;
            let result = manager.unmount_for_pod(&mount.volume, &mount.owner).await;
            result.map_err(Error::from_volume)?;
            cleanup::remove_directories(&shared.settings.root, uid, &mount.path).await;
        }
    }
    Ok(())
}

async fn unmount_one(
    shared: &Shared,
    uid: &str,
    name: &str,
    volume: &VolumeRecord,
) -> Result<(), Error> {
    let mut _device_guard = None;
    match &volume.plugin {
        Plugin::Csi {
            volume: managed,
            owner,
            ..
        } => {
            let result = shared.parts.volumes.unmount_for_pod(managed, owner).await;
            result.map_err(Error::from_volume)?;
            check_not_mounted(shared, volume).await?;
        }
        Plugin::Flex { device_dir } => {
            // Hold the lock until the record is updated. Otherwise two pods that unmount
            // concurrently each see the other's mount, and neither unmounts the device.
            if let Some(dir) = device_dir {
                _device_guard = Some(shared.lock(LockKey::FlexDevice(dir.clone())).await);
            }
            flex::unmount(shared, volume).await?;
        }
    }

    cleanup::remove_directories(&shared.settings.root, uid, &volume.path).await;
    let forget = |record: &mut Record| {
        record.volumes.remove(name);
        record.no_longer_in_use.extend(volume.in_use_as.clone());
        record.unmounting = !record.volumes.is_empty();
    };
    shared.records.edit_for_teardown(uid, forget).await;
    Ok(())
}

/// Returns an error if the target or staging path is still mounted.
///
/// The volume manager undoes only the mounts that it has records of. If a mount's record is lost,
/// or if a kubelet created the mount, its disk must stay attached.
async fn check_not_mounted(shared: &Shared, volume: &VolumeRecord) -> Result<(), Error> {
    let mut dirs = vec![volume.path.clone()];
    let prefix = paths::csi_unique_name(&volume.driver, "");
    if let Some(unique_name) = &volume.in_use_as
        && let Some(handle) = unique_name.strip_prefix(&prefix)
        && !in_use::is_held(shared, unique_name)
    {
        dirs.push(paths::staging(
            &shared.settings.root,
            &volume.driver,
            handle,
        )?);
    }

    for dir in dirs {
        let content = mount_point::inspect(&dir).await.map_err(Error::retryable)?;
        if content.is_mounted() {
            return Err(Error::retryable(format!(
                "{} is mounted, but the node has no record of that mount; mount the pod's volumes \
                 again to adopt it, or unmount it manually",
                dir.display()
            )));
        }
    }
    Ok(())
}

/// Returns the UIDs of the pods for which the volume manager has a mount.
pub(in crate::pods) fn uids(shared: &Shared) -> impl Iterator<Item = String> {
    managed_mounts(shared).into_iter().map(|mount| mount.uid)
}

fn managed_mounts(shared: &Shared) -> Vec<ManagedMount> {
    let mut mounts = Vec::new();
    for volume in shared.parts.volumes.list() {
        for mount in volume.mounts() {
            if let Some((uid, _)) = mount.owner().split_once('/')
                && volume.is_for_pods()
            {
                mounts.push(ManagedMount {
                    uid: uid.to_owned(),
                    volume: volume.name().to_owned(),
                    owner: mount.owner().to_owned(),
                    path: mount.path().to_owned(),
                    unique_name: paths::csi_unique_name(
                        volume.driver(),
                        volume.handle().unwrap_or_default(),
                    ),
                });
            }
        }
    }
    mounts
}
