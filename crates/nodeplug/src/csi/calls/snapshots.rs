//! The calls that take and delete snapshots.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use nodeplug_wire::proto::csi::{self as proto, CreateSnapshotRequest, DeleteSnapshotRequest};

use super::client::Client;
use super::error::{Error, ErrorKind};
use super::secrets::Secrets;
use super::volume::known_size;

/// The first second of the year 10000, which RFC 3339 cannot express.
const MAX_TIMESTAMP: u64 = 253_402_300_800;

/// A driver's description of a snapshot.
#[derive(Debug)]
pub(crate) struct Snapshot {
    pub(crate) handle: String,
    pub(crate) volume_handle: String,
    /// The smallest size of a volume that the snapshot can be restored to.
    pub(crate) size: Option<u64>,
    pub(crate) taken_at: Option<SystemTime>,
    pub(crate) is_ready: bool,
}

impl Snapshot {
    pub(super) fn from_reply(snapshot: proto::Snapshot) -> Self {
        let seconds = snapshot
            .creation_time
            .and_then(|time| time.seconds.try_into().ok());
        let seconds = seconds.filter(|seconds| (1..MAX_TIMESTAMP).contains(seconds));
        Self {
            handle: snapshot.snapshot_id,
            volume_handle: snapshot.source_volume_id,
            size: known_size(snapshot.size_bytes),
            taken_at: seconds.map(|seconds| SystemTime::UNIX_EPOCH + Duration::from_secs(seconds)),
            is_ready: snapshot.ready_to_use,
        }
    }
}

impl Client {
    /// Calls `CreateSnapshot`. Repeating the call with the same `name` returns the same snapshot, and
    /// is the way to learn that the snapshot has become ready or has failed.
    pub(crate) async fn create_snapshot(
        &self,
        name: &str,
        volume_handle: &str,
        parameters: &BTreeMap<String, String>,
        secrets: &Secrets,
    ) -> Result<Snapshot, Error> {
        let controller = self.controller_service().await?;
        let request = CreateSnapshotRequest {
            source_volume_id: volume_handle.to_owned(),
            name: name.to_owned(),
            secrets: secrets.0.clone(),
            parameters: parameters.clone(),
        };
        let snapshot = match self.send_for_driver(&controller, request, secrets).await {
            Ok(reply) => reply.snapshot.unwrap_or_default(),
            // There is no room for the snapshot. A retry in the background could take the snapshot
            // days later than it was requested.
            Err(error) if error.is_exhausted() => return Err(error.into_final()),
            Err(error) => return Err(error),
        };
        if snapshot.snapshot_id.is_empty() {
            let reason = "CreateSnapshot returned no snapshot ID";
            return Err(Error::new(ErrorKind::Uncertain, &self.name, reason));
        }
        Ok(Snapshot::from_reply(snapshot))
    }

    /// Calls `DeleteSnapshot`. It is not an error if the snapshot does not exist.
    pub(crate) async fn delete_snapshot(
        &self,
        handle: &str,
        secrets: &Secrets,
    ) -> Result<(), Error> {
        let controller = self.controller_service().await?;
        let request = DeleteSnapshotRequest {
            snapshot_id: handle.to_owned(),
            secrets: secrets.0.clone(),
        };
        match self.send_for_driver(&controller, request, secrets).await {
            Err(error) if !error.is_not_found() => Err(error),
            _ => Ok(()),
        }
    }
}
