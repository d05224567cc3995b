//! Tests for preparing and releasing a pod's ResourceClaims.

use nodeplug_kube::pods::Pod;
use nodeplug_testkit::{Fake, Script, eventually_async};
use serde_json::{Value, json};

use crate::fixture::*;

const GPUS: &str = "gpu.example.com";
const PREPARE: &str = "NodePrepareResources";
pub(crate) const UNPREPARE: &str = "NodeUnprepareResources";

pub(crate) async fn world_with_driver() -> (World, Fake) {
    let world = World::new().await;
    let script = Script::dra(GPUS).with(|script| script.claim_requests = vec!["first", "second"]);
    let driver = world.serve(script).await;
    (world, driver)
}

fn put_claim(world: &World, name: &str, patch: Value) {
    let path = format!("/apis/resource.k8s.io/v1beta2/namespaces/shop/resourceclaims/{name}");
    world.api.put(&path, patch);
}

pub(crate) fn allocate(world: &World, claim: &str) {
    let allocation = json!({"devices": {"results": [{"driver": GPUS}]}});
    let consumers = json!([{"uid": "uid-a"}, {"uid": "uid-b"}]);
    put_claim(
        world,
        claim,
        json!({"status": {"allocation": allocation, "reservedFor": consumers}}),
    );
}

pub(crate) fn pod_with(world: &World, name: &str, claims: &[&str]) -> Pod {
    let reference = |claim| json!({"name": claim, "resourceClaimName": claim});
    world.pod(
        name,
        json!({"resourceClaims": Vec::from_iter(claims.iter().map(reference))}),
    )
}

#[tokio::test]
async fn each_container_gets_the_devices_of_its_requests_from_one_call() {
    let (world, driver) = world_with_driver().await;
    allocate(&world, "shared");
    allocate(&world, "a-own-x7");
    let owner = json!({"uid": "uid-a", "controller": true});
    put_claim(
        &world,
        "a-own-x7",
        json!({"metadata": {"ownerReferences": [owner]}}),
    );
    let container = |name, claim| json!({"name": name, "resources": {"claims": [claim]}});
    let spec = json!({
        "resourceClaims": [
            {"name": "shared", "resourceClaimName": "shared"},
            {"name": "own", "resourceClaimTemplateName": "template"},
        ],
        "containers": [
            container("all", json!({"name": "own"})),
            container("one", json!({"name": "shared", "request": "second"})),
        ],
    });
    let pod = world.pod("a", spec);
    let statuses = json!([{"name": "own", "resourceClaimName": "a-own-x7"}]);
    let status = json!({"status": {"resourceClaimStatuses": statuses}});
    world.api.put("/api/v1/namespaces/shop/pods/a", status);

    let claims = world.pods().prepare_claims(&pod).await.unwrap();

    let names = |container| {
        Vec::from_iter(
            claims
                .of(container)
                .iter()
                .map(|device| device.device_name()),
        )
    };
    assert_eq!(names("all"), ["a-own-x7-first", "a-own-x7-second"]);
    assert_eq!(names("one"), ["shared-second"]);
    assert_eq!(driver.calls(PREPARE), 1);
}

#[tokio::test]
async fn a_shared_claim_is_unprepared_after_its_last_pod_with_no_api_server() {
    let (mut world, driver) = world_with_driver().await;
    allocate(&world, "shared");
    for name in ["a", "b"] {
        let pod = pod_with(&world, name, &["shared"]);
        world.pods().prepare_claims(&pod).await.unwrap();
    }
    world.api.state().is_down = true;
    world.restart().await;

    world.pods().release_devices("uid-a").await.unwrap();
    assert_eq!(driver.calls(UNPREPARE), 0);
    world.pods().release_devices("uid-b").await.unwrap();

    assert_eq!(driver.calls(UNPREPARE), 1);
    assert!(world.pods().uids().is_empty());
}

#[tokio::test]
async fn the_error_names_each_claim_that_is_not_ready_for_the_pod() {
    let (world, driver) = world_with_driver().await;
    put_claim(&world, "new", json!({}));
    allocate(&world, "others");

    let pod = pod_with(&world, "c", &["missing", "new", "others"]);
    let error = world.pods().prepare_claims(&pod).await.unwrap_err();

    for text in [
        "missing does not exist",
        "new is not allocated",
        "others is not reserved",
    ] {
        assert_error(&error, text, true);
    }
    assert_eq!(driver.calls(PREPARE), 0);
}

#[tokio::test]
async fn a_claim_stays_recorded_if_its_driver_returns_an_error() {
    let (world, _driver) = world_with_driver().await;
    allocate(&world, "bad");

    let error = world
        .pods()
        .prepare_claims(&pod_with(&world, "a", &["bad"]))
        .await
        .unwrap_err();
    assert_error(&error, "shop/bad: no such device", true);
    world.pods().release_devices("uid-a").await.unwrap_err();

    assert!(world.pods().uids().contains("uid-a"));
}

