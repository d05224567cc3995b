//! The steps of one pass (one round of reconciliation). Each step handles a reply from the API
//! server and returns the next state.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use nodeplug_util::backoff::jitter;
use serde_json::Value;

use super::ApiError;
use super::isolation::FaultIsolation;
use super::messages::{Action, Answer, Mode, Proposal, ProposalId, Reply, Request};
use super::objects::Objects;
use super::pacer::Purpose;
use super::target::Target;
use super::writes::Writes;
use super::{Plan, State, node};
use crate::api::ErrorKind;

/// How many times one pass may read the objects before it fails.
const MAX_ATTEMPTS: u32 = 8;
/// A pass may skip the Lease check if the last check is more recent than this.
const LEASE_CHECK_PERIOD: Duration = Duration::from_secs(10);

/// The state of a pass after it has read the objects.
#[derive(Debug)]
pub(super) struct Pass {
    attempt: u32,
    /// The objects as read, and then as updated by each write.
    objects: Objects,
    /// The target with only the drivers that are already published.
    base: Target,
    /// `base` plus the `non_colliding` proposals. A proposal is a driver's request to be published.
    target: Target,
    /// The proposals of the batch whose labels have no collision.
    non_colliding: Vec<Proposal>,
    /// The proposals whose labels collide, each with its error message. They are refused only when
    /// the pass succeeds, because the proposal that they collide with may itself be rejected.
    collisions: Vec<(ProposalId, String)>,
}

impl Plan {
    /// Handles the result of the request that was in flight.
    pub(in crate::publish) fn handle_reply(
        &mut self,
        reply: Result<Reply, ApiError>,
        now: Instant,
    ) {
        // `next_state` takes ownership of the old state. `Stopped` is only a placeholder until
        // `enter` sets the new state.
        let state = std::mem::replace(&mut self.state, State::Stopped);
        let next = match self.next_state(state, reply, now) {
            Ok(next) => next,
            Err(error) => self.fail_pass(&error, now),
        };
        self.enter(next, now);
        // Start any work that arrived during the pass.
        self.start_pass_if_due(now);
    }

    pub(super) fn start_pass(&mut self, now: Instant) {
        let first = if self.is_lease_check_due(now) {
            State::CheckingLease
        } else {
            self.begin_reading(now)
        };
        self.enter(first, now);
    }

    /// Returns whether this pass must check the Lease. The check repeats, because a kubelet can
    /// start at any time.
    fn is_lease_check_due(&self, now: Instant) -> bool {
        let is_recent = self
            .lease_checked_at
            .is_some_and(|at| now < at + LEASE_CHECK_PERIOD);
        let may_skip = is_recent && self.status.ready && self.purpose != Purpose::Check;
        self.settings.yield_to_kubelet && !may_skip
    }

    /// Moves to a state, and sends the request whose reply that state waits for.
    fn enter(&mut self, state: State, now: Instant) {
        let request = match &state {
            State::CheckingLease => Some(Request::ReadLease),
            State::Reading { .. } => Some(Request::ReadObjects),
            State::Writing { pass, writes } => writes.next_request(&pass.objects),
            State::Isolating { pass, isolation } => isolation.request(&pass.objects),
            State::Idle { .. }
            | State::Pacing { .. }
            | State::Batching { .. }
            | State::BackingOff { .. }
            | State::Stopped => None,
        };
        if let Some(request) = request {
            self.pacer
                .record_requests(self.purpose, request.cost(), now);
            self.actions.push_back(Action::Send(request));
        }
        self.state = state;
    }

