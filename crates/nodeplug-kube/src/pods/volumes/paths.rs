//! The directories and names that the kubelet uses for volumes. Names are escaped, so no path can
//! point outside the root directory.

use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

use crate::pods::error::Error;

const CSI_PLUGIN: &str = "kubernetes.io/csi";
/// The prefix of the names under which nodeplug's volume manager stores pod volumes.
pub(super) const MANAGER_VOLUME_PREFIX: &str = "pod-";

/// Escapes a name for use as a single path component.
pub(super) fn escape(name: &str) -> Result<String, Error> {
    if matches!(name, "" | "." | "..") || name.contains('\0') {
        return Err(Error::invalid(format!(
            "{name:?} is not a valid directory name"
        )));
    }
    Ok(name.replace('/', "~"))
}

pub(super) fn pods_dir(root: &Path) -> PathBuf {
    root.join("pods")
}

pub(super) fn pod_dir(root: &Path, uid: &str) -> PathBuf {
    pods_dir(root).join(uid)
}

/// Returns the directory that contains the [`volume_dir`] of each of a pod's CSI volumes.
pub(super) fn csi_volumes_dir(pod_dir: &Path) -> PathBuf {
    pod_dir.join("volumes").join(CSI_PLUGIN.replace('/', "~"))
}

pub(super) fn sub_paths_dir(pod_dir: &Path) -> PathBuf {
    pod_dir.join("volume-subpaths")
}

/// Returns where the `subPath` of the entry `index` in a container's `volumeMounts` is mounted. `name`
/// has the same meaning as in [`volume_dir`].
pub(super) fn sub_path_target(
    root: &Path,
    uid: &str,
    name: &str,
    container: &str,
    index: usize,
) -> Result<PathBuf, Error> {
    let dir = sub_paths_dir(&pod_dir(root, uid));
    Ok(dir
        .join(escape(name)?)
        .join(escape(container)?)
        .join(index.to_string()))
}

/// Returns the directory of one pod volume. `name` is the name of the PersistentVolume, or of the
/// pod's volume if there is no PersistentVolume.
pub(super) fn volume_dir(
    root: &Path,
    uid: &str,
    plugin: &str,
    name: &str,
) -> Result<PathBuf, Error> {
    let volumes = pod_dir(root, uid).join("volumes");
    Ok(volumes.join(escape(plugin)?).join(escape(name)?))
}

/// Returns the target path of a pod's CSI volume, at which the driver publishes the volume.
pub(super) fn csi_target(
    root: &Path,
    uid: &str,
    name: &str,
    is_block: bool,
) -> Result<PathBuf, Error> {
    if is_block {
        let dir = csi_dir(root).join("volumeDevices/publish");
        return Ok(dir.join(escape(name)?).join(uid));
    }
    Ok(volume_dir(root, uid, CSI_PLUGIN, name)?.join("mount"))
}

fn csi_dir(root: &Path) -> PathBuf {
    root.join("plugins").join(CSI_PLUGIN)
}

pub(super) fn block_staging_dir(root: &Path, name: &str) -> Result<PathBuf, Error> {
    Ok(csi_dir(root)
        .join("volumeDevices/staging")
        .join(escape(name)?))
}

/// Returns the global mount point of a Flexvolume device. `driver` is not escaped: it is the name
/// of a loaded driver, and therefore a valid qualified name.
pub(super) fn flex_device_dir(root: &Path, driver: &str, name: &str) -> Result<PathBuf, Error> {
    let dir = root.join("plugins/kubernetes.io/flexvolume").join(driver);
    Ok(dir.join("mounts").join(escape(name)?))
}

pub(super) fn inline_volume_handle(uid: &str, name: &str) -> String {
    format!("csi-{}", sha256_hex(&format!("{uid}{name}")))
}

/// Returns the name that the attach/detach controller gives to a volume's VolumeAttachment.
///
/// ```
/// let name = nodeplug_kube::pods::attachment_name("vol-0123", "disk.example.com", "node-1");
/// assert!(name.starts_with("csi-"));
/// ```
pub fn attachment_name(handle: &str, driver: &str, node: &str) -> String {
    format!("csi-{}", sha256_hex(&format!("{handle}{driver}{node}")))
}

/// Returns the name of a CSI volume in the Node's status.
pub(super) fn csi_unique_name(driver: &str, handle: &str) -> String {
    format!("{CSI_PLUGIN}/{driver}^{handle}")
}

/// Returns the driver and the handle in a [`csi_unique_name`].
pub(super) fn parse_csi_unique_name(unique_name: &str) -> Option<(&str, &str)> {
    let rest = unique_name.strip_prefix(CSI_PLUGIN)?.strip_prefix('/')?;
    rest.split_once('^')
}

/// Returns the name of a Flexvolume in the Node's status.
pub(super) fn flex_unique_name(driver: &str, name: &str) -> String {
    format!("{driver}/{name}")
}

/// Returns the name of a CSI volume in nodeplug's volume manager.
pub(super) fn manager_volume_name(unique_name: &str) -> String {
    format!("{MANAGER_VOLUME_PREFIX}{}", &sha256_hex(unique_name)[..24])
}

/// Returns the owner name under which the volume manager records a pod's mount. `name` has the same
/// meaning as in [`volume_dir`].
pub(super) fn mount_owner(uid: &str, name: &str) -> String {
    format!("{uid}/{name}")
}

/// Returns the SHA-256 digest in hexadecimal.
fn sha256_hex(text: &str) -> String {
    format!("{:x}", Sha256::digest(text))
}
