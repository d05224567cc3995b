//! A seeded property test that the cluster converges to the host's state after any sequence of
//! events.
//!
//! Along the way, the simulation checks each answer and each write.

use std::time::Duration;

use proptest::collection::{btree_map, vec};
use proptest::option;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use serde_json::json;

use super::set_label;
use crate::publish::plan::simulation::{
    BANNED_ID, Condition, NODE_IDS, ORPHAN_GRACE, RESOURCE, RESTRICTED_LABEL, RESYNC_PERIOD,
    Simulation,
};
use crate::publish::plan::{Answer, DeviceCount, Entry, ObjectKind};

// The sets are small, so that drivers and other writers often conflict.
const NAMES: &[&str] = &["a", "b", "c", "d"];
const NODE_ID_CHOICES: &[&str] = &["1", "1", "1", "2", BANNED_ID];
const LABEL_KEYS: &[&str] = &["zone", "region", RESTRICTED_LABEL];
const LABEL_VALUES: &[&str] = &["east", "east", "west"];
const KINDS: &[ObjectKind] = &[ObjectKind::Node, ObjectKind::CsiNode];
const CONDITIONS: &[Condition] = &[
    Condition::Healthy,
    Condition::Healthy,
    Condition::Healthy,
    Condition::Down,
    Condition::LosingReplies,
    Condition::Forbidding,
    Condition::Throttling(Duration::from_secs(20)),
];

