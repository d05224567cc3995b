//! Removes the directories that a pod's volumes leave behind in the root directory.
//!
//! The node agent that uses this crate may keep its own files in a pod's directory, so nothing is
//! removed recursively.
#![expect(
    clippy::disallowed_methods,
    reason = "these calls run on a blocking thread, or while the node is built"
)]

use std::fs;
use std::io::ErrorKind;
use std::path::Path;
use std::time::Duration;

use nodeplug_util::disk::{self, mount_point};

use super::paths;

/// A file system journal that is busy with other pods' records can delay an `rmdir` by seconds.
const DEADLINE: Duration = Duration::from_secs(20);

/// Removes the path of an unmounted volume, and then its empty parents up to the pod's directory.
///
/// Call this before removing the volume from the pod's record, so that the cleanup is repeated
/// after a crash.
pub(super) async fn remove_directories(root: &Path, uid: &str, path: &Path) {
    let (pod_dir, path) = (paths::pod_dir(root, uid), path.to_owned());
    if !path.starts_with(&pod_dir) {
        return;
    }
    let is_csi = path.starts_with(paths::csi_volumes_dir(&pod_dir));
    let top = pod_dir.clone();
    let removing = disk::run_within(DEADLINE, &pod_dir, move || {
        if is_csi {
            // Also remove `vol_data.json`. It is left behind if the process was killed after the
            // volume manager had deleted its record of the volume.
            let _ = mount_point::remove_with_vol_data(&path);
        } else {
            remove_if_empty(&path);
        }
        remove_empty_parents(&path, &top);
    });
    // A leftover directory is harmless, and must not fail the unmount.
    let _ = removing.await;
}

/// Removes the empty CSI volume directories of all pods. The directory of a mounted volume contains
/// the mount point, so it is never removed. This does blocking I/O, and must finish before the
/// first mount, whose directory is briefly empty.
pub(in crate::pods) fn remove_stale_directories(root: &Path) {
    let list_dir = |dir: &Path| fs::read_dir(dir).into_iter().flatten().flatten();
    for pod in list_dir(&paths::pods_dir(root)) {
        let csi_dir = paths::csi_volumes_dir(&pod.path());
        for volume in list_dir(&csi_dir) {
            remove_if_empty(&volume.path());
        }
        // A pod directory without a CSI volumes directory may belong to the agent, so keep it.
        if fs::remove_dir(&csi_dir).is_ok() {
            remove_empty_parents(&csi_dir, &pod.path());
        }
    }
}

/// Removes a directory if it is empty. Returns `true` if the directory no longer exists.
fn remove_if_empty(dir: &Path) -> bool {
    match fs::remove_dir(dir) {
        Ok(()) => true,
        Err(error) => error.kind() == ErrorKind::NotFound,
    }
}

/// Removes the empty ancestors of `path`, up to and including `top`.
fn remove_empty_parents(path: &Path, top: &Path) {
    for dir in path.ancestors().skip(1) {
        if !dir.starts_with(top) || !remove_if_empty(dir) {
            break;
        }
    }
}
