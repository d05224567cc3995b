//! What the handlers want the cluster to show, and how they hand it to the reconciler.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Mutex, MutexGuard, PoisonError};

use nodeplug::{HandlerError, csi};
use tokio::sync::{Notify, oneshot, watch};

use super::devices::Counts;

/// What the cluster is told of one CSI driver.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Entry {
    pub(super) node_id: String,
    pub(super) max_volumes: Option<i32>,
    pub(super) topology: BTreeMap<String, String>,
}

impl From<&csi::Driver> for Entry {
    fn from(driver: &csi::Driver) -> Self {
        Self {
            node_id: driver.node_id().into(),
            max_volumes: driver.max_volumes(),
            topology: driver.topology().clone(),
        }
    }
}

/// An entry that becomes desired only once it has been written.
#[derive(Debug)]
pub(super) struct Proposal {
    pub(super) name: String,
    pub(super) entry: Entry,
    pub(super) verdict: oneshot::Sender<Result<(), HandlerError>>,
}

impl Proposal {
    pub(super) fn answer(self, verdict: Result<(), HandlerError>) {
        // Nobody listens if the host has stopped.
        let _ = self.verdict.send(verdict);
    }
}

#[derive(Debug, Default)]
pub(super) struct Shared {
    state: Mutex<State>,
    pub(super) wake: Notify,
    pub(super) ready: watch::Sender<bool>,
}

#[derive(Debug, Default)]
pub(super) struct State {
    pub(super) published: BTreeMap<String, Entry>,
    /// At most one for each name, since the host's work for a name is serial.
    pub(super) proposals: Vec<Proposal>,
    /// Drivers that left while we watched, and so get no grace.
    pub(super) withdrawn: BTreeSet<String>,
    pub(super) resources: Counts,
    /// The desired state has changed since the last pass began.
    pub(super) dirty: bool,
    /// The latest resource version that a watch has reported for the Node and for the CSINode.
    pub(super) observed: [Option<String>; 2],
    pub(super) outage: Option<String>,
    pub(super) warnings: Vec<String>,
}

impl Shared {
    pub(super) fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) async fn until_ready(&self) {
        // The sender lives as long as `self`.
        let _ = self.ready.subscribe().wait_for(|ready| *ready).await;
    }

    pub(super) fn change(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.lock();
        change(&mut state);
        state.dirty = true;
        self.wake.notify_one();
    }
}

/// The target of one pass.
#[derive(Debug, Clone, Default)]
pub(super) struct Target {
    pub(super) drivers: BTreeMap<String, Entry>,
    /// Drivers that we know nothing of, whose entries stay as they are.
    pub(super) spared: BTreeSet<String>,
    /// Labels that we added for a driver which then was not published.
    pub(super) stray_labels: BTreeMap<String, String>,
    /// Labels of published drivers that the API server will not let us put back, by driver and key.
    pub(super) withheld_labels: BTreeSet<(String, String)>,
    pub(super) migrated_plugins: String,
    pub(super) resources: Counts,
}
