//! Tests for running a whole node as one future, and for its readiness.

use std::future::ready;

use futures_util::{FutureExt, StreamExt};
use nodeplug::Change;
use nodeplug::flex::Executable;
use nodeplug_kube::Node;
use nodeplug_kube::pods::Pod;
use nodeplug_testkit::Script;
use serde_json::json;
use tempfile::TempDir;

use crate::fixture::assert_error;

#[tokio::test]
async fn a_lookup_of_each_plugin_type_waits_for_the_first_scan() {
    let root = TempDir::new().unwrap();
    let node = Node::builder(root.path()).build().unwrap();
    let socket = |name| root.path().join("plugins_registry").join(name);
    let _plugins = [
        Script::csi("csi").serve(socket("1")),
        Script::dra("dra").serve(socket("2")),
        Script::device("example.com/gpu")
            .devices(1)
            .serve(socket("3")),
    ];
    let executable = Executable::new(root.path().join("volumeplugins"), "a/flex").unwrap();
    let script = "#!/bin/sh\necho '{\"status\": \"Success\"}'\n";
    executable.install(script.as_bytes()).unwrap();
    let handle = node.handle();
    assert!(handle.csi_driver("csi").now_or_never().is_none());

    let lookups = async {
        let (csi, dra, resource, flex, absent) = tokio::try_join!(
            handle.csi_driver("csi"),
            handle.dra_driver("dra"),
            handle.resource("example.com/gpu"),
            handle.flex_driver("a/flex"),
            handle.csi_driver("absent"),
        )
        .unwrap();
        assert!(csi.is_some() && dra.is_some() && resource.is_some() && flex.is_some());
        assert!(absent.is_none());
    };
    node.run(lookups).await.unwrap();
}

#[tokio::test]
async fn calls_that_wait_for_a_dropped_node_return_an_error() {
    let root = TempDir::new().unwrap();
    let handle = Node::builder(root.path()).build().unwrap().handle();

    handle.ready().await.unwrap_err();
    handle.dra_driver("dra").await.unwrap_err();
    assert!(handle.why_not_ready().unwrap().contains("dropped"));
}

#[tokio::test]
async fn the_change_stream_ends_when_the_node_stops() {
    let root = TempDir::new().unwrap();
    let node = Node::builder(root.path()).build().unwrap();
    let changes = node.handle().registry().changes();

    let (changes, result) = tokio::join!(changes.collect::<Vec<_>>(), node.run(ready(())));

    result.unwrap();
    assert!(matches!(changes[0], Change::Snapshot(_)));
}

#[tokio::test]
async fn a_claim_needs_a_node_that_is_in_a_cluster() {
    let root = TempDir::new().unwrap();
    let node = Node::builder(root.path()).build().unwrap();
    let pod = json!({
        "metadata": {"namespace": "shop", "name": "a", "uid": "1"},
        "spec": {"volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": "data"}}]},
    });

    let volumes = node
        .handle()
        .pods()
        .mount_volumes(&Pod::new(&pod).unwrap())
        .await;

    assert_error(
        &volumes.unwrap().complete().unwrap_err(),
        "is not connected to a cluster",
        false,
    );
}
