//! `/metrics`, `/healthz` and `/readyz`.

use std::fmt;

use nodeplug_wire::http_probe::{self, Reply};
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use tokio::net::TcpListener;

use crate::daemon::agent::Agent;

/// Only these become label values, so that plugins cannot multiply or corrupt the series.
const TYPES: [&str; 4] = [
    nodeplug::flex::PLUGIN_TYPE,
    nodeplug::csi::PLUGIN_TYPE,
    nodeplug::device::PLUGIN_TYPE,
    nodeplug::dra::PLUGIN_TYPE,
];
const STATES: [&str; 5] = ["pending", "registered", "unreachable", "failed", "ignored"];

pub(crate) async fn serve(listener: TcpListener, agent: Agent) {
    http_probe::serve(listener, move |path| {
        std::future::ready(answer(&path, &agent))
    })
    .await;
}

fn answer(path: &str, agent: &Agent) -> Reply {
    match path {
        "/healthz" => Reply::text(200, "ok"),
        "/readyz" => agent
            .why_not_ready()
            .map_or_else(|| Reply::text(200, "ok"), |reason| Reply::text(503, reason)),
        "/metrics" => match encode(agent) {
            Ok(text) => Reply::text(200, text)
                .content_type("application/openmetrics-text; version=1.0.0; charset=utf-8"),
            Err(error) => Reply::text(500, error.to_string()),
        },
        _ => Reply::text(404, "try /metrics, /healthz or /readyz"),
    }
}

fn encode(agent: &Agent) -> Result<String, fmt::Error> {
    let (snapshot, counts) = (agent.registry.snapshot(), agent.registry.statistics());
    let plugins = Family::<[(&str, &str); 2], Gauge>::default();
    let add = |kind, state, count| {
        plugins
            .get_or_create(&[("type", kind), ("state", state)])
            .inc_by(count)
    };
    for kind in TYPES.into_iter().chain(["other"]) {
        for state in STATES {
            add(kind, state, 0);
        }
    }
    for plugin in snapshot.plugins() {
        add(
            TYPES
                .into_iter()
                .find(|&kind| plugin.kind() == Some(kind))
                .unwrap_or("other"),
            plugin.state().as_str(),
            1,
        );
    }

    let mut metrics = prometheus_client::registry::Registry::with_prefix("nodeplug");
    metrics.register("plugins", "Plugins by type and state", plugins);
    for (name, help, count) in [
        (
            "registrations",
            "Instances that handlers took",
            counts.registrations(),
        ),
        (
            "deregistrations",
            "Instances that handlers let go",
            counts.deregistrations(),
        ),
        (
            "failures",
            "Failed attempts to register a plugin",
            counts.failures(),
        ),
        ("scans", "Whole scans of a directory tree", counts.scans()),
    ] {
        metrics.register(name, help, ConstCounter::new(count));
    }
    metrics.register(
        "watches",
        "inotify watches held",
        ConstGauge::new(counts.watches() as i64),
    );
    metrics.register(
        "warnings",
        "Warnings that status shows",
        ConstGauge::new(agent.warnings(&snapshot).len() as i64),
    );
    let tasks = tokio::runtime::Handle::current()
        .metrics()
        .num_alive_tasks();
    metrics.register(
        "tasks",
        "Tasks of the async runtime",
        ConstGauge::new(tasks as i64),
    );
    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, &metrics)?;
    Ok(text)
}
