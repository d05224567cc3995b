//! Tests with an API server that is down or denies access, and with a kubelet that runs the node.

use super::{SECOND, entry, ready, set_label, with_a_driver};
use crate::publish::plan::simulation::{Condition, RESYNC_PERIOD, Simulation};
use crate::publish::plan::{Answer, Request};

#[test]
fn a_driver_waits_through_an_outage() {
    let mut sim = ready();
    sim.server.condition = Condition::Down;
    sim.propose("a", entry("id", &[]));
    sim.run_for(SECOND);
    assert_eq!(
        sim.answer("a"),
        Some(&Answer::Waiting(
            "the API server is not available: connection refused".into()
        ))
    );

    sim.server.condition = Condition::Healthy;
    sim.run_for(15 * SECOND);
    assert_eq!(sim.answer("a"), Some(&Answer::Published));
    assert_eq!(sim.plan.status().outage, None);
}

#[test]
fn drivers_that_retry_add_no_requests_to_an_outage() {
    let requests_with = |drivers| {
        let mut sim = Simulation::new();
        sim.server.condition = Condition::Down;
        sim.settle();
        for n in 0..drivers {
            sim.propose(&format!("d{n}"), entry("id", &[]));
        }
        sim.run_for(60 * SECOND);
        sim.requests.len()
    };
    assert_eq!(requests_with(50), requests_with(0));
}

#[test]
fn a_driver_that_restarts_unchanged_needs_no_api_server() {
    let mut sim = with_a_driver();
    sim.server.condition = Condition::Down;
    sim.run_for(2 * RESYNC_PERIOD);
    sim.propose("a", entry("id", &[("zone", "east")]));
    assert_eq!(sim.answer("a"), Some(&Answer::Published));
}

#[test]
fn missing_permissions_make_a_driver_wait_instead_of_refusing_it() {
    let mut sim = ready();
    sim.server.condition = Condition::Forbidding;
    sim.propose("a", entry("id", &[]));
    sim.run_for(SECOND);
    let reason = "the API server refused: forbidden";
    assert_eq!(sim.answer("a"), Some(&Answer::Waiting(reason.into())));
}

#[test]
fn endless_conflicts_end_the_pass() {
    let mut sim = ready();
    sim.propose("a", entry("id", &[]));
    sim.complete_batch();
    for n in 0..100 {
        set_label(&mut sim, "theirs", Some(&n.to_string()));
        sim.step();
    }
    let reason = "the Node or the CSINode keeps changing";
    assert_eq!(sim.answer("a"), Some(&Answer::Waiting(reason.into())));
}

#[test]
fn nothing_is_written_on_a_kubelets_node() {
    let mut sim = Simulation::new();
    sim.server.lease_seconds_left = Some(30);
    sim.propose("a", entry("id", &[]));
    sim.run_for(2 * RESYNC_PERIOD);
    assert_eq!(sim.yielded, Some(30));
    assert!(matches!(sim.requests[..], [Request::ReadLease]));
}

#[test]
fn a_kubelet_that_starts_later_is_detected_at_the_resync() {
    let mut sim = with_a_driver();
    sim.server.lease_seconds_left = Some(30);
    sim.run_for(2 * RESYNC_PERIOD);
    assert_eq!(sim.yielded, Some(30));
}

#[test]
fn an_unreadable_lease_causes_one_warning() {
    let mut sim = with_a_driver();
    sim.server.condition = Condition::Forbidding;
    sim.run_for(5 * RESYNC_PERIOD);
    assert_eq!(
        sim.warnings,
        ["cannot read the Lease to check for a running kubelet: forbidden"]
    );
    assert_eq!(sim.plan.status().outage, None);
}
