//! Runs the plan (the publisher's state machine) between a model host and a model API server, on a
//! simulated clock.
//!
//! A request takes two steps, so that a test can interleave other events. First the server executes
//! it, and then the reply arrives.
//!
//! In every test, the simulation also checks that:
//!
//! - no proposal (a driver's request to be published) is answered twice
//! - a driver that is told "published" really is in both the Node and the CSINode
//! - no write removes anything that the publisher does not own

mod api_server;
mod ownership_checker;
mod view;

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::{
    Action, Answer, ApiError, DeviceCount, DeviceCounts, DriverEntry, Mode, ObjectKind, Plan,
    Proposal, ProposalId, Reply, Request, Settings,
};
pub(super) use api_server::{ApiServer, BANNED_NODE_ID, NODE_NAME, RESTRICTED_LABEL, ServerState};
use ownership_checker::OwnershipChecker;
pub(super) use view::{NODE_IDS_ANNOTATION, RESOURCE, View};

pub(super) const RESYNC_PERIOD: Duration = Duration::from_secs(60);
pub(super) const ORPHAN_GRACE: Duration = Duration::from_secs(120);
/// How long the model host waits before it repeats a proposal whose answer was `Waiting` or
/// `Refused`.
const HOST_RETRY_DELAY: Duration = Duration::from_secs(10);
/// More steps than this without the clock advancing are treated as an infinite loop.
const MAX_STEPS: usize = 10_000;

/// A CSI driver on the model host.
#[derive(Debug)]
pub(super) struct Driver {
    /// The entry that its newest instance reports.
    pub(super) reported: DriverEntry,
    /// The entry that it was last told is published.
    pub(super) published: Option<DriverEntry>,
    /// The answer to its newest proposal, or `None` while it is waiting for the answer.
    pub(super) answer: Option<Answer>,
    newest_proposal_id: ProposalId,
    retry_at: Option<Instant>,
}

#[derive(Debug)]
enum InFlight {
    Request(Request),
    Reply(Request, Result<Reply, ApiError>),
}

pub(super) struct Simulation {
    pub(super) plan: Plan,
    pub(super) server: ApiServer,
    pub(super) drivers: BTreeMap<String, Driver>,
    /// Drivers that have a socket but do not respond.
    pub(super) unreachable_drivers: BTreeSet<String>,
    /// Whether the publisher is allowed to watch the Node and the CSINode.
    pub(super) can_watch: bool,
    /// Every request that was sent.
    pub(super) requests: Vec<Request>,
    /// The warnings that the plan has logged.
    pub(super) warnings: Vec<String>,
    /// The seconds left on a kubelet's Lease, once the plan has stopped because of it.
    pub(super) lease_seconds_left_at_yield: Option<i64>,
    /// The unanswered proposals.
    pub(super) unanswered: BTreeMap<ProposalId, Proposal>,
    pub(super) device_count: Option<DeviceCount>,

    now: Instant,
    next_id: ProposalId,
    in_flight: Option<InFlight>,
    /// The objects as the plan has seen them in replies.
    seen_by_plan: View,
    first_read_at: Option<Instant>,
    host_synced: bool,
    ownership_checker: OwnershipChecker,
}

fn new_plan(now: Instant) -> Plan {
    let settings = Settings {
        node_name: NODE_NAME.into(),
        resync_period: RESYNC_PERIOD,
        orphan_grace: ORPHAN_GRACE,
        yield_to_kubelet: true,
        migrated_plugins: "kubernetes.io/aws-ebs".into(),
    };
    Plan::new(settings, fastrand::Rng::with_seed(1), now)
}

/// Events on the host.
impl Simulation {
    /// Creates a publisher that has just started, on a Node without a CSINode.
    pub(super) fn new() -> Self {
        Self::started_at(Instant::now())
    }

    fn started_at(now: Instant) -> Self {
        let mut simulation = Self {
            plan: new_plan(now),
            server: ApiServer::new(),
            drivers: BTreeMap::new(),
            unreachable_drivers: BTreeSet::new(),
            can_watch: true,
            requests: Vec::new(),
            warnings: Vec::new(),
            lease_seconds_left_at_yield: None,
            unanswered: BTreeMap::new(),
            device_count: None,
            now,
            next_id: 0,
            in_flight: None,
            seen_by_plan: View::default(),
            first_read_at: None,
            host_synced: false,
            ownership_checker: OwnershipChecker::default(),
        };
        simulation.perform_actions();
        simulation
    }

    /// Simulates killing and restarting the process. No driver has registered again yet.
    pub(super) fn restart(&mut self) {
        let old = std::mem::replace(self, Self::started_at(self.now));
        self.server = old.server;
        self.unreachable_drivers = old.unreachable_drivers;
        self.can_watch = old.can_watch;
        self.ownership_checker = OwnershipChecker::new(&self.view());
    }

