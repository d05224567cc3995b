//! What to ask of the API server, and what to answer each driver: a state machine with no I/O and
//! no clock.
//!
//! A *pass* reads the Node and the CSINode, compares them with what the host wants, and writes the
//! difference under the resource versions that it read. One request is in flight at a time.
//!
//! ```text
//!   Idle ──▶ (Pacing) ──▶ (Batching) ──▶ (CheckingLease) ──▶ Reading ──▶ Writing ──▶ Idle
//!               ▲                               │             ▲   ▲       │   │
//!               │                               ▼             │   └───────┘   │ rejected
//!           BackingOff                       Stopped          │   conflict    ▼
//!               ▲                                             └────────── Isolating
//!               └── any other failure, or an eighth conflict
//! ```
//!
//! A state in brackets is passed over when there is nothing to wait for.
//!
//! | State | Waits for | Then |
//! | --- | --- | --- |
//! | `Idle` | A change on the host or in the cluster, the resync, or the end of the grace | A pass |
//! | `Pacing` | The budget of requests, or the back-off of a fight | The pass starts |
//! | `Batching` | Handshakes that are under way, for 50 ms at most | They share the writes |
//! | `CheckingLease` | The node's Lease | Stops if a kubelet holds it |
//! | `Reading` | Both objects | Works out the writes |
//! | `Writing` | Each write in turn | Accepts the drivers that waited |
//! | `Isolating` | Dry runs that find what the API server rejects | Reads again, without that |
//! | `BackingOff` | A delay of up to 2 s, or all of a `Retry-After` | Another pass |
//!
//! The Lease is checked only with `yield_to_kubelet`. A pass for a change on the host leaves that
//! out if the last check is under 10 s old.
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
//! This file has the inputs, and decides with `pace` when a pass is due. `pass` has `start_pass`
//! and `handle_reply`, and takes a pass from reply to reply with the help of `writes` and
//! `isolation`. `desired` and `devices` remember what is wanted and what is ours, and `node` and
//! `csinode` compare one object each with a `target`. `slices` is a small machine of its own, for
//! DRA drivers.

mod csinode;
mod desired;
mod devices;
mod isolation;
mod messages;
mod node;
mod objects;
mod pace;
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

pub(super) use crate::api::error::ApiError;
use desired::Desired;
pub(super) use devices::FIELD_MANAGER;
use isolation::Isolation;
pub(super) use messages::{Action, Answer, Mode, Proposal, ProposalId, Reply, Request, Status};
pub(super) use objects::{ObjectKind, Objects};
use pace::{Pace, Purpose};
use pass::Pass;
pub(super) use slices::{SliceCleanup, SliceRequest};
use target::Target;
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
    /// A pass is due, and may not start yet.
    Pacing { until: Instant },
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
    /// What the last pass left the objects showing. `None` once a later pass has read them.
    last_written: Option<Target>,
    /// That of the pass which is under way, or was last.
    purpose: Purpose,
    pace: Pace,
    lease_checked_at: Option<Instant>,
    warned_of_lease: bool,
    backoff: Backoff,
    rng: fastrand::Rng,
    actions: VecDeque<Action>,
}

impl Plan {
    /// A machine whose first pass has started.
    pub(super) fn new(settings: Settings, rng: fastrand::Rng, now: Instant) -> Self {
        let mut plan = Self {
            desired: Desired::new(settings.orphan_grace, settings.migrated_plugins.clone()),
            settings,
            // `start_pass` below gives it its first real state.
            state: State::Stopped,
            status: Status::default(),
            known_versions: BTreeMap::new(),
            watched_versions: BTreeMap::new(),
            last_written: None,
            purpose: Purpose::Urgent,
            pace: Pace::new(),
            lease_checked_at: None,
            warned_of_lease: false,
            backoff: Backoff::new(FIRST_RETRY, LONGEST_RETRY),
            rng,
            actions: VecDeque::new(),
        };
        plan.start_pass(now);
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
        self.pace.note_plugin(&proposal.name, now);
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
        self.pace.note_plugin(name, now);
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
        for name in self.desired.devices().newcomers(&counts) {
            self.pace.note_plugin(name, now);
        }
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
    pub(super) fn handle_batch_complete(&mut self, now: Instant) {
        if matches!(self.state, State::Batching { .. }) {
            self.start_pass(now);
        }
    }

    /// The time has reached `now`.
    pub(super) fn handle_time(&mut self, now: Instant) {
        if self.next_deadline().is_none_or(|deadline| now < deadline) {
            return;
        }
        match self.state {
            State::Batching { .. } => self.start_pass(now),
            _ => self.start_when_allowed(now),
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
            State::Pacing { until } | State::Batching { until } | State::BackingOff { until } => {
                Some(until)
            }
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

    /// Looks for work. During a pass or a back-off, work waits until `Idle` is reached.
    fn wake(&mut self, now: Instant) {
        let is_due = match self.state {
            State::Idle { .. } => self.take_cluster_change() || self.desired.has_changed(),
            // The pass may have become urgent.
            State::Pacing { .. } => true,
            _ => false,
        };
        if is_due {
            self.start_when_allowed(now);
        }
    }

    fn start_when_allowed(&mut self, now: Instant) {
        self.purpose = self.next_purpose();
        let allowed_at = self.pace.allowed_at(self.purpose, now);
        if allowed_at > now {
            self.state = State::Pacing { until: allowed_at };
        } else if self.desired.queued() > 0 {
            self.state = State::Batching {
                until: now + BATCH_WINDOW,
            };
        } else {
            self.start_pass(now);
        }
    }

    fn next_purpose(&self) -> Purpose {
        if self.status.outage.is_some() {
            Purpose::Update
        } else if self.pace.has_urgent_change() {
            Purpose::Urgent
        } else if self.desired.has_changed() {
            Purpose::Update
        } else {
            Purpose::Check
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
