//! Tests for preparing and releasing a pod's ResourceClaims.

use nodeplug_kube::pods::Pod;
use nodeplug_testkit::{FakePlugin, Script, eventually_async};
use serde_json::{Value, json};

use crate::fixture::*;

pub(crate) const GPU_DRIVER: &str = "gpu.example.com";
const PREPARE: &str = "NodePrepareResources";
pub(crate) const UNPREPARE: &str = "NodeUnprepareResources";

pub(crate) async fn world_with_dra_driver() -> (World, FakePlugin) {
    let world = World::new().await;
    let script =
        Script::dra(GPU_DRIVER).with(|script| script.claim_request_names = vec!["first", "second"]);
    let driver = world.register_plugin(script).await;
    (world, driver)
}

fn create_or_patch_claim(world: &World, name: &str, patch: Value) {
    let path = format!("/apis/resource.k8s.io/v1beta2/namespaces/shop/resourceclaims/{name}");
    world.api.create_or_patch(&path, patch);
}

pub(crate) fn allocate_claim(world: &World, claim: &str) {
    let allocation = json!({"devices": {"results": [{"driver": GPU_DRIVER}]}});
    let consumers = json!([{"uid": "uid-a"}, {"uid": "uid-b"}]);
    create_or_patch_claim(
        world,
        claim,
        json!({"status": {"allocation": allocation, "reservedFor": consumers}}),
    );
}

pub(crate) fn create_pod_with_claims(world: &World, name: &str, claims: &[&str]) -> Pod {
    let reference = |claim| json!({"name": claim, "resourceClaimName": claim});
    world.create_pod(
        name,
        json!({"resourceClaims": Vec::from_iter(claims.iter().map(reference))}),
    )
}

