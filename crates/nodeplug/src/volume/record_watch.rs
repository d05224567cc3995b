//! Watches the volumes' records, and repairs any that another process has deleted, replaced or
//! restored from a backup.

use std::convert::Infallible;
use std::sync::Arc;

use super::locking::VolumeGuard;
use super::machine::UnsavedChanges;
use super::reconcile;
use super::shared::Shared;
use crate::runtime::lock;

pub(super) async fn run(shared: &Arc<Shared>) -> Infallible {
    let volume_names = || {
        let table = lock(&shared.table);
        Vec::from_iter(table.entries().map(|entry| entry.volume.name.clone()))
    };
    shared
        .records
        .watch(volume_names, |name| repair_record(shared, name))
        .await
}

/// Rewrites a volume's record if the file has changed. If the record is new to this host, locking
/// the volume loads it. Errors are ignored here, because each is either reported in the manager's
/// warnings or retried.
async fn repair_record(shared: &Arc<Shared>, name: String) {
    let Ok(mut guard) = VolumeGuard::lock(shared, &name).await else {
        return;
    };
    // Box the future because it is large, and at startup all volumes are checked concurrently.
    let _ = Box::pin(reconcile::reconcile_once(&mut guard)).await;
    let known_revision = guard.entry.revision;
    if !shared.records.is_unchanged(&name, known_revision).await {
        guard.entry.volume.mark_unsaved(UnsavedChanges::Intent);
        guard.update_table();
        let _ = guard.save().await;
    }
}
