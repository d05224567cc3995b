//! Puts the records right when somebody else has deleted, replaced or restored one.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use nodeplug_wire::disk;
use tokio::time::sleep;

use super::locking::VolumeGuard;
use super::machine::Unsaved;
use super::reconcile;
use super::records::Records;
use super::shared::Shared;
use crate::runtime::{Changed, DirectoryEvents, lock};

/// Whoever changed a file may be half way through a copy, or through removing the directory.
const SETTLE_TIME: Duration = Duration::from_millis(200);
/// How often to look while the directory has no watch.
const POLL_PERIOD: Duration = Duration::from_secs(5);

pub(super) async fn run(shared: &Arc<Shared>) -> Infallible {
    let events = DirectoryEvents::open().ok();
    // A check waits for its volume's lock, and must not hold up the others.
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
                // The first listing makes the directory. The second sees what came before the watch.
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

/// Those that have a record, and those that should have one.
async fn all_names(shared: &Arc<Shared>) -> BTreeSet<String> {
    let owned = shared.clone();
    let listed = disk::spawn(move || owned.list_records()).await;
    let mut names = BTreeSet::from_iter(listed.unwrap_or_default());

    let table = lock(&shared.table);
    names.extend(table.entries().map(|entry| entry.volume.name.clone()));
    names.extend(table.unusable.keys().cloned());
    names
}

/// Locking the volume loads a record that is new. A failure shows in the warnings, or is retried.
async fn check(shared: &Arc<Shared>, name: String) {
    let Ok(mut guard) = VolumeGuard::lock(shared, &name).await else {
        return;
    };
    // The future is large, and at the start there is one check for every volume at once.
    let _ = Box::pin(reconcile::reconcile_once(&mut guard)).await;
    let revision = shared
        .with_records(move |records| records.revision(&name))
        .await;
    if revision.flatten().ok() != Some(guard.entry.revision) {
        guard.entry.volume.note(Unsaved::Intent);
        guard.update_table();
        let _ = guard.save().await;
    }
}
