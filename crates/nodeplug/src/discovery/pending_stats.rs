//! The looks that need a thread, so that a path which hangs holds up no other.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use tokio::task::{AbortHandle, JoinSet};

use super::stat::Look;

/// Why a path is looked at.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Occasion {
    /// A scan has listed it, and is not reported until this look has ended.
    Scan,
    /// An event has named it, so any look that is under way may be too early.
    Event,
    /// No event can be expected for it.
    Poll,
}

/// A look that has ended.
pub(super) struct Looked {
    pub(super) path: PathBuf,
    pub(super) look: Look,
    pub(super) occasion: Occasion,
}

/// At most one look for each path.
#[derive(Debug, Default)]
pub(super) struct SlowLooks {
    tasks: JoinSet<(PathBuf, Look)>,
    by_path: HashMap<PathBuf, Running>,
    /// How many of them a scan waits for.
    for_scan: usize,
}

#[derive(Debug)]
struct Running {
    task: AbortHandle,
    occasion: Occasion,
    is_for_scan: bool,
}

impl SlowLooks {
    pub(super) fn len(&self) -> usize {
        self.by_path.len()
    }

    pub(super) fn hold_up_a_scan(&self) -> bool {
        self.for_scan > 0
    }

    pub(super) fn start(&mut self, path: &Path, occasion: Occasion) {
        let mut is_for_scan = occasion == Occasion::Scan;
        if let Some(running) = self.by_path.get(path) {
            if occasion != Occasion::Event {
                return;
            }
            is_for_scan = running.is_for_scan;
            self.cancel(path);
        }

        let owned = path.to_owned();
        let task = self.tasks.spawn(async move {
            let look = Look::on_disk(&owned).await;
            (owned, look)
        });
        self.for_scan += usize::from(is_for_scan);
        let running = Running {
            task,
            occasion,
            is_for_scan,
        };
        self.by_path.insert(path.to_owned(), running);
    }

    /// Gives up on a look, since something newer is known of its path.
    pub(super) fn cancel(&mut self, path: &Path) {
        if let Some(running) = self.by_path.remove(path) {
            running.task.abort();
            self.for_scan -= usize::from(running.is_for_scan);
        }
    }

    /// Waits for a look to end, or gives `None` if there is none. Dropping the future loses none.
    pub(super) async fn next(&mut self) -> Option<Looked> {
        loop {
            let Ok((id, (path, look))) = self.tasks.join_next_with_id().await? else {
                continue;
            };
            // A look can end just before it is cancelled.
            if let Some(running) = self.by_path.get(&path)
                && running.task.id() == id
            {
                let occasion = running.occasion;
                self.cancel(&path);
                return Some(Looked {
                    path,
                    look,
                    occasion,
                });
            }
        }
    }
}
