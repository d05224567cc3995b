//! Tests of a published driver that is replaced, or that reports new values.

use nodeplug_testkit::isolation::in_lab_with;
use nodeplug_testkit::{Script, eventually, lab};
use serde_json::json;

use super::{StartHost, csinode_entry, expect_registered, under_both_identities};
use crate::fixture::Root;

under_both_identities!(an_update_with_an_unchanged_entry_does_not_modify_the_csinode);
fn an_update_with_an_unchanged_entry_does_not_modify_the_csinode(start: StartHost) {
    lab::create_node();
    let root = Root::new();
    let _host = start(&root, "--resync-period 1h");
    let first = root.serve("a", Script::csi("x"));
    expect_registered(&first);
    let version = lab::csinode()["metadata"]["resourceVersion"].clone();

    let on_same_socket = root.serve("a", Script::csi("x"));
    expect_registered(&on_same_socket);
    let on_other_socket = root.serve("b", Script::csi("x"));
    expect_registered(&on_other_socket);
    on_other_socket.shut_down();
    eventually("one instance is left", || root.plugins().len() == 1);
    assert_eq!(lab::csinode()["metadata"]["resourceVersion"], version);
}

under_both_identities!(the_entry_follows_an_update_and_its_rollback);
fn the_entry_follows_an_update_and_its_rollback(start: StartHost) {
    lab::create_node();
    let root = Root::new();
    let _host = start(&root, "--resync-period 1h");
    let old = root.serve("a", Script::csi("x"));
    expect_registered(&old);

    let new = root.serve("b", Script::csi("x").node_id("new").topology("zone", "1"));
    expect_registered(&new);
    assert_eq!(
        csinode_entry("x"),
        json!({"name": "x", "nodeID": "new", "topologyKeys": ["zone"]})
    );
    new.shut_down();
    eventually("the rollback is published", || {
        csinode_entry("x")["nodeID"] == "node-1"
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn a_mutable_volume_limit_is_refreshed_in_one_write() {
    let gate = (
        "APISERVER_ARGS",
        "--feature-gates MutableCSINodeAllocatableCount=true",
    );
    in_lab_with(&[], &[gate], || {
        lab::create_node();
        lab::create(&json!({
            "apiVersion": "storage.k8s.io/v1",
            "kind": "CSIDriver",
            "metadata": {"name": "a"},
            "spec": {"nodeAllocatableUpdatePeriodSeconds": 10},
        }));
        let root = Root::new();
        let _host = root.start_host_as_node("--resync-period 1h");
        let driver = root.serve("a", Script::csi("a").max_volumes(5));
        expect_registered(&driver);

        let before = lab::write_count();
        driver.edit(|script| script.node_info.max_volumes_per_node = 3);
        eventually("the volume limit is updated", || {
            csinode_entry("a")["allocatable"]["count"] == 3
        });
        assert_eq!(lab::write_count() - before, 1);
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn an_immutable_volume_limit_is_changed_by_removing_and_adding_the_entry() {
    let gate = (
        "APISERVER_ARGS",
        "--feature-gates MutableCSINodeAllocatableCount=false",
    );
    in_lab_with(&[], &[gate], || {
        lab::create_node();
        let root = Root::new();
        let _host = root.start_host_as_service_account("--resync-period 1h");
        for count in [5, 3] {
            let driver = root.serve("a", Script::csi("a").max_volumes(count));
            expect_registered(&driver);
            assert_eq!(csinode_entry("a")["allocatable"]["count"], count);
        }
    });
}
