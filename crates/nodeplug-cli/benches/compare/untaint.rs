//! Measures `nodeplug untaint` in a cluster of 5,000 nodes.

use std::time::{Duration, Instant};

use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt};
use k8s_openapi::api::core::v1::Node;
use kube::api::{WatchEvent, WatchParams};
use kube::{Api, Client};
use nodeplug_testkit::{Process, lab, usage};
use serde_json::{Value, json};

use crate::cluster::{CSINODES_PATH, NODES_PATH, create, create_all};
use crate::figure::{Figure, median, percentile};
use crate::program::nodeplug;
use crate::table::Table;

const NODES: usize = 5000;
const NEW_NODES: usize = 100;
const WATCH_SETTLE_TIME: Duration = Duration::from_millis(100);
const DRIVER: &str = "ebs.csi.aws.com";
const TAINT: &str = "ebs.csi.aws.com/agent-not-ready";
const UNRELATED_TAINT: &str = "example.com/dedicated";

pub(crate) async fn measure(table: &Table) {
    let old_nodes = (0..NODES).map(|index| node(index, UNRELATED_TAINT));
    let created = create_all(NODES_PATH, old_nodes).await;
    let csinodes = created
        .iter()
        .enumerate()
        .map(|(index, node)| csinode(index, &node["uid"]));
    create_all(CSINODES_PATH, csinodes).await;

    let untaint = Process::spawn(&mut nodeplug("untaint"));
    untaint.wait_for_log("watching the cluster");
    let client = Client::try_default().await.unwrap();
    let mut times = Vec::new();
    let mut floors = Vec::new();
    for index in (NODES..).step_by(2).take(NEW_NODES) {
        times.push(measure_taint_removal(&client, index).await);
        floors.push(measure_floor(&client, index + 1).await);
    }

    let label = "`untaint`: CSINode write to taint removed";
    table.add(&Figure::time(format!("{label}, p50"), median(&times)));
    table.add(&Figure::time(
        format!("{label}, p99"),
        percentile(&times, 99),
    ));
    table.add(&Figure::time(
        "The floor: one patch of such a Node, p50",
        median(&floors),
    ));
    let peak = usage::memory(untaint.id()).peak;
    table.add(&Figure::new(
        "`untaint` with 5,000 nodes: peak resident",
        peak,
        "MiB",
    ));

    drop(untaint);
    for path in [NODES_PATH, CSINODES_PATH] {
        lab::kubectl(&format!("delete --raw {path}?labelSelector=part%3Duntaint"));
    }
}

/// Measures from the start of the CSINode's write until a watch shows the Node without the taint.
async fn measure_taint_removal(client: &Client, index: usize) -> Duration {
    let (uid, changes) = create_and_watch_node(client, index, TAINT).await;

    let started = Instant::now();
    create(client, CSINODES_PATH, csinode(index, &uid)).await;
    wait_for_taint_removal(changes, TAINT).await;
    started.elapsed()
}

/// Measures the floor, which is the minimum possible time: a client removes the taint with one
/// patch, and checks nothing.
async fn measure_floor(client: &Client, index: usize) -> Duration {
    let (_, changes) = create_and_watch_node(client, index, UNRELATED_TAINT).await;
    let patch = json!([{"op": "remove", "path": "/spec/taints/0"}]);
    let request = http::Request::patch(format!("{NODES_PATH}/u{index}"))
        .header("Content-Type", "application/json-patch+json")
        .body(patch.to_string().into_bytes());

    let started = Instant::now();
    client.request_text(request.unwrap()).await.unwrap();
    wait_for_taint_removal(changes, UNRELATED_TAINT).await;
    started.elapsed()
}

type Changes = BoxStream<'static, kube::Result<WatchEvent<Node>>>;

/// Creates a Node, and returns its UID and a watch on it.
async fn create_and_watch_node(client: &Client, index: usize, taint: &str) -> (Value, Changes) {
    let created = create(client, NODES_PATH, node(index, taint)).await;
    let params = WatchParams::default().fields(&format!("metadata.name=u{index}"));
    let version = created["resourceVersion"].as_str().unwrap();
    // Use a separate client. The watch would occupy the shared client's connection, and a timed
    // request would then have to open a new one.
    let nodes = Api::<Node>::all(Client::try_default().await.unwrap());
    let changes = nodes.watch(&params, version).await.unwrap().boxed();
    tokio::time::sleep(WATCH_SETTLE_TIME).await;
    (created["uid"].clone(), changes)
}

async fn wait_for_taint_removal(mut changes: Changes, key: &str) {
    loop {
        if let WatchEvent::Modified(node) = changes.try_next().await.unwrap().unwrap() {
            let taints = node.spec.unwrap().taints.unwrap_or_default();
            assert!(taints.iter().all(|taint| taint.key != key));
            return;
        }
    }
}

/// Returns a Node of about 13 kB, like a real one. It lists 50 images, which is the most that a
/// kubelet reports.
fn node(index: usize, taint: &str) -> Value {
    let image = |number: usize| {
        let name = format!("registry.example.com/some-team/some-service-{number}");
        let names = [
            format!("{name}@sha256:{number:064}"),
            format!("{name}:v1.2.3-{number:040}"),
        ];
        json!({"names": names, "sizeBytes": 123_456_789})
    };
    let resources = json!({"cpu": "16", "memory": "64Gi", "pods": "110", "example.com/gpu": "4"});
    json!({
        "metadata": {"name": format!("u{index}"), "labels": {"part": "untaint"}},
        "spec": {"taints": [{"key": taint, "effect": "NoExecute"}]},
        "status": {
            "capacity": resources,
            "allocatable": resources,
            "images": (0..50).map(image).collect::<Vec<_>>(),
        },
    })
}

fn csinode(index: usize, node_uid: &Value) -> Value {
    let name = format!("u{index}");
    let owner = json!({"apiVersion": "v1", "kind": "Node", "name": name, "uid": node_uid});
    json!({
        "metadata": {"name": name, "labels": {"part": "untaint"}, "ownerReferences": [owner]},
        "spec": {"drivers": [{"name": DRIVER, "nodeID": name}]},
    })
}
