//! The usage and the condition of pods' volumes, and the kubelet's metrics.

use nodeplug_testkit::eventually_async;
use nodeplug_testkit::storage::NodeCapability;
use serde_json::json;

use crate::fixture::{DRIVER, PUBLISH, World};

const CLAIM_LABELS: &str = r#"{namespace="shop",persistentvolumeclaim="data"}"#;

async fn wait_for_metric(world: &World, line: &str) {
    eventually_async(line, || world.pods().metrics().lines().any(|it| it == line)).await;
}

#[tokio::test]
async fn usage_is_reported_for_each_volume_and_exported_for_each_claim_until_its_unmount() {
    let world = World::with_frequent_checks(&[NodeCapability::GetVolumeStats]).await;
    world.bind_pvc_to_disk("data");
    let volumes = json!([{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}, {"name": "inline", "csi": {"driver": DRIVER}}]);
    let pod = world.create_pod("web", json!({"volumes": volumes}));
    let _ = world.mount(&pod).await;

    let stats = world.pods().volume_stats(pod.uid()).await;
    assert_eq!(Vec::from_iter(stats.keys()), ["data", "inline"]);
    assert_eq!(stats["data"].as_ref().unwrap().bytes().unwrap().used(), 30);
    wait_for_metric(
        &world,
        &format!("kubelet_volume_stats_used_bytes{CLAIM_LABELS} 30"),
    )
    .await;
    assert_eq!(
        world
            .pods()
            .metrics()
            .matches("\nkubelet_volume_stats_used_bytes")
            .count(),
        1
    );

    world.pods().unmount_volumes(pod.uid()).await.unwrap();
    assert!(!world.pods().metrics().contains(CLAIM_LABELS));
}

#[tokio::test]
async fn an_abnormal_condition_and_its_end_are_reported() {
    let world = World::with_frequent_checks(&[NodeCapability::GetVolumeStats]).await;
    world.bind_pvc_to_disk("data");
    let _ = world
        .mount(&world.create_pod_with_pvcs("web", &["data"]))
        .await;

    world
        .driver
        .edit(|script| script.storage.problem = Some("the disk is gone".into()));
    world
        .api
        .wait_for_event(&["Pod VolumeConditionAbnormal: Volume data: the disk is gone"])
        .await;
    wait_for_metric(
        &world,
        &format!("kubelet_volume_stats_health_status_abnormal{CLAIM_LABELS} 1"),
    )
    .await;

    world.driver.edit(|script| script.storage.problem = None);
    world
        .api
        .wait_for_event(&["Pod VolumeConditionNormal: Volume data:"])
        .await;
}

#[tokio::test]
async fn calls_and_operations_are_counted_by_their_result() {
    let world = World::new().await;
    world.bind_pvc_to_disk("data");
    let pod = world.create_pod_with_pvcs("web", &["data"]);
    world.inject_failure(PUBLISH);
    world.mount_expecting_error(&pod).await;
    world.clear_failures();
    let _ = world.mount(&pod).await;

    let metrics = world.pods().metrics();
    for (code, status) in [("Internal", "fail-unknown"), ("OK", "success")] {
        let call = format!(
            r#"csi_operations_seconds_count{{driver_name="{DRIVER}",grpc_status_code="{code}",method_name="/csi.v1.Node/NodePublishVolume",migrated="false"}} 1"#
        );
        let operation = format!(
            r#"storage_operation_duration_seconds_count{{migrated="false",operation_name="volume_mount",status="{status}",volume_plugin="kubernetes.io/csi:{DRIVER}"}} 1"#
        );
        assert!(
            metrics.contains(&call) && metrics.contains(&operation),
            "{metrics}"
        );
    }
}
