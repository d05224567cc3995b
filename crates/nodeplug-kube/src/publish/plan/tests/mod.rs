//! Tests of the publisher's state machine, `Plan`. Most of them run it in a [`Simulation`].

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
use super::{Answer, DriverEntry, ObjectKind};

/// Longer than the batch window, and shorter than any other delay of a healthy run.
const SECOND: Duration = Duration::from_secs(1);

fn entry(node_id: &str, topology: &[(&str, &str)]) -> DriverEntry {
    DriverEntry {
        node_id: node_id.into(),
        max_volumes: None,
        topology: topology
            .iter()
            .map(|&(key, value)| (key.into(), value.into()))
            .collect(),
    }
}

/// Returns a publisher that has completed its first pass.
fn ready_publisher() -> Simulation {
    let mut sim = Simulation::new();
    sim.report_host_synced();
    sim.run_for(SECOND);
    assert!(sim.plan.status().ready);
    sim.requests.clear();
    sim
}

/// Returns a publisher that has published the driver `a`, with the node ID `id` and the label
/// `zone=east`.
fn publisher_with_driver() -> Simulation {
    let mut sim = ready_publisher();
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
fn expect_refusal<'a>(sim: &'a Simulation, name: &str) -> &'a str {
    match sim.answer(name) {
        Some(Answer::Refused(reason)) => reason,
        other => panic!("{name} was not refused: {other:?}"),
    }
}
