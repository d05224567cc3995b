//! Tests that the request rate stays limited under every kind of load.

use std::time::Duration;

use serde_json::json;

use super::{SECOND, entry, ready, with_a_driver};
use crate::publish::plan::simulation::{BANNED_ID, Condition, ORPHAN_GRACE, RESOURCE, Simulation};
use crate::publish::plan::{Answer, DeviceCount, ObjectKind};

const TICK: Duration = Duration::from_millis(10);

/// Calls `disturb` 100 times per second, and returns the number of requests per second.
fn request_rate_under(
    sim: &mut Simulation,
    seconds: usize,
    mut disturb: impl FnMut(&mut Simulation, usize),
) -> f64 {
    sim.requests.clear();
    for tick in 0..100 * seconds {
        disturb(sim, tick);
        sim.run_for(TICK);
    }
    sim.http_requests() as f64 / seconds as f64
}

fn flap_health(sim: &mut Simulation, tick: usize) {
    sim.count_devices(DeviceCount {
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
fn a_device_whose_health_flaps_makes_at_most_five_requests_a_second() {
    let rate = request_rate_under(&mut ready(), 20, flap_health);
    assert!((1.0..=5.0).contains(&rate), "{rate}");
}

#[test]
fn the_last_health_of_a_flapping_device_is_published() {
    let mut sim = ready();
    request_rate_under(&mut sim, 5, flap_health);

    sim.run_for(2 * SECOND);

    assert_eq!(sim.view().node["status"]["allocatable"][RESOURCE], "499");
}

#[test]
fn a_new_driver_is_published_immediately_despite_an_exhausted_budget() {
    let mut sim = ready();
    request_rate_under(&mut sim, 5, flap_health);

    sim.propose("a", entry("id", &[]));
    sim.complete_batch();
    sim.settle();

    assert_eq!(sim.answer("a"), Some(&Answer::Published));
}

#[test]
fn a_new_device_plugin_is_published_immediately_despite_an_exhausted_budget() {
    let mut sim = with_a_driver();
    request_rate_under(&mut sim, 3, clear_entries);

    flap_health(&mut sim, 7);
    sim.settle();

    assert_eq!(sim.view().node["status"]["allocatable"][RESOURCE], "7");
}

#[test]
fn a_flapping_driver_makes_at_most_five_requests_a_second() {
    let rate = request_rate_under(&mut ready(), 60, |sim, tick| match tick % 20 {
        0 => sim.propose("a", entry("id", &[])),
        10 => sim.withdraw("a"),
        _ => {}
    });
    assert!((1.0..=5.0).contains(&rate), "{rate}");
}

#[test]
fn a_rejected_driver_that_keeps_trying_makes_about_five_requests_a_second() {
    let rate = request_rate_under(&mut ready(), 120, |sim, tick| {
        if tick % 10 == 0 {
            sim.propose("a", entry(BANNED_ID, &[]));
        }
    });
    assert!((1.0..=5.0).contains(&rate), "{rate}");
}

#[test]
fn a_short_resync_period_makes_at_most_five_requests_a_second() {
    let mut sim = ready();
    sim.plan.settings.resync_period = TICK;
    sim.run_for(120 * SECOND);

    let rate = request_rate_under(&mut sim, 20, |_, _| {});

    assert!((1.0..=5.0).contains(&rate), "{rate}");
}

#[test]
fn a_registry_that_never_syncs_causes_no_requests() {
    let mut sim = Simulation::new();
    sim.run_for(2 * ORPHAN_GRACE);

    let rate = request_rate_under(&mut sim, 60, |_, _| {});

    assert!(rate < 0.2, "{rate}");
}

#[test]
fn a_competing_writer_causes_a_warning_and_a_back_off() {
    let mut sim = with_a_driver();
    request_rate_under(&mut sim, 120, clear_entries);

    let rate = request_rate_under(&mut sim, 120, clear_entries);

    assert!((0.01..0.2).contains(&rate), "{rate}");
    let warnings = &sim.plan.status().warnings;
    assert!(
        warnings[0].contains("another writer keeps undoing"),
        "{warnings:?}"
    );
}

#[test]
fn the_warning_clears_after_the_competing_writer_stops() {
    let mut sim = with_a_driver();
    request_rate_under(&mut sim, 30, clear_entries);
    assert_eq!(sim.plan.status().warnings.len(), 1);

    sim.run_for(400 * SECOND);

    assert_eq!(sim.view().drivers(), ["a"]);
    assert_eq!(sim.plan.status().warnings, Vec::<String>::new());
}

#[test]
fn a_writer_of_unrelated_fields_causes_no_warning() {
    let mut sim = with_a_driver();

    request_rate_under(&mut sim, 30, |sim, tick| {
        let patch = json!({"metadata": {"annotations": {"theirs": tick.to_string()}}});
        sim.server.edit(ObjectKind::Node, &patch);
    });

    assert_eq!(sim.plan.status().warnings, Vec::<String>::new());
}

#[test]
fn a_kubelet_is_detected_during_a_constant_stream_of_changes() {
    let mut sim = ready();
    sim.server.lease_seconds_left = Some(30);

    request_rate_under(&mut sim, 12, |sim, tick| {
        if sim.yielded.is_none() && tick % 20 == 0 {
            sim.propose(&format!("d{tick}"), entry("id", &[]));
        }
    });

    assert_eq!(sim.yielded, Some(30));
}

#[test]
fn the_publisher_waits_for_the_full_retry_after() {
    let mut sim = ready();
    sim.server.condition = Condition::Throttling(300 * SECOND);
    sim.propose("a", entry("id", &[]));
    sim.run_for(SECOND);
    assert!(sim.plan.status().outage.as_ref().unwrap().contains("429"));
    sim.server.condition = Condition::Healthy;
    sim.requests.clear();

    sim.run_for(299 * SECOND);
    assert_eq!(sim.requests.len(), 0);

    sim.run_for(15 * SECOND);
    assert_eq!(sim.answer("a"), Some(&Answer::Published));
}
