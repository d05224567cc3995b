//! Tests of `doctor` with a real API server and a real kubelet.

use std::fs;

use nodeplug_testkit::isolation::in_lab;
use nodeplug_testkit::lab::{self, KUBELET_ROOT, NODE};
use nodeplug_testkit::{Script, eventually};
use serde_json::{Value, json};
use tonic::Status;

use super::{assert_findings, doctor, healthy_plugins};
use crate::fixture::Root;

/// A root directory that no distribution uses, so that `doctor` can find it only by inspecting the
/// running kubelet.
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
fn restart_kubelet_in_unusual_root() -> Root {
    lab::run_command("stop-kubelet");
    lab::run_command(&format!("start-kubelet --root-dir {UNUSUAL_ROOT}"));
    let root = Root::at(UNUSUAL_ROOT);
    eventually("the kubelet has its new root", || {
        root.path("plugins_registry").exists()
    });
    root
}

/// Runs `doctor` with an administrator's credentials and then with the kubelet's, and asserts that
/// both runs report the `expected` findings.
fn assert_findings_as_admin_and_kubelet(expected: &[&str]) {
    assert_findings(&doctor("").fails(1, ""), expected);

    let kubeconfig = lab::node_kubeconfig();
    assert_findings(&doctor(&format!("--kubeconfig {kubeconfig}")), expected);
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn a_healthy_node_is_found_through_its_kubelet_and_nothing_is_skipped() {
    in_lab(&["--kubelet"], || {
        let root = restart_kubelet_in_unusual_root();
        let _a = root.serve("a", Script::csi("a"));
        let _b = root.serve("b", Script::csi("b"));
        let _devices = Root::at(KUBELET_ROOT).spawn("mock device --kubelet-socket");
        lab::expect_csi_drivers(&["a", "b"]);
        lab::expect_allocatable("example.com/widget", "4");

        let output = doctor("").succeeds();

        assert_findings(&output, &[]);
        assert_eq!(healthy_plugins(&output).len(), 3);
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
        let changed_driver = root.serve("changed-driver", Script::csi("changed-driver"));
        let dead_driver = root.serve("dead-driver", Script::csi("dead-driver"));
        let mut devices = root.spawn("mock device --kubelet-socket");
        lab::expect_csi_drivers(&["changed-driver", "dead-driver"]);
        lab::expect_allocatable("example.com/widget", "4");

        changed_driver.edit(|script| script.node_info.max_volumes_per_node = 5);
        drop(dead_driver);
        devices.terminate();
        lab::expect_allocatable("example.com/widget", "0");

        assert_findings_as_admin_and_kubelet(&[
            "error csinode-out-of-date changed-driver",
            "error stale-socket dead-driver",
            "warning orphaned-csinode-entry dead-driver",
            "error no-allocatable-devices widget",
        ]);
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn plugins_that_the_kubelet_has_not_registered_are_found() {
    in_lab(&["--kubelet"], || {
        let root = restart_kubelet_in_unusual_root();

        // The kubelet never completes a call to the next two drivers.
        let unwatched = Root::at(KUBELET_ROOT).serve("unwatched", Script::csi("unwatched"));
        let stock_tonic = Script::csi("tonic").with(|script| script.is_stock_tonic = true);
        let tonic_driver = root.serve("tonic", stock_tonic);

        // The kubelet rejects the next two drivers, and does not retry after the second recovers.
        lab::kubectl(&format!("label node {NODE} zone=east"));
        let colliding = root.serve(
            "colliding",
            Script::csi("colliding").topology("zone", "west"),
        );
        let failing = Script::csi("failed-once").failing("NodeGetInfo", Status::internal(""));
        let failed_once = root.serve("failed-once", failing);
        eventually("the kubelet has refused both", || {
            colliding.registration_results() == [false]
                && failed_once.registration_results() == [false]
        });
        failed_once.edit(|script| script.failing.clear());

        assert_findings_as_admin_and_kubelet(&[
            "error unwatched-directory unwatched",
            "error authority-rejected tonic",
            "error topology-collision colliding",
            "error missing-from-csinode failed-once",
        ]);
        for plugin in [unwatched, tonic_driver] {
            assert!(
                plugin.registration_results().is_empty(),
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

        assert_findings_as_admin_and_kubelet(&[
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
        let _host = root.start_host_as_node("");

        let output = root.run(&format!("doctor -o json --node-name {NODE}"));

        assert_findings(
            &output.succeeds().prints(volume),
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
        create_node("node-with-pod", &[]);
        create_node("node-without-pod", &[]);
        // No other node runs Windows, so this node has no peers and no driver is expected on it.
        lab::create(&json!({
            "apiVersion": "v1", "kind": "Node",
            "metadata": {"name": "windows", "labels": {"kubernetes.io/os": "windows"}},
        }));

        // While no pod needs the driver, a node without it only gets a warning.
        let expected = [
            "warning missing-unlike-peers node-with-pod",
            "warning missing-unlike-peers node-without-pod",
        ];
        assert_findings(&doctor("--cluster").succeeds(), &expected);

        for node in ["a", "node-with-pod"] {
            create_pod(node, node, json!({"name": "v", "csi": {"driver": "d"}}));
        }
        create_pod(
            "old",
            "b",
            json!({"name": "v", "gcePersistentDisk": {"pdName": "x"}}),
        );

        let expected = [
            "error missing-from-csinode node-with-pod",
            "warning missing-unlike-peers node-without-pod",
            "error migrated-without-driver b",
        ];
        assert_findings(&doctor("--cluster").fails(1, ""), &expected);
    });
}
