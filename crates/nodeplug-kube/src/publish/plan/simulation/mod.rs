//! Runs the plan between a model host and a model API server, on a simulated clock.
//!
//! A request takes two steps, so that a test can interleave other events. First the server executes
//! it, and then the reply arrives. In every test the simulation also checks that no proposal is
//! answered twice, that a driver which is told "published" really is in both objects, and that no
//! write removes anything that the publisher does not own.

mod api_server;
mod referee;
mod view;

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::{
    Action, Answer, ApiError, DeviceCount, DeviceCounts, Entry, Mode, ObjectKind, Plan, Proposal,
    ProposalId, Reply, Request, Settings,
};
pub(super) use api_server::{ApiServer, BANNED_ID, Condition, NODE_NAME, RESTRICTED_LABEL};
use referee::OwnershipChecker;
pub(super) use view::{NODE_IDS, RESOURCE, View};

pub(super) const RESYNC_PERIOD: Duration = Duration::from_secs(60);
pub(super) const ORPHAN_GRACE: Duration = Duration::from_secs(120);
/// How soon the model host proposes again for a driver that waits or was refused.
const HOST_RETRY: Duration = Duration::from_secs(10);
/// More steps than this without the clock advancing are treated as an infinite loop.
const MAX_STEPS: usize = 10_000;

/// A CSI driver on the model host.
#[derive(Debug)]
pub(super) struct Driver {
    /// The entry that its newest instance reports.
    pub(super) wanted: Entry,
    /// The entry that it was last told is published.
    pub(super) published: Option<Entry>,
    /// The answer to its newest proposal, or `None` while it is waiting for the answer.
    pub(super) answer: Option<Answer>,
    proposal: ProposalId,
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
    pub(super) unreachable: BTreeSet<String>,
    /// Whether the publisher is allowed to watch.
    pub(super) watching: bool,
    /// Every request that was sent.
    pub(super) requests: Vec<Request>,
    /// The warnings that the plan has logged.
    pub(super) warnings: Vec<String>,
    /// The seconds left on a kubelet's Lease, once the plan has stopped because of it.
    pub(super) yielded: Option<i64>,
    /// The unanswered proposals.
    pub(super) open: BTreeMap<ProposalId, Proposal>,
    pub(super) devices: Option<DeviceCount>,