    pub(super) fn report_host_synced(&mut self) {
        self.host_synced = true;
        self.plan.handle_host_synced();
    }

    /// Simulates installing a driver, or upgrading it to report this entry.
    pub(super) fn propose(&mut self, name: &str, entry: DriverEntry) {
        self.next_id += 1;
        let published = self.drivers.remove(name).and_then(|old| old.published);
        let driver = Driver {
            reported: entry.clone(),
            published,
            answer: None,
            newest_proposal_id: self.next_id,
            retry_at: None,
        };
        self.drivers.insert(name.into(), driver);
        if entry.node_id != BANNED_NODE_ID {
            self.ownership_checker.record_valid_proposal(name);
        }

        let proposal = Proposal {
            id: self.next_id,
            name: name.into(),
            entry,
        };
        self.unanswered.insert(proposal.id, proposal.clone());
        self.plan.handle_proposal(proposal, self.now);
        self.perform_actions();
    }

    pub(super) fn withdraw(&mut self, name: &str) {
        self.drivers.remove(name);
        self.plan.handle_withdrawal(name, self.now);
        self.perform_actions();
    }

    pub(super) fn change_limit(&mut self, name: &str, limit: Option<i32>) {
        if let Some(driver) = self.drivers.get_mut(name)
            && let Some(published) = &mut driver.published
        {
            published.max_volumes = limit;
        }
        self.plan.handle_volume_limit(name, limit, self.now);
        self.perform_actions();
    }

    pub(super) fn report_device_count(&mut self, count: DeviceCount) {
        self.device_count = Some(count);
        self.set_device_counts([(RESOURCE.into(), count)].into());
    }

    pub(super) fn set_device_counts(&mut self, counts: DeviceCounts) {
        self.plan.handle_device_counts(counts, self.now);
        self.perform_actions();
    }

    pub(super) fn complete_batch(&mut self) {
        self.plan.handle_batch_complete(self.now);
        self.perform_actions();
    }
}

/// Accessors for assertions.
impl Simulation {
    pub(super) fn view(&self) -> View {
        View {
            node: self.server.get(ObjectKind::Node).clone(),
            csinode: self.server.get(ObjectKind::CsiNode).clone(),
        }
    }

    /// Returns the number of write requests, not counting dry runs.
    pub(super) fn write_count(&self) -> usize {
        self.requests
            .iter()
            .filter(|request| modified_object(request).is_some())
            .count()
    }

    pub(super) fn http_request_count(&self) -> u32 {
        self.requests.iter().map(Request::cost).sum()
    }

    pub(super) fn answer(&self, name: &str) -> Option<&Answer> {
        self.drivers[name].answer.as_ref()
    }
}

/// Advancing the clock and the requests.
impl Simulation {
    /// Runs with a server that responds immediately, jumping from one deadline to the next.
    pub(super) fn run_for(&mut self, duration: Duration) {
        let end = self.now + duration;
        loop {
            self.run_until_idle();
            let retries = self.drivers.values().filter_map(|driver| driver.retry_at);
            match retries.chain(self.plan.next_deadline()).min() {
                Some(next) if next <= end => {
                    self.advance_clock(next.saturating_duration_since(self.now))
                }
                _ => break,
            }
        }
        self.now = end;
    }

    /// Advances the clock while no request makes progress.
    pub(super) fn advance_clock(&mut self, duration: Duration) {
        self.now += duration;
        self.plan.handle_time(self.now);
        self.perform_actions();

        let mut due = Vec::new();
        for (name, driver) in &self.drivers {
            if driver.retry_at.is_some_and(|at| at <= self.now) {
                due.push((name.clone(), driver.reported.clone()));
            }
        }
        for (name, entry) in due {
            self.propose(&name, entry);
        }
    }

    /// Runs until nothing more can happen without advancing the clock.
    pub(super) fn run_until_idle(&mut self) {
        for _ in 0..MAX_STEPS {
            self.deliver_watch_events();
            if self.in_flight.is_none() {
                return;
            }
            self.step();
        }
        panic!(
            "the plan keeps sending requests: {:?}",
            self.requests.last()
        );
    }

    pub(super) fn deliver_watch_events(&mut self) {
        let events = self.server.take_events();
        if self.can_watch {
            for (object, version) in events {
                self.plan.handle_watch_event(object, version, self.now);
            }
            self.perform_actions();
        }
    }

    /// Advances the request in flight by one step.
    pub(super) fn step(&mut self) {
        match self.in_flight.take() {
            None => {}
            Some(InFlight::Request(request)) => {
                let before = self.view();
                let reply = self.serve(&request);
                if modified_object(&request).is_some() {
                    self.ownership_checker.check_write(&before, &self.view());
                }
                self.in_flight = Some(InFlight::Reply(request, reply));
            }
            Some(InFlight::Reply(request, reply)) => {
                if let Ok(reply) = &reply {
                    self.record_reply(&request, reply);
                }
                self.plan.handle_reply(reply, self.now);
                self.perform_actions();
            }
        }
    }

