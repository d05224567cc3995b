//! Tests of the plan, which run in the simulation.

mod budget;
mod devices;
mod histories;
mod orphans;
mod outages;
mod refusals;
mod slices;
mod writes;

use std::time::Duration;

use serde_json::json;

use super::simulation::Simulation;
use super::{Answer, Entry, ObjectKind};

/// Longer than the batch window, and shorter than any other delay of a healthy run.
const SECOND: Duration = Duration::from_secs(1);

fn entry(node_id: &str, topology: &[(&str, &str)]) -> Entry {
    Entry {
        node_id: node_id.into(),
        max_volumes: None,
        topology: topology
            .iter()
            .map(|&(key, value)| (key.into(), value.into()))
            .collect(),
    }
}

/// Returns a publisher that has completed its first pass.
fn ready() -> Simulation {
    let mut sim = Simulation::new();
    sim.sync_host();
    sim.run_for(SECOND);
    assert!(sim.plan.status().ready);
    sim.requests.clear();
    sim
}

/// Returns a publisher that has published the driver `a`, with the node ID `id` and the label
/// `zone=east`.
fn with_a_driver() -> Simulation {
    let mut sim = ready();
    sim.propose("a", entry("id", &[("zone", "east")]));
    sim.run_for(SECOND);
    assert_eq!(sim.answer("a"), Some(&Answer::Published));
    sim.requests.clear();
    sim
}

/// Sets a label as another writer would, or removes it if `value` is `None`.
fn set_label(sim: &mut Simulation, key: &str, value: Option<&str>) {
    sim.server.edit(
        ObjectKind::Node,
        &json!({"metadata": {"labels": {key: value}}}),
    );
}

#[track_caller]
fn refusal<'a>(sim: &'a Simulation, name: &str) -> &'a str {
    match sim.answer(name) {
        Some(Answer::Refused(reason)) => reason,
        other => panic!("{name} was not refused: {other:?}"),
    }
}