#[tokio::test]
async fn a_claim_stays_prepared_while_another_pods_record_is_damaged() {
    let (mut world, driver) = world_with_driver().await;
    allocate(&world, "shared");
    for name in ["a", "b"] {
        let pod = pod_with(&world, name, &["shared"]);
        world.pods().prepare_claims(&pod).await.unwrap();
    }
    world.stop().await;
    std::fs::write(world.path("pod-records/uid-b.json"), "{").unwrap();
    world.start();

    let error = world.pods().release_devices("uid-a").await.unwrap_err();

    assert_error(&error, "another pod may share it", true);
    assert_eq!(driver.calls(UNPREPARE), 0);
}

#[tokio::test]
async fn a_pod_whose_driver_was_never_reached_can_be_released() {
    let world = World::new().await;
    allocate(&world, "gpu");
    let pod = pod_with(&world, "a", &["gpu"]);
    world.pods().prepare_claims(&pod).await.unwrap_err();

    world.pods().release_devices(pod.uid()).await.unwrap();

    assert!(world.pods().uids().is_empty());
}

#[tokio::test]
async fn a_pod_whose_driver_vanished_just_before_the_call_can_be_released() {
    // The request must find the driver registered, and then fail to connect to it. With an open
    // connection, the call would race with the driver's exit. A host with this many plugins keeps
    // no connection for calls, so it connects for each call.
    let world = World::new().await;
    let register = async |script: Script| {
        let socket = format!("plugins_registry/{}.sock", script.info.name);
        let fake = script.serve(world.path(&socket));
        eventually_async("it is registered", || fake.verdicts() == [true]).await;
        fake
    };
    let mut others = Vec::new();
    for index in 0..40 {
        others.push(register(Script::dra(&format!("other-{index}"))).await);
    }
    let driver = Script::dra(GPUS).serve(world.path("gpus.sock"));
    let _registrar = register(Script::dra(GPUS).endpoint(driver.path())).await;
    // The host has finished its calls to one plugin by the time that the next is registered.
    others.push(register(Script::dra("next")).await);
    allocate(&world, "gpu");
    let pod = pod_with(&world, "a", &["gpu"]);
    driver.unlink();

    let error = world.pods().prepare_claims(&pod).await.unwrap_err();

    assert_error(&error, "gpus.sock, which is missing", true);
    world.pods().release_devices(pod.uid()).await.unwrap();
}

#[tokio::test]
async fn a_claim_stays_recorded_if_its_driver_exits_during_the_call() {
    let (world, driver) = world_with_driver().await;
    allocate(&world, "gpu");
    let pod = pod_with(&world, "a", &["gpu"]);
    driver.edit(|script| script.hanging = [PREPARE].into());
    let exiting = async {
        eventually_async("the call has arrived", || driver.calls(PREPARE) == 1).await;
        driver.uninstall();
    };

    let (prepared, ()) = tokio::join!(world.pods().prepare_claims(&pod), exiting);

    assert_error(&prepared.unwrap_err(), "the connection broke", true);
    // The driver may have prepared the claim, so only the driver can release it.
    world.pods().release_devices(pod.uid()).await.unwrap_err();
    assert!(world.pods().uids().contains(pod.uid()));
}

#[tokio::test]
async fn a_prepared_claim_stays_recorded_when_a_repeated_request_finds_no_driver() {
    let (world, driver) = world_with_driver().await;
    allocate(&world, "gpu");
    let pod = pod_with(&world, "a", &["gpu"]);
    world.pods().prepare_claims(&pod).await.unwrap();
    driver.uninstall();

    world.pods().prepare_claims(&pod).await.unwrap_err();

    assert!(world.pods().uids().contains(pod.uid()));
}

#[tokio::test]
async fn a_release_does_not_wait_for_an_api_server_that_hangs() {
    let (world, _driver) = world_with_driver().await;
    world.api.state().hangs_on = Some("resourceclaims");
    let pod = pod_with(&world, "a", &["gpu"]);
    let releasing = async {
        let is_reading = || world.api.requests_for("resourceclaims") > 0;
        eventually_async("the claim is being read", is_reading).await;
        world.pods().release_devices(pod.uid()).await.unwrap();
    };

    let (prepared, ()) = tokio::join!(world.pods().prepare_claims(&pod), releasing);

    assert_error(&prepared.unwrap_err(), "cancelled", true);
}

#[tokio::test]
async fn a_hung_unprepare_does_not_block_another_claim_of_its_driver() {
    let (world, driver) = world_with_driver().await;
    allocate(&world, "first");
    allocate(&world, "second");
    let pods = world.pods();
    let first = pod_with(&world, "a", &["first"]);
    pods.prepare_claims(&first).await.unwrap();
    driver.edit(|script| script.hanging = [UNPREPARE].into());
    let preparing = async {
        eventually_async("the unprepare hangs", || driver.calls(UNPREPARE) == 1).await;
        let second = pod_with(&world, "b", &["second"]);
        pods.prepare_claims(&second).await.unwrap();
        driver.edit(|script| script.hanging.clear());
    };

    let (released, ()) = tokio::join!(pods.release_devices(first.uid()), preparing);

    released.unwrap();
}
