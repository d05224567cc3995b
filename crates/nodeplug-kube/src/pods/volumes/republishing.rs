//! Finds the CSI volumes that have to be republished. The `background` module then repeats their
//! `NodePublishVolume` calls.

use futures_util::future::join_all;
use nodeplug_util::disk::mount_point::{self, Content};

use super::paths;
use crate::pods::record::{CsiReference, Plugin, Record};
use crate::pods::shared::Shared;

/// Returns whether the records say that a pod's volume has to be republished.
pub(super) fn needs_republishing(shared: &Shared, uid: &str, reference: &CsiReference) -> bool {
    let owner = paths::owner(uid, &reference.name);
    let mount = shared.parts.volumes.node_mount(&reference.volume, &owner);
    mount.is_some_and(|mount| mount.needs_republishing())
        || reference.carried_over.is_some_and(|it| it.republish)
}

/// Resumes republishing at startup, for each volume whose records say that it is required.
pub(in crate::pods) async fn resume_republishing(shared: &Shared) {
    let mut found = Vec::new();
    shared.records.for_each(|pod| {
        for (name, volume) in &pod.volumes {
            if let Plugin::Csi(reference) = &volume.plugin
                && needs_republishing(shared, &pod.uid, reference)
            {
                found.push((pod.uid.clone(), name.clone(), reference.name.clone()));
            }
        }
    });

    let resume = async |(uid, name, source_name): &(String, String, String)| {
        if was_unmounted(shared, uid, source_name).await {
            return;
        }
        let mark = |pod: &mut Record| {
            if let Some(volume) = pod.volumes.get_mut(name)
                && let Plugin::Csi(reference) = &mut volume.plugin
            {
                reference.is_republished = !pod.unmounting;
            }
        };
        // Like a teardown, this has to take effect even if the disk is full.
        shared.records.edit_for_teardown(uid, mark).await;
    };
    join_all(found.iter().map(resume)).await;
}

/// Returns whether a volume has been unmounted although the records still list it, as happens on a
/// full disk. Republishing would mount it again. An unmount removes the target's parent directory,
/// while a lost mount or a reboot does not.
async fn was_unmounted(shared: &Shared, uid: &str, name: &str) -> bool {
    let Ok(mut dir) = paths::csi_target(&shared.settings.root, uid, name, false) else {
        return true;
    };
    dir.pop();
    matches!(mount_point::inspect(&dir).await, Ok(Content::Missing))
}
