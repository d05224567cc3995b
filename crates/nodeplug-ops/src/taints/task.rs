//! The task that drives the [`Plan`] state machine. It passes watch events to the plan, and sends
//! the requests of each attempt.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use http::Method;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use nodeplug_kube::api::paths::{self, CSINODES, NODES};
use nodeplug_kube::api::{self, Client, Selection};
use nodeplug_kube::{ApiClient, objects};
use nodeplug_util::clock::{now, sleep_until};
use nodeplug_util::text::printable;

use super::cached::{CsiNode, Node};
use super::plan::{Action, Outcome, Plan};
use super::removal::{COMPONENT, Removal};
use super::rules::{Rule, Rules};
use super::status::Status;

/// Each page is held in memory in full, and one Node can take 50 kB.
const PAGE_SIZE: u32 = 100;
/// Each watch request ends after this time, so that a connection that has died silently is
/// detected.
const WATCH_DURATION: Duration = Duration::from_secs(60);
/// Events about cluster-scoped objects are created in the `default` namespace.
const EVENTS_PATH: &str = "/api/v1/namespaces/default/events";

/// A controller that removes the startup taints of every node. Several replicas may run
/// concurrently.
pub struct Untainter {
    client: Client,
    rules: Arc<Rules>,
    is_dry_run: bool,
    status: Status,
}

impl Untainter {
    /// Creates the controller. `<driver>/agent-not-ready` taints are removed even without a rule.
    pub fn new(client: impl ApiClient, rules: impl IntoIterator<Item = Rule>) -> Self {
        Self {
            client: Client::new(client),
            rules: Arc::new(Rules::new(rules)),
            is_dry_run: false,
            status: Status::new(),
        }
    }

    /// Sets whether to only log what would be removed. A dry run needs no write permission.
    #[must_use]
    pub fn dry_run(mut self, enabled: bool) -> Self {
        self.is_dry_run = enabled;
        self
    }

    /// Returns a handle to the status, for probes and metrics.
    pub fn status(&self) -> Status {
        self.status.clone()
    }

    /// Runs until the future is dropped. If it is dropped during a removal, the taint may be
    /// removed without its `TaintRemoved` Event being created.
    pub async fn run(self) -> Infallible {
        let select_all = |collection| {
            Selection::all(collection)
                .page_size(PAGE_SIZE)
                .watch_timeout(WATCH_DURATION)
        };
        let nodes = self.client.watch::<objects::Node>(select_all(NODES));
        let csinodes = self.client.watch::<objects::CsiNode>(select_all(CSINODES));
        let mut node_failure = nodes.failure();
        let mut csinode_failure = csinodes.failure();
        let mut nodes = nodes.into_stream();
        let mut csinodes = csinodes.into_stream();

        let mut plan = Plan::new(self.rules.clone());
        // The attempts run in this task and are not spawned. A spawned attempt that panicked would
        // never report its outcome, so the plan would treat its node as in flight forever.
        let mut attempts = FuturesUnordered::new();
        let mut watch_state = LoggedWatchState::default();
        loop {
            while let Some(action) = plan.poll_action(now()) {
                match action {
                    Action::Attempt(node) => attempts.push(self.attempt_removal(node)),
                    Action::Info(text) => tracing::info!("{text}"),
                    Action::Warn(text) => tracing::warn!("{text}"),
                }
            }
            let failure = node_failure.borrow().clone();
            let failure = failure.or(csinode_failure.borrow().clone());
            let failure = failure.map(|error| error.to_string());
            watch_state.log_if_changed(failure.as_deref(), &plan);
            self.status
                .update(plan.counts(), failure.or(plan.not_ready_reason()));

            tokio::select! {
                Some(event) = nodes.next() => plan.handle_node(event, now()),
                Some(event) = csinodes.next() => plan.handle_csinode(event, now()),
                Some((name, outcome)) = attempts.next() => {
                    plan.handle_outcome(&name, outcome, now());
                }
                Ok(()) = node_failure.changed() => {}
                Ok(()) = csinode_failure.changed() => {}
                () = sleep_until(plan.next_deadline(now())) => {}
            }
        }
    }

    async fn attempt_removal(&self, node: Node) -> (String, Outcome) {
        let outcome = self.remove_taints(&node).await;
        (node.name, outcome.unwrap_or_else(Outcome::Failed))
    }

    async fn remove_taints(&self, node: &Node) -> Result<Outcome, api::Error> {
        let csinode = self.read_csinode(&node.name).await?;
        let Some(removal) = Removal::new(node, csinode.as_ref(), &self.rules) else {
            return Ok(Outcome::Outdated);
        };
        let name = printable(&node.name);
        if self.is_dry_run {
            for taint in &removal.taints {
                tracing::info!("node {name}: would remove {}", taint.describe());
            }
            return Ok(Outcome::DryRun);
        }

        let uri = format!("{NODES}/{}?fieldManager={COMPONENT}", node.name);
        let patch = removal.patch();
        if self
            .client
            .send(Method::PATCH, &uri, Some(&patch))
            .await?
            .is_none()
        {
            return Ok(Outcome::Outdated);
        }
        for taint in &removal.taints {
            tracing::info!("node {name}: removed {}", taint.describe());
            let event = removal.event(taint, &Time(Timestamp::now()));
            if let Err(error) = self
                .client
                .send(Method::POST, EVENTS_PATH, Some(&event))
                .await
            {
                tracing::warn!("node {name}: cannot create the TaintRemoved Event: {error}");
            }
        }
        let taints = removal.taints.len();
        Ok(Outcome::Removed { taints })
    }

    async fn read_csinode(&self, name: &str) -> Result<Option<CsiNode>, api::Error> {
        let path = paths::object(CSINODES, name);
        let csinode = self.client.get::<objects::CsiNode>(&path).await?;
        Ok(csinode.as_ref().map(CsiNode::from))
    }
}

/// The last logged state of the watches, so that only changes of state are logged.
#[derive(Default, PartialEq, Eq)]
enum LoggedWatchState {
    #[default]
    Starting,
    Watching,
    Failing,
}

impl LoggedWatchState {
    fn log_if_changed(&mut self, failure: Option<&str>, plan: &Plan) {
        match failure {
            Some(failure) if *self != Self::Failing => {
                tracing::warn!("{failure}; retrying");
                *self = Self::Failing;
            }
            None if *self != Self::Watching && plan.has_initial_lists() => {
                tracing::info!(nodes = plan.counts().nodes, "watching the cluster");
                *self = Self::Watching;
            }
            _ => {}
        }
    }
}
