//! Tests for the Node's `volumesInUse`, and for waiting until a volume is attached.

use std::fs;
use std::time::Duration;

use nodeplug::csi;
use nodeplug::volume::{Definition, MountRequest};
use nodeplug_kube::pods::Pod;
use nodeplug_testkit::eventually_async;
use serde_json::json;
use sha2::{Digest, Sha256};

use crate::fixture::*;

pub(crate) const UNIQUE_VOLUME_NAME: &str = "kubernetes.io/csi/disk.example.com^vol-data";

pub(crate) async fn world_requiring_attachment() -> (World, Pod) {
    let world = World::new().await;
    world
        .api
        .create_or_patch(CSIDRIVER_PATH, json!({"spec": {"attachRequired": true}}));
    world.bind_pvc_to_disk("data");
    let pod = world.create_pod_with_pvcs("a", &["data"]);
    (world, pod)
}

pub(crate) fn mark_attached(world: &World) {
    let name = format!("csi-{:x}", Sha256::digest(format!("vol-data{DRIVER}n")));
    let status = json!({"attached": true, "attachmentMetadata": {"lun": "7"}});
    let path = format!("/apis/storage.k8s.io/v1/volumeattachments/{name}");
    world.api.create_or_patch(&path, json!({"status": status}));
    world.api.create_or_patch(
        NODE_PATH,
        json!({"status": {"volumesAttached": [{"name": UNIQUE_VOLUME_NAME}]}}),
    );
}

pub(crate) async fn wait_for_volumes_in_use(world: &World, names: &[&str]) {
    let what = format!("{names:?} are in use");
    eventually_async(&what, || world.volumes_in_use() == json!(names)).await;
}

