//! Tests for requests that are dropped or cancelled before they start.

use futures_util::FutureExt;
use nodeplug_testkit::eventually_async;
use serde_json::json;

use crate::claims::{allocate_claim, create_pod_with_claims, world_with_dra_driver};
use crate::fixture::*;

#[tokio::test]
async fn queued_requests_whose_futures_are_dropped_never_reach_the_driver() {
    const PREPARE: &str = "NodePrepareResources";
    let (world, driver) = world_with_dra_driver().await;
    allocate_claim(&world, "gpu");
    let (pods, pod) = (world.pods(), create_pod_with_claims(&world, "a", &["gpu"]));
    // A request that has succeeded would not be repeated.
    let busy = nodeplug_wire::tonic::Status::internal("busy");
    driver.edit(|script| {
        (script.hanging, script.failing) = ([PREPARE].into(), [(PREPARE, busy)].into())
    });
    let abandoning = async {
        eventually_async("the first call hangs", || driver.call_count(PREPARE) == 1).await;
        for _ in 0..1000 {
            assert!(pods.prepare_claims(&pod).now_or_never().is_none());
        }
        driver.edit(|script| script.hanging.clear());
    };
    tokio::join!(pods.prepare_claims(&pod), abandoning)
        .0
        .unwrap_err();

    // This request queues behind all earlier ones.
    pods.prepare_claims(&pod).await.unwrap_err();

    assert_eq!(driver.call_count(PREPARE), 2);
}

#[tokio::test]
async fn an_unmount_cancels_a_mount_that_is_still_reading_its_claim() {
    let world = World::new().await;
    world.api.state().hangs_on = Some("persistentvolumeclaims");
    let pod = world.create_pod_with_pvcs("a", &["data"]);
    let unmounting = async {
        let is_reading = || world.api.count_requests("persistentvolumeclaims") > 0;
        eventually_async("the claim is being read", is_reading).await;
        world.pods().unmount_volumes(pod.uid()).await.unwrap();
    };

    let (error, ()) = tokio::join!(world.mount_expecting_error(&pod), unmounting);

    assert_error(&error, "the pod is being unmounted", true);
}

#[tokio::test]
async fn a_terminated_pod_is_not_mounted() {
    let world = World::new().await;
    world.bind_pvc_to_disk("data");
    let status = json!({"status": {"phase": "Succeeded"}});
    world
        .api
        .create_or_patch("/api/v1/namespaces/shop/pods/a", status);
    let pod = world.create_pod_with_pvcs("a", &["data"]);

    let error = world.pods().mount_volumes(&pod).await.unwrap_err();

    assert_error(&error, "its phase is Succeeded", false);
}

#[tokio::test]
async fn an_unmount_by_uid_cancels_a_mount_by_name_only_if_its_pod_has_that_uid() {
    let world = World::new().await;
    world.create_pod("a", json!({"nodeName": "n"}));
    for (unmounted_uid, is_cancelled) in [("uid-old", false), ("uid-a", true)] {
        let mount = world.pods().request_mount_by_name("shop", "a");

        world.pods().cancel_mounts("shop", "a", Some(unmounted_uid));

        assert_eq!(
            mount.try_once().await.is_err(),
            is_cancelled,
            "{unmounted_uid}"
        );
        assert_eq!(mount.is_cancelled(), is_cancelled, "{unmounted_uid}");
    }
}

#[tokio::test]
async fn a_pod_that_the_node_may_not_read_is_reported_as_possibly_missing() {
    let world = World::new().await;
    world.api.state().forbids = Some("/pods/");

    let result = world
        .pods()
        .request_mount_by_name("shop", "a")
        .try_once()
        .await;

    assert_error(&result.unwrap_err(), "there is no pod shop/a on n", true);
}
