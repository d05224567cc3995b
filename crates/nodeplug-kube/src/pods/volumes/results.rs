//! The result of mounting each of a pod's volumes.

use std::path::{Path, PathBuf};

use crate::pods::error::Error;

/// The result of mounting a pod's volumes. Each volume is in exactly one of three lists, and each
/// list is in the order of the pod spec.
///
/// ```
/// fn show(volumes: &nodeplug_kube::pods::Volumes) {
///     for volume in volumes.mounted() {
///         println!("{} is at {}", volume.name(), volume.path().display());
///     }
///     for volume in volumes.failed() {
///         println!("{} is not ready: {}", volume.name(), volume.error());
///     }
///     println!("the agent has to set up: {:?}", volumes.others());
/// }
/// ```
#[derive(Debug, Clone, PartialEq, Eq)]
#[must_use = "some volumes may have failed"]
pub struct Volumes {
    pub(super) mounted: Vec<MountedVolume>,
    pub(super) failed: Vec<FailedVolume>,
    pub(super) others: Vec<String>,
}

/// A volume that is ready. See [`Volumes`] for an example.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct MountedVolume {
    pub(super) name: String,
    pub(super) driver: String,
    pub(super) path: PathBuf,
    pub(super) read_only: bool,
    pub(super) block: bool,
    pub(super) warnings: Vec<String>,
}

/// A volume that is not ready. See [`Volumes`] for an example.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct FailedVolume {
    pub(super) name: String,
    pub(super) error: Error,
}

impl Volumes {
    /// Returns the volumes that are mounted and ready.
    pub fn mounted(&self) -> &[MountedVolume] {
        &self.mounted
    }

    /// Returns the volumes that failed to mount. Do not start any container unless this list is
    /// empty.
    pub fn failed(&self) -> &[FailedVolume] {
        &self.failed
    }

    /// Returns the names of the volumes that no plugin handles, such as an `emptyDir` or a
    /// PersistentVolumeClaim that is bound to an `nfs` volume. The caller has to set these up.
    pub fn others(&self) -> &[String] {
        &self.others
    }

    /// Returns `self` if no volume has failed. Use it when all volumes are required.
    ///
    /// # Errors
    ///
    /// The error names each volume that has [failed](Self::failed).
    pub fn complete(self) -> Result<Self, Error> {
        let failures = self.failed.iter().cloned();
        Error::join(
            failures.map(|volume| Err(volume.error.context(format!("volume {}", volume.name)))),
        )?;
        Ok(self)
    }
}

impl MountedVolume {
    /// Returns the volume's name in the pod spec.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Returns the name of the volume's CSI or Flexvolume driver.
    pub fn driver(&self) -> &str {
        &self.driver
    }

    /// Returns the host path to expose to the container. It is a directory, or a device file for a
    /// block volume.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Returns whether containers must mount the volume read-only, regardless of their
    /// `volumeMounts`.
    pub fn is_read_only(&self) -> bool {
        self.read_only
    }

    /// Returns whether the volume is a raw block device.
    pub fn is_block(&self) -> bool {
        self.block
    }

    /// Returns the non-fatal problems that occurred while this request mounted the volume, such as
    /// files that could not be changed to the pod's `fsGroup`. The kubelet starts the pod despite
    /// such problems. The warnings are safe to print.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }
}

impl FailedVolume {
    /// Returns the volume's name in the pod spec.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Returns the error. Its [`should_retry`](Error::should_retry) method tells whether to retry.
    pub fn error(&self) -> &Error {
        &self.error
    }
}
