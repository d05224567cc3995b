//! What others break is put right: by the resync as the node, and by a watch as a service account.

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

fn damage_is_undone(start: fn(&Root) -> Process) {
    let root = Root::new();
    let host = start(&root);
    let _driver = publish_a_driver(&root);
    let sound = published();

    let emptied = r#"{"metadata":{"annotations":null},"spec":{"drivers":[]}}"#;
    for damage in [
        format!("delete csinode {NODE}"),
        format!("patch csinode {NODE} --type merge -p {emptied}"),
        format!("label node {NODE} zone-"),
        format!("annotate node {NODE} --overwrite {NODE_IDS}=junk"),
    ] {
        lab::kubectl(&damage);
        eventually(&format!("`{damage}` is undone"), || published() == sound);
    }
    host.wait_for_log("not valid JSON");
}

fn a_new_node_takes_over(start: fn(&Root) -> Process) {
    let root = Root::new();
    let _host = start(&root);
    let _driver = publish_a_driver(&root);
    let sound = published();
    lab::kubectl(&format!("annotate csinode {NODE} theirs=1"));

    lab::kubectl(&format!("delete node {NODE}"));
    lab::create_node();
    let uid = lab::node()["metadata"]["uid"].clone();
    eventually("the new Node owns the CSINode", || {
        lab::csinode()["metadata"]["ownerReferences"][0]["uid"] == uid
    });
    assert_eq!(published()["labels"], sound["labels"]);
    assert_eq!(published()["annotations"], sound["annotations"]);
    assert_eq!(lab::csinode()["metadata"]["annotations"]["theirs"], "1");
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn damage_is_undone_by_the_resync() {
    in_lab(&[], || damage_is_undone(by_resync));
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn damage_is_undone_by_a_watch() {
    in_lab(&[], || damage_is_undone(by_watch));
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
