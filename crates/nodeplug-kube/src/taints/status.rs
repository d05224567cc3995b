//! How lifting goes, for probes and metrics.

use std::sync::{Arc, Mutex};

use nodeplug_wire::lock;

/// A view of an [`Untainter`](super::Untainter) while it runs. Clones share it.
#[derive(Debug, Clone)]
pub struct Status(Arc<Mutex<Snapshot>>);

#[derive(Debug)]
struct Snapshot {
    counts: Counts,
    problem: Option<String>,
}

/// What has been seen and done.
#[derive(Debug, Clone, Copy, Default)]
#[non_exhaustive]
pub struct Counts {
    /// The nodes of the cluster.
    pub nodes: usize,
    /// The nodes that have a taint which is ours to lift.
    pub tainted_nodes: usize,
    /// The taints that have been removed. A dry run counts none.
    pub removals: u64,
    /// The tries that the API server refused or did not answer.
    pub failures: u64,
}

impl Status {
    pub(super) fn new() -> Self {
        Self(Arc::new(Mutex::new(Snapshot {
            counts: Counts::default(),
            problem: Some("it has not started".into()),
        })))
    }

    /// The figures at this moment.
    pub fn counts(&self) -> Counts {
        lock(&self.0).counts
    }

    /// Why a taint that is due might stay. `None` means that it is ready.
    pub fn problem(&self) -> Option<String> {
        lock(&self.0).problem.clone()
    }

    pub(super) fn update(&self, counts: Counts, problem: Option<String>) {
        *lock(&self.0) = Snapshot { counts, problem };
    }
}
