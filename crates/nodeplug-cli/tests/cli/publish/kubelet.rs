//! Compares the publisher with a kubelet, and checks that it yields to a running kubelet.

use std::time::SystemTime;

use nodeplug_testkit::isolation::in_lab;
use nodeplug_testkit::lab::{self, KUBELET_ROOT, NODE};
use nodeplug_testkit::{Script, eventually};
use serde_json::{Value, json};

use super::{expect_registered, published_state};
use crate::fixture::Root;

/// Registers two drivers that report edge-case values, and removes them one at a time. Returns the
/// published state with both drivers, with one, and with none.
fn register_and_remove(root: &Root) -> Vec<Value> {
    let plain = Script::csi("Plain.example.com")
        .node_id("<a&b>")
        .max_volumes(-1);
    let plain = root.serve("a", plain);
    let zoned = Script::csi("zoned")
        .max_volumes(1 << 40)
        .topology("z.example.com/b", "1")
        .topology("a", "");
    let zoned = root.serve("b", zoned);
    expect_registered(&plain);
    expect_registered(&zoned);

    let mut states = vec![published_state()];
    for (fake, name) in [(zoned, "zoned"), (plain, "Plain")] {
        fake.shut_down();
        eventually("the driver is removed from both objects", || {
            !published_state().to_string().contains(name)
        });
        states.push(published_state());
    }
    states
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn the_published_objects_match_the_kubelets() {
    in_lab(&["--kubelet"], || {
        let by_kubelet = register_and_remove(&Root::at(KUBELET_ROOT));

        lab::run_command("stop-kubelet");
        lab::kubectl(&format!("delete csinode {NODE}"));
        lab::kubectl(&format!("label node {NODE} a- z.example.com/b-"));
        let root = Root::new();
        let _host = root.start_host_as_node("--force");
        assert_eq!(register_and_remove(&root), by_kubelet);
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn a_host_does_not_start_on_a_live_kubelets_node() {
    in_lab(&["--kubelet"], || {
        eventually("the kubelet has its Lease", || {
            !lab::get(&format!("-n kube-node-lease lease/{NODE}")).is_null()
        });
        let kubeconfig = std::env::var("NODE_KUBECONFIG").unwrap();
        Root::new()
            .run(&format!("run --node-name {NODE} --kubeconfig {kubeconfig}"))
            .fails(1, "a live kubelet is renewing");
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn the_host_exits_when_a_kubelet_starts_later() {
    in_lab(&[], || {
        lab::create_node();
        let root = Root::new();
        let mut host = root.start_host_as_node("--resync-period 200ms");
        lab::expect_csi_drivers(&[]);

        let now = humantime::format_rfc3339_micros(SystemTime::now()).to_string();
        lab::create(&json!({
            "apiVersion": "coordination.k8s.io/v1",
            "kind": "Lease",
            "metadata": {"name": NODE, "namespace": "kube-node-lease"},
            "spec": {"renewTime": now, "leaseDurationSeconds": 40},
        }));
        assert_eq!(host.wait(), Some(1));
        host.wait_for_log("--force");
    });
}
