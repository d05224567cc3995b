//! The publisher's state machine. It decides which requests to send to the API server and which
//! result to report to each driver. It does no I/O and reads no clock.
//!
//! A *pass* is one round of reconciliation. It reads the Node and the CSINode, compares them with
//! the desired state, and writes the difference, conditional on the resource versions that it read.
//! Only one request is in flight at a time.
//!
//! A *proposal* is a CSI driver's request to be published. An *orphan* is a driver entry from
//! before the publisher started, whose driver has not registered again.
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
//! A state in parentheses is skipped when there is nothing to wait for.
//!
//! | State | Waits for | Then |
//! | --- | --- | --- |
//! | `Idle` | A change on the host or in the cluster, the resync, or the end of the orphan grace period | Starts a pass |
//! | `Pacing` | The request budget to refill, or the end of the back-off that a competing writer causes | Starts the pass |
//! | `Batching` | Other handshakes in progress, for at most 50 ms | Starts one pass for all of them |
//! | `CheckingLease` | The read of the node's Lease | Stops if a kubelet holds it |
//! | `Reading` | The reads of the Node and the CSINode | Computes the writes |
//! | `Writing` | Each write in order | Tells the waiting drivers that they are published |
//! | `Isolating` | Dry runs that find what the API server rejects | Drops the rejected labels and drivers, and reads again |
//! | `BackingOff` | A delay of up to 2 s, or the API server's `Retry-After` if that is longer | Starts another pass |
//!
//! The Lease is checked only with `yield_to_kubelet`. A pass that is caused by a change on the host
//! skips the check if the last check was less than 10 s ago.
//!
//! | Inputs | From |
//! | --- | --- |
//! | `handle_proposal`, `handle_withdrawal`, `handle_volume_limit` | CSI drivers |
//! | `handle_device_counts` | Device plugins |
//! | `handle_host_synced`, `handle_batch_complete` | The host's registry |
//! | `handle_reply`, `handle_watch_event` | The API server |
//! | `handle_time` | The clock |
//!
//! A new driver starts as a [`Proposal`], and becomes *published* only once it is in both the Node
//! and the CSINode. Every proposal gets exactly one [`Answer`]. If a proposal is refused, whatever
//! was written for it is rolled back.
//!
//! This file handles the inputs, and uses `pacer` to decide when a pass is due. `pass` contains
//! `start_pass` and `handle_reply`, which advance a pass by using `writes` and `isolation`.
//! `desired` and `devices` track the desired state and what the publisher owns. `node` and
//! `csinode` each compare one object with a `target`. `slices` is a separate small state machine
//! for DRA drivers.

mod csinode;
mod desired;
mod devices;
mod isolation;
mod messages;
mod node;
mod objects;
mod pacer;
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

use nodeplug_util::backoff::Backoff;

pub(super) use crate::api::Error as ApiError;
use desired::DesiredState;
pub(super) use devices::FIELD_MANAGER;
use isolation::FaultIsolation;
pub(super) use messages::{Action, Answer, Mode, Proposal, ProposalId, Reply, Request, Status};
pub(super) use objects::ObjectKind;
use pacer::{Pacer, Purpose};
use pass::Pass;
pub(super) use slices::{SliceCleanup, SliceRequest};
use target::Target;
pub(super) use target::{DeviceCount, DeviceCounts, DriverEntry};
use writes::Writes;

/// How long a pass may wait for other handshakes to join it.
const BATCH_WINDOW: Duration = Duration::from_millis(50);
const FIRST_RETRY_DELAY: Duration = Duration::from_millis(100);
const LONGEST_RETRY_DELAY: Duration = Duration::from_secs(2);

/// The publisher's settings, which are documented on the builder methods of `Publisher`.
#[derive(Debug, Clone)]
pub(super) struct Settings {
    pub(super) node_name: String,
    pub(super) resync_period: Duration,
    pub(super) orphan_grace: Duration,
    pub(super) yield_to_kubelet: bool,
    /// The value of the CSINode's migrated-plugins annotation.
    pub(super) migrated_plugins: String,
}

