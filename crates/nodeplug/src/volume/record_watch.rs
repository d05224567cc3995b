//! Repairs the records after somebody else has deleted, replaced or restored one.

use std::convert::Infallible;
use std::sync::Arc;

use super::locking::VolumeGuard;
use super::machine::Unsaved;
use super::reconcile;
use super::shared::Shared;
use crate::runtime::lock;

pub(super) async fn run(shared: &Arc<Shared>) -> Infallible {
    let names = || {
        let table = lock(&shared.table);
        Vec::from_iter(table.entries().map(|entry| entry.volume.name.clone()))
    };
    shared
        .records
        .watch(names, |name| check(shared, name))
        .await
}

/// Rewrites a volume's record if the file has changed. If the record is new to this host, locking
/// the volume loads it. A failure is reported in the warnings, or is retried.
async fn check(shared: &Arc<Shared>, name: String) {
    let Ok(mut guard) = VolumeGuard::lock(shared, &name).await else {
        return;
    };
    // Box the future because it is large, and at startup all volumes are checked concurrently.
    let _ = Box::pin(reconcile::reconcile_once(&mut guard)).await;
    let known = guard.entry.revision;
    if !shared.records.is_unchanged(&name, known).await {
        guard.entry.volume.mark_unsaved(Unsaved::Intent);
        guard.update_table();
        let _ = guard.save().await;
    }
}
