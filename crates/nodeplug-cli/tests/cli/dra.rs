//! Tests of `nodeplug dra`, and of the cleanup of ResourceSlices after a driver is removed.

use std::time::{Duration, Instant};

use nodeplug_testkit::lab::{self, NODE};
use nodeplug_testkit::{Process, Script, eventually};
use serde_json::json;

use crate::fixture::Root;

fn start_host_with_sample(root: &Root) -> Process {
    let host = root.start_host("--with-samples");
    root.run("wait dra.example.com").succeeds();
    host
}

#[test]
fn a_prepared_claim_has_the_drivers_devices() {
    let root = Root::new();
    let _host = start_host_with_sample(&root);

    let output = root.run("dra prepare dra.example.com --claim shop/a:uid-1 -o json");

    let claim = &output.succeeds().json()["claims"][0];
    assert_eq!(
        claim["devices"][0]["cdiDeviceIds"],
        json!(["dra.example.com/gadget=uid-1"])
    );
}

#[test]
fn a_prepared_claim_is_unprepared() {
    let root = Root::new();
    let _host = start_host_with_sample(&root);
    root.run("dra prepare dra.example.com --claim shop/a:uid-1")
        .succeeds();

    let output = root.run("dra unprepare dra.example.com --claim shop/a:uid-1");

    output.succeeds().prints("unprepared");
}

#[test]
fn preparing_with_an_unregistered_driver_fails() {
    let root = Root::new();
    let _host = start_host_with_sample(&root);

    root.run("dra prepare other --claim a")
        .fails(1, "no DRA driver");
}

#[test]
fn one_claim_that_fails_is_shown_and_fails_the_command() {
    let root = Root::new();
    let _host = root.start_host("");
    let _fake = root.serve("fake", Script::dra("fake"));
    root.run("wait fake").succeeds();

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
fn slice_names() -> String {
    lab::kubectl("get resourceslices -o jsonpath={.items[*].metadata.name}")
}

fn slices_are_deleted_after_their_driver_is_removed(start_host: fn(&Root, &str) -> Process) {
    /// How long the host keeps the slices of a driver that may only be restarting.
    const GRACE: Duration = Duration::from_secs(30);

    lab::create_node();
    create_slice("crashing", "crashing", NODE);
    create_slice("restarting", "restarting", NODE);
    create_slice("orphan", "orphan", NODE);
    create_slice("elsewhere", "crashing", "other");

    let root = Root::new();
    let _host = start_host(&root, "--orphan-grace 1s");
    let restarting = root.serve("restarting", Script::dra("restarting"));
    let crashing = root.serve("crashing", Script::dra("crashing"));
    root.run("wait restarting").succeeds();
    root.run("wait crashing").succeeds();

    // One driver restarts, and the other crashes and does not return.
    let stopped_at = Instant::now();
    restarting.shut_down();
    drop(crashing);
    eventually("only the stale socket is left", || {
        root.plugins().len() == 1
    });
    let _restarted = root.serve("restarting", Script::dra("restarting"));

    eventually("the crashed driver's slice is deleted", || {
        !slice_names().contains("crashing")
    });
    assert!(stopped_at.elapsed() >= GRACE);
    eventually("the orphaned slice is deleted", || {
        slice_names() == "elsewhere restarting"
    });
}

crate::publish::under_both_identities!(slices_are_deleted_after_their_driver_is_removed);
