//! A mount that the agent has made itself, before it switched to nodeplug.

use std::path::PathBuf;

/// Where a running pod's CSI volume is mounted. See
/// [`Pods::adopt_volume`](crate::pods::Pods::adopt_volume) for an example.
#[derive(Debug, Clone)]
#[must_use]
pub struct ExistingMount {
    pub(super) target: PathBuf,
    pub(super) staging: Option<PathBuf>,
}

impl ExistingMount {
    /// `target` is the `target_path` that the driver received in `NodePublishVolume`.
    pub fn at(target: impl Into<PathBuf>) -> Self {
        Self {
            target: target.into(),
            staging: None,
        }
    }

    /// Sets the `staging_target_path` that the driver received. It is required if the driver stages
    /// volumes.
    pub fn staged_at(mut self, path: impl Into<PathBuf>) -> Self {
        self.staging = Some(path.into());
        self
    }
}
