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
    BANNED_NODE_ID, NODE_IDS_ANNOTATION, ORPHAN_GRACE, RESOURCE, RESTRICTED_LABEL, RESYNC_PERIOD,
    ServerState, Simulation,
};
use crate::publish::plan::{Answer, DeviceCount, DriverEntry, ObjectKind};

// The sets are small, so that drivers and other writers often conflict.
const DRIVER_NAMES: &[&str] = &["a", "b", "c", "d"];
const NODE_ID_CHOICES: &[&str] = &["1", "1", "1", "2", BANNED_NODE_ID];
const LABEL_KEYS: &[&str] = &["zone", "region", RESTRICTED_LABEL];
const LABEL_VALUES: &[&str] = &["east", "east", "west"];
const KINDS: &[ObjectKind] = &[ObjectKind::Node, ObjectKind::CsiNode];
const SERVER_STATES: &[ServerState] = &[
    ServerState::Healthy,
    ServerState::Healthy,
    ServerState::Healthy,
    ServerState::Down,
    ServerState::LosingReplies,
    ServerState::Forbidding,
    ServerState::Throttling(Duration::from_secs(20)),
];

#[derive(Debug, Clone)]
enum Event {
    // Events on the host.
    Propose(&'static str, DriverEntry),
    Withdraw(&'static str),
    ChangeLimit(&'static str, Option<i32>),
    ReportDeviceCount(usize),
    MarkUnreachable(&'static str),
    ReportHostSynced,
    CompleteBatch,
    Restart,
    // Changes by other writers.
    SetLabel(&'static str, Option<&'static str>),
    /// Proposes a driver, and then sets the driver's label keys on the Node as another writer, just
    /// after the publisher has read the objects.
    RaceForLabels(&'static str, DriverEntry),
    AddForeignFields(ObjectKind, u8),
    AddOwner,
    CorruptAnnotation,
    ClearEntries,
    Delete(ObjectKind),
    CreateNode,
    // The connection to the API server, and the clock.
    SetServerState(ServerState),
    Steps(usize),
    DeliverWatchEvents,
    AdvanceClock(Duration),
    Run(Duration),
}

fn any_entry() -> impl Strategy<Value = DriverEntry> {
    let key = select(LABEL_KEYS).prop_map(String::from);
    let value = select(LABEL_VALUES).prop_map(String::from);
    let parts = (
        select(NODE_ID_CHOICES),
        option::of(1..3),
        btree_map(key, value, 0..3),
    );
    parts.prop_map(|(node_id, max_volumes, topology)| DriverEntry {
        node_id: node_id.into(),
        max_volumes,
        topology,
    })
}

fn any_event() -> impl Strategy<Value = Event> {
    let name = || select(DRIVER_NAMES);
    let duration = || select(&[50, 3000, 130_000][..]).prop_map(Duration::from_millis);
    let label = (select(LABEL_KEYS), option::of(select(LABEL_VALUES)));
    prop_oneof![
        10 => (name(), any_entry()).prop_map(|(name, entry)| Event::Propose(name, entry)),
        3 => name().prop_map(Event::Withdraw),
        2 => (name(), option::of(1..3)).prop_map(|(name, limit)| Event::ChangeLimit(name, limit)),
        1 => (1..4_usize).prop_map(Event::ReportDeviceCount),
        1 => name().prop_map(Event::MarkUnreachable),
        2 => Just(Event::ReportHostSynced),
        5 => Just(Event::CompleteBatch),
        1 => Just(Event::Restart),
        4 => label.prop_map(|(key, value)| Event::SetLabel(key, value)),
        2 => (name(), any_entry()).prop_map(|(name, entry)| Event::RaceForLabels(name, entry)),
        4 => (select(KINDS), any::<u8>()).prop_map(|(kind, n)| Event::AddForeignFields(kind, n)),
        1 => Just(Event::AddOwner),
        1 => Just(Event::CorruptAnnotation),
        1 => Just(Event::ClearEntries),
        1 => select(KINDS).prop_map(Event::Delete),
        3 => Just(Event::CreateNode),
        3 => select(SERVER_STATES).prop_map(Event::SetServerState),
        20 => (1..6_usize).prop_map(Event::Steps),
        4 => Just(Event::DeliverWatchEvents),
        4 => duration().prop_map(Event::AdvanceClock),
        2 => duration().prop_map(Event::Run),
    ]
}

fn apply(sim: &mut Simulation, event: Event) {
    match event {
        Event::Propose(name, entry) => sim.propose(name, entry),
        Event::Withdraw(name) => sim.withdraw(name),
        Event::ChangeLimit(name, limit) => sim.change_limit(name, limit),
        Event::ReportDeviceCount(capacity) => {
            sim.report_device_count(DeviceCount {
                capacity,
                allocatable: capacity - 1,
            });
        }
        Event::MarkUnreachable(name) => {
            sim.unreachable_drivers.insert(name.into());
        }
        Event::ReportHostSynced => sim.report_host_synced(),
        Event::CompleteBatch => sim.complete_batch(),
        Event::Restart => sim.restart(),
        Event::SetLabel(key, value) => set_label(sim, key, value),
        Event::RaceForLabels(name, entry) => {
            sim.run_until_idle();
            sim.propose(name, entry.clone());
            sim.complete_batch();
            sim.step();
            for key in entry.topology.keys() {
                set_label(sim, key, Some("west"));
            }
        }
        Event::AddForeignFields(kind, n) => {
            let annotations = json!({"theirs": n.to_string()});
            let patch = json!({"metadata": {"annotations": annotations}, "spec": {"unknown": n}});
            sim.server.edit(kind, &patch);
        }
        Event::AddOwner => {
            let patch = json!({"metadata": {"ownerReferences": [{"kind": "Machine", "uid": "m"}]}});
            sim.server.edit(ObjectKind::CsiNode, &patch);
        }
        Event::CorruptAnnotation => {
            let patch = json!({"metadata": {"annotations": {NODE_IDS_ANNOTATION: "junk"}}});
            sim.server.edit(ObjectKind::Node, &patch);
        }
        Event::ClearEntries => sim
            .server
            .edit(ObjectKind::CsiNode, &json!({"spec": {"drivers": null}})),
        Event::Delete(kind) => sim.server.delete(kind),
        Event::CreateNode => sim.server.create_node(),
        Event::SetServerState(state) => sim.server.state = state,
        Event::Steps(count) => {
            for _ in 0..count {
                sim.step();
            }
        }
        Event::DeliverWatchEvents => sim.deliver_watch_events(),
        Event::AdvanceClock(duration) => sim.advance_clock(duration),
        Event::Run(duration) => sim.run_for(duration),
    }
}

/// Ends every outage, and waits until the orphan grace period is over.
fn end_outages_and_converge(sim: &mut Simulation) {
    sim.server.state = ServerState::Healthy;
    sim.server.create_node();
    sim.unreachable_drivers.clear();
    sim.report_host_synced();
    sim.run_for(ORPHAN_GRACE + 2 * RESYNC_PERIOD);
    // A refused driver may have proposed again at the last moment.
    sim.complete_batch();
    sim.run_until_idle();
}

/// Returns whether the driver's own entry is the reason that it cannot be published.
fn is_at_fault(sim: &Simulation, name: &str, entry: &DriverEntry) -> bool {
    if entry.node_id == BANNED_NODE_ID {
        return true;
    }
    let labels = sim.view().labels();
    for (key, value) in &entry.topology {
        match labels.get(key) {
            Some(current) if current != value => return true,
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
    assert!(
        sim.unanswered.is_empty(),
        "never answered: {:?}",
        sim.unanswered
    );
    for (name, driver) in &sim.drivers {
        match &driver.answer {
            Some(Answer::Published) => {}
            Some(Answer::Refused(reason)) => {
                assert!(
                    is_at_fault(sim, name, &driver.reported),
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
        assert!(view.has_driver(name, entry), "{name} is not in {view:#?}");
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

    if let Some(count) = sim.device_count {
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
    sim.run_until_idle();
    sim.requests.clear();
    sim.run_for(2 * RESYNC_PERIOD);
    assert_eq!(sim.write_count(), 0);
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
        sim.can_watch = watching;
        sim.server.has_mutable_limits = mutable_limits;
        for event in events {
            apply(&mut sim, event);
        }

        end_outages_and_converge(&mut sim);
        prop_assert_eq!(&sim.plan.status().outage, &None);
        assert_each_driver_has_the_right_answer(&sim);
        assert_the_cluster_matches_the_host(&sim);
        assert_the_writes_stop(&mut sim);
    }
}
