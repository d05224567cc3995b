//! Tests of the state machine on a simulated clock: one for each rule, and then random histories.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use super::messages::Action;
use super::simulation::{Script, Simulation};
use crate::model::{FailureKind, Generation, Reason, State};

const MILLISECOND: Duration = Duration::from_millis(1);
const SECOND: Duration = Duration::from_secs(1);

/// Returns the logged handler calls that affect which instance serves: every handler call except
/// `Register`.
fn logged_serving_calls(sim: &Simulation) -> Vec<(Generation, Action)> {
    let mut calls = Vec::new();
    for logged in &sim.log {
        if let Action::Activate | Action::Suspend | Action::Deregister(_) = logged.action {
            calls.push((logged.id, logged.action.clone()));
        }
    }
    calls
}

/// Returns the times at which an action was requested for a generation.
fn request_times(sim: &Simulation, id: Generation, action: Action) -> Vec<Duration> {
    sim.log
        .iter()
        .filter(|logged| logged.id == id && logged.action == action)
        .map(|logged| logged.at)
        .collect()
}

#[test]
fn a_healthy_plugin_needs_no_timer() {
    let mut sim = Simulation::new();
    let id = sim.create("a", Script::healthy("x"));
    sim.settle();
    assert_eq!(sim.state(id), State::Registered);
    assert_eq!(sim.acknowledged[&id], [true]);
    assert_eq!(sim.machine.next_deadline(), None);
}

#[test]
fn a_socket_that_does_not_listen_is_pending_before_it_is_unreachable() {
    let mut sim = Simulation::new();
    let id = sim.create("a", Script::dead("x"));
    sim.run_for(100 * MILLISECOND);
    assert_eq!(sim.state(id), State::Pending);
    sim.run_for(300 * SECOND);
    assert_eq!(sim.state(id), State::Unreachable);
}

#[test]
fn the_connect_back_off_grows_from_a_millisecond_to_thirty_seconds() {
    let mut sim = Simulation::new();
    let id = sim.create("a", Script::dead("x"));
    sim.run_for(300 * SECOND);
    let attempt_times = request_times(&sim, id, Action::GetInfo);
    let gaps: Vec<_> = attempt_times
        .windows(2)
        .map(|pair| pair[1] - pair[0])
        .collect();
    assert!(gaps[0] <= MILLISECOND, "{gaps:?}");
    let last_gap = gaps.last().unwrap();
    assert!((24 * SECOND..=30 * SECOND).contains(last_gap), "{gaps:?}");
}

#[test]
fn a_new_socket_at_the_same_path_has_a_fresh_back_off() {
    let mut sim = Simulation::new();
    sim.create("a", Script::dead("x"));
    sim.run_for(300 * SECOND);
    let fresh = sim.create("a", Script::dead("x"));
    sim.run_for(MILLISECOND);
    assert_eq!(request_times(&sim, fresh, Action::GetInfo).len(), 2);
}

#[test]
fn a_refusal_is_reported_immediately_and_only_once() {
    let mut sim = Simulation::new();
    let id = sim.create("a", Script::failing_register("x", FailureKind::Refused));
    sim.settle();
    assert_eq!(sim.acknowledged[&id], [false]);
    sim.run_for(720 * SECOND);
    assert_eq!(sim.acknowledged[&id], [false]);
    assert_eq!(sim.state(id), State::Failed);
}

#[test]
fn a_transient_failure_is_reported_only_after_two_minutes() {
    let mut sim = Simulation::new();
    let id = sim.create("a", Script::failing_register("x", FailureKind::Transient));
    sim.run_for(119 * SECOND);
    assert!(sim.acknowledged.is_empty());
    sim.run_for(600 * SECOND);
    assert_eq!(sim.acknowledged[&id], [false]);
    assert_eq!(sim.state(id), State::Failed);
}

#[test]
fn a_waiting_plugin_stays_pending_and_is_not_notified() {
    let mut sim = Simulation::new();
    let id = sim.create("a", Script::failing_register("x", FailureKind::Waiting));
    sim.run_for(720 * SECOND);
    assert!(sim.acknowledged.is_empty());
    assert_eq!(sim.state(id), State::Pending);
}

#[test]
fn a_waiting_plugin_registers_within_a_second_after_its_dependency_is_ready() {
    let mut sim = Simulation::new();
    let id = sim.create("a", Script::failing_register("x", FailureKind::Waiting));
    sim.run_for(720 * SECOND);
    sim.repair_all();
    sim.run_for(SECOND);
    assert_eq!(sim.acknowledged[&id], [true]);
}

#[test]
fn a_plugin_notified_of_a_failure_is_notified_of_its_later_success() {
    for kind in [FailureKind::Refused, FailureKind::Transient] {
        let mut sim = Simulation::new();
        let id = sim.create("a", Script::failing_register("x", kind));
        sim.run_for(720 * SECOND);
        sim.repair_all();
        sim.run_for(30 * SECOND);
        assert_eq!(sim.acknowledged[&id], [false, true], "{kind:?}");
    }
}

