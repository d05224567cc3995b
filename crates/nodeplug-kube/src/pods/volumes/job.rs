//! The context for mounting one volume of one pod.

use std::fmt::Display;

use nodeplug::volume::is_mount_alive;
use nodeplug_util::lock;
use nodeplug_util::text::printable;

use crate::pods::cluster::Cluster;
use crate::pods::error::Error;
use crate::pods::pending::PendingRequest;
use crate::pods::pod::Pod;
use crate::pods::record::{Plugin, Record, VolumeRecord};
use crate::pods::shared::Shared;

pub(super) struct Job<'a> {
    pub(super) shared: &'a Shared,
    pub(super) pod: &'a Pod,
    /// The volume's name in the pod.
    pub(super) name: &'a str,
    pub(super) request: &'a PendingRequest,
}

/// A volume that is ready.
pub(super) struct Mounted {
    pub(super) record: VolumeRecord,
    pub(super) warnings: Vec<String>,
}

impl Job<'_> {
    pub(super) fn cluster(&self) -> Result<&Cluster, Error> {
        self.shared.cluster()
    }

    /// Runs `work`, and cancels it if the pod is unmounted in the meantime. `work` must not change
    /// anything on the node.
    pub(super) async fn cancellable<T>(
        &self,
        work: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        self.request.cancellable(work).await
    }

    /// Reports the step that the volume is waiting for. It is shown until the next step is set or
    /// the job ends.
    pub(super) fn set_step(&self, step: impl Display) {
        lock(&self.shared.steps).insert(self.key(), printable(&step.to_string()));
    }

    /// Saves the information that is needed to undo the mount. Call this before the first driver
    /// call.
    pub(super) async fn record_intent(&self, volume: &VolumeRecord) -> Result<(), Error> {
        let known = self.shared.records.get(self.pod.uid());
        let mut volume = volume.clone();
        if let Some(known) = known.as_ref().and_then(|pod| pod.volumes.get(self.name)) {
            if !known.is_same_mount(&volume) {
                return Err(Error::retryable(
                    "its source has changed since it was mounted; unmount the pod first",
                ));
            }
            volume.ready = known.ready;
            volume.fs_group_pending = known.fs_group_pending;
            // Keep the `volumesInUse` entry even if the driver's settings changed while the disk
            // was attached.
            volume.in_use_as = volume.in_use_as.or(known.in_use_as.clone());
        }
        let insert = |record: &mut Record| drop(record.volumes.insert(self.name.into(), volume));
        self.shared.records.add(self.pod, insert).await
    }

    /// Sets `fs_group_pending` if the upcoming mount repairs a lost one. Call this just before the
    /// driver mounts.
    ///
    /// The flag stays set until the `fsGroup` has been applied. Without it, a crash between the two
    /// steps would leave a volume that is mounted and recorded as ready, but has the wrong group.
    pub(super) async fn record_if_repair(&self, volume: &VolumeRecord) -> Result<(), Error> {
        if self.pod.fs_group().is_none() || self.is_mounted(volume).await {
            return Ok(());
        }
        self.edit(|volume| volume.fs_group_pending = volume.ready)
            .await
    }

    /// Records that the volume is mounted and that its `fsGroup` has been applied.
    pub(super) async fn record_ready(&self) -> Result<(), Error> {
        let mark_ready = |volume: &mut VolumeRecord| {
            volume.ready = true;
            volume.fs_group_pending = false;
        };
        self.edit(mark_ready).await
    }

    /// Returns whether the kernel has a live mount for the volume. This does not call the driver.
    pub(super) async fn is_mounted(&self, record: &VolumeRecord) -> bool {
        match &record.plugin {
            Plugin::Csi { volume, owner, .. } => {
                let manager = &self.shared.parts.volumes;
                manager.is_mounted_for_pod(volume, owner).await
            }
            Plugin::Flex { .. } => {
                let result = is_mount_alive(&record.path).await;
                result.unwrap_or(false)
            }
        }
    }

    async fn edit(&self, change: impl FnOnce(&mut VolumeRecord)) -> Result<(), Error> {
        let change_volume = |record: &mut Record| {
            if let Some(volume) = record.volumes.get_mut(self.name) {
                change(volume);
            }
        };
        self.shared
            .records
            .edit(self.pod.uid(), change_volume)
            .await
    }

    fn key(&self) -> (String, String) {
        (self.pod.to_string(), self.name.to_owned())
    }
}

impl Drop for Job<'_> {
    fn drop(&mut self) {
        lock(&self.shared.steps).remove(&self.key());
    }
}
