//! Tests that the request rate stays limited under every kind of load.

use std::time::Duration;

use serde_json::json;

use super::{SECOND, entry, publisher_with_driver, ready_publisher};
use crate::publish::plan::simulation::{
    BANNED_NODE_ID, ORPHAN_GRACE, RESOURCE, ServerState, Simulation,
};
use crate::publish::plan::{Answer, DeviceCount, ObjectKind};

const TICK: Duration = Duration::from_millis(10);

/// Runs the simulation for `seconds`, and calls `apply_load` 100 times per second. Returns the
/// number of HTTP requests per second.
fn run_under_load(
    sim: &mut Simulation,
    seconds: usize,
    mut apply_load: impl FnMut(&mut Simulation, usize),
) -> f64 {
    sim.requests.clear();
    for tick in 0..100 * seconds {
        apply_load(sim, tick);
        sim.run_for(TICK);
    }
    sim.http_request_count() as f64 / seconds as f64
}

fn flap_health(sim: &mut Simulation, tick: usize) {
    sim.report_device_count(DeviceCount {
        capacity: 1000,
        allocatable: tick % 999,
    });
}

fn clear_entries(sim: &mut Simulation, _tick: usize) {
    if !sim.view().drivers().is_empty() {
        let patch = json!({"spec": {"drivers": null}});
        sim.server.edit(ObjectKind::CsiNode, &patch);
    }
}

#[test]
fn a_device_whose_health_flaps_causes_at_most_five_requests_a_second() {
    let rate = run_under_load(&mut ready_publisher(), 20, flap_health);
    assert!((1.0..=5.0).contains(&rate), "{rate}");
}

#[test]
fn the_final_allocatable_count_is_published_after_device_health_flaps() {
    let mut sim = ready_publisher();
    run_under_load(&mut sim, 5, flap_health);

    sim.run_for(2 * SECOND);

    assert_eq!(sim.view().node["status"]["allocatable"][RESOURCE], "499");
}

#[test]
fn a_new_driver_is_published_immediately_despite_an_exhausted_budget() {
    let mut sim = ready_publisher();
    run_under_load(&mut sim, 5, flap_health);

    sim.propose("a", entry("id", &[]));
    sim.complete_batch();
    sim.run_until_idle();

    assert_eq!(sim.answer("a"), Some(&Answer::Published));
}

#[test]
fn a_new_device_plugin_is_published_immediately_despite_an_exhausted_budget() {
    let mut sim = publisher_with_driver();
    run_under_load(&mut sim, 3, clear_entries);

    flap_health(&mut sim, 7);
    sim.run_until_idle();

    assert_eq!(sim.view().node["status"]["allocatable"][RESOURCE], "7");
}

#[test]
fn a_flapping_driver_causes_at_most_five_requests_a_second() {
    let rate = run_under_load(&mut ready_publisher(), 60, |sim, tick| match tick % 20 {
        0 => sim.propose("a", entry("id", &[])),
        10 => sim.withdraw("a"),
        _ => {}
    });
    assert!((1.0..=5.0).contains(&rate), "{rate}");
}

#[test]
fn a_rejected_driver_that_keeps_retrying_causes_at_most_five_requests_a_second() {
    let rate = run_under_load(&mut ready_publisher(), 120, |sim, tick| {
        if tick % 10 == 0 {
            sim.propose("a", entry(BANNED_NODE_ID, &[]));
        }
    });
    assert!((1.0..=5.0).contains(&rate), "{rate}");
}

#[test]
fn a_short_resync_period_causes_at_most_five_requests_a_second() {
    let mut sim = ready_publisher();
    sim.plan.settings.resync_period = TICK;
    sim.run_for(120 * SECOND);

    let rate = run_under_load(&mut sim, 20, |_, _| {});

    assert!((1.0..=5.0).contains(&rate), "{rate}");
}

#[test]
fn a_registry_that_never_syncs_causes_no_extra_requests() {
    let mut sim = Simulation::new();
    sim.run_for(2 * ORPHAN_GRACE);

    let rate = run_under_load(&mut sim, 60, |_, _| {});

    assert!(rate < 0.2, "{rate}");
}

#[test]
fn a_competing_writer_causes_a_warning_and_a_back_off() {
    let mut sim = publisher_with_driver();
    run_under_load(&mut sim, 120, clear_entries);

    let rate = run_under_load(&mut sim, 120, clear_entries);

    assert!((0.01..0.2).contains(&rate), "{rate}");
    let warnings = &sim.plan.status().warnings;
    assert!(
        warnings[0].contains("another writer keeps undoing"),
        "{warnings:?}"
    );
}

#[test]
fn the_warning_clears_after_the_competing_writer_stops() {
    let mut sim = publisher_with_driver();
    run_under_load(&mut sim, 30, clear_entries);
    assert_eq!(sim.plan.status().warnings.len(), 1);

    sim.run_for(400 * SECOND);

    assert_eq!(sim.view().drivers(), ["a"]);
    assert_eq!(sim.plan.status().warnings, Vec::<String>::new());
}

#[test]
fn a_writer_of_unrelated_fields_causes_no_warning() {
    let mut sim = publisher_with_driver();

    run_under_load(&mut sim, 30, |sim, tick| {
        let patch = json!({"metadata": {"annotations": {"theirs": tick.to_string()}}});
        sim.server.edit(ObjectKind::Node, &patch);
    });

    assert_eq!(sim.plan.status().warnings, Vec::<String>::new());
}

#[test]
fn a_kubelet_is_detected_during_a_constant_stream_of_changes() {
    let mut sim = ready_publisher();
    sim.server.lease_seconds_left = Some(30);

    run_under_load(&mut sim, 12, |sim, tick| {
        if sim.lease_seconds_left_at_yield.is_none() && tick % 20 == 0 {
            sim.propose(&format!("d{tick}"), entry("id", &[]));
        }
    });

    assert_eq!(sim.lease_seconds_left_at_yield, Some(30));
}

#[test]
fn the_publisher_waits_for_the_full_retry_after_delay() {
    let mut sim = ready_publisher();
    sim.server.state = ServerState::Throttling(300 * SECOND);
    sim.propose("a", entry("id", &[]));
    sim.run_for(SECOND);
    assert!(sim.plan.status().outage.as_ref().unwrap().contains("429"));
    sim.server.state = ServerState::Healthy;
    sim.requests.clear();

    sim.run_for(299 * SECOND);
    assert_eq!(sim.requests.len(), 0);

    sim.run_for(15 * SECOND);
    assert_eq!(sim.answer("a"), Some(&Answer::Published));
}
