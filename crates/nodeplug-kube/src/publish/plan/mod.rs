//! What to ask of the API server, and what to answer each driver: a state machine with no I/O and
//! no clock.
//!
//! A *pass* reads the Node and the CSINode, compares them with what the host wants, and writes the
//! difference under the resource versions that it read. One request is in flight at a time.
//!
//! ```text
//!   Idle ──a proposal──▶ Batching
//!     │                     │
//!     │ any other change    │         the Lease is held
//!     ├◀────────────────────┘       ┌───────────────────▶ Stopped
//!     ├◀──────── BackingOff         │
//!     ├──────────────────────▶ CheckingLease
//!     ▼                             │
//!   Reading ◀───────────────────────┘
//!     │   ▲ ▲
//!     │   │ └─ cause found, or conflict ─ Isolating
//!     ▼   │ conflict                          ▲
//!   Writing ───────────── rejected ───────────┘
//!     │ all is written, or nothing differed
//!     ▼
//!   Idle            Any other failure, and an eighth conflict, lead to BackingOff.
//! ```
//!
//! | State | Waits for | Then |
//! | --- | --- | --- |
//! | `Idle` | A change on the host or in the cluster, the resync, or the end of the grace | A pass |
//! | `Batching` | Handshakes that are under way, for 50 ms at most | They share the writes |
//! | `CheckingLease` | The node's Lease | Stops if a kubelet holds it |
//! | `Reading` | Both objects | Works out the writes |
//! | `Writing` | Each write in turn | Accepts the drivers that waited |
//! | `Isolating` | Dry runs that find what the API server rejects | Reads again, without that |
//! | `BackingOff` | A delay of up to 2 s | Another pass |
//!
//! The Lease is checked only with `yield_to_kubelet`, and not by a pass that a plugin waits for.
//!
//! | Inputs | From |
//! | --- | --- |
//! | `handle_proposal`, `handle_withdrawal`, `handle_volume_limit` | CSI drivers |
//! | `handle_device_counts` | Device plugins |
//! | `handle_host_synced`, `handle_batch_complete` | The host's registry |
//! | `handle_reply`, `handle_watch_event` | The API server |
//! | `handle_time` | The clock |
//!
//! A new driver is a [`Proposal`], and becomes *published* only once both objects show it. Every
//! proposal gets exactly one [`Answer`]. If it is refused, what was written for it is taken back.
//!
//! This file decides when a pass starts, and has every input but `handle_reply`. That is in
//! `pass`, which takes a pass from reply to reply with the help of `writes` and `isolation`.
//! `desired` remembers what is wanted and what is ours, and `node` and `csinode` compare one object
//! each with a `target`. `slices` is a small machine of its own, for DRA drivers.

mod csinode;
mod desired;
mod isolation;
mod messages;
mod node;
mod objects;
mod pass;
#[cfg(test)]
mod simulation;
mod slices;
mod target;
#[cfg(test)]
mod tests;
mod writes;

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use nodeplug_wire::backoff::Backoff;

use desired::Desired;
use isolation::Isolation;
pub(super) use messages::{
    Action, Answer, ApiError, Mode, Proposal, ProposalId, Reply, Request, Status,
};
pub(super) use objects::{ObjectKind, Objects};
use pass::Pass;
pub(super) use slices::{SliceCleanup, SliceRequest};
pub(super) use target::{DeviceCount, DeviceCounts, Entry};
use writes::Writes;

/// How long a pass may wait for other handshakes to join it.
const BATCH_WINDOW: Duration = Duration::from_millis(50);
const FIRST_RETRY: Duration = Duration::from_millis(100);
const LONGEST_RETRY: Duration = Duration::from_secs(2);

/// The publisher's settings. Its builder methods say what each means.
#[derive(Debug, Clone)]
pub(super) struct Settings {
    pub(super) node_name: String,
    pub(super) resync_period: Duration,
    pub(super) orphan_grace: Duration,
    pub(super) yield_to_kubelet: bool,
    /// The value of the CSINode's annotation.
    pub(super) migrated_plugins: String,
}

#[derive(Debug)]
enum State {
    /// Both objects were right at the end of the last pass.
    Idle { resync_at: Instant },
    /// A driver waits, and others may be about to.
    Batching { until: Instant },
    /// The Lease has been asked for.
    CheckingLease,
    /// Both objects have been asked for. `attempt` counts the reads of this pass.
    Reading { attempt: u32 },
    /// The first of `writes` has been sent.
    Writing { pass: Box<Pass>, writes: Writes },
    /// A write was rejected, and a dry run has been sent.
    Isolating {
        pass: Box<Pass>,
        isolation: Box<Isolation>,
    },
    /// The last pass failed.
    BackingOff { until: Instant },
    /// A kubelet runs the node. Nothing follows.
    Stopped,
}

/// The state machine. Call a `handle_` method, then [`poll_action`](Self::poll_action) until it
/// gives `None`, and wake it again at [`next_deadline`](Self::next_deadline).
#[derive(Debug)]
pub(super) struct Plan {
    settings: Settings,
    state: State,
    desired: Desired,
    status: Status,
    /// The resource versions with which the last pass ended.
    known_versions: BTreeMap<ObjectKind, Option<String>>,
    /// What the watches have reported since they were last compared with those.
    watched_versions: BTreeMap<ObjectKind, Option<String>>,
    warned_of_lease: bool,
    backoff: Backoff,
    rng: fastrand::Rng,
    actions: VecDeque<Action>,
}

