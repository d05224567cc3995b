//! Tests of `doctor` with a real API server and a real kubelet.

use std::fs;

use nodeplug_testkit::isolation::in_lab;
use nodeplug_testkit::lab::{self, KUBELET_ROOT, NODE};
use nodeplug_testkit::{Script, eventually};
use serde_json::{Value, json};
use tonic::Status;

use super::{assert_findings, doctor, healthy};
use crate::fixture::Root;

/// A root that is none of the usual ones, so that only the kubelet's flags can lead to it.
const UNUSUAL_ROOT: &str = "/var/lib/elsewhere";

fn create_pod(name: &str, node: &str, volume: Value) {
    lab::create(&json!({
        "apiVersion": "v1", "kind": "Pod", "metadata": {"name": name},
        "spec": {
            "nodeName": node,
            "containers": [{"name": "c", "image": "none"}],
            "volumes": [volume],
        },
    }));
}

fn create_node(name: &str, drivers: &[&str]) {
    lab::create(&json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}}));

    let entries: Vec<_> = drivers
        .iter()
        .map(|driver| json!({"name": driver, "nodeID": name}))
        .collect();
    lab::create(&json!({
        "apiVersion": "storage.k8s.io/v1", "kind": "CSINode", "metadata": {"name": name},
        "spec": {"drivers": entries},
    }));
}

/// Restarts the lab's kubelet on [`UNUSUAL_ROOT`].
fn move_the_kubelet() -> Root {
    lab::control("stop-kubelet");
    lab::control(&format!("start-kubelet --root-dir {UNUSUAL_ROOT}"));
    let root = Root::at(UNUSUAL_ROOT);
    eventually("the kubelet has its new root", || {
        root.path("plugins_registry").exists()
    });
    root
}

/// Asserts these findings, once with an administrator's credentials and once with the kubelet's.
fn assert_errors(expected: &[&str]) {
    assert_findings(&doctor("").fails(1, ""), expected);

    let kubeconfig = lab::node_kubeconfig();
    assert_findings(&doctor(&format!("--kubeconfig {kubeconfig}")), expected);
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn a_healthy_node_is_found_through_its_kubelet_and_nothing_is_skipped() {
    in_lab(&["--kubelet"], || {
        let root = move_the_kubelet();
        let _a = root.serve("a", Script::csi("a"));
        let _b = root.serve("b", Script::csi("b"));
        let _devices = Root::at(KUBELET_ROOT).spawn("mock device --kubelet-socket");
        lab::expect_csi_drivers(&["a", "b"]);
        lab::expect_allocatable("example.com/widget", "4");

        let output = doctor("").ok();

        assert_findings(&output, &[]);
        assert_eq!(healthy(&output).len(), 3);
        assert_eq!(output.json()["root"], UNUSUAL_ROOT);
        assert_eq!(output.json()["node"], NODE);
        assert_eq!(output.json()["skipped"], json!([]));
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn plugins_that_broke_after_registering_are_found() {
    in_lab(&["--kubelet"], || {
        let root = Root::at(KUBELET_ROOT);
        let changes = root.serve("changes", Script::csi("changes"));
        let dies = root.serve("dies", Script::csi("dies"));
        let mut devices = root.spawn("mock device --kubelet-socket");
        lab::expect_csi_drivers(&["changes", "dies"]);
        lab::expect_allocatable("example.com/widget", "4");

        changes.edit(|script| script.node.max_volumes_per_node = 5);
        drop(dies);
        devices.terminate();
        lab::expect_allocatable("example.com/widget", "0");

        assert_errors(&[
            "error csinode-out-of-date changes",
            "error stale-socket dies",
            "warning orphaned-csinode-entry dies",
            "error no-allocatable-devices widget",
        ]);
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn plugins_that_the_kubelet_has_not_registered_are_found() {
    in_lab(&["--kubelet"], || {
        let root = move_the_kubelet();

        // These two never reach the kubelet.
        let unwatched = Root::at(KUBELET_ROOT).serve("unwatched", Script::csi("unwatched"));
        let stock_tonic = Script::csi("tonic").with(|script| script.stock_tonic = true);
        let tonic = root.serve("tonic", stock_tonic);

        // The kubelet rejects these two, and does not retry after the second one has recovered.
        lab::kubectl(&format!("label node {NODE} zone=east"));
        let collides = root.serve("collides", Script::csi("collides").topology("zone", "west"));
        let failing = Script::csi("once").failing("NodeGetInfo", Status::internal(""));
        let once = root.serve("once", failing);
        eventually("the kubelet has refused both", || {
            collides.verdicts() == [false] && once.verdicts() == [false]
        });
        once.edit(|script| script.failing.clear());

        assert_errors(&[
            "error unwatched-directory unwatched",
            "error authority-rejected tonic",
            "error topology-collision collides",
            "error missing-from-csinode once",
        ]);
        for plugin in [unwatched, tonic] {
            assert!(
                plugin.verdicts().is_empty(),
                "the kubelet has reached {:?}",
                plugin.path()
            );
        }
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn drivers_that_are_missing_from_a_node_are_found() {
    in_lab(&["--kubelet"], || {
        // A Flexvolume driver has no executable, and the CSI driver of a pod's migrated volume is
        // missing.
        fs::create_dir_all("/var/lib/kubelet/volumeplugins/acme~flex").unwrap();
        let in_tree = json!({"name": "v", "awsElasticBlockStore": {"volumeID": "vol-1"}});
        create_pod("p", NODE, in_tree);
        lab::expect_csi_drivers(&[]);

        assert_errors(&[
            "error flex-driver-broken flex",
            "error migrated-without-driver lab-node",
        ]);
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn a_volume_that_is_attached_under_its_in_tree_name_needs_a_drain() {
    in_lab(&[], || {
        let volume = "kubernetes.io/aws-ebs/aws://eu-west-1a/vol-0123456789abcdef0";
        lab::create(&json!({
            "apiVersion": "v1", "kind": "Node", "metadata": {"name": NODE},
            "status": {"volumesInUse": [volume]},
        }));
        let root = Root::new();
        let _host = root.node_host("");

        let output = root.run(&format!("doctor -o json --node-name {NODE}"));

        assert_findings(
            &output.ok().prints(volume),
            &["warning migrated-without-drain lab-node"],
        );
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn the_cluster_report_lists_nodes_that_are_missing_a_driver() {
    in_lab(&[], || {
        create_node("a", &["d"]);
        create_node("b", &["d"]);
        create_node("needs", &[]);
        create_node("unlike", &[]);
        // This node has no peers, so no driver is expected on it.
        lab::create(&json!({
            "apiVersion": "v1", "kind": "Node",
            "metadata": {"name": "windows", "labels": {"kubernetes.io/os": "windows"}},
        }));

        // While no pod needs the driver, a node without it only gets a warning.
        let expected = [
            "warning missing-unlike-peers needs",
            "warning missing-unlike-peers unlike",
        ];
        assert_findings(&doctor("--cluster").ok(), &expected);

        for node in ["a", "needs"] {
            create_pod(node, node, json!({"name": "v", "csi": {"driver": "d"}}));
        }
        create_pod(
            "old",
            "b",
            json!({"name": "v", "gcePersistentDisk": {"pdName": "x"}}),
        );

        let expected = [
            "error missing-from-csinode needs",
            "warning missing-unlike-peers unlike",
            "error migrated-without-driver b",
        ];
        assert_findings(&doctor("--cluster").fails(1, ""), &expected);
    });
}
