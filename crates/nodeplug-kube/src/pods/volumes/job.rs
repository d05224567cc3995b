//! What the work on one volume of one pod shares.

use std::fmt::Display;

use nodeplug_wire::lock;
use nodeplug_wire::text::printable;
use tokio_util::sync::CancellationToken;

use crate::pods::cluster::Cluster;
use crate::pods::error::Error;
use crate::pods::pod::Pod;
use crate::pods::record::{Record, VolumeRecord};
use crate::pods::shared::Shared;

pub(super) struct Job<'a> {
    pub(super) shared: &'a Shared,
    pub(super) pod: &'a Pod,
    /// The volume's name in the pod.
    pub(super) name: &'a str,
    pub(super) interruption: &'a CancellationToken,
    /// Whether a mount from before has gone, as after a reboot.
    pub(super) is_lost: bool,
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
        let result = self.interruption.run_until_cancelled(work).await;
        result.unwrap_or_else(|| Err(interrupted()))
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
            // What is published afresh is not ready until it has been given to the `fsGroup` again.
            volume.ready = known.ready && !self.is_lost;
            // The driver's settings may have changed under a disk that is attached.
            volume.in_use_as = volume.in_use_as.or(known.in_use_as.clone());
        }
        let note = |record: &mut Record| drop(record.volumes.insert(self.name.into(), volume));
        self.shared.records.add(self.pod, note).await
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

pub(super) fn interrupted() -> Error {
    Error::retryable("the mount was given up, since the pod is being unmounted or the node stops")
}
