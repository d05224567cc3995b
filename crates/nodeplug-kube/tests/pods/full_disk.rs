//! Tests for teardown on a file system that has no free space.

use std::fs::{self, File};

use nodeplug_kube::pods::Pod;
use nodeplug_testkit::disks::{fill_disk, mount_small_disk};
use nodeplug_testkit::eventually_async;
use serde_json::json;

use crate::attachment::{mark_attached, wait_for_volumes_in_use, world_requiring_attachment};
use crate::claims::{UNPREPARE, allocate_claim, create_pod_with_claims, world_with_dra_driver};
use crate::devices::{container_with_gpus, world_with_gpus};
use crate::fixture::*;

/// Sets up a pod with an attached and mounted disk. The API server is down, and no pod record can
/// be written.
async fn world_with_no_space_for_records() -> (World, Pod, File) {
    let (world, pod) = world_requiring_attachment().await;
    let records_dir = world.path("pod-records");
    mount_small_disk(&records_dir);
    let republish_patch = json!({"spec": {"requiresRepublish": true}});
    world.api.create_or_patch(CSIDRIVER_PATH, republish_patch);
    mark_attached(&world);
    let _ = world.mount(&pod).await;
    world.api.state().is_down = true;
    (world, pod, fill_disk(&records_dir))
}

#[test]
#[ignore = "needs namespaces: run scripts/cluster-tests"]
fn an_unmount_needs_no_space_for_the_pods_record() {
    run_isolated(async || {
        let (world, pod, _filler) = world_with_no_space_for_records().await;

        world.pods().unmount_volumes(pod.uid()).await.unwrap();

        assert!(world.driver.script().storage.is_idle());
        world.api.state().is_down = false;
        wait_for_volumes_in_use(&world, &[]).await;
    });
}

#[test]
#[ignore = "needs namespaces: run scripts/cluster-tests"]
fn a_record_is_written_once_there_is_space_again() {
    run_isolated(async || {
        let (world, pod, filler) = world_with_no_space_for_records().await;
        world.pods().unmount_volumes(pod.uid()).await.unwrap();
        let is_no_space_warning = |warning: &String| warning.contains("No space left");
        assert!(world.node.warnings().iter().any(is_no_space_warning));

        drop(filler);

        let is_written = || !world.node.warnings().iter().any(is_no_space_warning);
        eventually_async("the record is written", is_written).await;
        let record = fs::read_to_string(world.path("pod-records/uid-a.json")).unwrap();
        assert!(record.contains(r#""volumes": {}"#), "{record}");
    });
}

#[test]
#[ignore = "needs namespaces: run scripts/cluster-tests"]
fn an_outdated_record_does_not_cause_a_republish_after_a_restart() {
    run_isolated(async || {
        let (mut world, pod, filler) = world_with_no_space_for_records().await;
        world.pods().unmount_volumes(pod.uid()).await.unwrap();
        world.stop().await;
        drop(filler);
        world.api.state().is_down = false;
        world.start();
        world.node.ready().await.unwrap();

        // Wait until a second pod has been republished several times. If the outdated record caused
        // a republish of the first pod, it would have happened by then.
        let other_pod = world.create_pod_with_pvcs("b", &["data"]);
        let _ = world.mount(&other_pod).await;
        let calls_before = world.driver.call_count(PUBLISH);
        let is_republished = || world.driver.call_count(PUBLISH) > calls_before + 3;
        eventually_async("the other pod is republished", is_republished).await;

        assert!(!world.path("pods/uid-a").exists());
    });
}

#[test]
#[ignore = "needs namespaces: run scripts/cluster-tests"]
fn a_flexvolume_is_unmounted_when_the_disk_is_full() {
    run_isolated(async || {
        let world = World::new().await;
        world.install_flex_driver().await;
        let _ = world.mount(&world.create_pod_with_flexvolume("a")).await;
        let _filler = fill_disk(&world.path(""));

        world.pods().unmount_volumes("uid-a").await.unwrap();

        assert!(!world.path("pod-records/uid-a.json").exists());
    });
}

#[test]
#[ignore = "needs namespaces: run scripts/cluster-tests"]
fn claims_are_released_when_the_disk_is_full() {
    run_isolated(async || {
        let (world, driver) = world_with_dra_driver().await;
        world.install_flex_driver().await;
        allocate_claim(&world, "gpu");
        // Give the pod a volume, so that the release must rewrite the pod's record. Otherwise it
        // would delete the record, which needs no free space.
        let _ = world.mount(&world.create_pod_with_flexvolume("a")).await;
        let pod = create_pod_with_claims(&world, "a", &["gpu"]);
        world.pods().prepare_claims(&pod).await.unwrap();
        let _filler = fill_disk(&world.path(""));

        world.pods().release_devices(pod.uid()).await.unwrap();

        assert_eq!(driver.call_count(UNPREPARE), 1);
    });
}

#[test]
#[ignore = "needs namespaces: run scripts/cluster-tests"]
fn devices_are_released_when_the_disk_is_full() {
    run_isolated(async || {
        let (world, _plugin) = world_with_gpus(2).await;
        for name in ["a", "b"] {
            let pod = world.create_pod(
                name,
                json!({"containers": [container_with_gpus("main", 1)]}),
            );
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