    /// Returns the state that follows a reply. An error ends the pass.
    fn next_state(
        &mut self,
        state: State,
        reply: Result<Reply, ApiError>,
        now: Instant,
    ) -> Result<State, ApiError> {
        match (state, reply) {
            (State::CheckingLease, Ok(Reply::Lease { seconds_left })) => {
                Ok(self.handle_lease(seconds_left, now))
            }
            // The Lease check is only a safeguard. Publishing needs no permission to read Leases,
            // so a rejection does not fail the pass.
            (State::CheckingLease, Err(error)) if error.kind() == ErrorKind::Rejected => {
                self.warn_lease_unreadable(error.message());
                Ok(self.handle_lease(None, now))
            }
            (
                State::Reading { attempt },
                Ok(Reply::Objects {
                    node,
                    csinode,
                    expected_drivers,
                }),
            ) => {
                let objects = Objects::parse(&node, csinode)?;
                Ok(self.handle_objects(attempt, objects, &expected_drivers, now))
            }
            (State::Writing { pass, writes }, Ok(Reply::Written(object))) => {
                self.handle_write_reply(pass, writes, Ok(object), now)
            }
            (State::Writing { pass, writes }, Err(error)) => {
                self.handle_write_reply(pass, writes, Err(error), now)
            }
            (State::Isolating { pass, isolation }, Ok(Reply::Written(object))) => {
                self.handle_dry_run_reply(pass, isolation, Ok(object))
            }
            (State::Isolating { pass, isolation }, Err(error)) => {
                self.handle_dry_run_reply(pass, isolation, Err(error))
            }
            (_, Err(error)) => Err(error),
            // This would be a bug in the caller. Failing the pass reports it and starts over.
            (_, Ok(_)) => Err(ApiError::malformed(
                "internal error: a reply does not match its request",
            )),
        }
    }

    fn handle_lease(&mut self, seconds_left: Option<i64>, now: Instant) -> State {
        self.lease_checked_at = Some(now);
        let Some(seconds_left) = seconds_left else {
            return self.begin_reading(now);
        };
        self.actions
            .push_back(Action::YieldToKubelet { seconds_left });
        State::Stopped
    }

    fn begin_reading(&mut self, now: Instant) -> State {
        self.pacer.record_pass_started(now);
        self.desired.begin_pass();
        State::Reading { attempt: 1 }
    }

    /// Sets aside the proposals whose labels collide, and plans the writes for the rest.
    fn handle_objects(
        &mut self,
        attempt: u32,
        objects: Objects,
        expected_drivers: &BTreeSet<String>,
        now: Instant,
    ) -> State {
        let base = self
            .desired
            .compute_base_target(&objects, expected_drivers, now);
        self.detect_reverted_writes(&objects, &base, now);
        let mut target = base.clone();
        let mut non_colliding = Vec::new();
        let mut collisions = Vec::new();
        // The batch is ordered oldest first, so if two new drivers collide, the earlier one wins.
        for proposal in self.desired.batch() {
            let Proposal { id, name, entry } = proposal;
            if let Some(reason) = node::find_label_collision(&objects.node, &target, name, entry) {
                collisions.push((*id, reason));
            } else {
                target.drivers.insert(name.clone(), entry.clone());
                non_colliding.push(proposal.clone());
            }
        }

        let writes = Writes::to_reach(&target, &objects, Mode::Write);
        let pass = Box::new(Pass {
            attempt,
            objects,
            base,
            target,
            non_colliding,
            collisions,
        });
        self.write_or_finish(pass, writes, now)
    }

    /// Tells the pacer whether another writer has undone the writes of the last pass.
    fn detect_reverted_writes(&mut self, objects: &Objects, base: &Target, now: Instant) {
        let Some(mut last_target) = self.last_reached_target.take() else {
            return;
        };
        // Another writer may have added a driver entry since the last pass. If this pass keeps that
        // entry as an orphan, the entry must not count as a change that needs repair.
        last_target
            .kept_orphans
            .extend(base.kept_orphans.iter().cloned());
        let needs_repair = !Writes::to_reach(&last_target, objects, Mode::Write).is_done();
        self.pacer.record_repair_check(needs_repair, now);
    }

