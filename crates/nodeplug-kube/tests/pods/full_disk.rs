//! Tests for teardown on a file system that has no free space.

use std::fs::{self, File};

use nodeplug_kube::pods::Pod;
use nodeplug_testkit::disks::{fill_disk, mount_small_disk};
use nodeplug_testkit::eventually_async;
use serde_json::json;

use crate::attachment::{attach, expect_in_use, world_that_attaches};
use crate::claims::{UNPREPARE, allocate, pod_with, world_with_driver};
use crate::devices::{container, world_with_gpus};
use crate::fixture::*;

/// Sets up a pod with an attached and mounted disk. The API server is down, and no pod record can
/// be written.
async fn world_with_no_space_for_records() -> (World, Pod, File) {
    let (world, pod) = world_that_attaches().await;
    let records = world.path("pod-records");
    mount_small_disk(&records);
    let republishes = json!({"spec": {"requiresRepublish": true}});
    world.api.put(CSIDRIVER, republishes);
    attach(&world);
    let _ = world.mount(&pod).await;
    world.api.state().is_down = true;
    (world, pod, fill_disk(&records))
}

#[test]
#[ignore = "needs namespaces: run scripts/cluster-tests"]
fn an_unmount_needs_no_space_for_the_pods_record() {
    isolated(async || {
        let (world, pod, _filler) = world_with_no_space_for_records().await;

        world.pods().unmount_volumes(pod.uid()).await.unwrap();

        assert!(world.driver.script().storage.is_idle());
        world.api.state().is_down = false;
        expect_in_use(&world, &[]).await;
    });
}

#[test]
#[ignore = "needs namespaces: run scripts/cluster-tests"]
fn a_record_is_written_once_there_is_space_again() {
    isolated(async || {
        let (world, pod, filler) = world_with_no_space_for_records().await;
        world.pods().unmount_volumes(pod.uid()).await.unwrap();
        let is_outdated = |warning: &String| warning.contains("No space left");
        assert!(world.node.warnings().iter().any(is_outdated));

        drop(filler);

        let is_written = || !world.node.warnings().iter().any(is_outdated);
        eventually_async("the record is written", is_written).await;
        let record = fs::read_to_string(world.path("pod-records/uid-a.json")).unwrap();
        assert!(record.contains(r#""volumes": {}"#), "{record}");
    });
}

#[test]
#[ignore = "needs namespaces: run scripts/cluster-tests"]
fn an_outdated_record_does_not_cause_a_republish_after_a_restart() {
    isolated(async || {
        let (mut world, pod, filler) = world_with_no_space_for_records().await;
        world.pods().unmount_volumes(pod.uid()).await.unwrap();
        world.stop().await;
        drop(filler);
        world.api.state().is_down = false;
        world.start();
        world.node.ready().await.unwrap();

        // Once another pod has been republished several times, the first pod would have been too.
        let other = world.pod_with_claims("b", &["data"]);
        let _ = world.mount(&other).await;
        let before = world.driver.calls(PUBLISH);
        let is_republished = || world.driver.calls(PUBLISH) > before + 3;
        eventually_async("the other pod is republished", is_republished).await;

        assert!(!world.path("pods/uid-a").exists());
    });
}

#[test]
#[ignore = "needs namespaces: run scripts/cluster-tests"]
fn a_flexvolume_is_unmounted_with_the_root_full() {
    isolated(async || {
        let world = World::new().await;
        world.install_flex_driver().await;
        let _ = world.mount(&world.pod_with_flexvolume("a")).await;
        let _filler = fill_disk(&world.path(""));

        world.pods().unmount_volumes("uid-a").await.unwrap();

        assert!(!world.path("pod-records/uid-a.json").exists());
    });
}

#[test]
#[ignore = "needs namespaces: run scripts/cluster-tests"]
fn claims_are_released_with_the_root_full() {
    isolated(async || {
        let (world, driver) = world_with_driver().await;
        world.install_flex_driver().await;
        allocate(&world, "gpu");
        // The volume keeps the record from being deleted. Deleting it would need no free space.
        let _ = world.mount(&world.pod_with_flexvolume("a")).await;
        let pod = pod_with(&world, "a", &["gpu"]);
        world.pods().prepare_claims(&pod).await.unwrap();
        let _filler = fill_disk(&world.path(""));

        world.pods().release_devices(pod.uid()).await.unwrap();

        assert_eq!(driver.calls(UNPREPARE), 1);
    });
}

#[test]
#[ignore = "needs namespaces: run scripts/cluster-tests"]
fn devices_are_released_with_the_root_full() {
    isolated(async || {
        let (world, _plugin) = world_with_gpus(2).await;
        for name in ["a", "b"] {
            let pod = world.pod(name, json!({"containers": [container("main", 1)]}));
            world.pods().allocate_devices(&pod).await.unwrap();
        }
        let filler = fill_disk(&world.path(""));

        for uid in ["uid-a", "uid-b"] {
            world.pods().release_devices(uid).await.unwrap();
        }

        assert_eq!(world.node.devices().allocations(), []);
        drop(filler);
        let file = world.path("device-allocations.json");
        let is_written = || !fs::read_to_string(&file).unwrap().contains("uid-");
        eventually_async("the file is up to date", is_written).await;
    });
}
