//! Repairs the records after somebody else has deleted, replaced or restored one.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use nodeplug_util::disk;
use tokio::time::sleep;

use super::locking::VolumeGuard;
use super::machine::Unsaved;
use super::reconcile;
use super::records::Records;
use super::shared::Shared;
use crate::runtime::{Changed, DirectoryEvents, lock};

/// How long to wait after an event. The program that caused it may still be copying a file or
/// removing the directory.
const SETTLE_TIME: Duration = Duration::from_millis(200);
/// How often to poll while the directory cannot be watched.
const POLL_PERIOD: Duration = Duration::from_secs(5);

pub(super) async fn run(shared: &Arc<Shared>) -> Infallible {
    let events = DirectoryEvents::open().ok();
    // A check waits for its volume's lock, and must not block the other checks.
    let mut checks = FuturesUnordered::new();
    let mut changed = Changed::Anything;
    let mut watched = None;
    loop {
        let names = match changed {
            Changed::Files(files) => {
                let names = files.iter().filter_map(|file| Records::name_of(file));
                names.map(String::from).collect()
            }
            Changed::Anything => {
                // The first listing creates the directory. The second finds changes from before the
                // watch was added.
                all_names(shared).await;
                watched = watch(events.as_ref(), shared).await;
                all_names(shared).await
            }
        };
        checks.extend(names.into_iter().map(|name| check(shared, name)));

        let mut waiting = std::pin::pin!(next_change(watched));
        changed = loop {
            tokio::select! {
                changed = &mut waiting => break changed,
                Some(()) = checks.next() => {}
            }
        };
    }
}

async fn watch<'a>(
    events: Option<&'a DirectoryEvents>,
    shared: &Shared,
) -> Option<&'a DirectoryEvents> {
    if events?.watch(shared.records.dir()).await {
        events
    } else {
        None
    }
}

async fn next_change(watched: Option<&DirectoryEvents>) -> Changed {
    let Some(events) = watched else {
        sleep(POLL_PERIOD).await;
        return Changed::Anything;
    };
    events.wait().await;
    sleep(SETTLE_TIME).await;
    events.take()
}

/// Returns the names of the volumes that have a record or should have one.
async fn all_names(shared: &Arc<Shared>) -> BTreeSet<String> {
    let owned = shared.clone();
    let listed = disk::spawn(move || owned.list_records()).await;
    let mut names = BTreeSet::from_iter(listed.unwrap_or_default());

    let table = lock(&shared.table);
    names.extend(table.entries().map(|entry| entry.volume.name.clone()));
    names.extend(table.unusable.keys().cloned());
    names
}

/// Rewrites a volume's record if the file has changed. Locking the volume also loads a new record.
/// A failure is reported in the warnings, or is retried.
async fn check(shared: &Arc<Shared>, name: String) {
    let Ok(mut guard) = VolumeGuard::lock(shared, &name).await else {
        return;
    };
    // Box the future because it is large, and at startup all volumes are checked concurrently.
    let _ = Box::pin(reconcile::reconcile_once(&mut guard)).await;
    let revision = shared
        .with_records(move |records| records.revision(&name))
        .await;
    if revision.flatten().ok() != Some(guard.entry.revision) {
        guard.entry.volume.mark_unsaved(Unsaved::Intent);
        guard.update_table();
        let _ = guard.save().await;
    }
}
