//! The methods of [`Manager`] for snapshots.

use std::collections::{BTreeMap, HashSet};
use std::path::PathBuf;
use std::time::Duration;

use nodeplug_util::backoff::Backoff;
use nodeplug_util::run_to_completion;
use tokio::time::sleep;

use super::status::{SnapshotState, SnapshotStatus};
use super::store::SnapshotGuard;
use super::{calls, requests};
use crate::csi::Secrets;
use crate::runtime::lock;
use crate::volume::error::{Error, ErrorKind};
use crate::volume::manager::Manager;
use crate::volume::operations::interrupted_error;
use crate::volume::options::ReclaimPolicy;
use crate::volume::request::{DataAction, Removal};
use crate::volume::secrets::SecretRef;

/// The delays between the calls that ask whether a snapshot has become ready.
const POLL_BACKOFF: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(5));

/// A snapshot to take. See [`Manager::create_snapshot`] for an example.
#[derive(Debug, Clone)]
#[must_use]
pub struct SnapshotRequest {
    pub(super) volume: String,
    pub(super) parameters: BTreeMap<String, String>,
    pub(super) secret: Option<SecretRef>,
    pub(super) deletion_policy: ReclaimPolicy,
}

impl SnapshotRequest {
    /// Requests a snapshot of the volume with this name.
    pub fn of_volume(name: impl Into<String>) -> Self {
        Self {
            volume: name.into(),
            parameters: BTreeMap::new(),
            secret: None,
            deletion_policy: ReclaimPolicy::Delete,
        }
    }

    /// Adds a driver-specific setting, like an entry in a VolumeSnapshotClass's `parameters`.
    pub fn parameter(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.parameters.insert(key.into(), value.into());
        self
    }

    /// With `Retain`, [`Manager::remove_snapshot`] refuses to delete the snapshot. The default is
    /// `Delete`.
    pub fn deletion_policy(mut self, policy: ReclaimPolicy) -> Self {
        self.deletion_policy = policy;
        self
    }

    /// Names the Secret for the snapshot's calls. By default they get the same secrets as the
    /// volume's `CreateVolume`.
    pub fn secret(mut self, secret: SecretRef) -> Self {
        self.secret = Some(secret);
        self
    }
}

impl Manager {
    /// Returns every snapshot, ordered by name.
    pub fn snapshots(&self) -> Vec<SnapshotStatus> {
        let table = lock(&self.shared.snapshots.table);
        table.values().map(SnapshotStatus::new).collect()
    }

    /// Returns the snapshot with this name.
    pub fn snapshot(&self, name: &str) -> Option<SnapshotStatus> {
        self.shared
            .snapshots
            .get(name)
            .as_ref()
            .map(SnapshotStatus::new)
    }

    /// Takes a snapshot, and waits until it is ready to use. If a snapshot of this name exists for
    /// the same volume, that earlier snapshot is returned. If the future is dropped, the manager
    /// finishes the snapshot in the background.
    ///
    /// ```no_run
    /// use nodeplug::csi::NewVolume;
    /// use nodeplug::volume::{self, DataSource, Definition, SnapshotRequest};
    ///
    /// # async fn example(volumes: volume::Manager) -> Result<(), volume::Error> {
    /// volumes.create_snapshot("monday", SnapshotRequest::of_volume("data")).await?;
    /// let copy = Definition::create("disk.example.com", NewVolume::new());
    /// volumes.add("restored", copy.copy_of(DataSource::Snapshot("monday".into()))).await?;
    /// # Ok(())
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// Can return any [`ErrorKind`]. After [`Uncertain`](ErrorKind::Uncertain) the manager keeps
    /// retrying, so repeat the request to wait for the result, or remove the snapshot.
    pub async fn create_snapshot(
        &self,
        name: &str,
        request: SnapshotRequest,
    ) -> Result<SnapshotStatus, Error> {
        const VERB: &str = "create the snapshot";
        let create = |guard| requests::create(guard, request);
        let mut snapshot = self.run_snapshot_request(VERB, name, create).await?;
        let mut backoff = POLL_BACKOFF;
        // The lock is free between two calls, so that a removal can cancel the wait.
        while snapshot.state() != SnapshotState::Ready {
            sleep(backoff.next_delay()).await;
            snapshot = self.run_snapshot_request(VERB, name, poll).await?;
        }
        Ok(snapshot)
    }

    /// Records a snapshot that already exists in `driver`, so that it can be restored. Removing it
    /// deletes only the record. A restored volume inherits the `secrets_file`.
    ///
    /// # Errors
    ///
    /// Returns [`Invalid`](ErrorKind::Invalid) if the driver lists its snapshots and this one is not
    /// among them, or the driver's error.
    pub async fn import_snapshot(
        &self,
        name: &str,
        driver: &str,
        handle: &str,
        secrets_file: Option<PathBuf>,
    ) -> Result<SnapshotStatus, Error> {
        let import = |guard| requests::import(guard, driver.into(), handle.into(), secrets_file);
        self.run_snapshot_request("import the snapshot", name, import)
            .await
    }

