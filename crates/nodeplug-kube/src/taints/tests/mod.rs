//! The plan and its patches, in the [`simulation`].

mod histories;
mod simulation;
mod task;

use std::time::Duration;

use super::Rule;
use crate::api::error::ApiError;
use simulation::{KEYS, Kind, Simulation};

const A: &str = KEYS[0];
const MINUTE: Duration = Duration::from_secs(60);

/// A cluster in which the node `n` waits for the driver `a`.
fn with_tainted_node() -> Simulation {
    let mut cluster = Simulation::new(1);
    cluster.create_node("n", &[A]);
    cluster.run(MINUTE);
    cluster
}

#[test]
fn each_taint_goes_at_once_when_its_need_is_met() {
    let mut cluster = Simulation::new(1);
    cluster.create_node("n", &KEYS);
    cluster.set_gpus("n", 0);
    cluster.run(MINUTE);
    assert_eq!(cluster.requests, 0);

    cluster.register("n", &["a"]);
    cluster.run(Duration::ZERO);
    assert_eq!(cluster.keys("n"), KEYS[1..]);

    cluster.set_gpus("n", 1);
    cluster.run(Duration::ZERO);
    assert_eq!(cluster.keys("n"), [KEYS[1], KEYS[3]]);

    cluster.run(MINUTE);
    assert_eq!(cluster.requests, 6);
}

#[test]
fn the_csinode_of_an_earlier_node_is_not_trusted() {
    let mut cluster = with_tainted_node();
    cluster.register("n", &["a"]);

    cluster.create_node("n", &[A]);
    cluster.run(MINUTE);

    assert_eq!(cluster.keys("n"), [A]);
}

#[test]
fn a_taint_that_is_put_back_while_the_watch_is_down_goes_again() {
    let mut cluster = with_tainted_node();
    cluster.register("n", &["a"]);
    cluster.deliver(0, Kind::CsiNode);
    while cluster.answer(0) {}

    cluster.toggle_taint("n", A);
    cluster.expire(0, Kind::Node);
    cluster.run(MINUTE);

    assert!(cluster.keys("n").is_empty());
}

#[test]
fn no_driver_is_called_missing_before_the_csinodes_are_listed() {
    let mut cluster = with_nodes_due(1);
    cluster.create_node("n", &[A]);
    cluster.expire(0, Kind::CsiNode);

    cluster.run(MINUTE);

    assert_eq!(cluster.notices.len(), 1, "{:?}", cluster.notices);
    assert!(cluster.notices[0].starts_with("node n: "));
}

#[test]
fn a_fight_over_a_taint_is_named_and_slowed() {
    let mut cluster = with_tainted_node();
    cluster.register("n", &["a"]);

    for _ in 0..600 {
        cluster.run(MINUTE / 600);
        if cluster.keys("n").is_empty() {
            cluster.toggle_taint("n", A);
        }
    }

    assert!(cluster.requests <= 3 * (10 + 6), "{}", cluster.requests);
    assert!(cluster.warnings[0].contains("puts them back"));
}

fn with_nodes_due(count: usize) -> Simulation {
    let mut cluster = Simulation::new(1);
    for index in 0..count {
        cluster.create_node(&index.to_string(), &[A]);
        cluster.register(&index.to_string(), &["a"]);
    }
    cluster
}

#[test]
fn a_thousand_nodes_at_once_take_50_requests_a_second() {
    let mut cluster = with_nodes_due(1000);

    cluster.run(MINUTE / 6);
    assert!(
        (590..=603).contains(&cluster.requests),
        "{}",
        cluster.requests
    );

    cluster.run(MINUTE);
    assert_eq!(cluster.copies[0].plan.counts().removals, 1000);
    assert_eq!(cluster.copies[0].plan.counts().tainted_nodes, 0);
}

#[test]
fn in_an_outage_each_node_backs_off_and_is_logged_once() {
    let mut cluster = with_nodes_due(100);
    cluster.failure = Some(ApiError::Unavailable("down".into()));

    cluster.run(10 * MINUTE);

    assert!(cluster.requests <= 100 * (5 + 20), "{}", cluster.requests);
    assert_eq!(cluster.warnings.len(), 100);
    assert!(cluster.copies[0].plan.problem().unwrap().ends_with("down"));

    cluster.failure = None;
    cluster.run(MINUTE);
    assert_eq!(cluster.copies[0].plan.counts().removals, 100);
}

#[test]
fn a_node_that_keeps_failing_holds_up_no_other() {
    let mut cluster = with_nodes_due(1);
    cluster.failure = Some(ApiError::Unavailable("its webhook is down".into()));
    cluster.run(MINUTE);
    cluster.failure = None;

    cluster.create_node("n", &[A]);
    cluster.register("n", &["a"]);
    cluster.run(Duration::ZERO);

    assert!(cluster.keys("n").is_empty());
}

#[test]
fn a_deleted_node_is_forgotten_also_if_it_goes_between_watches() {
    for is_watch_down in [false, true] {
        let mut cluster = with_nodes_due(1);
        cluster.failure = Some(ApiError::Rejected("forbidden".into()));
        cluster.run(MINUTE);

        cluster.delete(Kind::Node, "0");
        if is_watch_down {
            cluster.expire(0, Kind::Node);
        }
        cluster.run(Duration::ZERO);

        let plan = &cluster.copies[0].plan;
        assert_eq!((plan.counts().nodes, plan.counts().tainted_nodes), (0, 0));
        assert_eq!(
            (plan.problem(), plan.next_deadline(cluster.now)),
            (None, None)
        );
    }
}

#[test]
fn the_pause_of_a_429_is_kept_in_full() {
    let mut cluster = with_nodes_due(1);
    cluster.failure = Some(ApiError::Throttled(2 * MINUTE));

    cluster.run(2 * MINUTE - Duration::from_secs(1));

    assert_eq!(cluster.requests, 1);
}

#[test]
fn a_lasting_refusal_is_a_problem_until_it_ends() {
    let mut cluster = with_nodes_due(1);
    cluster.failure = Some(ApiError::Rejected("forbidden".into()));
    cluster.run(10 * MINUTE);
    assert_eq!(cluster.warnings.len(), 1);
    assert!(
        cluster.copies[0]
            .plan
            .problem()
            .unwrap()
            .contains("forbidden")
    );

    cluster.failure = None;
    cluster.run(MINUTE / 2);

    assert_eq!(cluster.copies[0].plan.problem(), None);
}

#[test]
fn a_race_that_is_lost_to_another_copy_gives_no_warning() {
    let mut cluster = Simulation::new(2);
    cluster.create_node("n", &[A]);
    cluster.run(MINUTE);
    cluster.register("n", &["a"]);

    for copy in 0..2 {
        cluster.deliver(copy, Kind::CsiNode);
        while cluster.answer(copy) {}
    }
    cluster.run(MINUTE);

    assert_eq!(cluster.copies[1].plan.counts().failures, 1);
    assert!(cluster.warnings.is_empty());
}

#[test]
fn a_rule_that_could_never_hold_is_refused() {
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