#[test]
fn a_refusal_is_still_shown_after_the_refused_plugin_exits() {
    let mut sim = Simulation::new();
    let id = sim.create("a", Script::failing_register("x", FailureKind::Refused));
    sim.settle();
    sim.script_mut(id).dead = true;
    sim.run_for(60 * SECOND);
    assert_eq!(sim.machine.view(id).unwrap().error, Some("Refused"));
}

#[test]
fn an_instance_is_suspended_when_it_crashes_and_activated_when_it_recovers() {
    let mut sim = Simulation::new();
    let id = sim.create("a", Script::healthy("x"));
    sim.run_for(SECOND);

    sim.script_mut(id).dead = true;
    sim.run_for(10 * MILLISECOND);
    assert_eq!(sim.state(id), State::Unreachable);
    sim.run_for(3600 * SECOND);

    sim.script_mut(id).dead = false;
    sim.run_for(2 * SECOND);
    let expected = [
        (id, Action::Activate),
        (id, Action::Suspend),
        (id, Action::Activate),
    ];
    assert_eq!(logged_serving_calls(&sim), expected);
    assert_eq!(sim.state(id), State::Registered);
    assert_eq!(sim.acknowledged[&id], [true]);
}

#[test]
fn a_standby_takes_over_before_the_newer_instance_is_deregistered() {
    let mut sim = Simulation::new();
    let old = sim.create("a", Script::healthy("x"));
    let new = sim.create("b", Script::healthy("x"));
    sim.settle();
    assert_eq!(sim.serving["x"], new);

    sim.log.clear();
    sim.remove("b");
    sim.settle();
    let expected = [
        (old, Action::Activate),
        (new, Action::Deregister(Reason::Removed)),
    ];
    assert_eq!(logged_serving_calls(&sim), expected);
}

#[test]
fn a_replaced_instance_serves_until_its_successor_is_activated() {
    let mut sim = Simulation::new();
    let old = sim.create("a", Script::healthy("x"));
    sim.settle();

    sim.log.clear();
    let new = sim.create("a", Script::healthy("x"));
    sim.settle();
    let expected = [
        (new, Action::Activate),
        (old, Action::Deregister(Reason::Replaced)),
    ];
    assert_eq!(logged_serving_calls(&sim), expected);
}

#[test]
fn a_replaced_instance_waits_two_seconds_for_a_successor_that_never_answers() {
    let mut sim = Simulation::new();
    let old = sim.create("a", Script::healthy("x"));
    sim.settle();

    sim.create("a", Script::dead("x"));
    sim.run_for(SECOND);
    assert_eq!(sim.serving["x"], old);
    sim.run_for(SECOND);
    assert!(sim.registered.is_empty());
}

#[test]
fn a_failing_new_instance_does_not_displace_the_active_one() {
    for kind in [
        FailureKind::Refused,
        FailureKind::Transient,
        FailureKind::Waiting,
    ] {
        let mut sim = Simulation::new();
        let old = sim.create("a", Script::healthy("x"));
        sim.create("b", Script::failing_register("x", kind));
        sim.create("c", Script::failing_activate("x", kind));
        sim.run_for(300 * SECOND);

        assert_eq!(sim.serving["x"], old, "{kind:?}");
        let mut calls = logged_serving_calls(&sim);
        calls.retain(|(id, _)| *id == old);
        assert_eq!(calls, [(old, Action::Activate)], "{kind:?}");
    }
}

#[test]
fn a_hung_retry_is_cancelled_when_another_instance_needs_a_call() {
    let mut sim = Simulation::new();
    sim.create("a", Script::healthy("x"));
    let hung = sim.create("b", Script::failing_register("x", FailureKind::Transient));
    sim.settle();

    // The retry completes `GetInfo`, and then `register` stays in flight.
    sim.stall_for(SECOND);
    let get_info = (hung, Action::GetInfo);
    let index = sim.running.iter().position(|action| *action == get_info);
    sim.finish(index.unwrap());

    sim.log.clear();
    sim.remove("a");
    assert_eq!(request_times(&sim, hung, Action::Cancel).len(), 1);
}

#[test]
fn an_instance_with_a_new_endpoint_is_activated_again_without_being_suspended() {
    let mut sim = Simulation::new();
    let id = sim.create("a", Script::healthy("x"));
    sim.settle();
    sim.log.clear();

    sim.script_mut(id).has_new_endpoint = true;
    sim.run_for(SECOND);

    assert_eq!(logged_serving_calls(&sim), [(id, Action::Activate)]);
}

#[test]
fn a_standby_with_a_new_endpoint_stays_a_standby() {
    let mut sim = Simulation::new();
    let standby = sim.create("a", Script::healthy("x"));
    sim.create("b", Script::healthy("x"));
    sim.settle();
    sim.log.clear();

    sim.script_mut(standby).has_new_endpoint = true;
    sim.run_for(SECOND);

    assert_eq!(logged_serving_calls(&sim), []);
}