    fn serve(&mut self, request: &Request) -> Result<Reply, ApiError> {
        let reply = match request {
            Request::ReadLease => Reply::Lease {
                seconds_left: self.server.read_lease()?,
            },
            Request::ReadObjects => {
                let (node, csinode) = self.server.read_objects()?;
                Reply::Objects {
                    node,
                    csinode,
                    expected_drivers: self.unreachable_drivers.clone(),
                }
            }
            Request::PatchNode(patch, mode) => {
                Reply::Written(self.server.patch_node(patch, *mode)?)
            }
            Request::PutCsiNode(csinode, mode) => {
                Reply::Written(self.server.put_csinode(csinode, *mode)?)
            }
        };
        Ok(reply)
    }

    fn record_reply(&mut self, request: &Request, reply: &Reply) {
        match (reply, modified_object(request)) {
            (
                Reply::Objects {
                    node,
                    csinode,
                    expected_drivers,
                },
                _,
            ) => {
                self.seen_by_plan.node = node.clone();
                self.seen_by_plan.csinode = csinode.clone().unwrap_or_default();
                self.record_read(expected_drivers);
            }
            (Reply::Written(node), Some(ObjectKind::Node)) => self.seen_by_plan.node = node.clone(),
            (Reply::Written(csinode), Some(ObjectKind::CsiNode)) => {
                self.seen_by_plan.csinode = csinode.clone()
            }
            _ => {}
        }
    }

    fn record_read(&mut self, expected_drivers: &BTreeSet<String>) {
        let first_read_at = *self.first_read_at.get_or_insert(self.now);
        let is_in_grace = !self.host_synced || self.now < first_read_at + ORPHAN_GRACE;

        let mut stable_drivers = BTreeMap::new();
        for (name, driver) in &self.drivers {
            if let Some(published) = &driver.published {
                stable_drivers.insert(name.clone(), published.clone());
            }
        }
        // To change an entry, the publisher has to remove it first, so the ownership checker allows
        // that removal. The exception is a change that will be rejected, which must leave the old
        // entry in place.
        for proposal in self.unanswered.values() {
            if proposal.entry.node_id != BANNED_NODE_ID
                && stable_drivers.get(&proposal.name) != Some(&proposal.entry)
            {
                stable_drivers.remove(&proposal.name);
            }
        }
        let is_orphan_kept = |name: &str| is_in_grace || expected_drivers.contains(name);
        self.ownership_checker
            .record_read(&self.seen_by_plan, &stable_drivers, is_orphan_kept);
    }

    fn perform_actions(&mut self) {
        while let Some(action) = self.plan.poll_action() {
            match action {
                Action::Send(request) => {
                    assert!(self.in_flight.is_none(), "two requests are in flight");
                    self.requests.push(request.clone());
                    self.in_flight = Some(InFlight::Request(request));
                }
                Action::Answer(id, answer) => self.handle_answer(id, answer),
                Action::Warn(text) => self.warnings.push(text),
                Action::YieldToKubelet { seconds_left } => {
                    self.lease_seconds_left_at_yield = Some(seconds_left)
                }
            }
        }
    }

    fn handle_answer(&mut self, id: ProposalId, answer: Answer) {
        let Proposal { name, entry, .. } = self
            .unanswered
            .remove(&id)
            .expect("one answer for each proposal");
        // During an outage, the plan answers "published" from its own state if the same entry was
        // published earlier. No reply from the server backs that answer, so it is not checked.
        if answer == Answer::Published && self.plan.status().outage.is_none() {
            assert!(
                self.seen_by_plan.has_driver(&name, &entry),
                "{name} is not in {:#?}",
                self.seen_by_plan
            );
            self.ownership_checker.record_published(&entry);
        }
        let Some(driver) = self.drivers.get_mut(&name) else {
            assert_ne!(answer, Answer::Published, "{name} has been withdrawn");
            return;
        };
        if answer == Answer::Published {
            driver.published = Some(entry);
        }
        if driver.newest_proposal_id == id {
            if answer != Answer::Published {
                driver.retry_at = Some(self.now + HOST_RETRY_DELAY);
            }
            driver.answer = Some(answer);
        }
    }
}

/// Returns the object that a request modifies, if any.
fn modified_object(request: &Request) -> Option<ObjectKind> {
    match request {
        Request::PatchNode(_, Mode::Write) => Some(ObjectKind::Node),
        Request::PutCsiNode(_, Mode::Write) => Some(ObjectKind::CsiNode),
        _ => None,
    }
}
