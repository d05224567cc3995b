//! Runs `stat` calls in background tasks, because they may block. A hung path then delays no other
//! path.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use tokio::task::{AbortHandle, JoinSet};

use super::stat::PathStat;

/// The reason for a `stat`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Trigger {
    /// A scan listed the path. The scan is not reported until this `stat` has finished.
    Scan,
    /// An inotify event named the path, so a `stat` that is already running may be out of date.
    Event,
    /// The path is polled, because inotify cannot be relied on for it.
    Poll,
}

/// A `stat` that has finished.
pub(super) struct FinishedStat {
    pub(super) path: PathBuf,
    pub(super) stat: PathStat,
    pub(super) trigger: Trigger,
}

/// The running `stat` calls, at most one for each path.
#[derive(Debug, Default)]
pub(super) struct PendingStats {
    tasks: JoinSet<(PathBuf, PathStat)>,
    by_path: HashMap<PathBuf, RunningStat>,
    /// The number of running calls that a scan is waiting for.
    scan_stat_count: usize,
}

#[derive(Debug)]
struct RunningStat {
    task: AbortHandle,
    trigger: Trigger,
    is_for_scan: bool,
}

impl PendingStats {
    pub(super) fn len(&self) -> usize {
        self.by_path.len()
    }

    pub(super) fn is_scan_waiting(&self) -> bool {
        self.scan_stat_count > 0
    }

    pub(super) fn start(&mut self, path: &Path, trigger: Trigger) {
        let mut is_for_scan = trigger == Trigger::Scan;
        if let Some(running) = self.by_path.get(path) {
            if trigger != Trigger::Event {
                return;
            }
            is_for_scan = running.is_for_scan;
            self.cancel(path);
        }

        let task_path = path.to_owned();
        let task = self.tasks.spawn(async move {
            let stat = PathStat::from_disk(&task_path).await;
            (task_path, stat)
        });
        self.scan_stat_count += usize::from(is_for_scan);
        let running = RunningStat {
            task,
            trigger,
            is_for_scan,
        };
        self.by_path.insert(path.to_owned(), running);
    }

    /// Cancels the running `stat` of a path, because newer information has superseded it.
    pub(super) fn cancel(&mut self, path: &Path) {
        if let Some(running) = self.by_path.remove(path) {
            running.task.abort();
            self.scan_stat_count -= usize::from(running.is_for_scan);
        }
    }

    /// Waits for a `stat` to finish, or returns `None` if none is running. This is cancel safe:
    /// dropping the future loses no result.
    pub(super) async fn next(&mut self) -> Option<FinishedStat> {
        loop {
            let Ok((id, (path, stat))) = self.tasks.join_next_with_id().await? else {
                continue;
            };
            // A `stat` can finish just before it is cancelled. Ignore such a stale result.
            if let Some(running) = self.by_path.get(&path)
                && running.task.id() == id
            {
                let trigger = running.trigger;
                self.cancel(&path);
                return Some(FinishedStat {
                    path,
                    stat,
                    trigger,
                });
            }
        }
    }
}