    fn handle_write_reply(
        &mut self,
        mut pass: Box<Pass>,
        mut writes: Writes,
        reply: Result<Value, ApiError>,
        now: Instant,
    ) -> Result<State, ApiError> {
        let was_corrupt = node::node_ids(&pass.objects.node).is_none();
        let result = writes.handle_reply(reply, &mut pass.objects);
        self.desired
            .add_unconfirmed_labels(writes.take_added_labels());
        if was_corrupt && node::node_ids(&pass.objects.node).is_some() {
            let text = "the Node's node ID annotation was not valid JSON, and has been rebuilt";
            self.actions.push_back(Action::Warn(text.into()));
        }
        match result {
            Ok(()) => Ok(self.write_or_finish(pass, writes, now)),
            Err(error) if error.kind() == ErrorKind::Conflict => pass.read_again(),
            // One write covers several drivers, so the rejection does not identify the driver at
            // fault.
            Err(error) if error.kind() == ErrorKind::Rejected => {
                let isolation =
                    FaultIsolation::new(error, &pass.base, &pass.non_colliding, &pass.objects);
                let isolation = Box::new(isolation);
                Ok(State::Isolating { pass, isolation })
            }
            Err(error) => Err(error),
        }
    }

    fn handle_dry_run_reply(
        &mut self,
        mut pass: Box<Pass>,
        mut isolation: Box<FaultIsolation>,
        reply: Result<Value, ApiError>,
    ) -> Result<State, ApiError> {
        match isolation.handle_reply(reply, &mut pass.objects) {
            Ok(()) => {}
            Err(error) if error.kind() == ErrorKind::Conflict => return pass.read_again(),
            Err(error) => return Err(error),
        }
        if !isolation.is_done() {
            return Ok(State::Isolating { pass, isolation });
        }
        let causes = isolation.into_causes()?;
        self.desired.add_forbidden_labels(causes.forbidden_labels);
        for rejected in causes.rejected_proposals {
            self.refuse(
                rejected.id,
                rejected.error_message(&self.settings.node_name),
            );
        }
        pass.read_again()
    }

    fn write_or_finish(&mut self, pass: Box<Pass>, writes: Writes, now: Instant) -> State {
        if !writes.is_done() {
            return State::Writing { pass, writes };
        }
        for (id, reason) in pass.collisions {
            self.refuse(id, reason);
        }
        for id in self.desired.commit_pass() {
            self.answer(id, Answer::Published);
        }
        self.known_versions = pass.objects.resource_versions();
        self.status.ready = true;
        self.status.outage = None;
        self.status.warnings = node::label_warnings(&pass.objects.node, &pass.target);
        if self.pacer.has_competing_writer() {
            self.status.warnings.push(format!(
                "another writer keeps undoing what is published for node {}, so repairs are \
                 slowed down; look for a second nodeplug or a kubelet with this node name",
                self.settings.node_name
            ));
        }
        self.last_reached_target = Some(pass.target);
        self.backoff.reset();
        State::Idle {
            resync_at: now + self.resync_delay(),
        }
    }

    fn fail_pass(&mut self, error: &ApiError, now: Instant) -> State {
        let outage = error.to_string();
        for id in self.desired.abort_pass() {
            self.answer(id, Answer::Waiting(outage.clone()));
        }
        self.status.outage = Some(outage);
        let mut delay = jitter(self.backoff.next_delay(), &mut self.rng);
        if let Some(retry_after) = error.retry_after() {
            delay = delay.max(retry_after);
        }
        State::BackingOff { until: now + delay }
    }

    fn refuse(&mut self, id: ProposalId, reason: String) {
        // A driver that was withdrawn during the pass has already been answered.
        if self.desired.remove_from_batch(id) {
            self.answer(id, Answer::Refused(reason));
        }
    }

    fn warn_lease_unreadable(&mut self, reason: &str) {
        if !self.has_warned_about_lease {
            self.has_warned_about_lease = true;
            let text = format!("cannot read the Lease to check for a running kubelet: {reason}");
            self.actions.push_back(Action::Warn(text));
        }
    }

    /// Returns the resync period with 20 % of jitter either way, so that nodes that started
    /// together do not resync together.
    fn resync_delay(&mut self) -> Duration {
        self.settings
            .resync_period
            .mul_f64(0.8 + 0.4 * self.rng.f64())
    }
}

impl Pass {
    fn read_again(&self) -> Result<State, ApiError> {
        if self.attempt >= MAX_ATTEMPTS {
            let reason = "the Node or the CSINode keeps changing";
            return Err(ApiError::new(ErrorKind::Conflict, reason));
        }
        Ok(State::Reading {
            attempt: self.attempt + 1,
        })
    }
}