#[derive(Debug, Clone)]
enum Event {
    // Events on the host.
    Propose(&'static str, Entry),
    Withdraw(&'static str),
    ChangeLimit(&'static str, Option<i32>),
    CountDevices(usize),
    Unreachable(&'static str),
    SyncHost,
    CompleteBatch,
    Restart,
    // Changes by other writers.
    SetLabel(&'static str, Option<&'static str>),
    /// Sets a new driver's labels just after the objects have been read for its proposal.
    RaceForLabels(&'static str, Entry),
    AddFields(ObjectKind, u8),
    AddOwner,
    DamageAnnotation,
    ClearEntries,
    Delete(ObjectKind),
    CreateNode,
    // The connection to the API server, and the clock.
    SetCondition(Condition),
    Steps(usize),
    DeliverWatchEvents,
    Delay(Duration),
    Run(Duration),
}

fn any_entry() -> impl Strategy<Value = Entry> {
    let key = select(LABEL_KEYS).prop_map(String::from);
    let value = select(LABEL_VALUES).prop_map(String::from);
    let parts = (
        select(NODE_ID_CHOICES),
        option::of(1..3),
        btree_map(key, value, 0..3),
    );
    parts.prop_map(|(node_id, max_volumes, topology)| Entry {
        node_id: node_id.into(),
        max_volumes,
        topology,
    })
}

fn any_event() -> impl Strategy<Value = Event> {
    let name = || select(NAMES);
    let duration = || select(&[50, 3000, 130_000][..]).prop_map(Duration::from_millis);
    let label = (select(LABEL_KEYS), option::of(select(LABEL_VALUES)));
    prop_oneof![
        10 => (name(), any_entry()).prop_map(|(name, entry)| Event::Propose(name, entry)),
        3 => name().prop_map(Event::Withdraw),
        2 => (name(), option::of(1..3)).prop_map(|(name, limit)| Event::ChangeLimit(name, limit)),
        1 => (1..4_usize).prop_map(Event::CountDevices),
        1 => name().prop_map(Event::Unreachable),
        2 => Just(Event::SyncHost),
        5 => Just(Event::CompleteBatch),
        1 => Just(Event::Restart),
        4 => label.prop_map(|(key, value)| Event::SetLabel(key, value)),
        2 => (name(), any_entry()).prop_map(|(name, entry)| Event::RaceForLabels(name, entry)),
        4 => (select(KINDS), any::<u8>()).prop_map(|(kind, n)| Event::AddFields(kind, n)),
        1 => Just(Event::AddOwner),
        1 => Just(Event::DamageAnnotation),
        1 => Just(Event::ClearEntries),
        1 => select(KINDS).prop_map(Event::Delete),
        3 => Just(Event::CreateNode),
        3 => select(CONDITIONS).prop_map(Event::SetCondition),
        20 => (1..6_usize).prop_map(Event::Steps),
        4 => Just(Event::DeliverWatchEvents),
        4 => duration().prop_map(Event::Delay),
        2 => duration().prop_map(Event::Run),
    ]
}

fn apply(sim: &mut Simulation, event: Event) {
    match event {
        Event::Propose(name, entry) => sim.propose(name, entry),
        Event::Withdraw(name) => sim.withdraw(name),
        Event::ChangeLimit(name, limit) => sim.change_limit(name, limit),
        Event::CountDevices(capacity) => {
            sim.count_devices(DeviceCount {
                capacity,
                allocatable: capacity - 1,
            });
        }
        Event::Unreachable(name) => {
            sim.unreachable.insert(name.into());
        }
        Event::SyncHost => sim.sync_host(),
        Event::CompleteBatch => sim.complete_batch(),
        Event::Restart => sim.restart(),
        Event::SetLabel(key, value) => set_label(sim, key, value),
        Event::RaceForLabels(name, entry) => {
            sim.settle();
            sim.propose(name, entry.clone());
            sim.complete_batch();
            sim.step();
            for key in entry.topology.keys() {
                set_label(sim, key, Some("west"));
            }
        }
        Event::AddFields(kind, n) => {
            let annotations = json!({"theirs": n.to_string()});
            let patch = json!({"metadata": {"annotations": annotations}, "spec": {"unknown": n}});
            sim.server.edit(kind, &patch);
        }
        Event::AddOwner => {
            let patch = json!({"metadata": {"ownerReferences": [{"kind": "Machine", "uid": "m"}]}});
            sim.server.edit(ObjectKind::CsiNode, &patch);
        }
        Event::DamageAnnotation => {
            let patch = json!({"metadata": {"annotations": {NODE_IDS: "junk"}}});
            sim.server.edit(ObjectKind::Node, &patch);
        }
        Event::ClearEntries => sim
            .server
            .edit(ObjectKind::CsiNode, &json!({"spec": {"drivers": null}})),
        Event::Delete(kind) => sim.server.delete(kind),
        Event::CreateNode => sim.server.create_node(),
        Event::SetCondition(condition) => sim.server.condition = condition,
        Event::Steps(count) => {
            for _ in 0..count {
                sim.step();
            }
        }
        Event::DeliverWatchEvents => sim.deliver_watch_events(),
        Event::Delay(duration) => sim.delay(duration),
        Event::Run(duration) => sim.run_for(duration),
    }
}

/// Ends every outage, and waits until the orphan grace period is over.
fn heal(sim: &mut Simulation) {
    sim.server.condition = Condition::Healthy;
    sim.server.create_node();
    sim.unreachable.clear();
    sim.sync_host();
    sim.run_for(ORPHAN_GRACE + 2 * RESYNC_PERIOD);
    // A refused driver may have proposed again at the last moment.
    sim.complete_batch();
    sim.settle();
}

/// Returns whether the driver's own entry is the reason that it cannot be published.
fn is_at_fault(sim: &Simulation, name: &str, entry: &Entry) -> bool {
    if entry.node_id == BANNED_ID {
        return true;
    }
    let labels = sim.view().labels();
    for (key, value) in &entry.topology {
        match labels.get(key) {
            Some(present) if present != value => return true,
            None if key == RESTRICTED_LABEL => return true,
            _ => {}
        }
        for (other, driver) in &sim.drivers {
            if other != name
                && let Some(published) = &driver.published
                && published
                    .topology
                    .get(key)
                    .is_some_and(|theirs| theirs != value)
            {
                return true;
            }
        }
    }
    false
}

fn assert_each_driver_has_the_right_answer(sim: &Simulation) {
    assert!(sim.open.is_empty(), "never answered: {:?}", sim.open);
    for (name, driver) in &sim.drivers {
        match &driver.answer {
            Some(Answer::Published) => {}
            Some(Answer::Refused(reason)) => {
                assert!(
                    is_at_fault(sim, name, &driver.wanted),
                    "{name} was refused but is not at fault: {reason}"
                );
            }
            other => panic!("{name} is still waiting: {other:?}"),
        }
    }
}

fn assert_the_cluster_matches_the_host(sim: &Simulation) {
    let view = sim.view();
    let mut published = Vec::new();
    for (name, driver) in &sim.drivers {
        let Some(entry) = &driver.published else {
            continue;
        };
        published.push(name.as_str());
        assert!(view.shows(name, entry), "{name} is not in {view:#?}");
        for (key, value) in &entry.topology {
            let is_about_driver = |warning: &String| warning.starts_with(&format!("{name}: "));
            let is_set = view.labels().get(key) == Some(value);
            assert!(
                is_set || sim.plan.status().warnings.iter().any(is_about_driver),
                "{name} lacks {key}"
            );
        }
    }
    assert_eq!(view.drivers(), published);
    assert_eq!(Vec::from_iter(view.node_ids().into_keys()), published);

    let owners = view.csinode["metadata"]["ownerReferences"]
        .as_array()
        .unwrap();
    let nodes = owners.iter().filter(|owner| owner["kind"] == "Node");
    let uids: Vec<_> = nodes.map(|owner| &owner["uid"]).collect();
    assert_eq!(uids, [&view.node["metadata"]["uid"]]);

    if let Some(count) = sim.devices {
        assert_eq!(
            view.node["status"]["capacity"][RESOURCE],
            count.capacity.to_string()
        );
        assert_eq!(
            view.node["status"]["allocatable"][RESOURCE],
            count.allocatable.to_string()
        );
    }
}

/// Asserts that the publisher stops writing. Refused drivers are withdrawn first, because their
/// retries cause writes.
fn assert_the_writes_stop(sim: &mut Simulation) {
    let mut refused = Vec::new();
    for (name, driver) in &sim.drivers {
        if driver.answer != Some(Answer::Published) {
            refused.push(name.clone());
        }
    }
    for name in refused {
        sim.withdraw(&name);
    }
    sim.settle();
    sim.requests.clear();
    sim.run_for(2 * RESYNC_PERIOD);
    assert_eq!(sim.writes(), 0);
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 200, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
    })]

    #[test]
    fn the_cluster_converges_to_the_hosts_state_after_any_history(
        watching: bool,
        mutable_limits: bool,
        events in vec(any_event(), 0..120),
    ) {
        let mut sim = Simulation::new();
        sim.watching = watching;
        sim.server.mutable_limits = mutable_limits;
        for event in events {
            apply(&mut sim, event);
        }

        heal(&mut sim);
        prop_assert_eq!(&sim.plan.status().outage, &None);
        assert_each_driver_has_the_right_answer(&sim);
        assert_the_cluster_matches_the_host(&sim);
        assert_the_writes_stop(&mut sim);
    }
}
