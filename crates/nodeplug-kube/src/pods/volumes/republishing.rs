//! Prevents a volume that has been unmounted from being republished because an outdated pod record
//! still lists it. Republishing repeats `NodePublishVolume` for drivers that set
//! `requiresRepublish`.

use nodeplug_util::disk::mount_point::{self, Content};

use super::paths;
use crate::pods::record::{CsiReference, Plugin, Record};
use crate::pods::shared::{LockKey, Shared};

/// Stops republishing each volume that the pod's record lists but that has been unmounted.
pub(super) async fn stop_for_unmounted_volumes(shared: &Shared, uid: &str) {
    let _guard = shared.lock(LockKey::VolumesOfPod(uid.to_owned())).await;
    let volumes = shared.records.get(uid).map(|record| record.volumes);
    for (name, mut volume) in volumes.unwrap_or_default() {
        if let Plugin::Csi(reference) = &mut volume.plugin
            && reference.republish
            && was_unmounted(shared, uid, reference).await
        {
            reference.republish = false;
            reference.unfinished = true;
            let replace = |record: &mut Record| drop(record.volumes.insert(name, volume));
            shared.records.edit_for_teardown(uid, replace).await;
        }
    }
}

/// Returns whether a volume has been unmounted although the pod's record still lists it. This
/// happens if the record cannot be written because the disk is full. Republishing would mount the
/// volume again.
///
/// The volume counts as unmounted if the parent directory of its target path is missing. An unmount
/// removes that directory, while a lost mount or a reboot does not.
async fn was_unmounted(shared: &Shared, uid: &str, reference: &CsiReference) -> bool {
    let Ok(mut dir) = paths::csi_target(&shared.settings.root, uid, &reference.name, false) else {
        return true;
    };
    // An adopted mount is elsewhere, and only the volume manager's record shows that it exists.
    let owner = paths::mount_owner(uid, &reference.name);
    if shared
        .parts
        .volumes
        .node_mount(&reference.volume, &owner)
        .is_some_and(|mount| mount.path() != dir)
    {
        return false;
    }
    dir.pop();
    matches!(mount_point::inspect(&dir).await, Ok(Content::Missing))
}
