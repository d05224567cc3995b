//! The load that pods put on the API server.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use nodeplug_kube::pods::Pod;
use nodeplug_testkit::eventually_async;
use serde_json::json;

use crate::attachment::world_that_attaches;
use crate::fixture::*;

/// No plugin serves their volume, so each pod costs two reads and nothing else.
fn pods_with_nfs_claim(world: &World, count: usize) -> Vec<Pod> {
    world.bind("share", json!({"nfs": {"server": "nfs.example.com"}}));
    let pod = |index| world.pod_with_claims(&format!("p{index}"), &["share"]);
    (0..count).map(pod).collect()
}

#[tokio::test]
async fn five_hundred_pods_wait_out_a_429() {
    let mut world = World::new().await;
    world.restart_with(|node| node.pod_api_rate(5000)).await;
    let pods = pods_with_nfs_claim(&world, 500);
    world.api.state().throttles_once = Some("persistentvolumeclaims");

    join_all(pods.iter().map(|pod| world.mount(pod))).await;

    assert_eq!(world.api.state().throttles_once, None);
}

#[tokio::test]
async fn reads_keep_to_a_burst_of_200_and_then_100_a_second() {
    let world = World::new().await;
    let pods = pods_with_nfs_claim(&world, 150);
    let started = Instant::now();

    join_all(pods.iter().map(|pod| world.mount(pod))).await;

    let allowed = 200 + started.elapsed().as_millis() as usize / 10;
    let made = world.api.requests_for("persistentvolume");
    assert!(made <= allowed, "{made} requests, and {allowed} allowed");
}

#[tokio::test]
async fn volumes_that_wait_for_an_attachment_share_their_reads_of_the_node() {
    const PODS: usize = 20;
    let (mut world, _) = world_that_attaches().await;
    world
        .restart_with(|node| node.attach_deadline(Duration::from_millis(500)))
        .await;
    eventually_async("the driver is back", || {
        world.node.csi().get(DRIVER).is_some()
    })
    .await;
    let pod = |index| world.pod_with_claims(&format!("p{index}"), &["data"]);
    let pods = Vec::from_iter((0..PODS).map(pod));
    world.api.state().requested.clear();

    join_all(pods.iter().map(|pod| world.failure(pod))).await;

    // If each volume polled by itself, it would make six requests or more in that time.
    let made = world.api.requests_for(NODE) + world.api.requests_for("volumeattachments");
    assert!(made < 6 * PODS, "{made} requests");
}
