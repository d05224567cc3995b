//! Tests of what the publisher writes to a healthy API server, and in which order.

use serde_json::json;

use super::{SECOND, entry, publisher_with_driver, ready_publisher, set_label};
use crate::publish::plan::simulation::{NODE_IDS_ANNOTATION, RESOURCE, RESYNC_PERIOD};
use crate::publish::plan::{Answer, DeviceCount, ObjectKind, Request};

#[test]
fn a_driver_is_added_to_the_node_before_the_csinode() {
    let mut sim = ready_publisher();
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
    let mut sim = publisher_with_driver();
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
    let mut sim = publisher_with_driver();
    sim.withdraw("a");
    sim.run_for(SECOND);
    assert!(sim.view().drivers().is_empty());
    assert_eq!(sim.view().labels()["zone"], "east");
}

#[test]
fn drivers_that_register_together_share_two_writes() {
    let mut sim = ready_publisher();
    for n in 0..100 {
        sim.propose(&format!("d{n}"), entry("id", &[]));
    }
    sim.run_for(SECOND);
    assert_eq!(sim.view().drivers().len(), 100);
    assert_eq!(sim.write_count(), 2);
}

#[test]
fn a_complete_batch_is_written_before_the_batch_window_ends() {
    let mut sim = ready_publisher();
    sim.propose("a", entry("id", &[]));
    sim.run_until_idle();
    assert_eq!(sim.answer("a"), None);
    sim.complete_batch();
    sim.run_until_idle();
    assert_eq!(sim.answer("a"), Some(&Answer::Published));
}

#[test]
fn an_update_with_an_unchanged_entry_writes_nothing() {
    let mut sim = publisher_with_driver();
    sim.propose("a", entry("id", &[("zone", "east")]));
    sim.run_for(SECOND);
    assert_eq!(sim.answer("a"), Some(&Answer::Published));
    assert_eq!(sim.write_count(), 0);
}

#[test]
fn a_new_node_id_replaces_the_immutable_entry() {
    let mut sim = publisher_with_driver();
    sim.propose("a", entry("new", &[]));
    sim.run_for(SECOND);
    assert!(sim.view().has_driver("a", &entry("new", &[])));
}

#[test]
fn a_mutable_volume_limit_changes_in_one_write() {
    let mut sim = publisher_with_driver();
    sim.change_limit("a", Some(3));
    sim.run_for(SECOND);
    assert_eq!(
        sim.view().csinode["spec"]["drivers"][0]["allocatable"]["count"],
        3
    );
    assert_eq!(sim.write_count(), 1);
}

#[test]
fn a_volume_limit_is_updated_even_if_the_api_server_treats_it_as_immutable() {
    let mut sim = publisher_with_driver();
    sim.server.has_mutable_limits = false;
    sim.change_limit("a", Some(3));
    sim.run_for(SECOND);
    assert_eq!(
        sim.view().csinode["spec"]["drivers"][0]["allocatable"]["count"],
        3
    );
}

#[test]
fn device_counts_are_written_in_canonical_form() {
    let mut sim = ready_publisher();
    sim.report_device_count(DeviceCount {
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
    let mut sim = ready_publisher();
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
    let mut sim = publisher_with_driver();
    sim.server.delete(ObjectKind::CsiNode);
    sim.run_until_idle();
    assert_eq!(sim.view().drivers(), ["a"]);
}

#[test]
fn without_a_watch_a_deletion_is_repaired_by_the_resync() {
    let mut sim = publisher_with_driver();
    sim.can_watch = false;
    sim.server.delete(ObjectKind::CsiNode);
    sim.run_for(RESYNC_PERIOD / 2);
    assert!(sim.view().drivers().is_empty());
    sim.run_for(RESYNC_PERIOD);
    assert_eq!(sim.view().drivers(), ["a"]);
}

#[test]
fn a_corrupt_annotation_is_rebuilt_with_a_warning() {
    let mut sim = publisher_with_driver();
    sim.server.edit(
        ObjectKind::Node,
        &json!({"metadata": {"annotations": {NODE_IDS_ANNOTATION: "junk"}}}),
    );
    sim.run_until_idle();
    assert_eq!(sim.view().node_ids()["a"], "id");
    assert!(sim.warnings[0].contains("not valid JSON"));
}
