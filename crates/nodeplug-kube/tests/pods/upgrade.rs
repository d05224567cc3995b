//! Tests for a node that starts with the records that an earlier version wrote.

use std::fs;
use std::time::Duration;

use nodeplug_kube::pods::Pod;
use nodeplug_testkit::eventually_async;
use serde_json::{Value, json};

use crate::attachment::{mark_attached, wait_for_volumes_in_use, world_requiring_attachment};
use crate::fixture::*;

const POD_RECORD_V1: &str = include_str!("../fixtures/pod-record-v1.json");
const POD_RECORD_V2: &str = include_str!("../fixtures/pod-record-v2.json");
const VOLUME_RECORD_V1: &str =
    include_str!("../../../nodeplug/tests/fixtures/volume-record-v1-for-pods.json");
const POD_RECORD_PATH: &str = "pod-records/uid-a.json";

fn read_json(path: impl AsRef<std::path::Path>) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

/// Returns a stopped node with a mounted disk. The pod's record and the volume's record have been
/// replaced by fixtures in an old format.
async fn world_with_old_records(pod_fixture: &str, republish: bool) -> (World, Pod) {
    let (mut world, pod) = world_requiring_attachment().await;
    mark_attached(&world);
    let _ = world.mount(&pod).await;
    world.stop().await;
    world.take_calls();

    let current_record = read_json(world.volume_record_path());
    let root = world.path("");
    let adapt = |fixture: &str| -> Value {
        let json = fixture
            .replace("/var/lib/kubelet/", root.to_str().unwrap())
            .replace("/var/lib/nodeplug/", root.to_str().unwrap())
            .replace("0b6c1f0e-52f1-4c1d-9f3a-7d1e6a2c8b44", pod.uid())
            .replace(
                "pod-3f9a1c5e7b2d48a6c0e1f4b7",
                current_record["name"].as_str().unwrap(),
            )
            .replace("pv-1", "pv-data")
            .replace("vol-0123", "vol-data");
        serde_json::from_str(&json).unwrap()
    };

    let mut volume_record = adapt(VOLUME_RECORD_V1);
    volume_record["bootId"] = current_record["bootId"].clone();
    volume_record["staging"] = current_record["staging"].clone();
    fs::write(world.volume_record_path(), volume_record.to_string()).unwrap();

    let mut pod_record = adapt(pod_fixture);
    let keep_only_the_disk = json!({
        "name": "a",
        "volumes": {"logs": null, "data": {"plugin": {"csi": {"republish": republish}}}},
        "unmounting": false,
        "claims": {"gpu.example.com": null},
    });
    json_patch::merge(&mut pod_record, &keep_only_the_disk);
    fs::write(world.path(POD_RECORD_PATH), pod_record.to_string()).unwrap();
    (world, pod)
}

#[tokio::test]
async fn a_ready_volume_needs_neither_the_driver_nor_the_api_server() {
    let (mut world, pod) = world_with_old_records(POD_RECORD_V1, false).await;
    world.api.state().is_down = true;
    world.start();

    let volumes = world.mount(&pod).await;

    assert_eq!(volumes.mounted()[0].driver(), DRIVER);
    assert!(volumes.mounted()[0].path().exists());
    assert_eq!(world.take_calls(), [""; 0]);
}

#[tokio::test]
async fn a_volume_is_unmounted_and_removed_from_volumes_in_use() {
    for fixture in [POD_RECORD_V1, POD_RECORD_V2] {
        let (mut world, pod) = world_with_old_records(fixture, false).await;
        world.start();
        world.node.ready().await.unwrap();

        world.pods().unmount_volumes(pod.uid()).await.unwrap();

        assert_eq!(world.take_calls(), [UNPUBLISH, UNSTAGE]);
        assert!(!world.path("pods/uid-a").exists());
        wait_for_volumes_in_use(&world, &[]).await;
    }
}

#[tokio::test]
async fn a_volume_with_a_pending_fs_group_is_mounted_again_once() {
    let (mut world, pod) = world_with_old_records(POD_RECORD_V2, false).await;
    world.start();
    // The fixture says that the `fsGroup` has not been applied yet. That state must survive a
    // rewrite of the record in the new format.
    let is_rewritten = || read_json(world.path(POD_RECORD_PATH))["version"] == 3;
    eventually_async("the record is rewritten", is_rewritten).await;
    world.restart_with(|node| node).await;

    for _ in 0..2 {
        let _ = world.mount(&pod).await;
    }

    assert_eq!(world.take_calls(), [PUBLISH]);
}

#[tokio::test]
async fn republishing_continues_even_if_the_volumes_record_cannot_be_written() {
    let (mut world, _) = world_with_old_records(POD_RECORD_V1, true).await;
    let spec = json!({"spec": {"requiresRepublish": true}});
    world.api.create_or_patch(CSIDRIVER_PATH, spec);
    make_writes_fail(&world.volume_record_path());
    world.start_with(|node| node.republish_period(Duration::from_millis(100)));

    eventually_async("the volume is republished", || {
        world.driver.call_count(PUBLISH) > 2
    })
    .await;

    world.restart().await;
    let calls_before = world.driver.call_count(PUBLISH);
    let is_republished = || world.driver.call_count(PUBLISH) > calls_before + 2;
    eventually_async("the volume is republished after a restart", is_republished).await;
}
