//! Expanding a pod's volume after its claim has been resized.

use nodeplug_kube::pods::Pod;
use nodeplug_testkit::eventually_async;
use nodeplug_testkit::storage::NodeCapability;
use nodeplug_wire::tonic::Status;
use serde_json::{Value, json};

use crate::fixture::{PUBLISH, World, assert_error, check_frequently, pvc_path};

const EXPAND: &str = "NodeExpandVolume";
const PV_PATH: &str = "/api/v1/persistentvolumes/pv-data";

/// Returns a node, and a pod whose claim `data` has 1 GiB and is not mounted yet.
async fn world_with_pod() -> (World, Pod) {
    let world = World::with_frequent_checks(&[NodeCapability::ExpandVolume]).await;
    world.bind_pvc_to_disk("data");
    let size = json!({"storage": "1Gi"});
    world
        .api
        .create_or_patch(PV_PATH, json!({"spec": {"capacity": size}}));
    world.api.create_or_patch(
        &pvc_path("data"),
        json!({"spec": {"resources": {"requests": size}}, "status": {"capacity": size}}),
    );
    let pod = world.create_pod_with_pvcs("web", &["data"]);
    (world, pod)
}

/// Does what a resizer does once the controller has expanded the volume to 2 GiB, with this status.
fn resize_with(world: &World, status: Value) {
    let size = json!({"storage": "2Gi"});
    world
        .api
        .create_or_patch(PV_PATH, json!({"spec": {"capacity": size}}));
    world.api.create_or_patch(
        &pvc_path("data"),
        json!({"spec": {"resources": {"requests": size}}, "status": status}),
    );
}

fn resize(world: &World) {
    let conditions = json!([{"type": "Resizing"}, {"type": "Other", "lastProbeTime": "kept"}, {"type": "FileSystemResizePending"}]);
    resize_with(
        world,
        json!({"allocatedResources": {"storage": "2Gi"}, "allocatedResourceStatuses": {"storage": "NodeResizePending"}, "conditions": conditions}),
    );
}

fn status(world: &World) -> Value {
    world.api.state().objects[&pvc_path("data")]["status"].clone()
}

async fn wait_until_expanded(world: &World) {
    eventually_async("the claim has 2Gi", || {
        status(world)["capacity"]["storage"] == "2Gi"
    })
    .await;
}

fn fail_with(world: &World, status: Status) {
    world
        .driver
        .edit(|script| drop(script.failing.insert(EXPAND, status)));
}

async fn wait_for_polls(world: &World, count: usize) {
    let polls = || world.api.count_requests("persistentvolumeclaims");
    let before = polls();
    eventually_async("the claim is read again", || polls() >= before + count).await;
}

#[tokio::test]
async fn a_mounted_volume_is_expanded_once_with_its_secret() {
    let (world, pod) = world_with_pod().await;
    world.api.create_or_patch(
        "/api/v1/namespaces/shop/secrets/grow",
        json!({"data": {"key": "aHVudGVyMg=="}}),
    );
    world.api.create_or_patch(
        PV_PATH,
        json!({"spec": {"csi": {"nodeExpandSecretRef": {"name": "grow"}}}}),
    );
    let _ = world.mount(&pod).await;
    let _ = world
        .mount(&world.create_pod_with_pvcs("other", &["data"]))
        .await;

    resize(&world);

    wait_until_expanded(&world).await;
    assert_eq!(
        status(&world)["conditions"],
        json!([{"type": "Other", "lastProbeTime": "kept"}])
    );
    assert_eq!(status(&world)["allocatedResourceStatuses"], json!({}));
    let request = world
        .driver
        .script()
        .storage
        .last_request(EXPAND)
        .to_owned();
    assert!(
        request.contains("required_bytes: 2147483648") && request.contains("hunter2"),
        "{request}"
    );
    world
        .api
        .wait_for_event(&["PersistentVolumeClaim FileSystemResizeSuccessful"])
        .await;
    wait_for_polls(&world, 2).await;
    assert_eq!(world.driver.call_count(EXPAND), 1);
}

#[tokio::test]
async fn a_mount_fails_until_its_pending_expansion_has_succeeded() {
    let (world, pod) = world_with_pod().await;
    resize(&world);
    world.inject_failure(EXPAND);

    assert_error(&world.mount_expecting_error(&pod).await, "not now", true);
    assert_eq!(status(&world)["conditions"][3]["type"], "NodeResizeError");
    assert_eq!(world.take_calls(), [PUBLISH, EXPAND]);

    world.clear_failures();
    let _ = world.mount(&pod).await;
    assert_eq!(status(&world)["capacity"]["storage"], "2Gi");
    assert_eq!(status(&world)["conditions"].as_array().unwrap().len(), 1);
}