#[tokio::test]
async fn each_container_gets_the_devices_of_its_requests_from_one_call() {
    let (world, driver) = world_with_dra_driver().await;
    allocate_claim(&world, "shared");
    allocate_claim(&world, "a-own-x7");
    let owner = json!({"uid": "uid-a", "controller": true});
    create_or_patch_claim(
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
    let pod = world.create_pod("a", spec);
    let statuses = json!([{"name": "own", "resourceClaimName": "a-own-x7"}]);
    let status = json!({"status": {"resourceClaimStatuses": statuses}});
    world
        .api
        .create_or_patch("/api/v1/namespaces/shop/pods/a", status);

    let claims = world.pods().prepare_claims(&pod).await.unwrap();

    let device_names = |container| {
        Vec::from_iter(
            claims
                .of(container)
                .iter()
                .map(|device| device.device_name()),
        )
    };
    assert_eq!(device_names("all"), ["a-own-x7-first", "a-own-x7-second"]);
    assert_eq!(device_names("one"), ["shared-second"]);
    assert_eq!(driver.call_count(PREPARE), 1);
}

#[tokio::test]
async fn a_shared_claim_is_unprepared_by_the_last_release_even_if_the_api_server_is_down() {
    let (mut world, driver) = world_with_dra_driver().await;
    allocate_claim(&world, "shared");
    for name in ["a", "b"] {
        let pod = create_pod_with_claims(&world, name, &["shared"]);
        world.pods().prepare_claims(&pod).await.unwrap();
    }
    world.api.state().is_down = true;
    world.restart().await;

    world.pods().release_devices("uid-a").await.unwrap();
    assert_eq!(driver.call_count(UNPREPARE), 0);
    world.pods().release_devices("uid-b").await.unwrap();

    assert_eq!(driver.call_count(UNPREPARE), 1);
    assert!(world.pods().uids().is_empty());
}

#[tokio::test]
async fn the_error_names_each_claim_that_is_not_ready_for_the_pod() {
    let (world, driver) = world_with_dra_driver().await;
    create_or_patch_claim(&world, "new", json!({}));
    allocate_claim(&world, "others");

    let pod = create_pod_with_claims(&world, "c", &["missing", "new", "others"]);
    let error = world.pods().prepare_claims(&pod).await.unwrap_err();

    for text in [
        "missing does not exist",
        "new is not allocated",
        "others is not reserved",
    ] {
        assert_error(&error, text, true);
    }
    assert_eq!(driver.call_count(PREPARE), 0);
}

#[tokio::test]
async fn a_claim_stays_recorded_if_its_driver_returns_an_error() {
    let (world, _driver) = world_with_dra_driver().await;
    allocate_claim(&world, "bad");

    let error = world
        .pods()
        .prepare_claims(&create_pod_with_claims(&world, "a", &["bad"]))
        .await
        .unwrap_err();
    assert_error(&error, "shop/bad: no such device", true);
    world.pods().release_devices("uid-a").await.unwrap_err();

    assert!(world.pods().uids().contains("uid-a"));
}

#[tokio::test]
async fn a_claim_stays_prepared_while_another_pods_record_is_damaged() {
    let (mut world, driver) = world_with_dra_driver().await;
    allocate_claim(&world, "shared");
    for name in ["a", "b"] {
        let pod = create_pod_with_claims(&world, name, &["shared"]);
        world.pods().prepare_claims(&pod).await.unwrap();
    }
    world.stop().await;
    std::fs::write(world.path("pod-records/uid-b.json"), "{").unwrap();
    world.start();

    let error = world.pods().release_devices("uid-a").await.unwrap_err();

    assert_error(&error, "another pod may share it", true);
    assert_eq!(driver.call_count(UNPREPARE), 0);
}

#[tokio::test]
async fn a_pod_whose_driver_was_never_reached_can_be_released() {
    let world = World::new().await;
    allocate_claim(&world, "gpu");
    let pod = create_pod_with_claims(&world, "a", &["gpu"]);
    world.pods().prepare_claims(&pod).await.unwrap_err();

    world.pods().release_devices(pod.uid()).await.unwrap();

    assert!(world.pods().uids().is_empty());
}

#[tokio::test]
async fn a_pod_whose_driver_vanished_just_before_the_call_can_be_released() {
    // The request must find the driver registered, and then fail to connect to it. With an open
    // connection, the call would race with the driver's exit. So register 40 other plugins first.
    // A host with that many plugins keeps no connection to the driver open for calls, and connects
    // when it makes the call.
    let world = World::new().await;
    let register = async |script: Script| {
        let socket = format!("plugins_registry/{}.sock", script.info.name);
        let fake = script.serve(world.path(&socket));
        eventually_async("the plugin is registered", || {
            fake.registration_results() == [true]
        })
        .await;
        fake
    };
    let mut other_drivers = Vec::new();
    for index in 0..40 {
        other_drivers.push(register(Script::dra(&format!("other-{index}"))).await);
    }
    let driver = Script::dra(GPU_DRIVER).serve(world.path("gpus.sock"));
    let _registrar = register(Script::dra(GPU_DRIVER).endpoint(driver.path())).await;
    // Register one more plugin. Once it is registered, the host has finished its calls to the GPU
    // driver.
    other_drivers.push(register(Script::dra("next")).await);
    allocate_claim(&world, "gpu");
    let pod = create_pod_with_claims(&world, "a", &["gpu"]);
    driver.unlink();

    let error = world.pods().prepare_claims(&pod).await.unwrap_err();

    assert_error(&error, "gpus.sock, which is missing", true);
    world.pods().release_devices(pod.uid()).await.unwrap();
}

#[tokio::test]
async fn a_claim_stays_recorded_if_its_driver_exits_during_the_call() {
    let (world, driver) = world_with_dra_driver().await;
    allocate_claim(&world, "gpu");
    let pod = create_pod_with_claims(&world, "a", &["gpu"]);
    driver.edit(|script| script.hanging = [PREPARE].into());
    let exiting = async {
        eventually_async("the call has arrived", || driver.call_count(PREPARE) == 1).await;
        driver.shut_down();
    };

    let (prepared, ()) = tokio::join!(world.pods().prepare_claims(&pod), exiting);

    assert_error(&prepared.unwrap_err(), "the connection broke", true);
    // The driver may have prepared the claim, so only the driver can release it.
    world.pods().release_devices(pod.uid()).await.unwrap_err();
    assert!(world.pods().uids().contains(pod.uid()));
}

#[tokio::test]
async fn a_claim_that_may_be_prepared_stays_recorded_when_a_repeated_request_finds_no_driver() {
    let (world, driver) = world_with_dra_driver().await;
    allocate_claim(&world, "gpu");
    let pod = create_pod_with_claims(&world, "a", &["gpu"]);
    let late = nodeplug_wire::tonic::Status::deadline_exceeded("late");
    driver.edit(|script| drop(script.failing.insert(PREPARE, late)));
    world.pods().prepare_claims(&pod).await.unwrap_err();
    driver.shut_down();

    world.pods().prepare_claims(&pod).await.unwrap_err();

    assert!(world.pods().uids().contains(pod.uid()));
}

#[tokio::test]
async fn a_release_does_not_wait_for_an_api_server_that_hangs() {
    let (world, _driver) = world_with_dra_driver().await;
    world.api.state().hangs_on = Some("resourceclaims");
    let pod = create_pod_with_claims(&world, "a", &["gpu"]);
    let releasing = async {
        let is_reading = || world.api.count_requests("resourceclaims") > 0;
        eventually_async("the claim is being read", is_reading).await;
        world.pods().release_devices(pod.uid()).await.unwrap();
    };

    let (prepared, ()) = tokio::join!(world.pods().prepare_claims(&pod), releasing);

    assert_error(&prepared.unwrap_err(), "cancelled", true);
}

#[tokio::test]
async fn a_hung_unprepare_does_not_block_another_claim_of_its_driver() {
    let (world, driver) = world_with_dra_driver().await;
    allocate_claim(&world, "first");
    allocate_claim(&world, "second");
    let pods = world.pods();
    let first = create_pod_with_claims(&world, "a", &["first"]);
    pods.prepare_claims(&first).await.unwrap();
    driver.edit(|script| script.hanging = [UNPREPARE].into());
    let preparing = async {
        eventually_async("the unprepare hangs", || driver.call_count(UNPREPARE) == 1).await;
        let second = create_pod_with_claims(&world, "b", &["second"]);
        pods.prepare_claims(&second).await.unwrap();
        driver.edit(|script| script.hanging.clear());
    };

    let (released, ()) = tokio::join!(pods.release_devices(first.uid()), preparing);

    released.unwrap();
}

#[tokio::test]
async fn prepared_claims_need_neither_their_driver_nor_the_api_server_until_a_reboot() {
    let (mut world, driver) = world_with_dra_driver().await;
    allocate_claim(&world, "gpu");
    let container = json!({"name": "main", "resources": {"claims": [{"name": "gpu"}]}});
    create_pod_with_claims(&world, "a", &["gpu"]);
    let pod = world.create_pod("a", json!({"containers": [container]}));
    let prepared = world.pods().prepare_claims(&pod).await.unwrap();
    assert_eq!(prepared.of("main").len(), 2);

    driver.shut_down();
    world.api.state().is_down = true;
    world.restart().await;
    assert_eq!(world.pods().prepare_claims(&pod).await.unwrap(), prepared);

    world.stop().await;
    let file = world.path("pod-records/uid-a.json");
    let record = std::fs::read_to_string(&file).unwrap();
    std::fs::write(
        file,
        record.replace(r#""bootId": ""#, r#""bootId": "earlier-"#),
    )
    .unwrap();
    world.api.state().is_down = false;
    world.start();
    assert_error(
        &world.pods().prepare_claims(&pod).await.unwrap_err(),
        "is not registered",
        true,
    );
}

#[tokio::test]
async fn a_claim_whose_release_has_begun_is_prepared_again() {
    let (world, driver) = world_with_dra_driver().await;
    allocate_claim(&world, "gpu");
    let pod = create_pod_with_claims(&world, "a", &["gpu"]);
    world.pods().prepare_claims(&pod).await.unwrap();
    driver.edit(|script| {
        drop(script.failing.insert(
            UNPREPARE,
            nodeplug_wire::tonic::Status::internal("half done"),
        ))
    });
    world.pods().release_devices(pod.uid()).await.unwrap_err();

    world.pods().prepare_claims(&pod).await.unwrap();

    assert_eq!(driver.call_count(PREPARE), 2);
}

#[tokio::test]
async fn extended_resources_that_dra_provides_are_prepared_and_not_allocated() {
    const BY_CLASS: &str = "deviceclass.resource.kubernetes.io/gpu";
    let (world, driver) = world_with_dra_driver().await;
    allocate_claim(&world, "a-extended");
    let container = |name: &str, resource: &str| json!({"name": name, "resources": {"limits": {resource: "1"}}});
    let unscheduled = world.create_pod(
        "a",
        json!({"containers": [container("x", "example.com/gpu"), container("y", BY_CLASS)]}),
    );
    assert_error(
        &world.pods().prepare_claims(&unscheduled).await.unwrap_err(),
        "extendedResourceClaimStatus",
        true,
    );

    let mapping = |container, resource, request| json!({"containerName": container, "resourceName": resource, "requestName": request});
    let mappings = [
        mapping("x", "example.com/gpu", "first"),
        mapping("y", BY_CLASS, "second"),
    ];
    let status = json!({"extendedResourceClaimStatus": {"resourceClaimName": "a-extended", "requestMappings": mappings}});
    world
        .api
        .create_or_patch("/api/v1/namespaces/shop/pods/a", json!({"status": status}));
    let pod = world.create_pod("a", json!({}));

    assert_eq!(
        world.pods().allocate_devices(&pod).await.unwrap().of("x"),
        []
    );
    let claims = world.pods().prepare_claims(&pod).await.unwrap();
    assert_eq!(
        ["x", "y"].map(|name| claims
            .of(name)
            .iter()
            .map(|it| it.device_name())
            .collect::<String>()),
        ["a-extended-first", "a-extended-second"]
    );
    world.pods().release_devices(pod.uid()).await.unwrap();
    assert_eq!(driver.call_count(UNPREPARE), 1);
}
