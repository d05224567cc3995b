//! Removes the directories that a pod's volumes leave in the root.
//!
//! The agent may keep its own files in a pod's directory, so nothing is removed recursively.
#![expect(
    clippy::disallowed_methods,
    reason = "these calls run on a thread for the disk, or while the node is built"
)]

use std::fs;
use std::io::ErrorKind;
use std::path::Path;
use std::time::Duration;

use nodeplug_wire::disk;

use super::paths;

/// The kubelet's description of a CSI volume, beside the target.
const VOLUME_DATA: &str = "vol_data.json";
/// A journal that is busy with other pods' records can delay an `rmdir` by seconds.
const DEADLINE: Duration = Duration::from_secs(20);

/// Removes the path of an unmounted volume, and each directory above it in the pod's directory that
/// is then empty. Call this before the volume leaves the pod's record, so that a crash repeats it.
pub(super) async fn remove_directories(root: &Path, uid: &str, path: &Path) {
    let (pod_dir, path) = (paths::pod_dir(root, uid), path.to_owned());
    if !path.starts_with(&pod_dir) {
        return;
    }
    let is_csi = path.starts_with(paths::csi_volumes_dir(&pod_dir));
    let top = pod_dir.clone();
    let removing = disk::run_within(DEADLINE, &pod_dir, move || {
        if remove_if_empty(&path) && is_csi {
            // The volume manager leaves this file if it is killed after it has deleted its record.
            let _ = fs::remove_file(path.with_file_name(VOLUME_DATA));
        }
        remove_empty_parents(&path, &top);
    });
    // A directory that stays does no harm, and must not fail the unmount.
    let _ = removing.await;
}

/// Removes the empty directories of CSI volumes that no record leads to any more. This blocks on
/// the disk, and must be done before the first mount.
pub(in crate::pods) fn remove_stale_directories(root: &Path) {
    let entries_of = |dir: &Path| fs::read_dir(dir).into_iter().flatten().flatten();
    for pod in entries_of(&paths::pods_dir(root)) {
        let csi_dir = paths::csi_volumes_dir(&pod.path());
        for volume in entries_of(&csi_dir) {
            remove_if_empty(&volume.path());
        }
        // A pod's directory that has no such directory in it may be the agent's own.
        if fs::remove_dir(&csi_dir).is_ok() {
            remove_empty_parents(&csi_dir, &pod.path());
        }
    }
}

/// Returns whether the directory is gone.
fn remove_if_empty(dir: &Path) -> bool {
    match fs::remove_dir(dir) {
        Ok(()) => true,
        Err(error) => error.kind() == ErrorKind::NotFound,
    }
}

/// Works upwards from `path`, as far as `top` itself.
fn remove_empty_parents(path: &Path, top: &Path) {
    for dir in path.ancestors().skip(1) {
        if !dir.starts_with(top) || !remove_if_empty(dir) {
            break;
        }
    }
}