#[derive(Debug)]
enum State {
    /// The Node and the CSINode were up to date at the end of the last pass.
    Idle { resync_at: Instant },
    /// A pass is due, but is not allowed to start yet.
    Pacing { until: Instant },
    /// A proposal is waiting, and other drivers may be about to submit theirs.
    Batching { until: Instant },
    /// The request for the Lease is in flight.
    CheckingLease,
    /// The requests to read the Node and the CSINode are in flight. `attempt` counts the reads of
    /// this pass.
    Reading { attempt: u32 },
    /// The first of `writes` has been sent.
    Writing { pass: Box<Pass>, writes: Writes },
    /// A write was rejected, and a dry run has been sent to find the cause.
    Isolating {
        pass: Box<Pass>,
        isolation: Box<FaultIsolation>,
    },
    /// The last pass failed.
    BackingOff { until: Instant },
    /// A kubelet is running the node. This state is final.
    Stopped,
}

/// The state machine. After each call of a `handle_` method, call
/// [`poll_action`](Self::poll_action) until it returns `None`. Call `handle_time` at
/// [`next_deadline`](Self::next_deadline).
#[derive(Debug)]
pub(super) struct Plan {
    settings: Settings,
    state: State,
    desired: DesiredState,
    status: Status,
    /// The objects' resource versions at the end of the last pass.
    known_versions: BTreeMap<ObjectKind, Option<String>>,
    /// The versions that the watches have reported since the last comparison with `known_versions`.
    watched_versions: BTreeMap<ObjectKind, Option<String>>,
    /// The target that the last pass reached. It is reset to `None` when a later pass reads the
    /// objects.
    last_reached_target: Option<Target>,
    /// The purpose of the current pass, or of the last pass if none is in progress.
    purpose: Purpose,
    pacer: Pacer,
    lease_checked_at: Option<Instant>,
    has_warned_about_lease: bool,
    backoff: Backoff,
    rng: fastrand::Rng,
    actions: VecDeque<Action>,
}

impl Plan {
    /// Creates the state machine and starts its first pass.
    pub(super) fn new(settings: Settings, rng: fastrand::Rng, now: Instant) -> Self {
        let mut plan = Self {
            desired: DesiredState::new(settings.orphan_grace, settings.migrated_plugins.clone()),
            settings,
            // A placeholder, which `start_pass` below replaces.
            state: State::Stopped,
            status: Status::default(),
            known_versions: BTreeMap::new(),
            watched_versions: BTreeMap::new(),
            last_reached_target: None,
            purpose: Purpose::Urgent,
            pacer: Pacer::new(),
            lease_checked_at: None,
            has_warned_about_lease: false,
            backoff: Backoff::new(FIRST_RETRY_DELAY, LONGEST_RETRY_DELAY),
            rng,
            actions: VecDeque::new(),
        };
        plan.start_pass(now);
        plan
    }

    /// Handles a driver's request to be published, or to change its entry.
    pub(super) fn handle_proposal(&mut self, proposal: Proposal, now: Instant) {
        // The host retries a waiting driver every second. Those retries must not add load to a
        // failing API server, so answer them immediately. The plan retries on its own schedule.
        if let Some(outage) = &self.status.outage {
            let answer = if self.desired.is_published(&proposal) {
                Answer::Published
            } else {
                Answer::Waiting(outage.clone())
            };
            self.answer(proposal.id, answer);
            return;
        }
        self.pacer.record_plugin_change(&proposal.name, now);
        if let Some(replaced) = self.desired.propose(proposal) {
            self.answer(
                replaced.id,
                Answer::Waiting("a newer registration of the driver replaced this one".into()),
            );
        }
        self.start_pass_if_due(now);
    }

