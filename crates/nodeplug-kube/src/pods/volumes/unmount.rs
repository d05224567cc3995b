//! Unmounts all volumes of a pod, without any request to the API server. The caller must hold the
//! lock for the pod's volumes.

use std::path::PathBuf;

use futures_util::future::join_all;

use super::{cleanup, csi, flex, paths, sub_path};
use crate::pods::error::Error;
use crate::pods::record::{Plugin, Record, VolumeEntry};
use crate::pods::shared::{LockKey, Shared};

/// One of a pod's mounts, as recorded by the volume manager.
struct ManagerMount {
    uid: String,
    volume: String,
    owner: String,
    path: PathBuf,
    /// The name that the volume would have in the Node's `volumesInUse`.
    unique_name: String,
}

pub(in crate::pods) async fn unmount(shared: &Shared, uid: &str) -> Result<(), Error> {
    shared.records.ensure_loaded(uid).await?;
    let mark_unmounting = |record: &mut Record| {
        record.unmounting = !record.volumes.is_empty();
        for volume in record.volumes.values_mut() {
            if let Plugin::Flex(mount) = &mut volume.plugin {
                mount.ready = false;
            }
        }
    };
    shared.records.edit_for_teardown(uid, mark_unmounting).await;

    let volumes = shared.records.get(uid).map(|record| record.volumes);
    let volumes = volumes.unwrap_or_default();
    for (name, volume) in &volumes {
        if let Plugin::Csi(reference) = &volume.plugin {
            shared.monitored.begin_unmount(&reference.volume, uid, name);
        }
    }
    // A subPath that is busy keeps only its own volume mounted.
    let sub_paths = sub_path::unmount_all(shared, uid).await;
    let results = volumes.iter().map(async |(name, volume)| {
        let result = unmount_one(shared, uid, name, volume).await;
        result.map_err(|error| error.context(format!("volume {name}")))
    });
    Error::join(join_all(results).await)?;
    sub_paths?;

    // If the pod's record file was deleted, the volume manager may still have mounts for this pod
    // that the record does not list. Unmount those too.
    for mount in pod_mounts_in_manager(shared) {
        if mount.uid == uid {
            // Record the removal from `volumesInUse` before unmounting, because an unmount that
            // fails here may still be finished by the volume manager in the background.
            let mark_unused =
                |record: &mut Record| record.no_longer_in_use.extend([mount.unique_name]);
            shared.records.upsert_for_teardown(uid, mark_unused).await;

            csi::unmount_in_manager(shared, &mount.volume, &mount.owner).await?;
            cleanup::remove_directories(&shared.settings.root, uid, &mount.path).await;
        }
    }
    Ok(())
}

async fn unmount_one(
    shared: &Shared,
    uid: &str,
    name: &str,
    volume: &VolumeEntry,
) -> Result<(), Error> {
    // A driver would otherwise disconnect a disk that is still mounted at a subPath.
    sub_path::unmount_volume(shared, uid, &volume.plugin.dir_name()).await?;
    let mut _device_guard = None;
    match &volume.plugin {
        Plugin::Csi(reference) => {
            csi::unmount(shared, uid, reference, volume.in_use_as.as_deref()).await?;
            shared.monitored.remove_user(&reference.volume, uid, name);
        }
        Plugin::Flex(mount) => {
            // Hold the device's lock until the pod's record is updated. Otherwise two pods that
            // unmount concurrently each see the other's mount, and neither unmounts the device.
            if let Some(dir) = &mount.device_dir {
                _device_guard = Some(shared.lock(LockKey::FlexDevice(dir.clone())).await);
            }
            flex::unmount(shared, mount).await?;
            cleanup::remove_directories(&shared.settings.root, uid, &mount.path).await;
        }
    }

    let remove_volume = |record: &mut Record| {
        record.volumes.remove(name);
        record.no_longer_in_use.extend(volume.in_use_as.clone());
        record.unmounting = !record.volumes.is_empty();
    };
    shared.records.edit_for_teardown(uid, remove_volume).await;
    Ok(())
}

/// Returns the UIDs of the pods for which the volume manager has a mount.
pub(in crate::pods) fn pod_uids_with_mounts(shared: &Shared) -> impl Iterator<Item = String> {
    pod_mounts_in_manager(shared)
        .into_iter()
        .map(|mount| mount.uid)
}

fn pod_mounts_in_manager(shared: &Shared) -> Vec<ManagerMount> {
    let mut mounts = Vec::new();
    for volume in shared.parts.volumes.list() {
        for mount in volume.mounts() {
            if let Some((uid, _)) = mount.owner().split_once('/')
                && volume.is_for_pods()
                && volume.name().starts_with(paths::MANAGER_VOLUME_PREFIX)
            {
                mounts.push(ManagerMount {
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
