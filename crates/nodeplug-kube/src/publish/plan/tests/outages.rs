//! Tests with an API server that is down or denies access, and with a kubelet that runs the node.

use super::{SECOND, entry, publisher_with_driver, ready_publisher, set_label};
use crate::publish::plan::simulation::{RESYNC_PERIOD, ServerState, Simulation};
use crate::publish::plan::{Answer, Request};

#[test]
fn a_driver_waits_through_an_outage() {
    let mut sim = ready_publisher();
    sim.server.state = ServerState::Down;
    sim.propose("a", entry("id", &[]));
    sim.run_for(SECOND);
    assert_eq!(
        sim.answer("a"),
        Some(&Answer::Waiting(
            "the API server is not available: connection refused".into()
        ))
    );

    sim.server.state = ServerState::Healthy;
    sim.run_for(15 * SECOND);
    assert_eq!(sim.answer("a"), Some(&Answer::Published));
    assert_eq!(sim.plan.status().outage, None);
}

#[test]
fn the_request_count_during_an_outage_does_not_depend_on_the_number_of_drivers() {
    let count_requests = |driver_count| {
        let mut sim = Simulation::new();
        sim.server.state = ServerState::Down;
        sim.run_until_idle();
        for n in 0..driver_count {
            sim.propose(&format!("d{n}"), entry("id", &[]));
        }
        sim.run_for(60 * SECOND);
        sim.requests.len()
    };
    assert_eq!(count_requests(50), count_requests(0));
}

#[test]
fn a_driver_that_restarts_unchanged_needs_no_api_server() {
    let mut sim = publisher_with_driver();
    sim.server.state = ServerState::Down;
    sim.run_for(2 * RESYNC_PERIOD);
    sim.propose("a", entry("id", &[("zone", "east")]));
    assert_eq!(sim.answer("a"), Some(&Answer::Published));
}

#[test]
fn missing_permissions_make_a_driver_wait_instead_of_refusing_it() {
    let mut sim = ready_publisher();
    sim.server.state = ServerState::Forbidding;
    sim.propose("a", entry("id", &[]));
    sim.run_for(SECOND);
    let reason = "the API server refused: forbidden";
    assert_eq!(sim.answer("a"), Some(&Answer::Waiting(reason.into())));
}

#[test]
fn repeated_conflicts_make_a_driver_wait() {
    let mut sim = ready_publisher();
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
    assert_eq!(sim.lease_seconds_left_at_yield, Some(30));
    assert!(matches!(sim.requests[..], [Request::ReadLease]));
}

#[test]
fn a_kubelet_that_starts_later_is_detected_at_the_resync() {
    let mut sim = publisher_with_driver();
    sim.server.lease_seconds_left = Some(30);
    sim.run_for(2 * RESYNC_PERIOD);
    assert_eq!(sim.lease_seconds_left_at_yield, Some(30));
}

#[test]
fn an_unreadable_lease_causes_one_warning() {
    let mut sim = publisher_with_driver();
    sim.server.state = ServerState::Forbidding;
    sim.run_for(5 * RESYNC_PERIOD);
    assert_eq!(
        sim.warnings,
        ["cannot read the Lease to check for a running kubelet: forbidden"]
    );
    assert_eq!(sim.plan.status().outage, None);
}
