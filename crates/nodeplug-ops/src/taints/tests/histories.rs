//! A property test over random histories, with two replicas, watches that lag and expire, other
//! writers, and outages.

use std::time::Duration;

use nodeplug_kube::api::{Error as ApiError, ErrorKind};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::simulation::{KEYS, Kind, Simulation};

const NODES: [&str; 2] = ["m", "n"];
const DRIVERS: [&[&str]; 4] = [&[], &["a"], &["b"], &["a", "b"]];

#[derive(Debug, Clone)]
enum Step {
    ReplaceNode(&'static str),
    DeleteCsiNode(&'static str),
    ToggleTaint(&'static str, &'static str),
    Register(&'static str, &'static [&'static str]),
    SetGpus(&'static str, u32),
    Deliver(usize, Kind),
    Expire(usize, Kind),
    Answer(usize),
    SetDown(bool),
    Wait(u64),
}

fn step() -> impl Strategy<Value = Step> {
    let node = || prop::sample::select(&NODES[..]);
    let key = prop::sample::select(&KEYS[..]);
    let drivers = prop::sample::select(&DRIVERS[..]);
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
        2 => (node(), drivers).prop_map(|(node, drivers)| Step::Register(node, drivers)),
        2 => (node(), 0..2_u32).prop_map(|(node, count)| Step::SetGpus(node, count)),
        20 => watch().prop_map(|(replica, kind)| Step::Deliver(replica, kind)),
        1 => watch().prop_map(|(replica, kind)| Step::Expire(replica, kind)),
        10 => (0..2_usize).prop_map(Step::Answer),
        1 => prop::bool::weighted(0.2).prop_map(Step::SetDown),
        2 => (0..5000_u64).prop_map(Step::Wait),
    ]
}

fn perform(cluster: &mut Simulation, step: Step) {
    match step {
        Step::ReplaceNode(node) => {
            cluster.delete(Kind::Node, node);
            cluster.create_node(node, &KEYS);
        }
        Step::DeleteCsiNode(node) => cluster.delete(Kind::CsiNode, node),
        Step::ToggleTaint(node, key) => cluster.toggle_taint(node, key),
        Step::Register(node, drivers) => cluster.register(node, drivers),
        Step::SetGpus(node, count) => cluster.set_gpus(node, count),
        Step::Deliver(replica, kind) => {
            cluster.deliver(replica, kind);
        }
        Step::Expire(replica, kind) => cluster.expire(replica, kind),
        Step::Answer(replica) => {
            cluster.answer(replica);
        }
        Step::SetDown(true) => {
            cluster.failure = Some(ApiError::new(ErrorKind::Unavailable, "down"))
        }
        Step::SetDown(false) => cluster.failure = None,
        Step::Wait(millis) => cluster.wait(Duration::from_millis(millis)),
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 300,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    /// The simulation itself checks that no taint is removed early, and no unrelated taint at all.
    #[test]
    fn exactly_the_due_taints_are_removed(steps in prop::collection::vec(step(), 0..300)) {
        let mut cluster = Simulation::new(2);
        for node in NODES {
            cluster.create_node(node, &KEYS);
        }
        cluster.run(Duration::ZERO);
        for step in steps {
            perform(&mut cluster, step);
        }

        cluster.failure = None;
        cluster.run(Duration::from_secs(60));

        for node in NODES {
            prop_assert_eq!(cluster.overdue(node), Vec::<String>::new());
        }
        for replica in &cluster.replicas {
            prop_assert_eq!(replica.plan.problem(), None);
            prop_assert_eq!(replica.plan.next_deadline(cluster.now), None);
        }
    }
}
