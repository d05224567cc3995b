//! Detects mounts that are dead, that hang, or that somebody else has unmounted or replaced.
//!
//! The kernel sends no event when a disk or a FUSE server dies, so the mounts are polled. Problems
//! are only reported. A server may recover, so a mount is repaired only on request.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::{Instant, sleep, timeout_at};

use super::health::{Health, MountChecker};
use super::machine::{Mount, MountKind, Phase};
use super::shared::Shared;
use crate::runtime::{Revision, lock, may_log};

const CHECK_INTERVAL: Duration = Duration::from_secs(30);
/// The concurrency is doubled after each interval of this length in which fewer checks have
/// finished than are still running. Healthy mounts therefore need only one thread, and checking
/// thousands of hung mounts takes hardly longer than checking one.
const DOUBLE_CONCURRENCY_AFTER: Duration = Duration::from_millis(20);

/// The published mounts of one volume, and the revision of the record that lists them.
struct Snapshot {
    name: String,
    revision: Revision,
    mounts: BTreeMap<String, Mount>,
}

pub(super) async fn run(shared: &Shared) -> Infallible {
    loop {
        sleep(CHECK_INTERVAL).await;
        check_all(shared).await;
    }
}

/// Checks every published mount, and stores the faults in the table. If the future is dropped, some
/// volumes keep their earlier faults.
pub(super) async fn check_all(shared: &Shared) {
    let names: Vec<String> = lock(&shared.table)
        .entries()
        .filter(|entry| !entry.volume.mounts.is_empty())
        .map(|entry| entry.volume.name.clone())
        .collect();
    let checker = MountChecker::default();
    let mut names = names.into_iter();
    let mut checks = FuturesUnordered::new();
    let (mut concurrency, mut finished_count) = (1, 0);
    let mut double_at = Instant::now() + DOUBLE_CONCURRENCY_AFTER;
    loop {
        while checks.len() < concurrency
            && let Some(name) = names.next()
        {
            checks.push(check_volume(shared, &checker, name));
        }
        match timeout_at(double_at, checks.next()).await {
            Ok(Some(())) => {
                finished_count += 1;
                // Most checks never yield, and thousands in a row would block the runtime.
                tokio::task::coop::consume_budget().await;
            }
            Ok(None) => return,
            Err(_) => {
                if finished_count < checks.len() {
                    concurrency = 2 * checks.len();
                }
                (finished_count, double_at) = (0, Instant::now() + DOUBLE_CONCURRENCY_AFTER);
            }
        }
    }
}

pub(super) async fn check_volume(shared: &Shared, checker: &MountChecker, name: String) {
    let Some(snapshot) = take_snapshot(shared, name) else {
        return;
    };
    let mut faults = BTreeMap::new();
    let checks = snapshot.mounts.iter().map(async |(owner, mount)| {
        let health = match checker.check(mount).await {
            // The checker's copy of the mount table may be older than the mount.
            Ok(Health::Foreign) => MountChecker::default().check(mount).await,
            health => health,
        };
        (owner, health.unwrap_or(Health::Unresponsive))
    });
    for (owner, health) in futures_util::future::join_all(checks).await {
        if health != Health::Working {
            faults.insert(owner.clone(), health);
        }
    }

    let name = snapshot.name.as_str();
    let previous_faults =
        lock(&shared.table).replace_faults(name, snapshot.revision, faults.clone());
    for (owner, health) in faults {
        let is_new = previous_faults
            .as_ref()
            .is_some_and(|previous| previous.get(&owner) != Some(&health));
        if is_new && may_log(name) {
            let target = &snapshot.mounts[&owner].target;
            let not_mounted_message =
                || format!("{target:?} is no longer mounted; mount the volume again");
            tracing::warn!(
                volume = name,
                "{}",
                health.describe(target).unwrap_or_else(not_mounted_message)
            );
        }
    }
}

fn take_snapshot(shared: &Shared, name: String) -> Option<Snapshot> {
    let table = lock(&shared.table);
    let entry = table.get(&name)?;
    let mut mounts = entry.volume.mounts.clone();
    mounts
        .retain(|_, mount| mount.phase == Phase::Published && mount.kind == MountKind::MountPoint);
    Some(Snapshot {
        name,
        revision: entry.revision,
        mounts,
    })
}
