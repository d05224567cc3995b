//! Tests for the checks that the kubelet makes on a claim and its PersistentVolume before a mount.

use serde_json::{Value, json};

use crate::fixture::*;

fn zone_affinity(zone: &str) -> Value {
    let requirement = json!({"key": "zone", "operator": "In", "values": [zone]});
    let terms = json!([{"matchExpressions": [requirement]}]);
    json!({"nodeAffinity": {"required": {"nodeSelectorTerms": terms}}})
}

async fn world_in_zone(zone: &str) -> World {
    let world = World::new().await;
    let labels = json!({"metadata": {"labels": {"zone": zone}}});
    world.api.create_or_patch(NODE_PATH, labels);
    world
}

#[tokio::test]
async fn a_volume_whose_node_affinity_does_not_match_the_node_is_not_mounted() {
    let world = world_in_zone("west").await;
    world.bind_pvc_to_disk("data");
    world.bind_pvc("data", zone_affinity("east"));

    let error = world
        .mount_expecting_error(&world.create_pod_with_pvcs("a", &["data"]))
        .await;

    assert_error(&error, "zone In (east)", true);
    assert_eq!(world.take_calls(), [""; 0]);
}

#[tokio::test]
async fn a_volume_whose_node_affinity_matches_the_node_is_mounted() {
    let world = world_in_zone("west").await;
    world.bind_pvc_to_disk("data");
    world.bind_pvc("data", zone_affinity("west"));

    let volumes = world
        .mount(&world.create_pod_with_pvcs("a", &["data"]))
        .await;

    assert_eq!(volumes.mounted().len(), 1);
}

#[tokio::test]
async fn a_local_volume_of_another_node_is_not_handed_to_the_agent() {
    let world = world_in_zone("west").await;
    world.bind_pvc("data", json!({"local": {"path": "/data"}}));
    world.bind_pvc("data", zone_affinity("east"));

    let error = world
        .mount_expecting_error(&world.create_pod_with_pvcs("a", &["data"]))
        .await;

    assert_error(&error, "nodeAffinity", true);
}

async fn world_with_terminating_claim(finalizers: &[&str]) -> World {
    let world = World::new().await;
    world.bind_pvc_to_disk("data");
    let metadata = json!({"deletionTimestamp": "2026-01-01T00:00:00Z", "finalizers": finalizers});
    world
        .api
        .create_or_patch(&pvc_path("data"), json!({"metadata": metadata}));
    world
}

#[tokio::test]
async fn a_terminating_claim_is_mounted_while_its_finalizer_protects_it() {
    let world = world_with_terminating_claim(&["kubernetes.io/pvc-protection"]).await;

    let volumes = world
        .mount(&world.create_pod_with_pvcs("a", &["data"]))
        .await;

    assert_eq!(volumes.mounted().len(), 1);
}

#[tokio::test]
async fn a_terminating_claim_without_the_protection_finalizer_is_refused() {
    let world = world_with_terminating_claim(&["example.com/backup"]).await;

    let error = world
        .mount_expecting_error(&world.create_pod_with_pvcs("a", &["data"]))
        .await;

    assert_error(&error, "is being deleted", true);
}

#[test]
#[ignore = "needs namespaces: run scripts/cluster-tests"]
fn a_volume_stays_staged_while_a_container_has_it_mounted() {
    run_isolated(async || {
        let world = World::new().await;
        world.bind_pvc_to_disk("data");
        let pod = world.create_pod_with_pvcs("a", &["data"]);
        let _ = world.mount(&pod).await;
        let staging = world.path(&format!("plugins/kubernetes.io/csi/{DRIVER}"));
        let script = "mount --bind \"$0\"/*/globalmount /mnt; echo ready; exec sleep infinity";
        let mut command = std::process::Command::new("unshare");
        command.args(["--mount", "sh", "-ec", script]).arg(staging);
        let mut container = nodeplug_testkit::Process::spawn(&mut command);
        container.wait_for_log("ready");

        let error = world.pods().unmount_volumes(pod.uid()).await.unwrap_err();

        assert_error(&error, "has it mounted at /mnt", true);
        container.kill();
        world.pods().unmount_volumes(pod.uid()).await.unwrap();
        assert!(world.driver.script().storage.is_idle());
    });
}

#[tokio::test]
async fn the_stage_secret_is_not_read_for_a_driver_that_does_not_stage() {
    let world = World::with_capabilities(&[]).await;
    world.bind_pvc_to_disk("data");
    world.bind_pvc(
        "data",
        json!({"csi": {"nodeStageSecretRef": {"name": "missing"}}}),
    );

    let _ = world
        .mount(&world.create_pod_with_pvcs("web", &["data"]))
        .await;

    assert_eq!(world.api.count_requests("secrets"), 0);
}

#[tokio::test]
async fn a_field_of_the_wrong_type_is_named() {
    let world = World::new().await;
    world.bind_pvc("data", json!({"csi": {"volumeAttributes": {"size": 5}}}));
    let error = world
        .mount_expecting_error(&world.create_pod_with_pvcs("web", &["data"]))
        .await;
    assert_error(&error, "spec.csi.volumeAttributes.size", true);

    let pod = json!({"spec": {"containers": [{"volumeMounts": [{"subPath": 1}]}]}});
    assert_error(
        &nodeplug_kube::pods::Pod::new(&pod).unwrap_err(),
        "spec.containers[0].volumeMounts[0].subPath",
        false,
    );
}
