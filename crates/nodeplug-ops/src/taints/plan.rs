//! The state machine that decides which node to process next. It does no I/O and reads no clock.
//!
//! A node is *due* while the watch caches show a removable taint on it. A removal is attempted
//! immediately whenever the Node or its CSINode changes, and is retried with a back-off for as long
//! as the node stays due. A retry is scheduled even after a successful attempt. Normally the watch
//! reports the removal first, which cancels the retry. But if the taint is added again while the
//! watch is down, the cached Node looks unchanged, and only the retry removes the taint again.
//!
//! | Limit | Guards against |
//! | --- | --- |
//! | [`REQUEST_BUDGET`], [`MAX_IN_FLIGHT`] | Thousands of nodes that are due at the same time |
//! | [`NODE_ATTEMPT_BUDGET`] | Another program that keeps adding a taint again |
//! | [`RETRY_BACKOFF`], per node | An API server that is down, or that rejects one node's patch |

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use nodeplug_kube::api::{self, Cache, Event};
use nodeplug_kube::objects;
use nodeplug_util::backoff::Backoff;
use nodeplug_util::text::printable;
use nodeplug_util::token_bucket::TokenBucket;

use super::cached::{CsiNode, Node};
use super::removal::Removal;
use super::rules::Rules;
use super::status::Counts;

/// 50 requests per second, the same as the kubelet's default limit.
const REQUEST_BUDGET: TokenBucket = TokenBucket::new(100, Duration::from_millis(20));
const MAX_IN_FLIGHT: usize = 8;
/// Limits the attempts on each node. The burst is large enough for a new node whose drivers
/// register one after another.
const NODE_ATTEMPT_BUDGET: TokenBucket = TokenBucket::new(10, Duration::from_secs(10));
const RETRY_BACKOFF: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(30));
/// Limits the log lines about individual nodes. Lines about removals are exempt, because the
/// request budget already limits them.
const LOG_BUDGET: TokenBucket = TokenBucket::new(1000, Duration::from_secs(1));

#[derive(Debug)]
pub(super) enum Action {
    /// Remove this node's removable taints, and report the result to [`Plan::handle_outcome`].
    Attempt(Node),
    Info(String),
    Warn(String),
}

/// The result of an attempt.
#[derive(Debug)]
pub(super) enum Outcome {
    Removed {
        taints: usize,
    },
    /// A dry run has logged what it would remove.
    DryRun,
    /// The Node or the CSINode no longer matches the watch caches.
    Outdated,
    Failed(api::Error),
}

/// The state machine. After each call of a `handle_` method, call
/// [`poll_action`](Self::poll_action) until it returns `None`. Poll again at
/// [`next_deadline`](Self::next_deadline).
#[derive(Debug)]
pub(super) struct Plan {
    rules: Arc<Rules>,
    nodes: Cache<Node>,
    csinodes: Cache<CsiNode>,
    /// The retry state of each node that has had a startup taint.
    retry_states: HashMap<String, RetryState>,
    /// The nodes that currently have a startup taint.
    tainted: HashSet<String>,
    /// The time of each node's next attempt. The node's [`RetryState`] stores the same time.
    schedule: BTreeSet<(Instant, String)>,
    in_flight: HashSet<String>,
    /// The error message of each node whose attempts keep failing.
    persistent_failures: BTreeMap<String, String>,
    /// The end of the pause that the API server has asked for in a 429 response.
    paused_until: Option<Instant>,
    request_budget: TokenBucket,
    log_budget: TokenBucket,
    log_lines: VecDeque<Action>,
    counts: Counts,
}

#[derive(Debug)]
struct RetryState {
    next_attempt: Option<Instant>,
    /// The number of attempts since the Node or its CSINode last changed.
    attempts: u32,
    /// Whether an attempt has failed since the Node or its CSINode last changed.
    has_failed: bool,
    budget: TokenBucket,
    /// The last logged message about what the node's taints are waiting for.
    logged_wait_reasons: String,
}

