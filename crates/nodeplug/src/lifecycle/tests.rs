use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use super::simulation::{Script, Simulation};
use super::{Action, Cause};
use crate::{Reason, State};

const INSTANT: Duration = Duration::ZERO;
const SECOND: Duration = Duration::from_secs(1);

fn healthy(name: &'static str) -> Script {
    Script {
        name,
        ..Script::default()
    }
}

fn handler_calls(sim: &Simulation) -> Vec<(u64, Action)> {
    let wanted = |action: &Action| {
        matches!(
            action,
            Action::Activate | Action::Suspend | Action::Deregister(_)
        )
    };
    sim.log
        .iter()
        .filter(|(.., action)| wanted(action))
        .map(|(_, id, action)| (*id, action.clone()))
        .collect()
}

fn tries(sim: &Simulation, of: u64) -> Vec<Duration> {
    sim.log
        .iter()
        .filter(|(_, id, action)| *id == of && *action == Action::Identify)
        .map(|(at, ..)| *at)
        .collect()
}

#[test]
fn a_healthy_plugin_needs_no_timer() {
    let mut sim = Simulation::new();
    let id = sim.create("a", healthy("x"));
    sim.run_for(INSTANT);
    assert_eq!(
        (sim.state(id), &sim.heard[&id]),
        (State::Registered, &vec![true])
    );
    assert_eq!(sim.machine.next_deadline(), None);
}

#[test]
fn a_socket_that_does_not_listen_is_retried_from_a_millisecond_to_thirty_seconds() {
    let mut sim = Simulation::new();
    let id = sim.create(
        "a",
        Script {
            dead: true,
            ..healthy("x")
        },
    );
    sim.run_for(SECOND / 10);
    assert_eq!(sim.state(id), State::Pending);
    sim.run_for(300 * SECOND);
    assert_eq!(sim.state(id), State::Unreachable);
    let gaps: Vec<_> = tries(&sim, id)
        .windows(2)
        .map(|pair| pair[1] - pair[0])
        .collect();
    assert!(
        gaps[0] <= SECOND / 1000 && (24 * SECOND..=30 * SECOND).contains(gaps.last().unwrap()),
        "{gaps:?}"
    );

    let fresh = sim.create(
        "a",
        Script {
            dead: true,
            ..healthy("x")
        },
    );
    sim.run_for(SECOND / 1000);
    assert_eq!(
        tries(&sim, fresh).len(),
        2,
        "a new generation has a fresh back-off"
    );
}

#[test]
fn failures_are_told_according_to_their_cause() {
    let mut sim = Simulation::new();
    let [refused, passing, waiting] = [
        ("a", Cause::Refused),
        ("b", Cause::Passing),
        ("c", Cause::Waiting),
    ]
    .map(|(name, cause)| {
        sim.create(
            name,
            Script {
                register: Some(cause),
                ..healthy(name)
            },
        )
    });
    sim.run_for(119 * SECOND);
    assert_eq!(sim.heard, BTreeMap::from([(refused, vec![false])]));
    sim.run_for(600 * SECOND);
    assert_eq!(
        sim.heard,
        BTreeMap::from([(refused, vec![false]), (passing, vec![false])])
    );
    assert_eq!(
        [refused, passing, waiting].map(|id| sim.state(id)),
        [State::Failed, State::Failed, State::Pending]
    );

    sim.plugins
        .values_mut()
        .for_each(|script| script.register = None);
    sim.run_for(SECOND);
    assert_eq!(sim.heard[&waiting], [true]);
    sim.run_for(30 * SECOND);
    assert_eq!(
        [&sim.heard[&refused], &sim.heard[&passing]],
        [&[false, true]; 2]
    );
}

#[test]
fn a_refusal_is_still_shown_after_the_plugin_exits_on_it() {
    let mut sim = Simulation::new();
    let id = sim.create(
        "a",
        Script {
            register: Some(Cause::Refused),
            ..healthy("x")
        },
    );
    sim.run_for(INSTANT);
    sim.script(id).dead = true;
    sim.run_for(60 * SECOND);
    assert_eq!(sim.machine.view(id).unwrap().error, Some("Refused"));
}

#[test]
fn a_crash_suspends_and_a_recovery_activates() {
    let mut sim = Simulation::new();
    let id = sim.create("a", healthy("x"));
    sim.run_for(SECOND);
    sim.script(id).dead = true;
    sim.run_for(SECOND / 100);
    assert_eq!(sim.state(id), State::Unreachable);
    sim.run_for(3600 * SECOND);
    sim.script(id).dead = false;
    sim.run_for(2 * SECOND);
    assert_eq!(
        handler_calls(&sim),
        [
            (id, Action::Activate),
            (id, Action::Suspend),
            (id, Action::Activate)
        ]
    );
    assert_eq!(
        (sim.state(id), &sim.heard[&id]),
        (State::Registered, &vec![true])
    );
}

#[test]
fn a_fallback_takes_over_before_the_newer_instance_is_let_go() {
    let mut sim = Simulation::new();
    let (old, new) = (sim.create("a", healthy("x")), sim.create("b", healthy("x")));
    sim.run_for(INSTANT);
    assert_eq!(sim.serving["x"], new);
    sim.log.clear();
    sim.remove("b");
    sim.run_for(INSTANT);
    assert_eq!(
        handler_calls(&sim),
        [
            (old, Action::Activate),
            (new, Action::Deregister(Reason::Removed))
        ]
    );
}

