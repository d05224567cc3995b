//! Tests for a node that starts with the records that an earlier version wrote.

use std::fs;
use std::time::Duration;

use nodeplug_kube::pods::Pod;
use nodeplug_testkit::eventually_async;
use serde_json::{Value, json};

use crate::attachment::{attach, expect_in_use, world_that_attaches};
use crate::fixture::*;

const POD_VERSION_1: &str = include_str!("../fixtures/pod-record-v1.json");
const POD_VERSION_2: &str = include_str!("../fixtures/pod-record-v2.json");
const VOLUME_VERSION_1: &str =
    include_str!("../../../nodeplug/tests/fixtures/volume-record-v1-for-pods.json");
const POD_RECORD: &str = "pod-records/uid-a.json";

fn read(path: impl AsRef<std::path::Path>) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

/// Returns a stopped node with a mounted disk, whose records have been replaced by the fixtures.
async fn world_with_old_records(pod_fixture: &str, republish: bool) -> (World, Pod) {
    let (mut world, pod) = world_that_attaches().await;
    attach(&world);
    let _ = world.mount(&pod).await;
    world.stop().await;
    world.take_calls();

    let current = read(world.volume_record());
    let root = world.path("");
    let adapt = |fixture: &str| -> Value {
        let json = fixture
            .replace("/var/lib/kubelet/", root.to_str().unwrap())
            .replace("/var/lib/nodeplug/", root.to_str().unwrap())
            .replace("0b6c1f0e-52f1-4c1d-9f3a-7d1e6a2c8b44", pod.uid())
            .replace(
                "pod-3f9a1c5e7b2d48a6c0e1f4b7",
                current["name"].as_str().unwrap(),
            )
            .replace("pv-1", "pv-data")
            .replace("vol-0123", "vol-data");
        serde_json::from_str(&json).unwrap()
    };

    let mut volume = adapt(VOLUME_VERSION_1);
    volume["bootId"] = current["bootId"].clone();
    volume["staging"] = current["staging"].clone();
    fs::write(world.volume_record(), volume.to_string()).unwrap();

    let mut record = adapt(pod_fixture);
    let only_the_disk = json!({
        "name": "a",
        "volumes": {"logs": null, "data": {"plugin": {"csi": {"republish": republish}}}},
        "unmounting": false,
        "claims": {"gpu.example.com": null},
    });
    json_patch::merge(&mut record, &only_the_disk);
    fs::write(world.path(POD_RECORD), record.to_string()).unwrap();
    (world, pod)
}

#[tokio::test]
async fn a_ready_volume_needs_neither_the_driver_nor_the_api_server() {
    let (mut world, pod) = world_with_old_records(POD_VERSION_1, false).await;
    world.api.state().is_down = true;
    world.start();

    let volumes = world.mount(&pod).await;

    assert_eq!(volumes.mounted()[0].driver(), DRIVER);
    assert!(volumes.mounted()[0].path().exists());
    assert_eq!(world.take_calls(), [""; 0]);
}

#[tokio::test]
async fn a_volume_is_unmounted_and_removed_from_volumes_in_use() {
    for fixture in [POD_VERSION_1, POD_VERSION_2] {
        let (mut world, pod) = world_with_old_records(fixture, false).await;
        world.start();
        world.node.ready().await.unwrap();

        world.pods().unmount_volumes(pod.uid()).await.unwrap();

        assert_eq!(world.take_calls(), [UNPUBLISH, UNSTAGE]);
        assert!(!world.path("pods/uid-a").exists());
        expect_in_use(&world, &[]).await;
    }
}

#[tokio::test]
async fn a_volume_with_a_pending_fs_group_is_mounted_again_once() {
    let (mut world, pod) = world_with_old_records(POD_VERSION_2, false).await;
    world.start();
    // The pending state survives a rewrite of the record in the new format.
    let is_rewritten = || read(world.path(POD_RECORD))["version"] == 3;
    eventually_async("the record is rewritten", is_rewritten).await;
    world.restart_with(|node| node).await;

    for _ in 0..2 {
        let _ = world.mount(&pod).await;
    }

    assert_eq!(world.take_calls(), [PUBLISH]);
}

#[tokio::test]
async fn republishing_continues_even_if_the_volumes_record_cannot_be_written() {
    let (mut world, _) = world_with_old_records(POD_VERSION_1, true).await;
    let spec = json!({"spec": {"requiresRepublish": true}});
    world.api.put(CSIDRIVER, spec);
    block_writes(&world.volume_record());
    world.start_with(|node| node.republish_period(Duration::from_millis(100)));

    eventually_async("it is republished", || world.driver.calls(PUBLISH) > 2).await;

    world.restart().await;
    let before = world.driver.calls(PUBLISH);
    let is_republished = || world.driver.calls(PUBLISH) > before + 2;
    eventually_async("it is republished after a restart", is_republished).await;
}
