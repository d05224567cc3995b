//! Tests of the `Plan` state machine and its patches. They run in the [`simulation`].

mod histories;
mod simulation;
mod task;

use std::time::Duration;

use super::Rule;
use nodeplug_kube::api::{Error as ApiError, ErrorKind};
use simulation::{Kind, Simulation, TAINT_KEYS};

const TAINT_A: &str = TAINT_KEYS[0];
const MINUTE: Duration = Duration::from_secs(60);

/// Returns a cluster in which the node `n` waits for the driver `a`.
fn cluster_with_tainted_node() -> Simulation {
    let mut cluster = Simulation::new(1);
    cluster.create_node("n", &[TAINT_A]);
    cluster.run_for(MINUTE);
    cluster
}

#[test]
fn each_taint_is_removed_as_soon_as_its_requirement_is_met() {
    let mut cluster = Simulation::new(1);
    cluster.create_node("n", &TAINT_KEYS);
    cluster.set_gpus("n", 0);
    cluster.run_for(MINUTE);
    assert_eq!(cluster.request_count, 0);

    cluster.register_drivers("n", &["a"]);
    cluster.run_for(Duration::ZERO);
    assert_eq!(cluster.taint_keys("n"), TAINT_KEYS[1..]);

    cluster.set_gpus("n", 1);
    cluster.run_for(Duration::ZERO);
    assert_eq!(cluster.taint_keys("n"), [TAINT_KEYS[1], TAINT_KEYS[3]]);

    cluster.run_for(MINUTE);
    assert_eq!(cluster.request_count, 6);
}

#[test]
fn the_csinode_of_an_earlier_node_with_the_same_name_is_not_trusted() {
    let mut cluster = cluster_with_tainted_node();
    cluster.register_drivers("n", &["a"]);

    cluster.create_node("n", &[TAINT_A]);
    cluster.run_for(MINUTE);

    assert_eq!(cluster.taint_keys("n"), [TAINT_A]);
}

#[test]
fn a_taint_that_is_re_added_while_the_watch_is_down_is_removed_again() {
    let mut cluster = cluster_with_tainted_node();
    cluster.register_drivers("n", &["a"]);
    cluster.deliver_event(0, Kind::CsiNode);
    while cluster.respond(0) {}

    cluster.toggle_taint("n", TAINT_A);
    cluster.expire_watch(0, Kind::Node);
    cluster.run_for(MINUTE);

    assert!(cluster.taint_keys("n").is_empty());
}

#[test]
fn no_driver_is_reported_missing_before_the_csinodes_are_listed() {
    let mut cluster = cluster_with_removable_taints(1);
    cluster.create_node("n", &[TAINT_A]);
    cluster.expire_watch(0, Kind::CsiNode);

    cluster.run_for(MINUTE);

    assert_eq!(cluster.info_lines.len(), 1, "{:?}", cluster.info_lines);
    assert!(cluster.info_lines[0].starts_with("node n: "));
}

#[test]
fn a_taint_that_keeps_returning_causes_a_warning_and_is_rate_limited() {
    let mut cluster = cluster_with_tainted_node();
    cluster.register_drivers("n", &["a"]);

    for _ in 0..600 {
        cluster.run_for(MINUTE / 600);
        if cluster.taint_keys("n").is_empty() {
            cluster.toggle_taint("n", TAINT_A);
        }
    }

    // Each attempt sends 3 requests. A node's budget allows a burst of 10 attempts, and 6 more per
    // minute.
    assert!(
        cluster.request_count <= 3 * (10 + 6),
        "{}",
        cluster.request_count
    );
    assert!(cluster.warnings[0].contains("adds them again"));
}

/// Returns a cluster whose nodes are named `0`, `1` and so on. Each has one taint, whose driver is
/// already registered.
fn cluster_with_removable_taints(node_count: usize) -> Simulation {
    let mut cluster = Simulation::new(1);
    for index in 0..node_count {
        cluster.create_node(&index.to_string(), &[TAINT_A]);
        cluster.register_drivers(&index.to_string(), &["a"]);
    }
    cluster
}

#[test]
fn a_thousand_nodes_are_processed_at_50_requests_a_second() {
    let mut cluster = cluster_with_removable_taints(1000);

    cluster.run_for(MINUTE / 6);
    assert!(
        (590..=603).contains(&cluster.request_count),
        "{}",
        cluster.request_count
    );

    cluster.run_for(MINUTE);
    assert_eq!(cluster.replicas[0].plan.counts().removals, 1000);
    assert_eq!(cluster.replicas[0].plan.counts().tainted_nodes, 0);
}

