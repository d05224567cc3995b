//! Tests that changes by other writers are repaired. With the node's credentials the resync detects
//! them, and with a service account a watch does.

use nodeplug_testkit::isolation::in_lab;
use nodeplug_testkit::lab::{self, NODE};
use nodeplug_testkit::{Fake, Process, Script, eventually};

use super::{NODE_IDS, expect_registered, published};
use crate::fixture::Root;

fn by_resync(root: &Root) -> Process {
    root.node_host("--resync-period 300ms")
}

fn by_watch(root: &Root) -> Process {
    root.service_account_host("--resync-period 1h")
}

fn publish_a_driver(root: &Root) -> Fake {
    lab::create_node();
    let driver = root.serve("a", Script::csi("a").topology("zone", "1"));
    expect_registered(&driver);
    driver
}

fn changes_are_repaired(start: fn(&Root) -> Process) {
    let root = Root::new();
    let host = start(&root);
    let _driver = publish_a_driver(&root);
    let expected = published();

    let emptied = r#"{"metadata":{"annotations":null},"spec":{"drivers":[]}}"#;
    for damage in [
        format!("delete csinode {NODE}"),
        format!("patch csinode {NODE} --type merge -p {emptied}"),
        format!("label node {NODE} zone-"),
        format!("annotate node {NODE} --overwrite {NODE_IDS}=junk"),
    ] {
        lab::kubectl(&damage);
        eventually(&format!("`{damage}` is undone"), || published() == expected);
    }
    host.wait_for_log("not valid JSON");
}

fn a_new_node_takes_over(start: fn(&Root) -> Process) {
    let root = Root::new();
    let _host = start(&root);
    let _driver = publish_a_driver(&root);
    let expected = published();
    lab::kubectl(&format!("annotate csinode {NODE} theirs=1"));

    lab::kubectl(&format!("delete node {NODE}"));
    lab::create_node();
    let uid = lab::node()["metadata"]["uid"].clone();
    eventually("the new Node owns the CSINode", || {
        lab::csinode()["metadata"]["ownerReferences"][0]["uid"] == uid
    });
    assert_eq!(published()["labels"], expected["labels"]);
    assert_eq!(published()["annotations"], expected["annotations"]);
    assert_eq!(lab::csinode()["metadata"]["annotations"]["theirs"], "1");
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn changes_are_repaired_by_the_resync() {
    in_lab(&[], || changes_are_repaired(by_resync));
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn changes_are_repaired_by_a_watch() {
    in_lab(&[], || changes_are_repaired(by_watch));
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn a_new_node_takes_over_by_the_resync() {
    in_lab(&[], || a_new_node_takes_over(by_resync));
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn a_new_node_takes_over_by_a_watch() {
    in_lab(&[], || a_new_node_takes_over(by_watch));
}
