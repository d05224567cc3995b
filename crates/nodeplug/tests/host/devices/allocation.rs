//! Allocating and releasing devices.

use std::collections::HashSet;
use std::time::Duration;

use futures_util::future::join_all;
use nodeplug::device::{Error, Manager};
use nodeplug_testkit::Script;
use nodeplug_util::text::with_causes;
use tonic::Status;

use super::fixture::{DeviceCounts, GPU, gpus, node_with_plugin, wait_for_counts};

/// The calls of one allocation, for a plugin that supports the optional calls.
const CALLS: [&str; 3] = ["GetPreferredAllocation", "Allocate", "PreStartContainer"];

fn gpus_with_optional_calls(count: usize) -> Script {
    gpus(count).with(|script| {
        script.options.get_preferred_allocation_available = true;
        script.options.pre_start_required = true;
    })
}

#[tokio::test]
async fn optional_calls_are_skipped_unless_the_plugin_enables_them() {
    let (node, fake) = node_with_plugin(gpus(1)).await;
    node.devices.allocate(GPU, "a", 1).await.unwrap();
    assert_eq!(CALLS.map(|call| fake.call_count(call)), [0, 1, 0]);
}

#[tokio::test]
async fn duplicate_and_unknown_preferred_ids_are_skipped() {
    let mut script = gpus_with_optional_calls(4);
    script.preferred_ids = ["3", "3", "unknown"].map(String::from).into();
    let (node, _fake) = node_with_plugin(script).await;

    let allocation = node.devices.allocate(GPU, "a", 2).await.unwrap();
    assert_eq!(allocation.device_ids(), ["3", "0"]);
    assert_eq!(allocation.envs()["IDS"], "3,0");
}

#[tokio::test]
async fn a_repeated_request_gets_the_same_answer_with_no_more_calls() {
    let (node, fake) = node_with_plugin(gpus_with_optional_calls(4)).await;
    let (first, again) = tokio::join!(
        node.devices.allocate(GPU, "a", 2),
        node.devices.allocate(GPU, "a", 2)
    );
    assert_eq!(first.unwrap(), again.unwrap());
    assert_eq!(CALLS.map(|call| fake.call_count(call)), [1, 1, 1]);
}

#[tokio::test]
async fn a_repeated_request_with_a_different_count_fails() {
    let (node, _fake) = node_with_plugin(gpus(4)).await;
    node.devices.allocate(GPU, "a", 2).await.unwrap();
    let result = node.devices.allocate(GPU, "a", 1).await;
    assert!(
        matches!(result, Err(Error::CountDiffers { held: 2, .. })),
        "{result:?}"
    );
}

#[tokio::test]
async fn a_request_for_too_many_devices_reports_how_many_are_free() {
    let (node, _fake) = node_with_plugin(gpus_with_optional_calls(4)).await;
    node.devices.allocate(GPU, "a", 2).await.unwrap();
    let result = node.devices.allocate(GPU, "b", 3).await;
    assert!(
        matches!(result, Err(Error::TooFew { free: 2, .. })),
        "{result:?}"
    );
}

#[tokio::test]
async fn a_release_frees_the_owners_devices() {
    let (node, _fake) = node_with_plugin(gpus(4)).await;
    let allocation = node.devices.allocate(GPU, "a", 2).await.unwrap();
    wait_for_counts(&node, DeviceCounts::with_owned(4, 2)).await;

    assert_eq!(node.devices.release("a").await.unwrap(), [allocation]);
    wait_for_counts(&node, DeviceCounts::all_free(4)).await;
}

#[tokio::test]
async fn a_failed_call_leaves_the_devices_as_they_were() {
    let (node, fake) = node_with_plugin(gpus_with_optional_calls(4)).await;
    node.devices.allocate(GPU, "a", 2).await.unwrap();

    for call in CALLS {
        fake.edit(|script| script.failing = [(call, Status::internal("broken"))].into());
        let error = node.devices.allocate(GPU, "b", 1).await.unwrap_err();
        assert!(
            with_causes(&error).contains(&format!("{call} failed")),
            "{error}"
        );
        wait_for_counts(&node, DeviceCounts::with_owned(4, 2)).await;
    }
}

#[tokio::test]
async fn a_hung_allocate_leaves_the_devices_free() {
    let (node, fake) = node_with_plugin(gpus(1).hanging("Allocate")).await;
    let skip_past_deadline = async {
        fake.wait_until(|script| script.calls.contains(&"Allocate"))
            .await;
        tokio::time::pause();
        tokio::time::advance(Duration::from_secs(31)).await;
        tokio::time::resume();
    };
    let (result, ()) = tokio::join!(node.devices.allocate(GPU, "a", 1), skip_past_deadline);

    let error = with_causes(&result.unwrap_err());
    assert!(error.contains("Allocate timed out after 30s"), "{error}");
    wait_for_counts(&node, DeviceCounts::all_free(1)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn concurrent_requests_never_share_a_device() {
    // `GetPreferredAllocation` slows down the choice of devices, so that the requests overlap.
    let mut script = gpus(40);
    script.options.get_preferred_allocation_available = true;
    let (node, _fake) = node_with_plugin(script).await;

    let owners: Vec<_> = (0..30).map(|owner| owner.to_string()).collect();
    let requests = owners
        .iter()
        .map(|owner| node.devices.allocate(GPU, owner, 2));
    let mut ids = Vec::new();
    for allocation in join_all(requests).await.into_iter().flatten() {
        ids.extend_from_slice(allocation.device_ids());
    }

    assert_eq!(ids.len(), 40);
    assert_eq!(ids.iter().collect::<HashSet<_>>().len(), 40);
    let on_disk = Manager::open(node.path("allocations")).allocations();
    assert_eq!(on_disk, node.devices.allocations());
}
