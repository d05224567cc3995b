//! The health of a pod's devices.

use std::time::Duration;

use futures_util::{Stream, StreamExt};
use nodeplug_kube::pods::DeviceHealth;
use nodeplug_testkit::Script;
use nodeplug_wire::proto::dra::health::{self as wire, DeviceIdentifier, HealthStatus};
use serde_json::{Value, json};
use tokio::time::timeout;

use crate::claims::{GPU_DRIVER, allocate_claim, create_pod_with_claims};
use crate::devices::{container_with_gpus, world_with_gpus};
use crate::fixture::World;

/// Waits until the container `main` has one device, with this status.
async fn expect(
    changes: &mut (impl Stream<Item = DeviceHealth> + Unpin),
    name: &str,
    device: Value,
) {
    let expected = json!([{"name": name, "resources": [device]}]);
    let mut matching =
        changes.filter(|health| std::future::ready(json!(health.of("main")) == expected));
    let found = timeout(Duration::from_secs(60), matching.next()).await;
    assert!(matches!(found, Ok(Some(_))), "never {expected}");
}

#[tokio::test]
async fn a_plugins_device_is_as_the_plugin_reports_and_unknown_without_it() {
    let (world, plugin) = world_with_gpus(1).await;
    let pod = world.create_pod("p", json!({"containers": [container_with_gpus("main", 1)]}));
    let mut changes = world.pods().watch_device_health(&pod);
    assert_eq!(changes.next().await.unwrap().of("main"), []);
    let device = |health| json!({"resourceID": "0", "health": health});

    world.pods().allocate_devices(&pod).await.unwrap();
    expect(&mut changes, "example.com/gpu", device("Healthy")).await;
    plugin.edit(|script| script.devices[0].health = "Unhealthy".into());
    expect(&mut changes, "example.com/gpu", device("Unhealthy")).await;
    plugin.shut_down();
    expect(&mut changes, "example.com/gpu", device("Unknown")).await;
}

fn report(health: HealthStatus, message: &str, seconds: i64) -> Option<Vec<wire::DeviceHealth>> {
    Some(vec![wire::DeviceHealth {
        device: Some(DeviceIdentifier {
            pool_name: "pool".into(),
            device_name: "gpu-first".into(),
        }),
        health: health.into(),
        message: message.into(),
        health_check_timeout_seconds: seconds,
        last_updated_time: 0,
    }])
}

#[tokio::test]
async fn a_dra_device_is_as_its_driver_reports_until_the_report_expires_or_the_driver_exits() {
    let mut world = World::new().await;
    let script = Script::dra(GPU_DRIVER).with(|it| {
        (it.claim_request_names, it.dra_health) = (
            vec!["first", "second"],
            report(HealthStatus::Healthy, "", 3600),
        )
    });
    let driver = world.register_plugin(script).await;
    allocate_claim(&world, "gpu");
    create_pod_with_claims(&world, "a", &["gpu"]);
    let container =
        json!({"name": "main", "resources": {"claims": [{"name": "gpu", "request": "first"}]}});
    let pod = world.create_pod("a", json!({"containers": [container]}));
    world.pods().prepare_claims(&pod).await.unwrap();
    let mut changes = world.pods().watch_device_health(&pod);
    let (name, id) = ("claim:gpu/first", "example.com/device=first");
    let device = |health| json!({"resourceID": id, "health": health});

    expect(&mut changes, name, device("Healthy")).await;
    driver.edit(|script| script.dra_health = report(HealthStatus::Healthy, "", 1));
    expect(&mut changes, name, device("Unknown")).await;

    driver.edit(|script| script.stream_generation += 1);
    driver
        .edit(|script| script.dra_health = report(HealthStatus::Unhealthy, &"é".repeat(600), 3600));
    let message = "é".repeat(510) + "...";
    expect(
        &mut changes,
        name,
        json!({"resourceID": id, "health": "Unhealthy", "message": message}),
    )
    .await;
    drop(driver);
    expect(&mut changes, name, device("Unknown")).await;

    world.stop().await;
    assert_eq!(changes.next().await, None);
}
