//! The Events about a pod whose setup fails.

use serde_json::json;

use crate::fixture::{DRIVER, STAGE, World};

#[tokio::test]
async fn a_failed_mount_has_one_event_however_often_it_is_retried() {
    let world = World::new().await;
    world.bind_pvc_to_disk("data");
    let pod = world.create_pod_with_pvcs("web", &["data"]);
    world.inject_failure(STAGE);

    let started = std::time::Instant::now();
    for _ in 0..20 {
        world.mount_expecting_error(&pod).await;
    }
    // Events are written in order, so this one shows that the others have been handled.
    world
        .mount_expecting_error(&world.create_pod_with_pvcs("last", &["missing"]))
        .await;

    world
        .api
        .wait_for_event(&["FailedMount", "shop/missing does not exist"])
        .await;
    let expected = format!(
        r#"Pod FailedMount: MountVolume.SetUp failed for volume "pv-data" : {DRIVER}: NodeStageVolume failed: Internal: not now"#
    );
    assert_eq!(world.api.events()[1..], [expected]);
    assert!(world.api.count_requests("/events") as u64 <= 2 + started.elapsed().as_secs());
}

#[tokio::test]
async fn a_message_that_keeps_changing_has_a_limited_number_of_events() {
    let world = World::new().await;
    for index in 0..40 {
        let pod = world.create_pod_with_pvcs("web", &[&format!("claim-{index}")]);
        world.mount_expecting_error(&pod).await;
    }
    world
        .mount_expecting_error(&world.create_pod_with_pvcs("last", &["missing"]))
        .await;

    world.api.wait_for_event(&["shop/missing"]).await;
    assert_eq!(world.api.events().len(), 26);
}

#[tokio::test]
async fn failures_of_devices_and_claims_have_the_kubelets_reasons() {
    let world = World::new().await;
    let container = json!({"name": "main", "resources": {"limits": {"example.com/gpu": 1}}});
    let pod = world.create_pod("web", json!({"containers": [container], "resourceClaims": [{"name": "a", "resourceClaimName": "a"}]}));

    world.pods().allocate_devices(&pod).await.unwrap_err();
    world.pods().prepare_claims(&pod).await.unwrap_err();

    world
        .api
        .wait_for_event(&["UnexpectedAdmissionError", "example.com/gpu"])
        .await;
    world
        .api
        .wait_for_event(&["FailedPrepareDynamicResources", "shop/a does not exist"])
        .await;
}

#[tokio::test]
async fn a_hung_write_of_an_event_delays_no_mount() {
    let world = World::new().await;
    world.api.state().hangs_on = Some("/events");
    let pod = world.create_pod_with_pvcs("web", &["data"]);
    world.mount_expecting_error(&pod).await;

    world.bind_pvc_to_disk("data");

    assert_eq!(world.mount(&pod).await.mounted().len(), 1);
}

#[tokio::test]
async fn an_attached_volume_whose_volume_attachment_is_missing_has_an_event() {
    let (mut world, pod) = crate::attachment::world_requiring_attachment().await;
    world
        .restart_with(|node| node.attach_deadline(std::time::Duration::ZERO))
        .await;
    let attached =
        json!({"status": {"volumesAttached": [{"name": crate::attachment::UNIQUE_VOLUME_NAME}]}});
    world
        .api
        .create_or_patch(crate::fixture::NODE_PATH, attached);

    world.mount_expecting_error(&pod).await;

    world
        .api
        .wait_for_event(&["Pod FailedMount:", "does not exist"])
        .await;
}
