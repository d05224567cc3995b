//! Makes the calls that a snapshot's record is waiting for.

use super::record::{Phase, Snapshot};
use super::store::{Entry, SnapshotGuard};
use crate::csi::Secrets;
use crate::volume::error::{Error, ErrorKind};
use crate::volume::secrets::{self, SecretUse};
use crate::volume::shared::Shared;

/// Makes one attempt at the snapshot's pending work, and saves the result.
pub(super) async fn advance(guard: &SnapshotGuard, entry: &mut Entry) -> Result<(), Error> {
    let before = entry.snapshot.clone();
    let result = if before.is_removed {
        Ok(())
    } else if before.removing {
        delete(guard, entry).await
    } else if before.phase == Phase::Creating {
        create(&guard.shared, &mut entry.snapshot).await
    } else {
        Ok(())
    };

    entry.error = result.clone().err();
    if entry.is_unsaved || entry.snapshot != before {
        guard.save_eventually(entry).await;
    } else {
        guard.update_table(entry);
    }
    result
}

async fn create(shared: &Shared, snapshot: &mut Snapshot) -> Result<(), Error> {
    let Some(creation) = &snapshot.created_as else {
        return Ok(());
    };
    let secrets = read_secrets(shared, snapshot).await?;
    let client = shared.client(&snapshot.driver).await;
    let (name, volume) = (&creation.name, &creation.volume_handle);
    match client
        .create_snapshot(name, volume, &creation.parameters, &secrets)
        .await
    {
        Ok(reply) => {
            snapshot.apply_reply(reply);
            Ok(())
        }
        Err(error) => {
            let error = Error::from_csi_error(error);
            if error.kind() == ErrorKind::Refused {
                snapshot.phase = Phase::Failed;
            }
            Err(error)
        }
    }
}

async fn delete(guard: &SnapshotGuard, entry: &mut Entry) -> Result<(), Error> {
    let shared = &guard.shared;
    if entry.snapshot.handle.is_none() {
        create(shared, &mut entry.snapshot).await?;
        // Save the handle before the deletion. Without it, a restarted host would repeat
        // `CreateSnapshot`, and would take another snapshot.
        guard.save_eventually(entry).await;
    }

    let snapshot = &mut entry.snapshot;
    let secrets = read_secrets(shared, snapshot).await?;
    let client = shared.client(&snapshot.driver).await;
    let deleting = client.delete_snapshot(snapshot.handle.as_deref().unwrap_or_default(), &secrets);
    deleting.await.map_err(Error::from_csi_error)?;
    snapshot.is_removed = true;
    Ok(())
}

/// Returns the snapshot's own Secret, or else the secrets that its volume was created with.
pub(super) async fn read_secrets(shared: &Shared, snapshot: &Snapshot) -> Result<Secrets, Error> {
    let template = &snapshot.template;
    match snapshot
        .created_as
        .as_ref()
        .and_then(|it| it.secret.as_ref())
    {
        Some(secret) => secrets::read(shared, None, Some(secret)).await,
        None => {
            let secret = template.options.secrets.get(&SecretUse::Provisioner);
            secrets::read(shared, template.secrets_file.as_deref(), secret).await
        }
    }
}