    /// Handles the deregistration of a driver's last instance.
    pub(super) fn handle_withdrawal(&mut self, name: &str, now: Instant) {
        self.pacer.record_plugin_change(name, now);
        for proposal in self.desired.withdraw(name) {
            self.answer(
                proposal.id,
                Answer::Waiting("the driver has deregistered".into()),
            );
        }
        self.start_pass_if_due(now);
    }

    /// Handles a refreshed volume limit of a published driver.
    pub(super) fn handle_volume_limit(&mut self, name: &str, limit: Option<i32>, now: Instant) {
        self.desired.set_volume_limit(name, limit);
        self.start_pass_if_due(now);
    }

    /// Handles new device counts. `counts` contains all resources, not only the changed ones.
    pub(super) fn handle_device_counts(&mut self, counts: DeviceCounts, now: Instant) {
        for name in self.desired.devices().newly_available(&counts) {
            self.pacer.record_plugin_change(name, now);
        }
        self.desired.set_device_counts(counts);
        self.start_pass_if_due(now);
    }

    /// Records that the host has attempted to register every plugin that it found at startup.
    pub(super) fn handle_host_synced(&mut self) {
        self.desired.set_host_synced();
    }

    /// Handles a watch event with an object's resource version, which is `None` if the object does
    /// not exist.
    pub(super) fn handle_watch_event(
        &mut self,
        object: ObjectKind,
        version: Option<String>,
        now: Instant,
    ) {
        self.watched_versions.insert(object, version);
        self.start_pass_if_due(now);
    }

    /// Starts the pass without waiting for the rest of the batch window. Call this when no more
    /// than [`batch_size`](Self::batch_size) handshakes are in progress, which means that every
    /// driver that could join the batch has joined it.
    pub(super) fn handle_batch_complete(&mut self, now: Instant) {
        if matches!(self.state, State::Batching { .. }) {
            self.start_pass(now);
        }
    }

    /// Advances the state machine if its deadline has passed.
    pub(super) fn handle_time(&mut self, now: Instant) {
        if self.next_deadline().is_none_or(|deadline| now < deadline) {
            return;
        }
        match self.state {
            State::Batching { .. } => self.start_pass(now),
            _ => self.start_pass_when_allowed(now),
        }
    }

    /// Returns the next action to perform.
    pub(super) fn poll_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    /// Returns when the next pass starts, unless an input starts it sooner. Returns `None` during a
    /// pass.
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

    /// Returns the number of waiting proposals if the pass is being delayed so that other drivers
    /// can join it. Returns `None` in any other state.
    pub(super) fn batch_size(&self) -> Option<usize> {
        match self.state {
            State::Batching { .. } => Some(self.desired.queued_count()),
            _ => None,
        }
    }

    /// Returns the publisher's current status.
    pub(super) fn status(&self) -> &Status {
        &self.status
    }

    /// Starts a pass if one is due. Work that arrives during a pass or a back-off waits until the
    /// state is `Idle` again.
    fn start_pass_if_due(&mut self, now: Instant) {
        let is_due = match self.state {
            State::Idle { .. } => self.take_cluster_change() || self.desired.has_changed(),
            // A plugin may have registered or deregistered during the wait. That makes the pass
            // urgent, and an urgent pass uses a larger request budget, so compute its start time
            // again.
            State::Pacing { .. } => true,
            _ => false,
        };
        if is_due {
            self.start_pass_when_allowed(now);
        }
    }

    fn start_pass_when_allowed(&mut self, now: Instant) {
        self.purpose = self.next_purpose();
        let allowed_at = self.pacer.allowed_at(self.purpose, now);
        if allowed_at > now {
            self.state = State::Pacing { until: allowed_at };
        } else if self.desired.queued_count() > 0 {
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
        } else if self.pacer.has_urgent_change() {
            Purpose::Urgent
        } else if self.desired.has_changed() {
            Purpose::Update
        } else {
            Purpose::Check
        }
    }

    /// Clears the watched versions, and returns whether any of them differs from the object's
    /// version at the end of the last pass.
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
