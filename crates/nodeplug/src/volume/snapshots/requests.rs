//! Creates, imports and removes a snapshot. The futures in this module must be run to completion.

use std::path::PathBuf;
use std::time::SystemTime;

use nodeplug_wire::names::check_driver_name;

use super::api::SnapshotRequest;
use super::calls;
use super::record::{Creation, Phase, Snapshot};
use super::status::SnapshotStatus;
use super::store::{Entry, SnapshotGuard};
use crate::runtime::{Revision, lock};
use crate::volume::error::{Error, ErrorKind};
use crate::volume::layout::request_name;
use crate::volume::locking::VolumeGuard;
use crate::volume::operations::unsupported_error;
use crate::volume::options::ReclaimPolicy;
use crate::volume::request::{DataAction, Removal, check_text_length, validate_and_normalize_path};
use crate::volume::template::{Template, check_can_be_copied};

const RETRY_HINT: &str = "the host keeps trying, and the request is safe to repeat";

/// Sends `CreateSnapshot` once, unless the snapshot is ready. It may not be ready afterwards either.
pub(super) async fn create(
    guard: SnapshotGuard,
    request: SnapshotRequest,
) -> Result<SnapshotStatus, Error> {
    let (mut entry, is_new) = match guard.entry() {
        Ok(entry) => (resume_creation(&guard, entry, request).await?, false),
        Err(_) => (record_new_snapshot(&guard, request).await?, true),
    };
    match calls::advance(&guard, &mut entry).await {
        Ok(()) => Ok(SnapshotStatus::new(&entry)),
        Err(error) if is_new && has_had_no_effect(&error) => {
            entry.snapshot.is_removed = true;
            guard.save_eventually(&mut entry).await;
            Err(error)
        }
        Err(error) if entry.snapshot.phase == Phase::Failed => Err(error.with_hint(format!(
            "fix the cause and create it again, or remove it with `nodeplug snapshot remove {}`",
            guard.name
        ))),
        Err(error) => Err(error.with_hint(RETRY_HINT)),
    }
}

/// Returns whether the call was never sent, or was rejected before the driver started any work.
fn has_had_no_effect(error: &Error) -> bool {
    error.is_rejection
        || error.is_unimplemented
        || !matches!(error.kind(), ErrorKind::Refused | ErrorKind::Uncertain)
}

async fn record_new_snapshot(
    guard: &SnapshotGuard,
    request: SnapshotRequest,
) -> Result<Entry, Error> {
    // Hold the volume's lock until the record exists. From then on, the record blocks its deletion.
    let volume_guard = match VolumeGuard::lock(&guard.shared, &request.volume).await {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            return Err(Error::invalid(format!(
                "there is no volume {}",
                request.volume
            )));
        }
        result => result?,
    };
    let volume = volume_guard.volume();
    check_can_be_copied(volume)?;
    let client = guard.shared.client(&volume.driver).await;
    let capabilities = client.capabilities().await.map_err(Error::from_csi_error)?;
    if !capabilities.controller.takes_snapshots {
        return Err(unsupported_error(
            volume,
            "does not take snapshots; copy the files instead",
        ));
    }

    let template = Template::from_volume(volume);
    let mut snapshot = Snapshot::new(guard.name.clone(), volume.driver.clone(), template);
    snapshot.created_at = Some(humantime::format_rfc3339_seconds(SystemTime::now()).to_string());
    snapshot.created_as = Some(Creation {
        name: request_name(&guard.name, None),
        volume: request.volume,
        volume_handle: volume.csi.handle.clone(),
        parameters: request.parameters,
        secret: request.secret,
        deletion_policy: request.deletion_policy,
    });
    let mut entry = Entry::new(snapshot, Revision::Missing);
    guard.save_intent(&mut entry).await?;
    Ok(entry)
}

async fn resume_creation(
    guard: &SnapshotGuard,
    mut entry: Entry,
    request: SnapshotRequest,
) -> Result<Entry, Error> {
    let snapshot = &mut entry.snapshot;
    if snapshot.removing || snapshot.is_removed {
        return Err(Error::conflict("it is being removed"));
    }
    // A volume that has been deleted and created again has the same name, but other data.
    let table_handle = lock(&guard.shared.table)
        .get(&request.volume)
        .map(|entry| entry.volume.csi.handle.clone());
    let Some(creation) = snapshot.created_as.as_mut().filter(|creation| {
        creation.volume == request.volume
            && table_handle.is_none_or(|handle| handle == creation.volume_handle)
    }) else {
        return Err(Error::conflict(
            "a snapshot of this name exists for another volume; choose another name",
        ));
    };

    let has_failed = snapshot.phase == Phase::Failed;
    if has_failed {
        // The user may have corrected a setting. The name for the driver stays the same.
        (creation.parameters, creation.secret) = (request.parameters, request.secret);
        snapshot.phase = Phase::Creating;
    }
    // As with a volume, a repeated request may protect the snapshot, but not take that away.
    let becomes_retained = request.deletion_policy == ReclaimPolicy::Retain
        && creation.deletion_policy != ReclaimPolicy::Retain;
    if becomes_retained {
        creation.deletion_policy = ReclaimPolicy::Retain;
    }
    if has_failed || becomes_retained {
        guard.save_intent(&mut entry).await?;
    }
    Ok(entry)
}

