//! The context for mounting one volume of one pod.

use std::fmt::Display;
use std::path::PathBuf;
use std::sync::Mutex;

use nodeplug_util::lock;
use nodeplug_util::text::printable;

use super::existing::ExistingMount;
use crate::objects::Volume;
use crate::pods::cluster::Cluster;
use crate::pods::error::Error;
use crate::pods::pending::PendingRequest;
use crate::pods::pod::Pod;
use crate::pods::record::{Plugin, Record, VolumeEntry};
use crate::pods::shared::Shared;

pub(super) struct MountJob<'a> {
    pub(super) shared: &'a Shared,
    pub(super) pod: &'a Pod,
    /// The first of the pod's volumes that share this mount.
    pub(super) volume: &'a Volume,
    /// That volume's name in the pod.
    pub(super) volume_name: &'a str,
    /// The names of all the pod's volumes that share this mount, because they use the same claim.
    pub(super) all_names: Vec<&'a str>,
    /// Whether all of those volumes are read-only.
    pub(super) is_read_only: bool,
    pub(super) request: &'a PendingRequest,
    pub(super) kind: JobKind<'a>,
    pub(super) progress: Mutex<Progress>,
}

#[derive(Clone, Copy)]
pub(super) enum JobKind<'a> {
    Mount,
    Republish,
    Adopt(&'a ExistingMount),
}

/// How far a job has come, which determines the Event about its failure.
#[derive(Default)]
pub(super) struct Progress {
    /// The name of the PersistentVolume, once it is known.
    pub(super) volume_name: Option<String>,
    pub(super) is_block: bool,
    pub(super) is_waiting_for_attachment: bool,
}

/// A volume that is mounted and ready for the pod to use.
pub(super) struct ReadyVolume {
    pub(super) driver: String,
    pub(super) path: PathBuf,
    pub(super) is_block: bool,
    pub(super) warnings: Vec<String>,
}

impl MountJob<'_> {
    pub(super) fn cluster(&self) -> Result<&Cluster, Error> {
        self.shared.cluster()
    }

    /// Runs `work`, and cancels it if the pod is unmounted in the meantime. `work` must not change
    /// anything on the node.
    pub(super) async fn run_until_cancelled<T>(
        &self,
        work: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        self.request.run_until_cancelled(work).await
    }

    /// Reports the step that the volume is waiting for. `Pods::pending_steps` returns it until the
    /// next step is set or the job ends.
    pub(super) fn set_step(&self, step: impl Display) {
        lock(&self.shared.pending_steps).insert(self.step_key(), printable(&step.to_string()));
    }

    /// Returns the name by which Events refer to the volume.
    pub(super) fn name_in_events(&self) -> String {
        let name = lock(&self.progress).volume_name.clone();
        name.unwrap_or_else(|| self.volume_name.to_owned())
    }

    /// Writes the Event about a failed mount. As with the kubelet, a volume that is not attached yet
    /// gets none, because the attach/detach controller reports on that.
    pub(super) fn report_failure(&self, error: &Error) {
        let name = self.name_in_events();
        let (reason, operation) = match *lock(&self.progress) {
            Progress {
                is_waiting_for_attachment: true,
                ..
            } => return,
            Progress { is_block: true, .. } => ("FailedMapVolume", "MapVolume.MapPodDevice"),
            _ => ("FailedMount", "MountVolume.SetUp"),
        };
        let prefix = format!("{operation} failed for volume {name:?} : ");
        self.shared.events.failure(self.pod, reason, &prefix, error);
    }

    /// Returns the volume's entry in the pod's record.
    pub(super) fn recorded_volume(&self) -> Option<VolumeEntry> {
        let mut record = self.shared.records.get(self.pod.uid())?;
        record.volumes.remove(self.volume_name)
    }

    /// Adds the volume to the pod's record, so that an unmount finds it. Call this before anything
    /// that has to be undone. An entry that already exists keeps its state.
    pub(super) async fn add_to_record(&self, mut volume: VolumeEntry) -> Result<(), Error> {
        if let Some(existing) = self.recorded_volume() {
            if !existing.is_same_mount(&volume) {
                return Err(Error::node(
                    "its source has changed since it was mounted; unmount the pod first",
                ));
            }
            volume.plugin = existing.plugin.clone();
            // Keep the `volumesInUse` entry even if the driver no longer requires attachment. The
            // disk may still be attached under the driver's earlier settings.
            volume.in_use_as = volume.in_use_as.or_else(|| existing.in_use_as.clone());
            // Skip the write, so that a full disk does not stop a republish.
            if volume == existing {
                return Ok(());
            }
        }
        let insert =
            |record: &mut Record| drop(record.volumes.insert(self.volume_name.into(), volume));
        self.shared.records.upsert(self.pod, insert).await
    }

    /// Changes the volume's entry in the pod's record. Nothing is written if it stays the same.
    pub(super) async fn update_record(&self, plugin: Plugin) -> Result<(), Error> {
        if self
            .recorded_volume()
            .is_some_and(|known| known.plugin == plugin)
        {
            return Ok(());
        }
        let replace = |record: &mut Record| {
            if let Some(volume) = record.volumes.get_mut(self.volume_name) {
                volume.plugin = plugin;
            }
        };
        self.shared.records.edit(self.pod.uid(), replace).await
    }

    fn step_key(&self) -> (String, String) {
        (self.pod.to_string(), self.volume_name.to_owned())
    }
}

impl Drop for MountJob<'_> {
    fn drop(&mut self) {
        lock(&self.shared.pending_steps).remove(&self.step_key());
    }
}
