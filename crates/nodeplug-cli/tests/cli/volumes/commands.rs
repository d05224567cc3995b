//! Tests of each command, both when it succeeds and when the driver refuses a call.

use serde_json::json;
use tonic::Status;

use super::*;

#[test]
fn a_volume_is_attached_and_staged_once_and_released_after_its_last_owner() {
    let node = Node::with_volume();

    let first = node.mount("a");
    assert_eq!(node.take_calls(), [ATTACH, STAGE, PUBLISH]);
    std::fs::write(first.join("note"), "hello").unwrap();
    let second = node.mount("b");
    assert_eq!(node.take_calls(), [PUBLISH]);
    assert!(second.join("note").exists());

    node.volume("unmount data --owner a").ok();
    assert_eq!(node.take_calls(), [UNPUBLISH]);
    node.volume("unmount data --owner b").ok();
    assert_eq!(node.take_calls(), [UNPUBLISH, UNSTAGE, DETACH]);
    node.volume("remove data").ok().prints("deleted data");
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
    node.volume("unmount data --owner stranger").ok();

    assert_eq!(node.take_calls(), [""; 0]);
}

#[test]
fn the_json_output_contains_the_volume_and_its_mounts() {
    let node = Node::with_volume();
    let target = node.root.path("here");

    let mount = format!("mount data --owner a --target {} -o json", target.display());
    let mount = node.volume(&mount).ok().json();

    assert_eq!(
        [&mount["name"], &mount["owner"], &mount["path"]],
        [&json!("data"), &json!("a"), &json!(target)]
    );
    let volume = node.listed();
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

    node.volume("mount data --owner a --read-only").ok();

    let storage = node.storage();
    assert!(storage.request(ATTACH).contains(r#"node_id: "node-1""#));
    let publish = storage.request(PUBLISH);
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
    node.volume(&format!(
        "import data --driver {DRIVER} --handle theirs --block"
    ))
    .ok();
    node.mount("a");
    assert!(node.storage().request(PUBLISH).contains("Block"));
    node.volume("unmount data --owner a").ok();

    node.volume("remove data").ok().prints("forgot data");

    assert!(node.storage().volumes.contains_key("theirs"));
}

#[test]
fn an_expansion_reaches_the_node_with_the_next_mount() {
    let node = Node::with_volume();

    node.volume("expand data --size 2Gi").ok().prints("2.0 GiB");
    assert_eq!(node.take_calls(), ["ControllerExpandVolume"]);

    node.mount("a");
    assert_eq!(node.take_calls().last(), Some(&"NodeExpandVolume"));
    node.volume("expand data --size 1Gi")
        .fails(1, "cannot shrink");
}

#[test]
fn stats_require_a_mounted_volume() {
    let node = Node::with_volume();
    node.volume("stats data").fails(1, "mount it first");

    node.mount("a");

    assert_eq!(
        node.volume("stats data -o json").ok().json()["bytes"]["used"],
        30
    );
}

#[test]
fn a_refused_call_is_named_in_the_error_and_the_earlier_steps_are_undone() {
    let node = Node::with_volume();
    node.fail(STAGE, Status::internal("bad \x1b[2J superblock"));

    let output = node.volume("mount data --owner a");

    output.fails(
        1,
        r"NodeStageVolume failed: Internal: bad \u{1b}[2J superblock",
    );
    assert_eq!(node.take_calls(), [ATTACH, STAGE, UNSTAGE, DETACH]);
    assert_eq!(node.listed()["state"], "ready");
}

#[test]
fn a_long_wait_shows_its_step_and_blocks_no_other_volume() {
    let node = Node::with_volume();
    node.hang(STAGE);

    let mut mount = node.root.spawn("volume mount data --owner a");

    mount.wait_for_log("waiting for NodeStageVolume");
    node.create("other", "");
    node.clear_faults();
    assert_eq!(mount.wait(), Some(0));
}

#[test]
fn requests_for_one_volume_run_one_at_a_time() {
    let node = Node::with_volume();
    node.hang(STAGE);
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
    node.stop_propagation();

    node.volume("mount data --owner a")
        .fails(1, "mount propagation");

    assert!(node.storage().is_idle());
}

#[test]
fn the_error_for_an_unknown_driver_lists_the_registered_drivers() {
    let node = Node::new();

    node.volume("create data --driver disk").fails(1, DRIVER);

    assert_eq!(node.listed(), Value::Null);
}