impl Plan {
    /// A machine whose first pass has started.
    pub(super) fn new(settings: Settings, rng: fastrand::Rng) -> Self {
        let mut plan = Self {
            desired: Desired::new(settings.orphan_grace, settings.migrated_plugins.clone()),
            settings,
            // `start_pass` below gives it its first real state.
            state: State::Stopped,
            status: Status::default(),
            known_versions: BTreeMap::new(),
            watched_versions: BTreeMap::new(),
            warned_of_lease: false,
            backoff: Backoff::new(FIRST_RETRY, LONGEST_RETRY),
            rng,
            actions: VecDeque::new(),
        };
        plan.start_pass();
        plan
    }

    /// A driver wants to be published, or to change its entry.
    pub(super) fn handle_proposal(&mut self, proposal: Proposal, now: Instant) {
        // The host retries a waiting driver every second. That must not add to the load on a sick
        // API server, which this machine keeps trying at its own pace.
        if let Some(outage) = &self.status.outage {
            let answer = if self.desired.is_published(&proposal) {
                Answer::Published
            } else {
                Answer::Waiting(outage.clone())
            };
            self.answer(proposal.id, answer);
            return;
        }
        if let Some(replaced) = self.desired.propose(proposal) {
            self.answer(
                replaced.id,
                Answer::Waiting("the driver has proposed again".into()),
            );
        }
        self.wake(now);
    }

    /// The last instance of a driver has left.
    pub(super) fn handle_withdrawal(&mut self, name: &str, now: Instant) {
        for proposal in self.desired.withdraw(name) {
            self.answer(proposal.id, Answer::Waiting("the driver has left".into()));
        }
        self.wake(now);
    }

    /// A published driver has reported its volume limit again.
    pub(super) fn handle_volume_limit(&mut self, name: &str, limit: Option<i32>, now: Instant) {
        self.desired.set_volume_limit(name, limit);
        self.wake(now);
    }

    /// These are now the counts of all device resources.
    pub(super) fn handle_device_counts(&mut self, counts: DeviceCounts, now: Instant) {
        self.desired.set_device_counts(counts);
        self.wake(now);
    }

    /// The host has tried each plugin that was on disk at its start.
    pub(super) fn handle_host_synced(&mut self) {
        self.desired.set_host_synced();
    }

    /// A watch has seen an object at this resource version, or with `None` has seen it gone.
    pub(super) fn handle_watch_event(
        &mut self,
        object: ObjectKind,
        version: Option<String>,
        now: Instant,
    ) {
        self.watched_versions.insert(object, version);
        self.wake(now);
    }

    /// No more handshakes are under way than [`batch_size`](Self::batch_size), so every driver
    /// that could join the batch has.
    pub(super) fn handle_batch_complete(&mut self) {
        if matches!(self.state, State::Batching { .. }) {
            self.start_pass();
        }
    }

    /// The time has reached `now`.
    pub(super) fn handle_time(&mut self, now: Instant) {
        if self.next_deadline().is_some_and(|deadline| deadline <= now) {
            self.start_pass();
        }
    }

    /// The next thing to do.
    pub(super) fn poll_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    /// When the next pass starts, unless an input starts it sooner. `None` during a pass.
    pub(super) fn next_deadline(&self) -> Option<Instant> {
        match self.state {
            State::Idle { resync_at } => match self.desired.end_of_grace() {
                Some(end_of_grace) => Some(resync_at.min(end_of_grace)),
                None => Some(resync_at),
            },
            State::Batching { until } | State::BackingOff { until } => Some(until),
            _ => None,
        }
    }

    /// How many drivers wait for the pass, while it is held back for others to join.
    pub(super) fn batch_size(&self) -> Option<usize> {
        match self.state {
            State::Batching { .. } => Some(self.desired.queued()),
            _ => None,
        }
    }

    /// How publishing goes.
    pub(super) fn status(&self) -> &Status {
        &self.status
    }

    /// Leaves `Idle` if there is work. In any other state the work waits until `Idle` is reached.
    fn wake(&mut self, now: Instant) {
        if !matches!(self.state, State::Idle { .. }) {
            return;
        }
        let cluster_changed = self.take_cluster_change();
        if self.desired.queued() > 0 {
            self.state = State::Batching {
                until: now + BATCH_WINDOW,
            };
        } else if cluster_changed || self.desired.has_changed() {
            self.start_pass();
        }
    }

    /// Whether a watch has seen anything but the result of our own last pass.
    fn take_cluster_change(&mut self) -> bool {
        let watched = std::mem::take(&mut self.watched_versions);
        watched
            .iter()
            .any(|(object, version)| self.known_versions.get(object) != Some(version))
    }

    fn answer(&mut self, id: ProposalId, answer: Answer) {
        self.actions.push_back(Action::Answer(id, answer));
    }
}
