//! Tests of each command, both when it succeeds and when the driver refuses a call.

use serde_json::json;
use tonic::Status;

use super::*;

#[test]
fn a_volume_is_attached_and_staged_once_and_released_by_the_last_unmount() {
    let node = Node::with_volume();

    let first = node.mount("a");
    assert_eq!(node.take_calls(), [ATTACH, STAGE, PUBLISH]);
    std::fs::write(first.join("note"), "hello").unwrap();
    let second = node.mount("b");
    assert_eq!(node.take_calls(), [PUBLISH]);
    assert!(second.join("note").exists());

    node.run_volume_command("unmount data --owner a").succeeds();
    assert_eq!(node.take_calls(), [UNPUBLISH]);
    node.run_volume_command("unmount data --owner b").succeeds();
    assert_eq!(node.take_calls(), [UNPUBLISH, UNSTAGE, DETACH]);
    node.run_volume_command("remove data")
        .succeeds()
        .prints("deleted data");
    assert_eq!(node.take_calls(), [DELETE]);
    assert!(!node.root.path("mounts/data").exists());
}

#[test]
fn repeated_requests_make_no_driver_calls() {
    let node = Node::with_volume();
    let path = node.mount("a");
    node.take_calls();

    node.create("data", "--size 1Gi");
    assert_eq!(node.mount("a"), path);
    node.run_volume_command("unmount data --owner stranger")
        .succeeds();

    assert_eq!(node.take_calls(), [""; 0]);
}

#[test]
fn the_json_output_contains_the_volume_and_its_mounts() {
    let node = Node::with_volume();
    let target = node.root.path("here");

    let mount = format!("mount data --owner a --target {} -o json", target.display());
    let mount = node.run_volume_command(&mount).succeeds().json();

    assert_eq!(
        [&mount["name"], &mount["owner"], &mount["path"]],
        [&json!("data"), &json!("a"), &json!(target)]
    );
    let volume = node.list_entry();
    assert_eq!(volume["driver"], DRIVER);
    assert_eq!(volume["state"], "mounted");
    assert_eq!(volume["error"], Value::Null);
    assert_eq!(volume["mounts"][0]["path"], json!(target));
    assert!(
        node.storage()
            .volumes
            .contains_key(volume["handle"].as_str().unwrap())
    );
}

#[test]
fn the_flags_and_the_publish_context_reach_the_driver() {
    let node = Node::new();
    node.create(
        "data",
        "--parameter tier=fast --fs-type xfs --mount-flag noatime --access-mode RWX",
    );

    node.run_volume_command("mount data --owner a --read-only")
        .succeeds();

    let storage = node.storage();
    assert!(
        storage
            .last_request(ATTACH)
            .contains(r#"node_id: "node-1""#)
    );
    let publish = storage.last_request(PUBLISH);
    for part in [
        "fast",
        "xfs",
        "noatime",
        "MultiNodeMultiWriter",
        "readonly: true",
        "/dev/fake",
        "globalmount",
    ] {
        assert!(publish.contains(part), "{part}: {publish}");
    }
}

#[test]
fn removing_an_imported_volume_keeps_its_data() {
    let node = Node::new();
    node.run_volume_command(&format!(
        "import data --driver {DRIVER} --handle theirs --block"
    ))
    .succeeds();
    node.mount("a");
    assert!(node.storage().last_request(PUBLISH).contains("Block"));
    node.run_volume_command("unmount data --owner a").succeeds();

    node.run_volume_command("remove data")
        .succeeds()
        .prints("removed the record of data");

    assert!(node.storage().volumes.contains_key("theirs"));
}

#[test]
fn node_expansion_is_deferred_until_the_next_mount() {
    let node = Node::with_volume();

    node.run_volume_command("expand data --size 2Gi")
        .succeeds()
        .prints("2.0 GiB");
    assert_eq!(node.take_calls(), ["ControllerExpandVolume"]);

    node.mount("a");
    assert_eq!(node.take_calls().last(), Some(&"NodeExpandVolume"));
    node.run_volume_command("expand data --size 1Gi")
        .fails(1, "cannot shrink");
}

#[test]
fn stats_require_a_mounted_volume() {
    let node = Node::with_volume();
    node.run_volume_command("stats data")
        .fails(1, "mount it first");

    node.mount("a");

    assert_eq!(
        node.run_volume_command("stats data -o json")
            .succeeds()
            .json()["bytes"]["used"],
        30
    );
}

#[test]
fn a_refused_call_is_named_in_the_error_and_the_earlier_steps_are_undone() {
    let node = Node::with_volume();
    node.fail_call(STAGE, Status::internal("bad \x1b[2J superblock"));

    let output = node.run_volume_command("mount data --owner a");

    output.fails(
        1,
        r"NodeStageVolume failed: Internal: bad \u{1b}[2J superblock",
    );
    assert_eq!(node.take_calls(), [ATTACH, STAGE, UNSTAGE, DETACH]);
    assert_eq!(node.list_entry()["state"], "ready");
}

#[test]
fn a_slow_mount_prints_the_pending_call_and_blocks_no_other_volume() {
    let node = Node::with_volume();
    node.hang_call(STAGE);

    let mut mount = node.root.spawn("volume mount data --owner a");

    mount.wait_for_log("waiting for NodeStageVolume");
    node.create("other", "");
    node.clear_faults();
    assert_eq!(mount.wait(), Some(0));
}

#[test]
fn requests_for_one_volume_run_one_at_a_time() {
    let node = Node::with_volume();
    node.hang_call(STAGE);
    let mut first = node.root.spawn("volume mount data --owner a");
    node.expect_call(STAGE);
    let mut second = node.root.spawn("volume mount data --owner b");
    second.wait_for_log("waiting for NodeStageVolume");
    assert_eq!(node.take_calls(), [ATTACH, STAGE]);

    node.clear_faults();

    assert_eq!([first.wait(), second.wait()], [Some(0); 2]);
    assert_eq!(node.take_calls(), [PUBLISH, PUBLISH]);
}

#[test]
fn a_mount_that_the_host_cannot_see_fails_and_is_undone() {
    let node = Node::with_volume();
    node.disable_mount_propagation();

    node.run_volume_command("mount data --owner a")
        .fails(1, "mount propagation");

    assert!(node.storage().is_idle());
}

#[test]
fn the_error_for_an_unknown_driver_lists_the_registered_drivers() {
    let node = Node::new();

    node.run_volume_command("create data --driver disk")
        .fails(1, DRIVER);

    assert_eq!(node.list_entry(), Value::Null);
}
