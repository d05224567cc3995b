//! Requests that influence which devices are chosen, and deferred `PreStartContainer` calls.

use std::fs;

use nodeplug::device::{Error, ExistingAllocation, Manager, Request};
use nodeplug_testkit::Script;
use nodeplug_wire::proto::device::{NumaNode, TopologyInfo};
use tonic::Status;

use super::fixture::{DeviceCounts, GPU, gpus, node_with_plugin, wait_for_counts};
use crate::fixture::Node;

/// Never edit these allocation files, because every later release of nodeplug must be able to read
/// all of them.
const VERSION_2: &str = include_str!("../allocations-v2.json");
const VERSION_3: &str = include_str!("../allocations-v3.json");

/// Devices 0 and 1 are on NUMA node 0, and 2 and 3 on node 1.
fn gpus_on_two_numa_nodes() -> Script {
    gpus(4).with(|script| {
        for (device, id) in script.devices.iter_mut().zip([0, 0, 1, 1]) {
            let nodes = vec![NumaNode { id }];
            device.topology = Some(TopologyInfo { nodes });
        }
    })
}

async fn allocate_ids(node: &Node, request: Request) -> String {
    let allocation = node.devices.allocate_with(request).await.unwrap();
    allocation.device_ids().join(",")
}

#[tokio::test]
async fn devices_on_the_preferred_numa_node_come_first() {
    let (node, _fake) = node_with_plugin(gpus_on_two_numa_nodes()).await;

    assert_eq!(
        allocate_ids(&node, Request::new(GPU, "a", 1).numa_nodes([1])).await,
        "2"
    );
    assert_eq!(
        allocate_ids(&node, Request::new(GPU, "b", 2).numa_nodes([1])).await,
        "3,0"
    );
}

#[tokio::test]
async fn the_plugin_is_offered_numa_local_devices_and_must_include_reused_ones() {
    let mut script = gpus_on_two_numa_nodes();
    script.options.get_preferred_allocation_available = true;
    script.preferred_ids = ["0", "1", "3"].map(String::from).into();
    let (node, fake) = node_with_plugin(script).await;
    assert_eq!(allocate_ids(&node, Request::new(GPU, "init", 1)).await, "0");

    let request = Request::new(GPU, "main", 2).reuse("init").numa_nodes([1]);

    assert_eq!(allocate_ids(&node, request).await, "0,3");
    let preference_request = fake.script().preference_requests.pop().unwrap();
    assert_eq!(preference_request.available_device_ids, ["0", "2", "3"]);
    assert_eq!(preference_request.must_include_device_ids, ["0"]);
    assert_eq!(preference_request.allocation_size, 2);
}

#[tokio::test]
async fn a_request_can_be_restricted_to_the_listed_devices() {
    let (node, _fake) = node_with_plugin(gpus(4)).await;

    assert_eq!(
        allocate_ids(&node, Request::new(GPU, "a", 1).only(["2", "3"])).await,
        "2"
    );
    let result = node
        .devices
        .allocate_with(Request::new(GPU, "b", 2).only(["2", "3"]))
        .await;
    assert!(
        matches!(
            result,
            Err(Error::TooFew {
                free: 1,
                owned: 1,
                unhealthy: 0,
                ..
            })
        ),
        "{result:?}"
    );
}

#[tokio::test]
async fn only_one_of_two_concurrent_requests_reuses_a_device() {
    let (node, _fake) = node_with_plugin(gpus(2)).await;
    allocate_ids(&node, Request::new(GPU, "init", 1)).await;

    let allocate_reusing_init =
        |owner| allocate_ids(&node, Request::new(GPU, owner, 1).reuse("init"));
    let (a, b) = tokio::join!(allocate_reusing_init("a"), allocate_reusing_init("b"));

    assert_ne!(a, b);
}