    now: Instant,
    next_id: ProposalId,
    in_flight: Option<InFlight>,
    /// The objects as the plan has seen them in replies.
    seen: View,
    first_read: Option<Instant>,
    host_synced: bool,
    referee: OwnershipChecker,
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
            unreachable: BTreeSet::new(),
            watching: true,
            requests: Vec::new(),
            warnings: Vec::new(),
            yielded: None,
            open: BTreeMap::new(),
            devices: None,
            now,
            next_id: 0,
            in_flight: None,
            seen: View::default(),
            first_read: None,
            host_synced: false,
            referee: OwnershipChecker::default(),
        };
        simulation.take_actions();
        simulation
    }

    /// Simulates killing and restarting the process. No driver has registered again yet.
    pub(super) fn restart(&mut self) {
        let old = std::mem::replace(self, Self::started_at(self.now));
        self.server = old.server;
        self.unreachable = old.unreachable;
        self.watching = old.watching;
        self.referee = OwnershipChecker::new(&self.view());
    }

    pub(super) fn sync_host(&mut self) {
        self.host_synced = true;
        self.plan.handle_host_synced();
    }

    /// Simulates installing a driver, or upgrading it to report this entry.
    pub(super) fn propose(&mut self, name: &str, entry: Entry) {
        self.next_id += 1;
        let published = self.drivers.remove(name).and_then(|old| old.published);
        let driver = Driver {
            wanted: entry.clone(),
            published,
            answer: None,
            proposal: self.next_id,
            retry_at: None,
        };
        self.drivers.insert(name.into(), driver);
        if entry.node_id != BANNED_ID {
            self.referee.record_valid_proposal(name);
        }

        let proposal = Proposal {
            id: self.next_id,
            name: name.into(),
            entry,
        };
        self.open.insert(proposal.id, proposal.clone());
        self.plan.handle_proposal(proposal, self.now);
        self.take_actions();
    }

    pub(super) fn withdraw(&mut self, name: &str) {
        self.drivers.remove(name);
        self.plan.handle_withdrawal(name, self.now);
        self.take_actions();
    }

    pub(super) fn change_limit(&mut self, name: &str, limit: Option<i32>) {
        if let Some(driver) = self.drivers.get_mut(name)
            && let Some(published) = &mut driver.published
        {
            published.max_volumes = limit;
        }
        self.plan.handle_volume_limit(name, limit, self.now);
        self.take_actions();
    }

    pub(super) fn count_devices(&mut self, count: DeviceCount) {
        self.devices = Some(count);
        self.set_device_counts([(RESOURCE.into(), count)].into());
    }

    pub(super) fn set_device_counts(&mut self, counts: DeviceCounts) {
        self.plan.handle_device_counts(counts, self.now);
        self.take_actions();
    }

    pub(super) fn complete_batch(&mut self) {
        self.plan.handle_batch_complete(self.now);
        self.take_actions();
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
    pub(super) fn writes(&self) -> usize {
        self.requests
            .iter()
            .filter(|request| written_kind(request).is_some())
            .count()
    }

    pub(super) fn http_requests(&self) -> u32 {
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
            self.settle();
            let retries = self.drivers.values().filter_map(|driver| driver.retry_at);
            match retries.chain(self.plan.next_deadline()).min() {
                Some(next) if next <= end => self.delay(next.saturating_duration_since(self.now)),
                _ => break,
            }
        }
        self.now = end;
    }

    /// Advances the clock while no request makes progress.
    pub(super) fn delay(&mut self, duration: Duration) {
        self.now += duration;
        self.plan.handle_time(self.now);
        self.take_actions();

        let mut due = Vec::new();
        for (name, driver) in &self.drivers {
            if driver.retry_at.is_some_and(|at| at <= self.now) {
                due.push((name.clone(), driver.wanted.clone()));
            }
        }
        for (name, entry) in due {
            self.propose(&name, entry);
        }
    }

    /// Runs until nothing more can happen without advancing the clock.
    pub(super) fn settle(&mut self) {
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
        if self.watching {
            for (object, version) in events {
                self.plan.handle_watch_event(object, version, self.now);
            }
            self.take_actions();
        }
    }

    /// Advances the request in flight by one step.
    pub(super) fn step(&mut self) {
        match self.in_flight.take() {
            None => {}
            Some(InFlight::Request(request)) => {
                let before = self.view();
                let reply = self.serve(&request);
                if written_kind(&request).is_some() {
                    self.referee.check_write(&before, &self.view());
                }
                self.in_flight = Some(InFlight::Reply(request, reply));
            }
            Some(InFlight::Reply(request, reply)) => {
                if let Ok(reply) = &reply {
                    self.record_reply(&request, reply);
                }
                self.plan.handle_reply(reply, self.now);
                self.take_actions();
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
                    expected_drivers: self.unreachable.clone(),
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
        match (reply, written_kind(request)) {
            (
                Reply::Objects {
                    node,
                    csinode,
                    expected_drivers,
                },
                _,
            ) => {
                self.seen.node = node.clone();
                self.seen.csinode = csinode.clone().unwrap_or_default();
                self.record_read(expected_drivers);
            }
            (Reply::Written(node), Some(ObjectKind::Node)) => self.seen.node = node.clone(),
            (Reply::Written(csinode), Some(ObjectKind::CsiNode)) => {
                self.seen.csinode = csinode.clone()
            }
            _ => {}
        }
    }

    fn record_read(&mut self, expected_drivers: &BTreeSet<String>) {
        let first_read = *self.first_read.get_or_insert(self.now);
        let is_in_grace = !self.host_synced || self.now < first_read + ORPHAN_GRACE;

        let mut settled = BTreeMap::new();
        for (name, driver) in &self.drivers {
            if let Some(published) = &driver.published {
                settled.insert(name.clone(), published.clone());
            }
        }
        // To change an entry, the publisher has to remove it first, so the checker allows that
        // removal. The exception is a change that will be rejected, which must leave the old entry
        // in place.
        for proposal in self.open.values() {
            if proposal.entry.node_id != BANNED_ID
                && settled.get(&proposal.name) != Some(&proposal.entry)
            {
                settled.remove(&proposal.name);
            }
        }
        let is_orphan_kept = |name: &str| is_in_grace || expected_drivers.contains(name);
        self.referee
            .record_read(&self.seen, &settled, is_orphan_kept);
    }

    fn take_actions(&mut self) {
        while let Some(action) = self.plan.poll_action() {
            match action {
                Action::Send(request) => {
                    assert!(self.in_flight.is_none(), "two requests are in flight");
                    self.requests.push(request.clone());
                    self.in_flight = Some(InFlight::Request(request));
                }
                Action::Answer(id, answer) => self.take_answer(id, answer),
                Action::Warn(text) => self.warnings.push(text),
                Action::YieldToKubelet { seconds_left } => self.yielded = Some(seconds_left),
            }
        }
    }

    fn take_answer(&mut self, id: ProposalId, answer: Answer) {
        let Proposal { name, entry, .. } =
            self.open.remove(&id).expect("one answer for each proposal");
        // During an outage, "published" repeats an earlier answer and is not based on a new reply.
        if answer == Answer::Published && self.plan.status().outage.is_none() {
            assert!(
                self.seen.shows(&name, &entry),
                "{name} is not in {:#?}",
                self.seen
            );
            self.referee.record_published(&entry);
        }
        let Some(driver) = self.drivers.get_mut(&name) else {
            assert_ne!(answer, Answer::Published, "{name} has left");
            return;
        };
        if answer == Answer::Published {
            driver.published = Some(entry);
        }
        if driver.proposal == id {
            if answer != Answer::Published {
                driver.retry_at = Some(self.now + HOST_RETRY);
            }
            driver.answer = Some(answer);
        }
    }
}

/// Returns the object that a request modifies, if any.
fn written_kind(request: &Request) -> Option<ObjectKind> {
    match request {
        Request::PatchNode(_, Mode::Write) => Some(ObjectKind::Node),
        Request::PutCsiNode(_, Mode::Write) => Some(ObjectKind::CsiNode),
        _ => None,
    }
}
