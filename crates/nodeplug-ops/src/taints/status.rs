//! The status of taint removal, for probes and metrics.

use std::sync::{Arc, Mutex};

use nodeplug_util::lock;

/// A handle to the status of a running [`Untainter`](super::Untainter). Clones share the status.
#[derive(Debug, Clone)]
pub struct Status(Arc<Mutex<Snapshot>>);

#[derive(Debug)]
struct Snapshot {
    counts: Counts,
    not_ready_reason: Option<String>,
}

/// The counters behind the metrics.
#[derive(Debug, Clone, Copy, Default)]
#[non_exhaustive]
pub struct Counts {
    /// The number of nodes in the cluster.
    pub nodes: usize,
    /// The number of nodes that have a startup taint.
    pub tainted_nodes: usize,
    /// The number of taints removed. A dry run counts none.
    pub removals: u64,
    /// The number of attempts that the API server rejected or did not respond to.
    pub failures: u64,
}

impl Status {
    pub(super) fn new() -> Self {
        Self(Arc::new(Mutex::new(Snapshot {
            counts: Counts::default(),
            not_ready_reason: Some("the controller has not started".into()),
        })))
    }

    /// Returns the current counts.
    pub fn counts(&self) -> Counts {
        lock(&self.0).counts
    }

    /// Returns the reason why a removable taint might not be removed, or `None` if the controller
    /// is ready.
    pub fn not_ready_reason(&self) -> Option<String> {
        lock(&self.0).not_ready_reason.clone()
    }

    pub(super) fn update(&self, counts: Counts, problem: Option<String>) {
        *lock(&self.0) = Snapshot {
            counts,
            not_ready_reason: problem,
        };
    }
}