#[tokio::test]
async fn a_reused_device_is_free_once_both_owners_are_released() {
    for order in [["init", "main"], ["main", "init"]] {
        let (node, _fake) = node_with_plugin(gpus(1)).await;
        allocate_ids(&node, Request::new(GPU, "init", 1)).await;
        allocate_ids(&node, Request::new(GPU, "main", 1).reuse("init")).await;

        node.devices.release(order[0]).await.unwrap();
        assert_eq!(
            node.devices.resource(GPU).unwrap().owner("0"),
            Some(order[1])
        );
        node.devices.release(order[1]).await.unwrap();
        wait_for_counts(&node, DeviceCounts::all_free(1)).await;
    }
}

#[tokio::test]
async fn a_failed_reuse_leaves_the_device_with_its_owner() {
    let (node, fake) = node_with_plugin(gpus(1)).await;
    allocate_ids(&node, Request::new(GPU, "init", 1)).await;
    fake.edit(|script| drop(script.failing.insert("Allocate", Status::internal("no"))));

    let request = Request::new(GPU, "main", 1).reuse("init");
    node.devices.allocate_with(request).await.unwrap_err();

    assert_eq!(node.devices.resource(GPU).unwrap().owner("0"), Some("init"));
}

#[tokio::test]
async fn the_file_lists_the_owners_whose_devices_are_reused() {
    let (node, _fake) =
        node_with_plugin(gpus(1).with(|script| script.options.pre_start_required = true)).await;
    let read_file = || fs::read_to_string(node.path("allocations")).unwrap();
    allocate_ids(&node, Request::new(GPU, "init", 1)).await;

    allocate_ids(&node, Request::new(GPU, "main", 1).reuse("init")).await;
    assert_eq!(read_file(), VERSION_3.trim_end());
}

#[tokio::test]
async fn files_of_versions_2_and_3_are_read_without_loss() {
    for file in [VERSION_2, VERSION_3] {
        let node = Node::stopped();
        fs::write(node.path("allocations"), file).unwrap();

        let allocations = Manager::open(node.path("allocations")).allocations();

        let stored: serde_json::Value = serde_json::from_str(file).unwrap();
        assert_eq!(serde_json::json!(allocations), stored["allocations"]);
    }
}

#[tokio::test]
async fn pre_start_needs_an_absent_plugin_only_if_it_required_that_call() {
    for (file, is_required) in [(VERSION_2, false), (VERSION_3, true)] {
        let node = Node::stopped();
        fs::write(node.path("allocations"), file).unwrap();

        let result = Manager::open(node.path("allocations"))
            .pre_start("main")
            .await;

        assert_eq!(result.is_err(), is_required, "{result:?}");
    }
}

#[tokio::test]
async fn an_adopted_device_is_not_allocated_again_and_cannot_be_adopted_twice() {
    let (node, fake) = node_with_plugin(gpus(2)).await;
    let existing = |id: &str| ExistingAllocation::new(GPU, [id]).env("IDS", id);

    let adopted = node.devices.adopt("old", existing("0"), &[]).await.unwrap();

    assert_eq!(node.devices.allocate(GPU, "old", 1).await.unwrap(), adopted);
    assert_eq!(fake.call_count("Allocate"), 0);
    for (owner, id) in [("other", "0"), ("old", "1")] {
        let result = node.devices.adopt(owner, existing(id), &[]).await;
        assert!(
            matches!(result, Err(Error::AdoptionConflict { .. })),
            "{result:?}"
        );
    }
    assert_eq!(allocate_ids(&node, Request::new(GPU, "new", 1)).await, "1");
    assert_eq!(
        Manager::open(node.path("allocations")).allocations_of("old"),
        [adopted]
    );
}

#[tokio::test]
async fn the_owner_keeps_its_devices_after_a_failed_pre_start() {
    let mut script = gpus(1).failing("PreStartContainer", Status::internal("reset failed"));
    script.options.pre_start_required = true;
    let (node, _fake) = node_with_plugin(script).await;
    allocate_ids(&node, Request::new(GPU, "a", 1).defer_pre_start()).await;

    let result = node.devices.pre_start("a").await;

    assert!(matches!(result, Err(Error::PreStart { .. })), "{result:?}");
    wait_for_counts(&node, DeviceCounts::with_owned(1, 1)).await;
}
