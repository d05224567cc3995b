//! The load that pods put on the API server.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use nodeplug_kube::pods::Pod;
use nodeplug_testkit::eventually_async;
use serde_json::json;
use tokio::task::{JoinSet, yield_now};
use tokio::time::{advance, pause, sleep};

use crate::attachment::world_requiring_attachment;
use crate::fixture::*;

/// Creates pods with an NFS claim. No plugin handles NFS, so mounting a pod only reads the claim
/// and its PersistentVolume.
fn create_pods_with_nfs_claim(world: &World, count: usize) -> Vec<Pod> {
    world.bind_pvc("share", json!({"nfs": {"server": "nfs.example.com"}}));
    let pod = |index| world.create_pod_with_pvcs(&format!("p{index}"), &["share"]);
    (0..count).map(pod).collect()
}

#[tokio::test]
async fn five_hundred_pods_retry_after_a_429() {
    let mut world = World::new().await;
    world.restart_with(|node| node.pod_api_rate(5000)).await;
    let pods = create_pods_with_nfs_claim(&world, 500);
    world.api.state().throttles_once = Some("persistentvolumeclaims");

    join_all(pods.iter().map(|pod| world.mount(pod))).await;

    assert_eq!(world.api.state().throttles_once, None);
}

/// Starts mounting each pod. The mounts are aborted when the result is dropped.
fn start_mounts(world: &World, pods: &[Pod]) -> JoinSet<()> {
    let mut mounts = JoinSet::new();
    for pod in pods {
        let (pods, pod) = (world.pods().clone(), pod.clone());
        mounts.spawn(async move { drop(pods.mount_volumes(&pod).await) });
    }
    mounts
}

/// Checks that the number of claim and volume reads reaches `count` and stays there. It never
/// sleeps, so a paused clock does not advance.
async fn expect_reads(world: &World, count: usize) {
    let read_count = || world.api.count_requests("persistentvolume");
    let started = Instant::now();
    while read_count() < count && started.elapsed() < Duration::from_secs(60) {
        yield_now().await;
    }
    for _ in 0..1000 {
        yield_now().await;
    }
    assert_eq!(read_count(), count);
}

#[tokio::test]
async fn reads_are_limited_to_a_burst_of_200_and_then_100_per_second() {
    let world = World::new().await;
    let pods = create_pods_with_nfs_claim(&world, 300);
    pause();

    let _mounts = start_mounts(&world, &pods);

    expect_reads(&world, 200).await;
    advance(Duration::from_secs(1)).await;
    expect_reads(&world, 300).await;
}

#[tokio::test]
async fn volumes_that_wait_for_an_attachment_share_their_reads_of_the_node() {
    const POD_COUNT: usize = 20;
    let (world, _) = world_requiring_attachment().await;
    let pod = |index| world.create_pod_with_pvcs(&format!("p{index}"), &["data"]);
    let pods = Vec::from_iter((0..POD_COUNT).map(pod));
    let _mounts = start_mounts(&world, &pods);
    let is_waiting = |pod: &Pod| {
        let steps = world.pods().pending_steps(pod.namespace(), pod.name());
        steps.concat().contains("waiting to be attached")
    };
    eventually_async("all pods are waiting", || pods.iter().all(is_waiting)).await;
    pause();
    world.api.state().requested_paths.clear();

    sleep(Duration::from_secs(10)).await;

    // If each volume polled separately, each would make at least ten requests in that time.
    let count = world.api.count_requests(NODE_PATH);
    assert!((1..3 * POD_COUNT).contains(&count), "{count} requests");
    assert!(pods.iter().all(is_waiting));
}