#[tokio::test]
async fn an_infeasible_expansion_is_reported_and_not_repeated() {
    let (world, pod) = world_with_pod().await;
    let _ = world.mount(&pod).await;
    fail_with(&world, Status::out_of_range("too large"));

    resize(&world);

    world
        .api
        .wait_for_event(&["Pod VolumeResizeFailed", r#"volume "pv-data""#, "too large"])
        .await;
    assert_eq!(
        status(&world)["allocatedResourceStatuses"]["storage"],
        "NodeResizeInfeasible"
    );
    wait_for_polls(&world, 2).await;
    assert_eq!(world.driver.call_count(EXPAND), 1);
}

#[tokio::test]
async fn a_driver_that_expands_only_offline_is_asked_again_at_the_next_mount() {
    let (world, pod) = world_with_pod().await;
    resize(&world);
    fail_with(&world, Status::failed_precondition("in use"));

    let _ = world.mount(&pod).await;
    assert_eq!(status(&world)["conditions"][3]["type"], "NodeResizeError");
    world.clear_failures();
    world.pods().unmount_volumes(pod.uid()).await.unwrap();
    let _ = world.mount(&pod).await;

    assert_eq!(status(&world)["capacity"]["storage"], "2Gi");
    assert_eq!(world.driver.call_count(EXPAND), 2);
}

#[tokio::test]
async fn a_claim_of_an_older_resizer_gets_the_size_of_its_volume() {
    let (world, pod) = world_with_pod().await;
    let _ = world.mount(&pod).await;

    resize_with(
        &world,
        json!({"conditions": [{"type": "FileSystemResizePending"}]}),
    );

    wait_until_expanded(&world).await;
    assert_eq!(
        status(&world),
        json!({"phase": "Bound", "capacity": {"storage": "2Gi"}, "conditions": []})
    );
}

#[tokio::test]
async fn a_shared_volume_is_expanded_although_another_node_has_completed_the_resize() {
    let (world, pod) = world_with_pod().await;
    world.api.create_or_patch(
        &pvc_path("data"),
        json!({"spec": {"accessModes": ["ReadWriteMany"]}}),
    );
    let _ = world.mount(&pod).await;

    resize_with(
        &world,
        json!({"capacity": {"storage": "2Gi"}, "allocatedResources": {"storage": "2Gi"}}),
    );

    world
        .api
        .wait_for_event(&["Pod FileSystemResizeSuccessful"])
        .await;
    wait_for_polls(&world, 2).await;
    assert_eq!(world.driver.call_count(EXPAND), 1);
    assert_eq!(world.api.count_requests("data/status"), 0);
}

#[tokio::test]
async fn a_read_only_claim_is_not_expanded() {
    let (world, _) = world_with_pod().await;
    let volume =
        json!({"name": "data", "persistentVolumeClaim": {"claimName": "data", "readOnly": true}});
    resize(&world);

    let _ = world
        .mount(&world.create_pod("reader", json!({"volumes": [volume]})))
        .await;

    world
        .api
        .wait_for_event(&["Pod FileSystemResizeFailed", "read-only"])
        .await;
    assert_eq!(world.take_calls(), [PUBLISH]);
}

#[tokio::test]
async fn an_expansion_that_a_restart_has_interrupted_is_finished_without_a_request() {
    let (mut world, pod) = world_with_pod().await;
    let _ = world.mount(&pod).await;
    world
        .driver
        .edit(|script| _ = script.hanging.insert(EXPAND));
    resize(&world);
    world
        .driver
        .wait_until(|script| script.calls.contains(&EXPAND))
        .await;

    world.restart_with(check_frequently).await;
    assert_eq!(
        status(&world)["allocatedResourceStatuses"]["storage"],
        "NodeResizeInProgress"
    );
    world.driver.edit(|script| script.hanging.clear());

    wait_until_expanded(&world).await;
}

#[tokio::test]
async fn polling_uses_a_quarter_of_the_request_budget() {
    let mut world = World::with_capabilities(&[NodeCapability::ExpandVolume]).await;
    world
        .restart_with(|builder| check_frequently(builder).pod_api_rate(40))
        .await;
    let claims = ["a", "b", "c", "d", "e", "f"];
    claims
        .iter()
        .for_each(|claim| world.bind_pvc_to_disk(claim));
    let _ = world
        .mount(&world.create_pod_with_pvcs("web", &claims))
        .await;

    let started = std::time::Instant::now();
    wait_for_polls(&world, 12).await;

    assert!(
        started.elapsed().as_millis() >= 1000,
        "{:?}",
        started.elapsed()
    );
}

#[tokio::test]
async fn a_shared_volume_is_expanded_through_a_writable_mount() {
    let (world, pod) = world_with_pod().await;
    let volume =
        json!({"name": "data", "persistentVolumeClaim": {"claimName": "data", "readOnly": true}});
    let _ = world
        .mount(&world.create_pod("a-reader", json!({"volumes": [volume]})))
        .await;
    let _ = world.mount(&pod).await;

    resize(&world);

    wait_until_expanded(&world).await;
    assert!(
        world
            .driver
            .script()
            .storage
            .last_request("NodeExpandVolume")
            .contains(pod.uid())
    );
}
