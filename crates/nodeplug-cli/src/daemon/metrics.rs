//! The HTTP server for `/metrics`, `/healthz` and `/readyz`.

use std::{fmt, future};

use anyhow::Context;
use nodeplug::Snapshot;
use nodeplug_wire::http_probe::{self, Reply};
use nodeplug_wire::log_queue::LogQueue;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use tokio::net::TcpListener;

use super::agent::Agent;
use crate::terminal::logging;

const OPENMETRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// The label of every type that is not in [`TYPES`].
const OTHER_TYPE: &str = "other";
/// Only these become label values, so that plugins cannot multiply or corrupt the series.
const TYPES: [&str; 5] = [
    nodeplug::flex::PLUGIN_TYPE,
    nodeplug::csi::PLUGIN_TYPE,
    nodeplug::device::PLUGIN_TYPE,
    nodeplug::dra::PLUGIN_TYPE,
    OTHER_TYPE,
];
const STATES: [&str; 5] = ["pending", "registered", "unreachable", "failed", "ignored"];

/// The names and values of the labels `type` and `state`.
type Labels = [(&'static str, &'static str); 2];

pub(super) async fn bind(address: &str) -> anyhow::Result<TcpListener> {
    let listener = http_probe::bind(address)
        .await
        .with_context(|| format!("cannot listen on {address}; choose another --metrics-address"))?;
    // For port 0, this line is how a user learns which port it is.
    tracing::info!(address = %listener.local_addr()?, "serving metrics");
    Ok(listener)
}

/// Serves until the future is dropped.
pub(super) async fn serve(listener: TcpListener, agent: Agent) {
    http_probe::serve(listener, move |path| future::ready(answer(&path, &agent))).await;
}

fn answer(path: &str, agent: &Agent) -> Reply {
    match path {
        "/healthz" => Reply::text(200, "ok"),
        "/readyz" => match agent.why_not_ready() {
            None => Reply::text(200, "ok"),
            Some(reason) => Reply::text(503, reason),
        },
        "/metrics" => match encode(agent) {
            Ok(text) => Reply::text(200, text).content_type(OPENMETRICS),
            Err(error) => Reply::text(500, error.to_string()),
        },
        _ => Reply::text(404, "try /metrics, /healthz or /readyz"),
    }
}

/// Makes every metric afresh from the host's state, so the host itself needs to know of none.
fn encode(agent: &Agent) -> Result<String, fmt::Error> {
    let snapshot = agent.registry.snapshot();
    let statistics = agent.registry.statistics();
    let warnings = agent.warnings(&snapshot);
    let runtime = tokio::runtime::Handle::current().metrics();

    let mut metrics = prometheus_client::registry::Registry::with_prefix("nodeplug");
    metrics.register(
        "plugins",
        "Plugins by type and state",
        count_plugins(&snapshot),
    );
    metrics.register(
        "registrations",
        "Instances that handlers took",
        ConstCounter::new(statistics.registrations()),
    );
    metrics.register(
        "deregistrations",
        "Instances that handlers let go",
        ConstCounter::new(statistics.deregistrations()),
    );
    metrics.register(
        "failures",
        "Failed attempts to register a plugin",
        ConstCounter::new(statistics.failures()),
    );
    metrics.register(
        "scans",
        "Whole scans of a directory tree",
        ConstCounter::new(statistics.scans()),
    );
    metrics.register(
        "dropped_log_lines",
        "Log lines that were dropped because standard error was not read",
        ConstCounter::new(logging::queue().map_or(0, LogQueue::dropped)),
    );
    metrics.register(
        "watches",
        "inotify watches held",
        ConstGauge::new(statistics.watches() as i64),
    );
    metrics.register(
        "warnings",
        "Warnings that status shows",
        ConstGauge::new(warnings.len() as i64),
    );
    metrics.register(
        "tasks",
        "Tasks of the async runtime",
        ConstGauge::new(runtime.num_alive_tasks() as i64),
    );

    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, &metrics)?;
    Ok(text)
}

fn count_plugins(snapshot: &Snapshot) -> Family<Labels, Gauge> {
    let counts = Family::<Labels, Gauge>::default();
    let labels = |kind, state| [("type", kind), ("state", state)];

    // Every series is there from the start, so that a query can tell 0 from no data.
    for kind in TYPES {
        for state in STATES {
            counts.get_or_create(&labels(kind, state)).set(0);
        }
    }

    for plugin in snapshot.plugins() {
        let known = TYPES.into_iter().find(|&kind| plugin.kind() == Some(kind));
        let kind = known.unwrap_or(OTHER_TYPE);
        counts
            .get_or_create(&labels(kind, plugin.state().as_str()))
            .inc();
    }
    counts
}
