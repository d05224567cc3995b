//! The context for mounting one volume of one pod.

use std::fmt::Display;
use std::path::PathBuf;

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
    pub(super) driver: String,
    pub(super) path: PathBuf,
    pub(super) is_block: bool,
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

    /// Returns the volume's entry in the pod's record.
    pub(super) fn recorded(&self) -> Option<VolumeRecord> {
        let mut pod = self.shared.records.get(self.pod.uid())?;
        pod.volumes.remove(self.name)
    }

    /// Adds the volume to the pod's record, so that an unmount finds it. Call this before anything
    /// that has to be undone. An entry that already exists keeps its state.
    pub(super) async fn record(&self, mut volume: VolumeRecord) -> Result<(), Error> {
        if let Some(known) = self.recorded() {
            if !known.is_same_mount(&volume) {
                return Err(Error::node(
                    "its source has changed since it was mounted; unmount the pod first",
                ));
            }
            volume.plugin = known.plugin.clone();
            // Keep the `volumesInUse` entry even if the driver's settings changed while the disk
            // was attached.
            volume.in_use_as = volume.in_use_as.or_else(|| known.in_use_as.clone());
            // Skip the write, so that a full disk does not stop a republish.
            if volume == known {
                return Ok(());
            }
        }
        let insert = |record: &mut Record| drop(record.volumes.insert(self.name.into(), volume));
        self.shared.records.add(self.pod, insert).await
    }

    /// Changes the volume's entry in the pod's record. Nothing is written if it stays the same.
    pub(super) async fn update(&self, plugin: Plugin) -> Result<(), Error> {
        if self.recorded().is_some_and(|known| known.plugin == plugin) {
            return Ok(());
        }
        let replace = |record: &mut Record| {
            if let Some(volume) = record.volumes.get_mut(self.name) {
                volume.plugin = plugin;
            }
        };
        self.shared.records.edit(self.pod.uid(), replace).await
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
