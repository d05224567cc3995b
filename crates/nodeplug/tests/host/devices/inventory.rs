//! The inventory tracks the device lists that plugins send.

use nodeplug::State;
use nodeplug::device::Error;
use nodeplug_wire::proto::device::{NumaNode, TopologyInfo};

use super::fixture::{DeviceCounts, GPU, SOCKET, gpus, node_with_plugin, wait_for_counts};

#[tokio::test]
async fn the_devices_are_listed_once_the_plugin_is_registered() {
    let (node, _fake) = node_with_plugin(gpus(3)).await;
    assert_eq!(node.devices.resource(GPU).unwrap().allocatable(), 3);
}

#[tokio::test]
async fn a_device_whose_health_is_lowercase_healthy_is_not_allocatable() {
    let (node, fake) = node_with_plugin(gpus(3)).await;
    fake.edit(|script| script.devices[0].health = "healthy".into());
    let expected = DeviceCounts {
        capacity: 3,
        allocatable: 2,
        free: 2,
    };
    wait_for_counts(&node, expected).await;
}

#[tokio::test]
async fn the_last_entry_wins_if_a_device_id_is_repeated() {
    let (node, fake) = node_with_plugin(gpus(3)).await;
    fake.edit(|script| {
        let mut repeated = script.devices[2].clone();
        repeated.health = "Unhealthy".into();
        script.devices.push(repeated);
    });
    let expected = DeviceCounts {
        capacity: 3,
        allocatable: 2,
        free: 2,
    };
    wait_for_counts(&node, expected).await;
}

#[tokio::test]
async fn a_device_has_its_numa_nodes() {
    let mut script = gpus(2);
    script.devices[1].topology = Some(TopologyInfo {
        nodes: vec![NumaNode { id: 1 }],
    });
    let (node, _fake) = node_with_plugin(script).await;

    let resource = node.devices.wait_for(GPU).await;
    assert!(resource.devices()[0].numa_nodes().is_empty());
    assert_eq!(resource.devices()[1].numa_nodes(), [1]);
}

#[tokio::test]
async fn a_stream_that_ends_is_opened_again() {
    let (node, fake) = node_with_plugin(gpus(3)).await;
    fake.edit(|script| {
        script.stream_generation += 1;
        script.devices.truncate(1);
    });
    wait_for_counts(&node, DeviceCounts::all_free(1)).await;
    assert_eq!(fake.call_count("ListAndWatch"), 2);
}

#[tokio::test]
async fn a_crash_takes_the_devices_offline() {
    let (node, fake) = node_with_plugin(gpus(1)).await;
    drop(fake);
    wait_for_counts(&node, DeviceCounts::offline(1)).await;
    let result = node.devices.allocate(GPU, "a", 1).await;
    assert!(matches!(result, Err(Error::Offline(_))), "{result:?}");
}

#[tokio::test]
async fn removing_the_socket_takes_the_devices_offline() {
    let (node, fake) = node_with_plugin(gpus(2)).await;
    node.devices.allocate(GPU, "a", 1).await.unwrap();
    fake.unlink();
    wait_for_counts(&node, DeviceCounts::offline(2)).await;
}

#[tokio::test]
async fn removing_an_old_instance_does_not_affect_the_new_one() {
    let (node, old) = node_with_plugin(gpus(1)).await;
    let _new = gpus(2).serve(node.path("registry/new"));
    wait_for_counts(&node, DeviceCounts::all_free(2)).await;

    old.shut_down();
    node.wait_for_plugins(&[GPU]).await;
    node.devices.allocate(GPU, "a", 2).await.unwrap();
}

#[tokio::test]
async fn the_previous_instances_list_is_used_until_the_newest_instance_sends_one() {
    let (node, _oldest) = node_with_plugin(gpus(1)).await;
    let _older = gpus(2).serve(node.path("registry/older"));
    wait_for_counts(&node, DeviceCounts::all_free(2)).await;

    let _silent = gpus(3)
        .hanging("ListAndWatch")
        .serve(node.path("registry/silent"));
    node.wait_for_state("registry/silent", State::Registered)
        .await;
    wait_for_counts(&node, DeviceCounts::all_free(2)).await;
}

#[tokio::test]
async fn removing_an_instance_that_never_sent_a_list_keeps_the_devices() {
    let (node, _old) = node_with_plugin(gpus(2)).await;
    let silent = gpus(3)
        .hanging("ListAndWatch")
        .serve(node.path("registry/silent"));
    node.wait_for_state("registry/silent", State::Registered)
        .await;

    silent.shut_down();
    node.wait_for_plugins(&[GPU]).await;
    node.devices.allocate(GPU, "a", 2).await.unwrap();
}

#[tokio::test]
async fn a_hundred_thousand_devices_are_listed_and_allocated() {
    let (node, _fake) = node_with_plugin(gpus(100_000)).await;
    node.devices.wait_for(GPU).await;
    node.devices.allocate(GPU, "a", 50_000).await.unwrap();
    wait_for_counts(&node, DeviceCounts::with_owned(100_000, 50_000)).await;
}

#[tokio::test]
async fn a_list_over_the_size_limit_fails_the_plugin_until_it_shrinks() {
    let (node, fake) = node_with_plugin(gpus(1)).await;
    fake.edit(|script| script.devices[0].id = "x".repeat(16 << 20));
    let status = node.wait_for_state(SOCKET, State::Failed).await;
    assert!(status.error().unwrap().contains("16 MiB"), "{status:?}");

    fake.edit(|script| script.devices.clear());
    node.wait_for_plugins(&[GPU]).await;
}

#[tokio::test]
async fn a_list_with_too_many_devices_fails_the_plugin_even_below_the_size_limit() {
    let (node, fake) = node_with_plugin(gpus(1)).await;

    fake.edit(|script| script.devices = vec![Default::default(); 250_001]);

    let status = node.wait_for_state(SOCKET, State::Failed).await;
    assert!(
        status.error().unwrap().contains("250000 devices"),
        "{status:?}"
    );
}