#[test]
fn a_replaced_instance_serves_until_its_successor_does() {
    let mut sim = Simulation::new();
    let old = sim.create("a", healthy("x"));
    sim.run_for(INSTANT);
    sim.log.clear();
    let new = sim.create("a", healthy("x"));
    sim.run_for(INSTANT);
    assert_eq!(
        handler_calls(&sim),
        [
            (new, Action::Activate),
            (old, Action::Deregister(Reason::Replaced))
        ]
    );

    sim.create(
        "a",
        Script {
            dead: true,
            ..healthy("x")
        },
    );
    sim.run_for(SECOND);
    assert_eq!(sim.serving["x"], new);
    sim.run_for(SECOND);
    assert!(
        sim.registered.is_empty(),
        "a successor that never answers keeps nobody for ever"
    );
}

#[test]
fn a_newcomer_that_fails_displaces_nobody() {
    for cause in [Cause::Refused, Cause::Passing, Cause::Waiting] {
        let mut sim = Simulation::new();
        let old = sim.create("a", healthy("x"));
        sim.create(
            "b",
            Script {
                register: Some(cause),
                ..healthy("x")
            },
        );
        sim.create(
            "c",
            Script {
                activate: Some(cause),
                ..healthy("x")
            },
        );
        sim.run_for(300 * SECOND);
        assert_eq!(sim.serving["x"], old);
        assert_eq!(
            handler_calls(&sim)
                .iter()
                .filter(|(id, _)| *id == old)
                .count(),
            1
        );
    }
}

#[test]
fn a_hanging_retry_gives_way_to_the_other_instances() {
    let mut sim = Simulation::new();
    sim.create("a", healthy("x"));
    let hung = sim.create(
        "b",
        Script {
            register: Some(Cause::Passing),
            ..healthy("x")
        },
    );
    sim.run_for(INSTANT);
    sim.delay(SECOND);
    sim.finish(
        sim.running
            .iter()
            .position(|running| *running == (hung, Action::Identify))
            .unwrap(),
    );
    sim.log.clear();
    sim.remove("a");
    assert!(
        sim.log
            .iter()
            .any(|(_, id, action)| (*id, action) == (hung, &Action::Cancel))
    );
}

#[derive(Debug, Clone)]
enum Step {
    Create(&'static str, &'static str),
    Remove(&'static str),
    Break {
        plugin: usize,
        dead: bool,
        register: Option<Cause>,
        activate: Option<Cause>,
        deaf: bool,
    },
    Finish(usize),
    Delay(u64),
}

fn step() -> impl Strategy<Value = Step> {
    let path = || select(&["a", "b", "c", "d"][..]);
    let cause = || {
        select(
            &[
                None,
                None,
                None,
                Some(Cause::Refused),
                Some(Cause::Passing),
                Some(Cause::Waiting),
            ][..],
        )
    };
    let rarely = || prop::bool::weighted(0.3);
    prop_oneof![
        2 => (path(), select(&["x", "y"][..])).prop_map(|(path, name)| Step::Create(path, name)),
        1 => path().prop_map(Step::Remove),
        3 => (0..4_usize, rarely(), cause(), cause(), rarely())
            .prop_map(|(plugin, dead, register, activate, deaf)| Step::Break { plugin, dead, register, activate, deaf }),
        16 => (0..64_usize).prop_map(Step::Finish),
        3 => select(&[1, 100, 3000, 130_000][..]).prop_map(Step::Delay),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 500, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
    })]

    #[test]
    fn any_history_ends_with_the_live_sockets_registered(steps in prop::collection::vec(step(), 0..200)) {
        let mut sim = Simulation::new();
        for step in steps {
            match step {
                Step::Create(path, name) => drop(sim.create(path, healthy(name))),
                Step::Remove(path) => sim.remove(path),
                Step::Break { plugin, dead, register, activate, deaf } => {
                    if let Some(script) = sim.plugins.values_mut().nth_back(plugin) {
                        *script = Script { name: script.name, dead, register, activate, deaf };
                    }
                }
                Step::Finish(_) if sim.running.is_empty() => {}
                Step::Finish(index) => drop(sim.finish(index % sim.running.len())),
                Step::Delay(millis) => sim.delay(Duration::from_millis(millis)),
            }
        }
        sim.plugins.values_mut().for_each(|script| *script = healthy(script.name));
        sim.run_for(120 * SECOND);

        let live: BTreeSet<_> = sim.on_disk.values().copied().collect();
        prop_assert_eq!(&sim.registered, &live);
        let newest: BTreeMap<_, _> = live.iter().map(|id| (sim.plugins[id].name, *id)).collect();
        prop_assert_eq!(&sim.serving, &newest);
        prop_assert_eq!(sim.machine.next_deadline(), None);
        for id in &live {
            prop_assert_eq!(sim.state(*id), State::Registered);
            prop_assert!(matches!(sim.heard[id][..], [true] | [false, true]), "{:?}", sim.heard[id]);
        }

        ["a", "b", "c", "d"].into_iter().for_each(|path| sim.remove(path));
        sim.run_for(INSTANT);
        prop_assert!(sim.registered.is_empty() && sim.running.is_empty());
        prop_assert!(sim.machine.sockets.is_empty() && sim.machine.names.is_empty());
    }
}
