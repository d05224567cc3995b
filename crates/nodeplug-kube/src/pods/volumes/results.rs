//! What has become of each of a pod's volumes.

use std::path::{Path, PathBuf};

use crate::pods::error::Error;

/// Each volume of a pod, in one of three lists and in the pod's order.
///
/// ```
/// fn show(volumes: &nodeplug_kube::pods::Volumes) {
///     for volume in volumes.mounted() {
///         println!("{} is at {}", volume.name(), volume.path().display());
///     }
///     for volume in volumes.failed() {
///         println!("{} is not ready: {}", volume.name(), volume.error());
///     }
///     println!("these are ours to make: {:?}", volumes.others());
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
    /// Those that are ready.
    pub fn mounted(&self) -> &[MountedVolume] {
        &self.mounted
    }

    /// Those that are not. Start no container while there are any.
    pub fn failed(&self) -> &[FailedVolume] {
        &self.failed
    }

    /// The names of those that no plugin serves, such as an `emptyDir` or a claim on an `nfs`
    /// volume. They are the caller's to handle.
    pub fn others(&self) -> &[String] {
        &self.others
    }

    /// For a caller that needs all of them.
    ///
    /// # Errors
    ///
    /// Names each volume that has [failed](Self::failed).
    pub fn complete(self) -> Result<Self, Error> {
        let failures = self.failed.iter().cloned();
        Error::join(failures.map(|one| Err(one.error.about(format!("volume {}", one.name)))))?;
        Ok(self)
    }
}

impl MountedVolume {
    /// Its name in the pod.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The name of its CSI or Flexvolume driver.
    pub fn driver(&self) -> &str {
        &self.driver
    }

    /// What to give the container: a directory, or a device file for a block volume.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Whether containers have to get it read-only, whatever their `volumeMounts` say.
    pub fn is_read_only(&self) -> bool {
        self.read_only
    }

    /// Whether it is a block device.
    pub fn is_block(&self) -> bool {
        self.block
    }

    /// What was amiss when this request mounted it, such as files that could not be given to the
    /// pod's `fsGroup`. The kubelet starts the pod all the same. They are safe to print.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }
}

impl FailedVolume {
    /// Its name in the pod.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Why, and whether to try again.
    pub fn error(&self) -> &Error {
        &self.error
    }
}