impl Plan {
    pub(super) fn new(rules: Arc<Rules>) -> Self {
        Self {
            rules,
            nodes: Cache::default(),
            csinodes: Cache::default(),
            retry_states: HashMap::new(),
            tainted: HashSet::new(),
            schedule: BTreeSet::new(),
            in_flight: HashSet::new(),
            persistent_failures: BTreeMap::new(),
            paused_until: None,
            request_budget: REQUEST_BUDGET,
            log_budget: LOG_BUDGET,
            log_lines: VecDeque::new(),
            counts: Counts::default(),
        }
    }

    pub(super) fn handle_node(&mut self, event: Event<objects::Node>, now: Instant) {
        let event = event.map(|node| (node.name().to_owned(), Node::from(&node)));
        for name in self.nodes.apply(event) {
            self.reevaluate_node(&name, now);
        }
    }

    pub(super) fn handle_csinode(&mut self, event: Event<objects::CsiNode>, now: Instant) {
        let event = event.map(|csinode| (csinode.metadata.name.clone(), CsiNode::from(&csinode)));
        let had_been_listed = self.csinodes.has_been_listed();
        let mut changed = self.csinodes.apply(event);
        if !had_been_listed && self.csinodes.has_been_listed() {
            // Until the CSINodes were listed, it was unknown which drivers the tainted nodes were
            // waiting for. Evaluate those nodes again.
            changed.extend(self.tainted.iter().cloned());
        }
        for name in changed {
            self.reevaluate_node(&name, now);
        }
    }

    pub(super) fn handle_outcome(&mut self, name: &str, outcome: Outcome, now: Instant) {
        self.in_flight.remove(name);
        let is_dry_run = matches!(outcome, Outcome::DryRun);
        match outcome {
            Outcome::Failed(error) => self.record_failure(name, &error, now),
            Outcome::Removed { taints } => {
                self.counts.removals += taints as u64;
                self.persistent_failures.remove(name);
            }
            Outcome::DryRun | Outcome::Outdated => {}
        }

        let Some(retry) = self.retry_states.get(name) else {
            return;
        };
        let delay = match retry.attempts.checked_sub(1) {
            // The node changed during the attempt, which reset `attempts`. Retry immediately.
            None => Duration::ZERO,
            Some(_) if is_dry_run => return,
            Some(earlier_attempts) => RETRY_BACKOFF.delay_after_failures(earlier_attempts),
        };
        self.reschedule(name, now + delay, now);
    }

    pub(super) fn poll_action(&mut self, now: Instant) -> Option<Action> {
        if let Some(line) = self.log_lines.pop_front() {
            return Some(line);
        }
        if self.next_deadline(now)? > now {
            return None;
        }

        let (_, name) = self.schedule.pop_first()?;
        let retry = self.retry_states.get_mut(&name)?;
        retry.next_attempt = None;
        retry.attempts = retry.attempts.saturating_add(1);
        retry.budget.spend(1, now);

        // An attempt reads the CSINode, patches the Node, and creates an Event for each taint.
        let taints = self.due_removal(&name)?.taints.len();
        self.request_budget.spend(2 + taints as u32, now);
        let node = self.nodes.get(&name)?.clone();
        self.in_flight.insert(name);
        Some(Action::Attempt(node))
    }

    pub(super) fn next_deadline(&self, now: Instant) -> Option<Instant> {
        if self.in_flight.len() >= MAX_IN_FLIGHT {
            return None;
        }
        let (due_at, _) = self.schedule.first()?;
        let paused_until = self.paused_until.unwrap_or(now);
        Some(
            self.request_budget
                .available_at(now)
                .max(paused_until)
                .max(*due_at),
        )
    }

    pub(super) fn counts(&self) -> Counts {
        Counts {
            nodes: self.nodes.count(),
            tainted_nodes: self.tainted.len(),
            ..self.counts
        }
    }

    /// Returns whether both the Nodes and the CSINodes have been listed at least once.
    pub(super) fn has_initial_lists(&self) -> bool {
        self.nodes.has_been_listed() && self.csinodes.has_been_listed()
    }

    /// Returns the reason why a removable taint might not be removed, if there is one.
    pub(super) fn not_ready_reason(&self) -> Option<String> {
        if !self.has_initial_lists() {
            return Some("the Nodes and the CSINodes have not been listed yet".into());
        }
        self.persistent_failures.values().next().cloned()
    }

