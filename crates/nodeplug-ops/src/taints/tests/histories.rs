//! A property test over random sequences of cluster events. They involve two replicas, watches that
//! lag and expire, other writers, and API server outages.

use std::time::Duration;

use nodeplug_kube::api::{Error as ApiError, ErrorKind};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::simulation::{Kind, Simulation, TAINT_KEYS};

const NODES: [&str; 2] = ["m", "n"];
const DRIVER_SETS: [&[&str]; 4] = [&[], &["a"], &["b"], &["a", "b"]];

#[derive(Debug, Clone)]
enum Step {
    ReplaceNode(&'static str),
    DeleteCsiNode(&'static str),
    ToggleTaint(&'static str, &'static str),
    RegisterDrivers(&'static str, &'static [&'static str]),
    SetGpus(&'static str, u32),
    DeliverEvent(usize, Kind),
    ExpireWatch(usize, Kind),
    Respond(usize),
    SetApiServerDown(bool),
    AdvanceMillis(u64),
}

fn any_step() -> impl Strategy<Value = Step> {
    let node = || prop::sample::select(&NODES[..]);
    let key = prop::sample::select(&TAINT_KEYS[..]);
    let drivers = prop::sample::select(&DRIVER_SETS[..]);
    let watch = || {
        (
            0..2_usize,
            prop::sample::select(&[Kind::Node, Kind::CsiNode][..]),
        )
    };
    prop_oneof![
        1 => node().prop_map(Step::ReplaceNode),
        1 => node().prop_map(Step::DeleteCsiNode),
        3 => (node(), key).prop_map(|(node, key)| Step::ToggleTaint(node, key)),
        2 => (node(), drivers).prop_map(|(node, drivers)| Step::RegisterDrivers(node, drivers)),
        2 => (node(), 0..2_u32).prop_map(|(node, count)| Step::SetGpus(node, count)),
        20 => watch().prop_map(|(replica, kind)| Step::DeliverEvent(replica, kind)),
        1 => watch().prop_map(|(replica, kind)| Step::ExpireWatch(replica, kind)),
        10 => (0..2_usize).prop_map(Step::Respond),
        1 => prop::bool::weighted(0.2).prop_map(Step::SetApiServerDown),
        2 => (0..5000_u64).prop_map(Step::AdvanceMillis),
    ]
}

fn perform(cluster: &mut Simulation, step: Step) {
    match step {
        Step::ReplaceNode(node) => {
            cluster.delete(Kind::Node, node);
            cluster.create_node(node, &TAINT_KEYS);
        }
        Step::DeleteCsiNode(node) => cluster.delete(Kind::CsiNode, node),
        Step::ToggleTaint(node, key) => cluster.toggle_taint(node, key),
        Step::RegisterDrivers(node, drivers) => cluster.register_drivers(node, drivers),
        Step::SetGpus(node, count) => cluster.set_gpus(node, count),
        Step::DeliverEvent(replica, kind) => {
            cluster.deliver_event(replica, kind);
        }
        Step::ExpireWatch(replica, kind) => cluster.expire_watch(replica, kind),
        Step::Respond(replica) => {
            cluster.respond(replica);
        }
        Step::SetApiServerDown(true) => {
            cluster.failure = Some(ApiError::new(ErrorKind::Unavailable, "down"))
        }
        Step::SetApiServerDown(false) => cluster.failure = None,
        Step::AdvanceMillis(millis) => cluster.advance_clock(Duration::from_millis(millis)),
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 300,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    /// The simulation itself checks that no taint is removed early, and that no unrelated taint is
    /// ever removed.
    #[test]
    fn exactly_the_due_taints_are_removed(steps in prop::collection::vec(any_step(), 0..300)) {
        let mut cluster = Simulation::new(2);
        for node in NODES {
            cluster.create_node(node, &TAINT_KEYS);
        }
        cluster.run_for(Duration::ZERO);
        for step in steps {
            perform(&mut cluster, step);
        }

        cluster.failure = None;
        cluster.run_for(Duration::from_secs(60));

        for node in NODES {
            prop_assert_eq!(cluster.overdue_taints(node), Vec::<String>::new());
        }
        for replica in &cluster.replicas {
            prop_assert_eq!(replica.plan.not_ready_reason(), None);
            prop_assert_eq!(replica.plan.next_deadline(cluster.now), None);
        }
    }
}