#[test]
fn in_an_outage_each_node_backs_off_and_is_logged_once() {
    let mut cluster = cluster_with_removable_taints(100);
    cluster.failure = Some(ApiError::new(ErrorKind::Unavailable, "down"));

    cluster.run_for(10 * MINUTE);

    // Each node makes 5 attempts while its back-off grows, and then one every 30 seconds.
    assert!(
        cluster.request_count <= 100 * (5 + 20),
        "{}",
        cluster.request_count
    );
    assert_eq!(cluster.warnings.len(), 100);
    assert!(
        cluster.replicas[0]
            .plan
            .not_ready_reason()
            .unwrap()
            .ends_with("down")
    );

    cluster.failure = None;
    cluster.run_for(MINUTE);
    assert_eq!(cluster.replicas[0].plan.counts().removals, 100);
}

#[test]
fn a_node_that_keeps_failing_does_not_delay_other_nodes() {
    let mut cluster = cluster_with_removable_taints(1);
    cluster.failure = Some(ApiError::new(ErrorKind::Unavailable, "its webhook is down"));
    cluster.run_for(MINUTE);
    cluster.failure = None;

    cluster.create_node("n", &[TAINT_A]);
    cluster.register_drivers("n", &["a"]);
    cluster.run_for(Duration::ZERO);

    assert!(cluster.taint_keys("n").is_empty());
}

#[test]
fn a_deleted_node_is_forgotten_even_if_the_watch_missed_the_deletion() {
    for is_watch_down in [false, true] {
        let mut cluster = cluster_with_removable_taints(1);
        cluster.failure = Some(ApiError::new(ErrorKind::Rejected, "forbidden"));
        cluster.run_for(MINUTE);

        cluster.delete(Kind::Node, "0");
        if is_watch_down {
            cluster.expire_watch(0, Kind::Node);
        }
        cluster.run_for(Duration::ZERO);

        let plan = &cluster.replicas[0].plan;
        assert_eq!((plan.counts().nodes, plan.counts().tainted_nodes), (0, 0));
        assert_eq!(
            (plan.not_ready_reason(), plan.next_deadline(cluster.now)),
            (None, None)
        );
    }
}

#[test]
fn no_request_is_sent_during_the_pause_after_a_429() {
    let mut cluster = cluster_with_removable_taints(1);
    cluster.failure = Some(ApiError::throttled(2 * MINUTE));

    cluster.run_for(2 * MINUTE - Duration::from_secs(1));

    assert_eq!(cluster.request_count, 1);
}

#[test]
fn a_persistent_rejection_is_reported_until_it_ends() {
    let mut cluster = cluster_with_removable_taints(1);
    cluster.failure = Some(ApiError::new(ErrorKind::Rejected, "forbidden"));
    cluster.run_for(10 * MINUTE);
    assert_eq!(cluster.warnings.len(), 1);
    assert!(
        cluster.replicas[0]
            .plan
            .not_ready_reason()
            .unwrap()
            .contains("forbidden")
    );

    cluster.failure = None;
    cluster.run_for(MINUTE / 2);

    assert_eq!(cluster.replicas[0].plan.not_ready_reason(), None);
}

#[test]
fn losing_a_race_to_another_replica_causes_no_warning() {
    let mut cluster = Simulation::new(2);
    cluster.create_node("n", &[TAINT_A]);
    cluster.run_for(MINUTE);
    cluster.register_drivers("n", &["a"]);

    for replica in 0..2 {
        cluster.deliver_event(replica, Kind::CsiNode);
        while cluster.respond(replica) {}
    }
    cluster.run_for(MINUTE);

    assert_eq!(cluster.replicas[1].plan.counts().failures, 1);
    assert!(cluster.warnings.is_empty());
}

#[test]
fn an_invalid_rule_is_rejected() {
    for (text, message) in [
        ("a", "KEY=NAME"),
        ("a=", "driver"),
        ("a=true:NoSchedule", "no effect"),
        ("a b=c", "key of a taint"),
        ("a=kubernetes.io/b", "resource"),
        ("node.kubernetes.io/not-ready=b", "your own key"),
    ] {
        let error = text.parse::<Rule>().unwrap_err().to_string();
        assert!(error.contains(message), "{text}: {error}");
    }
}
