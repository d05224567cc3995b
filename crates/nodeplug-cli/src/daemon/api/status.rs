//! The handlers for `status` and `wait`.

use std::time::Instant;

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use futures_util::{FutureExt, stream};
use nodeplug::{PluginStatus, Subscription, csi};

use crate::control::status::{PluginRow, Status};
use crate::daemon::agent::Agent;

/// The minimum interval between the lines of a watch, as a multiple of the time it takes to build
/// one line. A watcher then uses at most a tenth of the host's time, however many plugins there
/// are.
const LINE_INTERVAL_FACTOR: u32 = 10;

pub(super) async fn show(State(agent): State<Agent>) -> Json<Status> {
    Json(current_status(&agent))
}

/// Streams the whole status as one line: once immediately, and again after each batch of changes.
pub(super) async fn watch(State(agent): State<Agent>) -> Body {
    let watcher = Watcher {
        changes: agent.node.registry().subscribe(),
        agent,
        next_line_at: Instant::now(),
    };
    Body::from_stream(stream::unfold(watcher, async |mut watcher| {
        let line = watcher.next_line().await;
        Some((line, watcher))
    }))
}

/// The state of one client's watch.
struct Watcher {
    agent: Agent,
    /// A subscription starts with a snapshot, so the first line does not wait for a change.
    changes: Subscription,
    /// The earliest time for the next line.
    next_line_at: Instant,
}

impl Watcher {
    async fn next_line(&mut self) -> serde_json::Result<String> {
        self.changes.next().await;
        // Skip the sleep if the deadline has passed, because Tokio may delay even an expired sleep
        // until the timer's next millisecond tick.
        if self.next_line_at > Instant::now() {
            tokio::time::sleep_until(self.next_line_at.into()).await;
        }
        // The next line covers every change so far, so discard the queued changes. They would only
        // produce redundant lines.
        while self.changes.next().now_or_never().is_some() {}

        let started = Instant::now();
        let json = serde_json::to_string(&current_status(&self.agent))?;
        self.next_line_at = started + started.elapsed() * LINE_INTERVAL_FACTOR;
        Ok(json + "\n")
    }
}

fn current_status(agent: &Agent) -> Status {
    let snapshot = agent.node.registry().snapshot();
    Status {
        plugins: snapshot
            .plugins()
            .iter()
            .map(|plugin| plugin_row(plugin, agent))
            .collect(),
        warnings: agent.warnings(&snapshot),
        synced: snapshot.is_synced(),
    }
}

fn plugin_row(plugin: &PluginStatus, agent: &Agent) -> PluginRow {
    let mut row = PluginRow::from(plugin);
    if plugin.kind() == Some(csi::PLUGIN_TYPE)
        && plugin.is_active()
        && let Some(name) = plugin.name()
    {
        row.node_info = agent.node.csi().get(name).map(Into::into);
    }
    row
}