    /// Returns the node's removable taints according to the watch caches, or `None` if the node is
    /// not due.
    fn due_removal(&self, name: &str) -> Option<Removal<'_>> {
        Removal::new(self.nodes.get(name)?, self.csinodes.get(name), &self.rules)
    }

    /// Updates the node's state and schedule after its Node or CSINode has changed.
    fn reevaluate_node(&mut self, name: &str, now: Instant) {
        self.persistent_failures.remove(name);
        self.tainted.remove(name);
        let Some(node) = self.nodes.get(name) else {
            self.unschedule(name);
            self.retry_states.remove(name);
            return;
        };

        let mut keys = node.taints.iter().map(|taint| &taint.key);
        if keys.any(|key| self.rules.requirements(key).is_some()) {
            self.tainted.insert(name.into());
            self.retry_states
                .entry(name.into())
                .or_insert_with(RetryState::new);
        }
        let wait = self
            .rules
            .reasons_to_wait(node, self.csinodes.get(name))
            .join("; ");
        let Some(retry) = self.retry_states.get_mut(name) else {
            return;
        };
        retry.attempts = 0;
        retry.has_failed = false;
        if self.csinodes.has_been_listed() && retry.logged_wait_reasons != wait {
            retry.logged_wait_reasons.clone_from(&wait);
            if !wait.is_empty() {
                self.log(
                    Action::Info(format!("node {}: {wait}", printable(name))),
                    now,
                );
            }
        }
        // If an attempt is in flight, `handle_outcome` schedules the next one.
        if !self.in_flight.contains(name) {
            self.reschedule(name, now, now);
        }
    }

    /// Records a failed attempt. Only the second failure in a row is logged.
    ///
    /// A patch whose `test` operation fails gets the same HTTP status as a patch that is denied,
    /// but a failed `test` only means that the Node has changed. The watch reports that change
    /// before the next attempt, and the change resets `has_failed`, so a failed `test` is not
    /// logged.
    fn record_failure(&mut self, name: &str, error: &api::Error, now: Instant) {
        self.counts.failures += 1;
        if let Some(pause) = error.retry_after() {
            self.paused_until = self.paused_until.max(Some(now + pause));
        }

        let Some(retry) = self.retry_states.get_mut(name) else {
            return;
        };
        let has_changed_during_attempt = retry.attempts == 0;
        if has_changed_during_attempt || !std::mem::replace(&mut retry.has_failed, true) {
            return;
        }
        let failure = format!(
            "node {}: cannot remove its taints: {error}",
            printable(name)
        );
        if self
            .persistent_failures
            .insert(name.into(), failure.clone())
            .is_none()
        {
            self.log(Action::Warn(failure), now);
        }
    }

    /// Schedules the node's next attempt, if the node is due.
    fn reschedule(&mut self, name: &str, earliest: Instant, now: Instant) {
        self.unschedule(name);
        if self.due_removal(name).is_none() {
            return;
        }
        let Some(retry) = self.retry_states.get_mut(name) else {
            return;
        };
        let next_attempt = retry.budget.available_at(now).max(earliest);
        retry.next_attempt = Some(next_attempt);
        self.schedule.insert((next_attempt, name.into()));

        if retry.attempts == 0 && next_attempt > earliest {
            let warning = format!(
                "node {}: its taints keep changing, so removal is rate limited; \
                 look for another program that adds them again",
                printable(name)
            );
            self.log(Action::Warn(warning), now);
        }
    }

    fn unschedule(&mut self, name: &str) {
        if let Some(retry) = self.retry_states.get_mut(name)
            && let Some(next_attempt) = retry.next_attempt.take()
        {
            self.schedule.remove(&(next_attempt, name.into()));
        }
    }

    fn log(&mut self, line: Action, now: Instant) {
        if self.log_budget.try_spend(now) {
            self.log_lines.push_back(line);
        }
    }
}

impl RetryState {
    fn new() -> Self {
        Self {
            next_attempt: None,
            attempts: 0,
            has_failed: false,
            budget: NODE_ATTEMPT_BUDGET,
            logged_wait_reasons: String::new(),
        }
    }
}
