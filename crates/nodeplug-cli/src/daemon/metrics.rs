//! The host's metrics.

use nodeplug::Snapshot;
use nodeplug_util::log_queue::LogQueue;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;

use super::agent::Agent;
use crate::monitoring::StatusSource;
use crate::terminal::logging;

/// The value of the `type` label for every plugin type that is not in [`TYPES`].
const OTHER_TYPE: &str = "other";
/// The only values of the `type` label. A plugin can report any string as its type, so using that
/// string as the label would let plugins create or corrupt time series.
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

impl StatusSource for Agent {
    fn why_not_ready(&self) -> Option<String> {
        self.node.why_not_ready()
    }

    fn metrics(&self) -> Registry {
        collect_metrics(self)
    }

    fn encoded_metrics(&self) -> String {
        self.node.pods().metrics()
    }
}

fn collect_metrics(agent: &Agent) -> Registry {
    let snapshot = agent.node.registry().snapshot();
    let statistics = agent.node.registry().statistics();
    let warnings = agent.warnings(&snapshot);
    let runtime = tokio::runtime::Handle::current().metrics();

    let mut metrics = Registry::with_prefix("nodeplug");
    metrics.register(
        "plugins",
        "Plugins by type and state",
        count_plugins(&snapshot),
    );
    metrics.register(
        "registrations",
        "Plugin instances that were registered",
        ConstCounter::new(statistics.registrations()),
    );
    metrics.register(
        "deregistrations",
        "Plugin instances that were deregistered",
        ConstCounter::new(statistics.deregistrations()),
    );
    metrics.register(
        "failures",
        "Failed attempts to register a plugin",
        ConstCounter::new(statistics.failures()),
    );
    metrics.register(
        "scans",
        "Full scans of a directory tree",
        ConstCounter::new(statistics.scans()),
    );
    metrics.register(
        "dropped_log_lines",
        "Log lines that were dropped because standard error was not read",
        ConstCounter::new(logging::queue().map_or(0, LogQueue::dropped)),
    );
    metrics.register(
        "watches",
        "inotify watches in use",
        ConstGauge::new(statistics.watches() as i64),
    );
    metrics.register(
        "warnings",
        "Current warnings, as shown by nodeplug status",
        ConstGauge::new(warnings.len() as i64),
    );
    metrics.register(
        "tasks",
        "Live tasks in the async runtime",
        ConstGauge::new(runtime.num_alive_tasks() as i64),
    );
    super::volume_metrics::register(&mut metrics, agent);
    metrics
}

fn count_plugins(snapshot: &Snapshot) -> Family<Labels, Gauge> {
    let counts = Family::<Labels, Gauge>::default();
    let labels = |kind, state| [("type", kind), ("state", state)];

    // Create every series from the start, so that a query can distinguish 0 from missing data.
    for kind in TYPES {
        for state in STATES {
            counts.get_or_create(&labels(kind, state)).set(0);
        }
    }

    for plugin in snapshot.plugins() {
        let known_type = TYPES.into_iter().find(|&kind| plugin.kind() == Some(kind));
        let kind = known_type.unwrap_or(OTHER_TYPE);
        counts
            .get_or_create(&labels(kind, plugin.state().as_str()))
            .inc();
    }
    counts
}
