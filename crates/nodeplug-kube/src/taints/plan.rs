//! Decides which node to try next. It has no I/O and no clock.
//!
//! A node is *due* while the watches show a taint that can go. It is tried at once whenever it or
//! its CSINode changes, and again with a back-off for as long as it stays due. That holds after a
//! success too: normally the watch shows the removal first, but if the taint is put back while the
//! watch is down, nothing else would ever tell.
//!
//! | Limit | Guards against |
//! | --- | --- |
//! | [`REQUESTS`], [`MAX_IN_FLIGHT`] | Thousands of nodes that are due at once |
//! | [`TRIES_OF_ONE_NODE`] | Another program that keeps putting a taint back |
//! | [`RETRY_BACKOFF`], for each node apart | An API server that is down, or that refuses one node |

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use nodeplug_wire::backoff::Backoff;
use nodeplug_wire::budget::Budget;
use nodeplug_wire::text::printable;

use super::listing::Listing;
use super::objects::{CsiNode, Node, Trimmed};
use super::removal::Removal;
use super::rules::Rules;
use super::status::Counts;
use crate::api::error::ApiError;
use crate::api::watch::Event;

/// 50 a second, which a kubelet allows itself too.
const REQUESTS: Budget = Budget::new(100, Duration::from_millis(20));
const MAX_IN_FLIGHT: usize = 8;
/// The burst is for a new node whose drivers come one after another.
const TRIES_OF_ONE_NODE: Budget = Budget::new(10, Duration::from_secs(10));
const RETRY_BACKOFF: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(30));
/// The lines about single nodes, but for removals, which the budget of requests bounds.
const LOG_LINES: Budget = Budget::new(1000, Duration::from_secs(1));

#[derive(Debug)]
pub(super) enum Action {
    /// Remove what can go from this node, and answer with [`Plan::handle_outcome`].
    Try(Node),
    Inform(String),
    Warn(String),
}

/// How a try has ended.
#[derive(Debug)]
pub(super) enum Outcome {
    Removed {
        taints: usize,
    },
    /// A dry run has logged what it would remove.
    Logged,
    /// The Node or the CSINode is not as the watches showed it.
    Outdated,
    Failed(ApiError),
}

/// The state machine. Call a `handle_` method, then [`poll_action`](Self::poll_action) until it
/// gives `None`, and poll again at [`next_deadline`](Self::next_deadline).
#[derive(Debug)]
pub(super) struct Plan {
    rules: Arc<Rules>,
    nodes: Listing<Node>,
    csinodes: Listing<CsiNode>,
    /// For each node that has had a taint of ours.
    progress: HashMap<String, Progress>,
    /// The nodes that have one now.
    tainted: HashSet<String>,
    /// The time of each node's next try, which its [`Progress`] has too.
    schedule: BTreeSet<(Instant, String)>,
    in_flight: HashSet<String>,
    /// Why the tries of each of these nodes keep failing.
    lasting_failures: BTreeMap<String, String>,
    /// The end of the pause that a 429 has asked for.
    paused_until: Option<Instant>,
    requests: Budget,
    log_budget: Budget,
    log_lines: VecDeque<Action>,
    counts: Counts,
}

#[derive(Debug)]
struct Progress {
    next_try: Option<Instant>,
    /// Since the node or its CSINode last changed.
    tries: u32,
    has_failed: bool,
    budget: Budget,
    /// What the log last said that its taints wait for.
    logged_wait: String,
}

impl Plan {
    pub(super) fn new(rules: Arc<Rules>) -> Self {
        Self {
            rules,
            nodes: Listing::new(),
            csinodes: Listing::new(),
            progress: HashMap::new(),
            tainted: HashSet::new(),
            schedule: BTreeSet::new(),
            in_flight: HashSet::new(),
            lasting_failures: BTreeMap::new(),
            paused_until: None,
            requests: REQUESTS,
            log_budget: LOG_LINES,
            log_lines: VecDeque::new(),
            counts: Counts::default(),
        }
    }

    pub(super) fn handle_node(&mut self, event: Event<Trimmed>, now: Instant) {
        for name in self.nodes.apply(event, Trimmed::into_node) {
            self.on_change(&name, now);
        }
    }

    pub(super) fn handle_csinode(&mut self, event: Event<Trimmed>, now: Instant) {
        let had_been_listed = self.csinodes.has_been_listed();
        let mut changed = self.csinodes.apply(event, Trimmed::into_csinode);
        if !had_been_listed && self.csinodes.has_been_listed() {
            // Only now is it known what each of these waits for.
            changed.extend(self.tainted.iter().cloned());
        }
        for name in changed {
            self.on_change(&name, now);
        }
    }