#[test]
fn an_activation_is_asked_to_yield_when_a_new_instance_is_waiting() {
    let mut sim = Simulation::new();
    let hung = sim.create("a", Script::healthy("x"));
    while !sim.running.contains(&(hung, Action::Activate)) {
        sim.finish(0);
    }
    assert_eq!(request_times(&sim, hung, Action::RequestYield).len(), 0);

    sim.create("b", Script::healthy("x"));
    sim.finish(sim.running.len() - 1);

    assert_eq!(request_times(&sim, hung, Action::RequestYield).len(), 1);
}

const PATHS: &[&str] = &["a", "b", "c", "d"];
const NAMES: &[&str] = &["x", "y"];

/// One step of a random history.
#[derive(Debug, Clone)]
enum Step {
    Create {
        path: &'static str,
        name: &'static str,
    },
    Remove {
        path: &'static str,
    },
    /// Changes a plugin's script but keeps its name. `age` selects the plugin, counting back from
    /// the newest, which is 0.
    ChangeScript {
        age: usize,
        script: Script,
    },
    /// Finishes the running action at this index, modulo the number of running actions.
    FinishAction(usize),
    Stall(Duration),
}

impl Step {
    fn apply(self, sim: &mut Simulation) {
        match self {
            Self::Create { path, name } => {
                sim.create(path, Script::healthy(name));
            }
            Self::Remove { path } => sim.remove(path),
            Self::ChangeScript { age, mut script } => {
                if let Some(current) = sim.scripts.values_mut().nth_back(age) {
                    script.name = current.name;
                    *current = script;
                }
            }
            Self::FinishAction(pick) => {
                if let Some(index) = pick.checked_rem(sim.running.len())
                    && sim.can_finish(index)
                {
                    sim.finish(index);
                }
            }
            Self::Stall(time) => sim.stall_for(time),
        }
    }
}

fn any_failure() -> impl Strategy<Value = Option<FailureKind>> {
    let kinds = select(
        &[
            FailureKind::Refused,
            FailureKind::Transient,
            FailureKind::Waiting,
        ][..],
    );
    prop::option::weighted(0.5, kinds)
}

prop_compose! {
    fn any_script()(
        dead in prop::bool::weighted(0.3),
        register_fails in any_failure(),
        activate_fails in any_failure(),
        notify_fails in prop::bool::weighted(0.3),
        has_new_endpoint in prop::bool::weighted(0.3),
    ) -> Script {
        Script { name: "", dead, register_fails, activate_fails, notify_fails, has_new_endpoint }
    }
}

fn any_step() -> impl Strategy<Value = Step> {
    // Each value exceeds some of the state machine's delays, and the last exceeds all of them.
    let millis = select(&[1, 100, 3000, 130_000][..]);
    prop_oneof![
        2 => (select(PATHS), select(NAMES)).prop_map(|(path, name)| Step::Create { path, name }),
        1 => select(PATHS).prop_map(|path| Step::Remove { path }),
        3 => (0..4_usize, any_script()).prop_map(|(age, script)| Step::ChangeScript { age, script }),
        16 => (0..64_usize).prop_map(Step::FinishAction),
        3 => millis.prop_map(|millis| Step::Stall(Duration::from_millis(millis))),
    ]
}

fn any_history() -> impl Strategy<Value = Vec<Step>> {
    prop::collection::vec(any_step(), 0..200)
}

/// Runs a history, then makes every plugin healthy and allows time for the plugins to register.
fn run_history_and_repair(history: Vec<Step>) -> Simulation {
    let mut sim = Simulation::new();
    for step in history {
        step.apply(&mut sim);
    }
    sim.repair_all();
    sim.run_for(120 * SECOND);
    sim
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 500,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    })]

    #[test]
    fn any_history_ends_with_the_live_sockets_registered(history in any_history()) {
        let sim = run_history_and_repair(history);

        let live: BTreeSet<_> = sim.on_disk.values().copied().collect();
        prop_assert_eq!(&sim.registered, &live);
        prop_assert_eq!(sim.machine.next_deadline(), None);
        let mut newest = BTreeMap::new();
        for &id in &live {
            prop_assert_eq!(sim.state(id), State::Registered);
            let acknowledged = &sim.acknowledged[&id];
            prop_assert!(matches!(acknowledged[..], [true] | [false, true]), "{:?}", acknowledged);
            newest.insert(sim.scripts[&id].name, id);
        }
        prop_assert_eq!(&sim.serving, &newest);
    }

    #[test]
    fn removing_the_sockets_after_any_history_frees_all_state(history in any_history()) {
        let mut sim = run_history_and_repair(history);

        for path in PATHS {
            sim.remove(path);
        }
        sim.settle();
        prop_assert!(sim.registered.is_empty());
        prop_assert!(sim.running.is_empty());
        prop_assert!(sim.machine.sockets.is_empty());
        prop_assert!(sim.machine.names.is_empty());
    }
}
