//! Tests of what the publisher writes to a healthy API server, and in which order.

use serde_json::json;

use super::{SECOND, entry, ready, set_label, with_a_driver};
use crate::publish::plan::simulation::{NODE_IDS, RESOURCE, RESYNC_PERIOD};
use crate::publish::plan::{Answer, DeviceCount, ObjectKind, Request};

#[test]
fn a_driver_is_added_to_the_node_before_the_csinode() {
    let mut sim = ready();
    sim.propose("a", entry("id", &[]));
    sim.run_for(SECOND);
    assert!(matches!(
        sim.requests[..],
        [
            Request::ReadObjects,
            Request::PatchNode(..),
            Request::PutCsiNode(..)
        ]
    ));
}

#[test]
fn a_driver_is_removed_from_the_csinode_before_the_node() {
    let mut sim = with_a_driver();
    sim.withdraw("a");
    sim.run_for(SECOND);
    assert!(matches!(
        sim.requests[..],
        [
            Request::ReadObjects,
            Request::PutCsiNode(..),
            Request::PatchNode(..)
        ]
    ));
}

#[test]
fn a_drivers_labels_are_kept_when_it_is_removed() {
    let mut sim = with_a_driver();
    sim.withdraw("a");
    sim.run_for(SECOND);
    assert!(sim.view().drivers().is_empty());
    assert_eq!(sim.view().labels()["zone"], "east");
}

#[test]
fn drivers_that_register_together_share_two_writes() {
    let mut sim = ready();
    for n in 0..100 {
        sim.propose(&format!("d{n}"), entry("id", &[]));
    }
    sim.run_for(SECOND);
    assert_eq!(sim.view().drivers().len(), 100);
    assert_eq!(sim.writes(), 2);
}

#[test]
fn a_complete_batch_does_not_wait_for_the_window() {
    let mut sim = ready();
    sim.propose("a", entry("id", &[]));
    sim.settle();
    assert_eq!(sim.answer("a"), None);
    sim.complete_batch();
    sim.settle();
    assert_eq!(sim.answer("a"), Some(&Answer::Published));
}

#[test]
fn an_update_with_an_unchanged_entry_writes_nothing() {
    let mut sim = with_a_driver();
    sim.propose("a", entry("id", &[("zone", "east")]));
    sim.run_for(SECOND);
    assert_eq!(sim.answer("a"), Some(&Answer::Published));
    assert_eq!(sim.writes(), 0);
}

#[test]
fn a_new_node_id_replaces_the_immutable_entry() {
    let mut sim = with_a_driver();
    sim.propose("a", entry("new", &[]));
    sim.run_for(SECOND);
    assert!(sim.view().shows("a", &entry("new", &[])));
}

#[test]
fn a_mutable_limit_changes_in_one_write() {
    let mut sim = with_a_driver();
    sim.change_limit("a", Some(3));
    sim.run_for(SECOND);
    assert_eq!(
        sim.view().csinode["spec"]["drivers"][0]["allocatable"]["count"],
        3
    );
    assert_eq!(sim.writes(), 1);
}

#[test]
fn a_limit_is_updated_even_if_the_api_server_treats_it_as_immutable() {
    let mut sim = with_a_driver();
    sim.server.mutable_limits = false;
    sim.change_limit("a", Some(3));
    sim.run_for(SECOND);
    assert_eq!(
        sim.view().csinode["spec"]["drivers"][0]["allocatable"]["count"],
        3
    );
}

#[test]
fn device_counts_are_written_in_canonical_form() {
    let mut sim = ready();
    sim.count_devices(DeviceCount {
        capacity: 2000,
        allocatable: 1999,
    });
    sim.run_for(SECOND);
    let status = &sim.view().node["status"];
    assert_eq!(status["capacity"][RESOURCE], "2k");
    assert_eq!(status["allocatable"][RESOURCE], "1999");
}

#[test]
fn a_write_is_planned_again_after_a_conflict() {
    let mut sim = ready();
    sim.propose("a", entry("id", &[("zone", "east")]));
    sim.complete_batch();
    // The objects are read, and then another writer sets the label that the driver wants.
    sim.step();
    set_label(&mut sim, "zone", Some("west"));
    sim.run_for(SECOND);
    assert_eq!(sim.view().labels()["zone"], "west");
    assert!(matches!(sim.answer("a"), Some(Answer::Refused(_))));
}

#[test]
fn a_deletion_that_a_watch_reports_is_repaired_immediately() {
    let mut sim = with_a_driver();
    sim.server.delete(ObjectKind::CsiNode);
    sim.settle();
    assert_eq!(sim.view().drivers(), ["a"]);
}

#[test]
fn without_a_watch_a_deletion_is_repaired_by_the_resync() {
    let mut sim = with_a_driver();
    sim.watching = false;
    sim.server.delete(ObjectKind::CsiNode);
    sim.run_for(RESYNC_PERIOD / 2);
    assert!(sim.view().drivers().is_empty());
    sim.run_for(RESYNC_PERIOD);
    assert_eq!(sim.view().drivers(), ["a"]);
}

#[test]
fn a_corrupt_annotation_is_rebuilt_with_a_warning() {
    let mut sim = with_a_driver();
    sim.server.edit(
        ObjectKind::Node,
        &json!({"metadata": {"annotations": {NODE_IDS: "junk"}}}),
    );
    sim.settle();
    assert_eq!(sim.view().node_ids()["a"], "id");
    assert!(sim.warnings[0].contains("not valid JSON"));
}
