//! Tests for allocating and releasing a pod's devices from device plugins.

use nodeplug_kube::pods::Allocations;
use nodeplug_testkit::{FakePlugin, Script};
use serde_json::{Value, json};

use crate::fixture::*;

const GPU_RESOURCE: &str = "example.com/gpu";

pub(crate) async fn world_with_gpus(count: usize) -> (World, FakePlugin) {
    let world = World::new().await;
    let script = Script::device(GPU_RESOURCE).devices(count);
    let plugin = world
        .register_plugin(script.with(|script| script.options.pre_start_required = true))
        .await;
    (world, plugin)
}

pub(crate) fn container_with_gpus(name: &str, gpus: usize) -> Value {
    json!({"name": name, "resources": {"limits": {"cpu": "500m", GPU_RESOURCE: gpus.to_string()}}})
}

fn device_ids<'a>(allocations: &'a Allocations, container: &str) -> &'a [String] {
    allocations.of(container)[0].device_ids()
}

#[tokio::test]
async fn containers_reuse_the_devices_of_init_containers_but_not_of_a_sidecar() {
    let (world, _plugin) = world_with_gpus(3).await;
    let mut sidecar = container_with_gpus("sidecar", 1);
    sidecar["restartPolicy"] = "Always".into();
    let spec = json!({
        "initContainers": [container_with_gpus("init", 2), sidecar],
        "containers": [container_with_gpus("a", 1), container_with_gpus("b", 1)],
    });

    let devices = world
        .pods()
        .allocate_devices(&world.create_pod("p", spec))
        .await
        .unwrap();

    let assigned_ids =
        ["init", "sidecar", "a", "b"].map(|name| device_ids(&devices, name).join(","));
    assert_eq!(assigned_ids, ["0,1", "0", "1", "2"]);
}

#[tokio::test]
async fn pre_start_container_is_called_on_each_start_and_not_on_allocation() {
    let (world, plugin) = world_with_gpus(1).await;
    let pod = world.create_pod("p", json!({"containers": [container_with_gpus("a", 1)]}));
    world.pods().allocate_devices(&pod).await.unwrap();
    assert_eq!(plugin.call_count("PreStartContainer"), 0);

    for _ in 0..2 {
        world.pods().pre_start(&pod, "a").await.unwrap();
    }

    assert_eq!(plugin.call_count("PreStartContainer"), 2);
}

#[tokio::test]
async fn an_agent_can_adjust_each_request() {
    let (world, _plugin) = world_with_gpus(3).await;
    let pod = world.create_pod("p", json!({"containers": [container_with_gpus("a", 1)]}));

    let allocating = world
        .pods()
        .allocate_devices_with(&pod, |_, request| request.only(["2"]));

    assert_eq!(device_ids(&allocating.await.unwrap(), "a"), ["2"]);
}

#[tokio::test]
async fn a_pods_devices_are_released_after_a_restart() {
    let (mut world, _plugin) = world_with_gpus(1).await;
    let pod = world.create_pod("p", json!({"containers": [container_with_gpus("a", 1)]}));
    world.pods().allocate_devices(&pod).await.unwrap();
    world.restart().await;
    assert!(world.pods().uids().contains("uid-p"));

    world.pods().release_devices("uid-p").await.unwrap();

    assert_eq!(world.node.devices().allocations(), []);
}

#[tokio::test]
async fn a_resource_that_no_plugin_offers_is_a_retryable_error() {
    let world = World::new().await;
    let pod = world.create_pod("p", json!({"containers": [container_with_gpus("a", 1)]}));

    let error = world.pods().allocate_devices(&pod).await.unwrap_err();

    assert_error(&error, "no device plugin offers example.com/gpu", true);
}

#[tokio::test]
async fn a_resource_that_the_agent_has_declared_is_left_to_the_agent() {
    let mut world = World::new().await;
    world
        .restart_with(|node| node.agent_resources([GPU_RESOURCE]))
        .await;
    let pod = world.create_pod("p", json!({"containers": [container_with_gpus("a", 1)]}));

    let devices = world.pods().allocate_devices(&pod).await.unwrap();

    assert_eq!(Vec::from_iter(devices.others()), [GPU_RESOURCE]);
}

#[tokio::test]
async fn a_pod_that_cannot_get_all_its_devices_keeps_none() {
    let (world, _plugin) = world_with_gpus(1).await;
    let pod = world.create_pod(
        "p",
        json!({"containers": [container_with_gpus("a", 1), container_with_gpus("b", 1)]}),
    );

    let error = world.pods().allocate_devices(&pod).await.unwrap_err();

    assert_error(
        &error,
        "container b: example.com/gpu has 0 free devices",
        true,
    );
    assert_eq!(world.node.devices().allocations(), []);
}

#[tokio::test]
async fn a_container_restarts_without_its_plugin_unless_that_requires_pre_start() {
    for is_required in [false, true] {
        let mut world = World::new().await;
        let script = Script::device(GPU_RESOURCE)
            .devices(1)
            .with(|it| it.options.pre_start_required = is_required);
        let plugin = world.register_plugin(script).await;
        let pod = world.create_pod("p", json!({"containers": [container_with_gpus("main", 1)]}));
        let devices = world.pods().allocate_devices(&pod).await.unwrap();

        plugin.shut_down();
        world.restart().await;

        assert_eq!(world.pods().allocate_devices(&pod).await.unwrap(), devices);
        assert_eq!(
            world.pods().pre_start(&pod, "main").await.is_err(),
            is_required
        );
    }
}

#[tokio::test]
async fn an_agents_resource_may_have_a_quantity_with_a_suffix() {
    let mut world = World::new().await;
    world
        .restart_with(|builder| builder.agent_resources(["example.com/memory"]))
        .await;
    let container =
        |name, size| json!({"name": name, "resources": {"limits": {"example.com/memory": size}}});
    let pod = world.create_pod(
        "p",
        json!({"containers": [container("a", "1Gi"), container("b", "1.5Gi")]}),
    );

    let devices = world.pods().allocate_devices(&pod).await.unwrap();

    assert_eq!(Vec::from_iter(devices.others()), ["example.com/memory"]);
}