    /// Deletes a snapshot. Volumes that were restored from it are not affected. This needs no free
    /// disk space.
    ///
    /// # Errors
    ///
    /// Returns [`Conflict`](ErrorKind::Conflict) if the snapshot's deletion policy is `Retain` or a
    /// volume is being restored from it, or the driver's error. After [`Uncertain`](ErrorKind::Uncertain) the manager keeps retrying.
    pub async fn remove_snapshot(&self, name: &str) -> Result<Removal, Error> {
        let remove = |guard| requests::remove(guard, DataAction::FollowPolicy);
        self.run_snapshot_request("remove the snapshot", name, remove)
            .await
    }

    /// Like [`remove_snapshot`](Self::remove_snapshot), but ignores the deletion policy.
    ///
    /// # Errors
    ///
    /// Returns the other errors of `remove_snapshot`.
    pub async fn delete_snapshot(&self, name: &str) -> Result<Removal, Error> {
        let remove = |guard| requests::remove(guard, DataAction::Delete);
        self.run_snapshot_request("remove the snapshot", name, remove)
            .await
    }

    /// Deletes a snapshot's record, and leaves the snapshot on the storage system.
    ///
    /// # Errors
    ///
    /// Returns an error if there is no such snapshot, or if its record cannot be deleted.
    pub async fn forget_snapshot(&self, name: &str) -> Result<(), Error> {
        let forget = |guard| requests::remove(guard, DataAction::Keep);
        self.run_snapshot_request("forget the snapshot", name, forget)
            .await
            .map(drop)
    }

    /// Returns the snapshots that a driver has and that this host has no record of. Their names are
    /// empty. Dropping the future cancels the calls.
    ///
    /// # Errors
    ///
    /// Returns [`Refused`](ErrorKind::Refused) if the driver cannot list its snapshots, or the
    /// driver's error.
    pub async fn list_unknown_snapshots(&self, driver: &str) -> Result<Vec<SnapshotStatus>, Error> {
        let client = self.shared.client(driver).await;
        let capabilities = client.capabilities().await.map_err(Error::from_csi_error)?;
        if !capabilities.controller.lists_snapshots {
            let reason = format!("{driver} cannot list its snapshots");
            return Err(Error::new(ErrorKind::Refused, reason));
        }
        let listed = client.list_snapshots("", &Secrets::none()).await;
        let listed = listed.map_err(Error::from_csi_error)?.into_iter();

        let own = self.snapshots();
        let own = own.iter().filter(|snapshot| snapshot.driver() == driver);
        let known: HashSet<&str> = own.filter_map(SnapshotStatus::handle).collect();
        let unknown = listed.filter(|snapshot| !known.contains(snapshot.handle.as_str()));
        Ok(unknown
            .map(|snapshot| SnapshotStatus::unknown(driver, snapshot))
            .collect())
    }

    /// Waits for the name's lock in the caller's future, which can be cancelled, and then runs
    /// `work` in a separate task, which cannot be cancelled.
    async fn run_snapshot_request<T, F>(
        &self,
        verb: &str,
        name: &str,
        work: impl FnOnce(SnapshotGuard) -> F,
    ) -> Result<T, Error>
    where
        T: Send + 'static,
        F: Future<Output = Result<T, Error>> + Send + 'static,
    {
        let result = match SnapshotGuard::lock(&self.shared, name).await {
            Ok(guard) => run_to_completion(work(guard))
                .await
                .unwrap_or_else(interrupted_error),
            Err(error) => Err(error),
        };
        result.map_err(|error| error.with_request_prefix(verb, name))
    }
}

/// Asks the driver again about a snapshot that is not ready. Unlike a repeated request, this never
/// takes a new snapshot in place of one that has been removed or has failed in the meantime.
async fn poll(guard: SnapshotGuard) -> Result<SnapshotStatus, Error> {
    let removed_error = || Error::conflict("it was removed before it became ready");
    let mut entry = guard.entry().map_err(|_| removed_error())?;
    match SnapshotStatus::new(&entry).state() {
        SnapshotState::Removing => return Err(removed_error()),
        SnapshotState::Failed => {
            let unknown = || Error::new(ErrorKind::Refused, "the driver has failed to process it");
            return Err(entry.error.unwrap_or_else(unknown));
        }
        _ => calls::advance(&guard, &mut entry).await?,
    }
    Ok(SnapshotStatus::new(&entry))
}
