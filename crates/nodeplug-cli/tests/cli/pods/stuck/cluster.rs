//! Tests of `--cluster`, with one real node and several Node objects that have no kubelet.

use nodeplug_testkit::lab::{self, NODE};
use serde_json::json;

use super::diagnosis::wait_for_findings;
use super::manifests::Driver;
use crate::pods::{BUSYBOX, with_images};

fn create_ready_node_with_taint(name: &str, taint: &str) {
    lab::create(&json!({
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name},
        "spec": {"taints": [{"key": taint, "effect": "NoSchedule"}]},
        "status": {"conditions": [{"type": "Ready", "status": "True"}]},
    }));
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn nodes_are_grouped_by_their_cause() {
    with_images(|| {
        Driver::new("disk")
            .with(|driver| {
                driver.pod_spec["containers"][0]["image"] = BUSYBOX.into();
                driver.pod_spec["containers"][0]["command"] =
                    json!(["sh", "-c", "echo no zone; exit 1"]);
            })
            .install_with_workload();
        // The node controller marks these nodes as unreachable after almost a minute, which is long
        // enough for the test.
        for name in ["new-1", "new-2"] {
            create_ready_node_with_taint(name, "disk.example.com/agent-not-ready");
        }

        let expected = [
            "driver-crashes",
            "driver-not-on-node",
            "missing-from-csinode",
            "startup-taint-remains",
        ];
        let report = wait_for_findings("--cluster", &expected)
            .assert_contains("no zone")
            .assert_contains("2 nodes: new-1, new-2")
            .report;

        let finding = |code: &str| {
            let mut all = report["findings"].as_array().unwrap().iter();
            all.find(|finding| finding["code"] == code).unwrap()
        };
        assert_eq!(finding("driver-crashes")["nodes"], json!([NODE]));
        assert_eq!(
            finding("driver-not-on-node")["nodes"],
            json!(["new-1", "new-2"])
        );
        assert_eq!(finding("missing-from-csinode")["cause"], "driver-crashes");
    });
}