#[tokio::test]
async fn the_driver_is_not_called_until_the_volume_is_in_use_and_attached() {
    let (world, pod) = world_requiring_attachment().await;
    let controller = async {
        wait_for_volumes_in_use(&world, &[UNIQUE_VOLUME_NAME]).await;
        assert_eq!(world.take_calls(), [""; 0]);
        mark_attached(&world);
    };

    let _ = tokio::join!(world.mount(&pod), controller);

    assert!(
        world
            .driver
            .script()
            .storage
            .last_request(STAGE)
            .contains(r#""lun": "7""#)
    );
}

#[tokio::test]
async fn an_unmount_cancels_the_wait_for_an_attachment() {
    let (world, pod) = world_requiring_attachment().await;
    let unmounting = async {
        wait_for_volumes_in_use(&world, &[UNIQUE_VOLUME_NAME]).await;
        world.pods().unmount_volumes(pod.uid()).await.unwrap();
    };

    let (error, ()) = tokio::join!(world.mount_expecting_error(&pod), unmounting);

    assert_error(&error, "the pod is being unmounted", true);
    wait_for_volumes_in_use(&world, &[]).await;
}

#[tokio::test]
async fn an_attach_timeout_is_a_retryable_error() {
    let (mut world, pod) = world_requiring_attachment().await;
    world
        .restart_with(|node| node.attach_deadline(Duration::ZERO))
        .await;

    assert_error(
        &world.mount_expecting_error(&pod).await,
        "not attached after 0ns",
        true,
    );

    mark_attached(&world);
    let _ = world.mount(&pod).await;
}

#[tokio::test]
async fn a_disk_stays_in_use_while_a_named_volume_has_it_mounted() {
    let (world, pod) = world_requiring_attachment().await;
    let volumes = world.node.volumes();
    let disk = csi::Volume::new("vol-data", csi::Access::default());
    volumes
        .add("named", Definition::import(DRIVER, disk))
        .await
        .unwrap();
    volumes
        .mount("named", MountRequest::new("me"))
        .await
        .unwrap();
    let unmounting = async {
        wait_for_volumes_in_use(&world, &[UNIQUE_VOLUME_NAME]).await;
        world.pods().unmount_volumes(pod.uid()).await.unwrap();
    };
    tokio::join!(world.mount_expecting_error(&pod), unmounting);

    // Add and remove a second disk. The write that removes the second disk from `volumesInUse` must
    // keep the first disk.
    world.bind_pvc_to_disk("other");
    let other_pod = world.create_pod_with_pvcs("b", &["other"]);
    let other_volume_name = "kubernetes.io/csi/disk.example.com^vol-other";
    let both = [UNIQUE_VOLUME_NAME, other_volume_name];
    let unmounting = async {
        wait_for_volumes_in_use(&world, &both).await;
        world.pods().unmount_volumes(other_pod.uid()).await.unwrap();
    };
    tokio::join!(world.mount_expecting_error(&other_pod), unmounting);

    wait_for_volumes_in_use(&world, &[UNIQUE_VOLUME_NAME]).await;
}

#[tokio::test]
async fn a_volume_is_in_use_until_its_last_pod_has_unstaged_it() {
    let (world, pod) = world_requiring_attachment().await;
    mark_attached(&world);
    let _ = world.mount(&pod).await;
    let _ = world
        .mount(&world.create_pod_with_pvcs("b", &["data"]))
        .await;

    world.inject_failure(UNSTAGE);
    world.pods().unmount_volumes("uid-a").await.unwrap();
    world.pods().unmount_volumes("uid-b").await.unwrap_err();
    let record = world.path("pod-records/uid-a.json");
    eventually_async("the first pod's record is deleted", || !record.exists()).await;
    assert_eq!(world.volumes_in_use(), json!([UNIQUE_VOLUME_NAME]));

    world.clear_failures();
    wait_for_volumes_in_use(&world, &[]).await;
}

#[tokio::test]
async fn an_unmount_needs_no_api_server_and_updates_the_node_after_a_restart() {
    let (mut world, pod) = world_requiring_attachment().await;
    world.api.create_or_patch(
        NODE_PATH,
        json!({"status": {"volumesInUse": ["the agent's own"]}}),
    );
    mark_attached(&world);
    let _ = world.mount(&pod).await;

    world.api.state().is_down = true;
    world.pods().unmount_volumes(pod.uid()).await.unwrap();
    assert!(world.driver.script().storage.is_idle());
    world.restart().await;
    world.api.state().is_down = false;

    wait_for_volumes_in_use(&world, &["the agent's own"]).await;
}

#[tokio::test]
async fn startup_restores_an_entry_that_was_removed_from_volumes_in_use() {
    let (mut world, pod) = world_requiring_attachment().await;
    mark_attached(&world);
    let _ = world.mount(&pod).await;
    world.stop().await;
    world
        .api
        .create_or_patch(NODE_PATH, json!({"status": {"volumesInUse": []}}));

    world.start();

    wait_for_volumes_in_use(&world, &[UNIQUE_VOLUME_NAME]).await;
}

#[tokio::test]
async fn a_mount_whose_volume_record_is_lost_stays_in_use_until_it_is_adopted() {
    let (mut world, pod) = world_requiring_attachment().await;
    mark_attached(&world);
    let _ = world.mount(&pod).await;
    world.stop().await;
    for entry in fs::read_dir(world.path("volumes")).unwrap().flatten() {
        if entry
            .path()
            .extension()
            .is_some_and(|extension| extension == "json")
        {
            fs::remove_file(entry.path()).unwrap();
        }
    }
    world.start();

    let error = world.pods().unmount_volumes(pod.uid()).await.unwrap_err();
    assert_error(&error, "the node has no record of that", true);
    assert_eq!(world.volumes_in_use(), json!([UNIQUE_VOLUME_NAME]));

    let _ = world.mount(&pod).await;
    world.pods().unmount_volumes(pod.uid()).await.unwrap();
    wait_for_volumes_in_use(&world, &[]).await;
}

#[tokio::test]
async fn a_staged_block_volume_whose_record_is_lost_stays_in_use() {
    let (mut world, pod) = world_requiring_attachment().await;
    world.bind_pvc("data", json!({"volumeMode": "Block"}));
    mark_attached(&world);
    let volumes = world.mount(&pod).await;
    world.stop().await;
    fs::remove_file(world.volume_record_path()).unwrap();
    // The scripted driver's mounts are symlinks. Move the pod's symlink to the staging path, so
    // that the volume is staged but not published.
    let staging = world.path("plugins/kubernetes.io/csi/volumeDevices/staging/pv-data");
    fs::remove_dir(&staging).unwrap();
    fs::rename(volumes.mounted()[0].path(), &staging).unwrap();
    world.start();

    let error = world.pods().unmount_volumes(pod.uid()).await.unwrap_err();

    assert_error(&error, "staging/pv-data is mounted", true);
    assert_eq!(world.volumes_in_use(), json!([UNIQUE_VOLUME_NAME]));
}

#[tokio::test]
async fn a_volume_is_removed_from_volumes_in_use_even_if_its_pods_record_is_lost() {
    let (mut world, pod) = world_requiring_attachment().await;
    mark_attached(&world);
    let _ = world.mount(&pod).await;
    world.stop().await;
    fs::remove_file(world.path("pod-records/uid-a.json")).unwrap();
    world.start();

    world.pods().unmount_volumes(pod.uid()).await.unwrap();

    wait_for_volumes_in_use(&world, &[]).await;
}

#[tokio::test]
async fn an_unmount_retry_updates_volumes_in_use_even_if_the_pods_record_is_lost() {
    let (mut world, pod) = world_requiring_attachment().await;
    mark_attached(&world);
    let _ = world.mount(&pod).await;
    world.stop().await;
    fs::remove_file(world.path("pod-records/uid-a.json")).unwrap();
    world.start();
    world.inject_failure(UNPUBLISH);

    world.pods().unmount_volumes(pod.uid()).await.unwrap_err();
    assert_eq!(world.volumes_in_use(), json!([UNIQUE_VOLUME_NAME]));
    world.clear_failures();

    wait_for_volumes_in_use(&world, &[]).await;
}