pub(super) async fn import(
    guard: SnapshotGuard,
    driver: String,
    handle: String,
    secrets_file: Option<PathBuf>,
) -> Result<SnapshotStatus, Error> {
    check_driver_name(&driver).map_err(Error::invalid)?;
    check_text_length("handle", &handle)?;
    if let Ok(entry) = guard.entry() {
        if entry.snapshot.driver != driver || entry.snapshot.handle != Some(handle) {
            return Err(Error::conflict(
                "another snapshot has this name; choose another name",
            ));
        }
        return Ok(SnapshotStatus::new(&entry));
    }

    let mut snapshot = Snapshot::new(guard.name.clone(), driver, Template::default());
    // The policy of the snapshot's volume is unknown, so a restored volume gets the safe one.
    snapshot.template.options.reclaim_policy = ReclaimPolicy::Retain;
    if let Some(file) = secrets_file {
        snapshot.template.secrets_file = Some(validate_and_normalize_path("secrets file", &file)?);
    }
    let secrets = calls::read_secrets(&guard.shared, &snapshot).await?;
    let client = guard.shared.client(&snapshot.driver).await;
    let capabilities = client.capabilities().await.map_err(Error::from_csi_error)?;
    if capabilities.controller.lists_snapshots {
        let listed = client.list_snapshots(&handle, &secrets).await;
        let mut listed = listed.map_err(Error::from_csi_error)?.into_iter();
        let Some(reply) = listed.find(|it| it.handle == handle && it.is_ready) else {
            return Err(Error::invalid(format!(
                "{} has no ready snapshot with that handle; see `nodeplug snapshot list --all`",
                snapshot.driver
            )));
        };
        snapshot.apply_reply(reply);
    }
    (snapshot.handle, snapshot.phase) = (Some(handle), Phase::Ready);

    let mut entry = Entry::new(snapshot, Revision::Missing);
    guard.save_intent(&mut entry).await?;
    Ok(SnapshotStatus::new(&entry))
}

pub(super) async fn remove(guard: SnapshotGuard, data: DataAction) -> Result<Removal, Error> {
    let mut entry = guard.entry()?;
    if data == DataAction::Delete && entry.snapshot.created_as.is_none() {
        return Err(Error::conflict(
            "it was imported, and the host deletes only snapshots that it has taken; delete it on \
             the storage system",
        ));
    }
    if data == DataAction::Keep || entry.snapshot.created_as.is_none() {
        entry.snapshot.is_removed = true;
        guard.save_intent(&mut entry).await?;
        return Ok(Removal::Forgotten);
    }
    let snapshot = &entry.snapshot;
    let is_retained = snapshot
        .created_as
        .iter()
        .any(|it| it.deletion_policy == ReclaimPolicy::Retain);
    if data == DataAction::FollowPolicy
        && is_retained
        && snapshot.phase == Phase::Ready
        && !snapshot.removing
    {
        return Err(Error::conflict(
            "its deletion policy is Retain. To delete it, add --delete-data. To drop only the \
             host's record, run `nodeplug snapshot forget`",
        ));
    }
    if let Some(handle) = &entry.snapshot.handle {
        lock(&guard.shared.table).check_not_being_copied(&entry.snapshot.driver, handle)?;
    }

    let was_removing = std::mem::replace(&mut entry.snapshot.removing, true);
    guard.save_eventually(&mut entry).await;
    let Err(error) = calls::advance(&guard, &mut entry).await else {
        return Ok(Removal::Deleted);
    };
    let error = if was_removing || error.kind() == ErrorKind::Uncertain {
        error.with_hint(RETRY_HINT)
    } else {
        // The snapshot still exists. Do not delete it later, when the user may rely on it again.
        entry.snapshot.removing = false;
        guard.save_eventually(&mut entry).await;
        error
    };
    match &entry.snapshot.created_as {
        Some(creation) if entry.snapshot.handle.is_none() => Err(error.with_hint(format!(
            "an earlier attempt may have created a snapshot named {} on the storage system, and \
             the host cannot delete it until the driver answers. To abandon that snapshot, run `nodeplug snapshot forget {}`",
            creation.name, guard.name
        ))),
        _ => Err(error),
    }
}