    pub(super) fn handle_outcome(&mut self, name: &str, outcome: Outcome, now: Instant) {
        self.in_flight.remove(name);
        let is_logged = matches!(outcome, Outcome::Logged);
        match outcome {
            Outcome::Failed(error) => self.on_failure(name, &error, now),
            Outcome::Removed { taints } => {
                self.counts.removals += taints as u64;
                self.lasting_failures.remove(name);
            }
            Outcome::Logged | Outcome::Outdated => {}
        }

        let Some(progress) = self.progress.get(name) else {
            return;
        };
        let delay = match progress.tries.checked_sub(1) {
            None => Duration::ZERO,
            Some(_) if is_logged => return,
            Some(earlier_tries) => RETRY_BACKOFF.after_failures(earlier_tries),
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
        let progress = self.progress.get_mut(&name)?;
        progress.next_try = None;
        progress.tries = progress.tries.saturating_add(1);
        progress.budget.spend(1, now);

        // One read, one patch, and an Event for each taint.
        let taints = self.removal(&name)?.taints.len();
        self.requests.spend(2 + taints as u32, now);
        let node = self.nodes.get(&name)?.clone();
        self.in_flight.insert(name);
        Some(Action::Try(node))
    }

    pub(super) fn next_deadline(&self, now: Instant) -> Option<Instant> {
        if self.in_flight.len() >= MAX_IN_FLIGHT {
            return None;
        }
        let (due_at, _) = self.schedule.first()?;
        let paused_until = self.paused_until.unwrap_or(now);
        Some(
            self.requests
                .available_at(now)
                .max(paused_until)
                .max(*due_at),
        )
    }

    pub(super) fn counts(&self) -> Counts {
        Counts {
            nodes: self.nodes.len(),
            tainted_nodes: self.tainted.len(),
            ..self.counts
        }
    }

    pub(super) fn has_listed(&self) -> bool {
        self.nodes.has_been_listed() && self.csinodes.has_been_listed()
    }

    /// Why a taint that is due might stay.
    pub(super) fn problem(&self) -> Option<String> {
        if !self.has_listed() {
            return Some("the Nodes and the CSINodes have not been listed yet".into());
        }
        self.lasting_failures.values().next().cloned()
    }

    fn removal(&self, name: &str) -> Option<Removal<'_>> {
        Removal::of(self.nodes.get(name)?, self.csinodes.get(name), &self.rules)
    }

    fn on_change(&mut self, name: &str, now: Instant) {
        self.lasting_failures.remove(name);
        self.tainted.remove(name);
        let Some(node) = self.nodes.get(name) else {
            self.unschedule(name);
            self.progress.remove(name);
            return;
        };

        let mut keys = node.taints.iter().map(|taint| &taint.key);
        if keys.any(|key| self.rules.needs_of(key).is_some()) {
            self.tainted.insert(name.into());
            self.progress
                .entry(name.into())
                .or_insert_with(Progress::new);
        }
        let wait = self
            .rules
            .reasons_to_wait(node, self.csinodes.get(name))
            .join("; ");
        let Some(progress) = self.progress.get_mut(name) else {
            return;
        };
        progress.tries = 0;
        progress.has_failed = false;
        if self.csinodes.has_been_listed() && progress.logged_wait != wait {
            progress.logged_wait.clone_from(&wait);
            if !wait.is_empty() {
                self.log(
                    Action::Inform(format!("node {}: {wait}", printable(name))),
                    now,
                );
            }
        }
        // A try that is in flight is followed by the next when it ends.
        if !self.in_flight.contains(name) {
            self.reschedule(name, now, now);
        }
    }

    /// A patch whose test has failed gets the same status as one that is denied. But then the Node
    /// has changed, which the watch shows before the next try. So only a second failure is logged.
    fn on_failure(&mut self, name: &str, error: &ApiError, now: Instant) {
        self.counts.failures += 1;
        if let ApiError::Throttled(pause) = error {
            self.paused_until = self.paused_until.max(Some(now + *pause));
        }

        let Some(progress) = self.progress.get_mut(name) else {
            return;
        };
        let has_changed_since = progress.tries == 0;
        if has_changed_since || !std::mem::replace(&mut progress.has_failed, true) {
            return;
        }
        let failure = format!(
            "node {}: cannot remove its taints: {error}",
            printable(name)
        );
        if self
            .lasting_failures
            .insert(name.into(), failure.clone())
            .is_none()
        {
            self.log(Action::Warn(failure), now);
        }
    }

    /// Sets a node's next try, if it is due.
    fn reschedule(&mut self, name: &str, earliest: Instant, now: Instant) {
        self.unschedule(name);
        if self.removal(name).is_none() {
            return;
        }
        let Some(progress) = self.progress.get_mut(name) else {
            return;
        };
        let next_try = progress.budget.available_at(now).max(earliest);
        progress.next_try = Some(next_try);
        self.schedule.insert((next_try, name.into()));

        if progress.tries == 0 && next_try > earliest {
            let warning = format!(
                "node {}: its taints keep changing, so it is tried less often; \
                 look for another program that puts them back",
                printable(name)
            );
            self.log(Action::Warn(warning), now);
        }
    }

    fn unschedule(&mut self, name: &str) {
        if let Some(progress) = self.progress.get_mut(name)
            && let Some(next_try) = progress.next_try.take()
        {
            self.schedule.remove(&(next_try, name.into()));
        }
    }

    fn log(&mut self, line: Action, now: Instant) {
        if self.log_budget.try_spend(now) {
            self.log_lines.push_back(line);
        }
    }
}

impl Progress {
    fn new() -> Self {
        Self {
            next_try: None,
            tries: 0,
            has_failed: false,
            budget: TRIES_OF_ONE_NODE,
            logged_wait: String::new(),
        }
    }
}
