//! `nodeplug dra`, and the cleanup of ResourceSlices after a driver is removed.

use std::time::{Duration, Instant};

use nodeplug_testkit::lab::{self, NODE};
use nodeplug_testkit::{Process, Script, eventually};
use serde_json::json;

use crate::fixture::Root;

fn host_with_sample(root: &Root) -> Process {
    let host = root.host("--with-samples");
    root.run("wait dra.example.com").ok();
    host
}

#[test]
fn a_prepared_claim_has_the_drivers_devices() {
    let root = Root::new();
    let _host = host_with_sample(&root);

    let output = root.run("dra prepare dra.example.com --claim shop/a:uid-1 -o json");

    let claim = &output.ok().json()["claims"][0];
    assert_eq!(
        claim["devices"][0]["cdiDeviceIds"],
        json!(["dra.example.com/gadget=uid-1"])
    );
}

#[test]
fn a_prepared_claim_is_unprepared() {
    let root = Root::new();
    let _host = host_with_sample(&root);
    root.run("dra prepare dra.example.com --claim shop/a:uid-1")
        .ok();

    let output = root.run("dra unprepare dra.example.com --claim shop/a:uid-1");

    output.ok().prints("unprepared");
}

#[test]
fn a_driver_that_is_not_registered_is_a_failure() {
    let root = Root::new();
    let _host = host_with_sample(&root);

    root.run("dra prepare other --claim a")
        .fails(1, "no DRA driver");
}

#[test]
fn one_claim_that_fails_is_shown_and_fails_the_command() {
    let root = Root::new();
    let _host = root.host("");
    let _fake = root.serve("fake", Script::dra("fake"));
    root.run("wait fake").ok();

    let output = root.run("dra prepare fake --claim good --claim bad");

    output.fails(1, "").prints("no such device");
}

fn create_slice(name: &str, driver: &str, node: &str) {
    lab::create(&json!({
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceSlice",
        "metadata": {"name": name},
        "spec": {
            "driver": driver,
            "nodeName": node,
            "pool": {"name": "p", "generation": 1, "resourceSliceCount": 1},
        },
    }));
}

/// The names of all ResourceSlices, sorted and joined by spaces.
fn slices() -> String {
    lab::kubectl("get resourceslices -o jsonpath={.items[*].metadata.name}")
}

fn slices_are_deleted_after_their_driver_is_removed(start_host: fn(&Root, &str) -> Process) {
    /// How long the host keeps the slices of a driver that may only be restarting.
    const GRACE: Duration = Duration::from_secs(30);

    lab::create_node();
    create_slice("leaves", "leaves", NODE);
    create_slice("returns", "returns", NODE);
    create_slice("orphan", "orphan", NODE);
    create_slice("elsewhere", "leaves", "other");

    let root = Root::new();
    let _host = start_host(&root, "--orphan-grace 1s");
    let returns = root.serve("returns", Script::dra("returns"));
    let leaves = root.serve("leaves", Script::dra("leaves"));
    root.run("wait returns").ok();
    root.run("wait leaves").ok();

    // One driver restarts, and the other crashes and does not return.
    let left = Instant::now();
    returns.uninstall();
    drop(leaves);
    eventually("only the dead socket is left", || root.plugins().len() == 1);
    let _returned = root.serve("returns", Script::dra("returns"));

    eventually("the slice of the driver that left is gone", || {
        !slices().contains("leaves")
    });
    assert!(left.elapsed() >= GRACE);
    eventually("the orphaned slice is deleted", || {
        slices() == "elsewhere returns"
    });
}

crate::publish::under_both_identities!(slices_are_deleted_after_their_driver_is_removed);
