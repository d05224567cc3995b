//! Tests that changes by other writers are repaired. With the node's credentials the resync detects
//! them, and with a service account a watch does.

use nodeplug_testkit::isolation::in_lab;
use nodeplug_testkit::lab::{self, NODE};
use nodeplug_testkit::{FakePlugin, Process, Script, eventually};

use super::{NODE_ID_ANNOTATION, expect_registered, published_state};
use crate::fixture::Root;

fn start_resyncing_host(root: &Root) -> Process {
    root.start_host_as_node("--resync-period 300ms")
}

fn start_watching_host(root: &Root) -> Process {
    root.start_host_as_service_account("--resync-period 1h")
}

fn publish_a_driver(root: &Root) -> FakePlugin {
    lab::create_node();
    let driver = root.serve("a", Script::csi("a").topology("zone", "1"));
    expect_registered(&driver);
    driver
}

fn assert_changes_are_repaired(start: fn(&Root) -> Process) {
    let root = Root::new();
    let host = start(&root);
    let _driver = publish_a_driver(&root);
    let expected = published_state();

    let emptied = r#"{"metadata":{"annotations":null},"spec":{"drivers":[]}}"#;
    for damage in [
        format!("delete csinode {NODE}"),
        format!("patch csinode {NODE} --type merge -p {emptied}"),
        format!("label node {NODE} zone-"),
        format!("annotate node {NODE} --overwrite {NODE_ID_ANNOTATION}=junk"),
    ] {
        lab::kubectl(&damage);
        eventually(&format!("`{damage}` is undone"), || {
            published_state() == expected
        });
    }
    host.wait_for_log("not valid JSON");
}

fn assert_recreated_node_is_repaired(start: fn(&Root) -> Process) {
    let root = Root::new();
    let _host = start(&root);
    let _driver = publish_a_driver(&root);
    let expected = published_state();
    lab::kubectl(&format!("annotate csinode {NODE} theirs=1"));

    lab::kubectl(&format!("delete node {NODE}"));
    lab::create_node();
    let uid = lab::node()["metadata"]["uid"].clone();
    eventually("the new Node owns the CSINode", || {
        lab::csinode()["metadata"]["ownerReferences"][0]["uid"] == uid
    });
    assert_eq!(published_state()["labels"], expected["labels"]);
    assert_eq!(published_state()["annotations"], expected["annotations"]);
    assert_eq!(lab::csinode()["metadata"]["annotations"]["theirs"], "1");
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn changes_are_repaired_by_the_resync() {
    in_lab(&[], || assert_changes_are_repaired(start_resyncing_host));
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn changes_are_repaired_by_a_watch() {
    in_lab(&[], || assert_changes_are_repaired(start_watching_host));
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn a_recreated_node_is_repaired_by_the_resync() {
    in_lab(&[], || {
        assert_recreated_node_is_repaired(start_resyncing_host)
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn a_recreated_node_is_repaired_by_a_watch() {
    in_lab(&[], || {
        assert_recreated_node_is_repaired(start_watching_host)
    });
}
