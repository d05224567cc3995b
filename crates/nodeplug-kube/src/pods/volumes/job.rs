//! What the work on one volume of one pod shares.

use std::fmt::Display;

use nodeplug::volume::places;
use nodeplug_wire::lock;
use nodeplug_wire::text::printable;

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

    /// Runs work that changes nothing on the node, unless the pod is unmounted meanwhile.
    pub(super) async fn interruptibly<T>(
        &self,
        work: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        self.request.cancellable(work).await
    }

    /// Says what the volume is waiting for, until the next step or the job's end.
    pub(super) fn show(&self, step: impl Display) {
        lock(&self.shared.steps).insert(self.key(), printable(&step.to_string()));
    }

    /// Saves what it takes to undo the mount. This comes before the first call.
    pub(super) async fn note_intent(&self, volume: &VolumeRecord) -> Result<(), Error> {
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
            // The driver's settings may have changed under a disk that is attached.
            volume.in_use_as = volume.in_use_as.or(known.in_use_as.clone());
        }
        let note = |record: &mut Record| drop(record.volumes.insert(self.name.into(), volume));
        self.shared.records.add(self.pod, note).await
    }

    /// Call this just before the driver mounts. If that repairs a lost mount, the record says so
    /// until the `fsGroup` has been applied. Otherwise a crash between the two would leave a volume
    /// that is mounted, counts as ready, and has the wrong group.
    pub(super) async fn note_if_repair(&self, volume: &VolumeRecord) -> Result<(), Error> {
        if self.pod.fs_group().is_none() || self.is_mounted(volume).await {
            return Ok(());
        }
        self.edit(|volume| volume.fs_group_pending = volume.ready)
            .await
    }

    /// Saves that the volume is mounted, and that its `fsGroup` is applied.
    pub(super) async fn note_ready(&self) -> Result<(), Error> {
        let note = |volume: &mut VolumeRecord| {
            volume.ready = true;
            volume.fs_group_pending = false;
        };
        self.edit(note).await
    }

    /// Whether the kernel has a live mount for the volume. This makes no call to its driver.
    pub(super) async fn is_mounted(&self, record: &VolumeRecord) -> bool {
        match &record.plugin {
            Plugin::Csi { volume, owner, .. } => {
                let manager = &self.shared.parts.volumes;
                manager.is_mounted_for_pod(volume, owner).await
            }
            Plugin::Flex { .. } => {
                let result = places::is_still_mounted(&record.path).await;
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
