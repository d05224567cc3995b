//! Tests in which the driver's DaemonSet has no pod on the node, or a taint keeps all pods off the
//! node.

use nodeplug_testkit::lab::{self, NODE};
use serde_json::json;

use super::diagnosis::{all_clear, cause_of, findings};
use super::manifests::{Driver, Pod};
use super::{wait_until_registered, wait_until_running};
use crate::pods::with_images;

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn the_selector_affinity_or_taint_that_excludes_a_driver_is_reported() {
    with_images(|| {
        lab::kubectl(&format!("taint node {NODE} team=data:NoSchedule"));
        let tolerant = |name| {
            Driver::new(name)
                .with(|driver| driver.pod["tolerations"] = json!([{"operator": "Exists"}]))
        };
        tolerant("selector")
            .with(|driver| driver.pod["nodeSelector"] = json!({"disk": "ssd"}))
            .install_with_pod();
        let requirement = json!({"key": "zone", "operator": "In", "values": ["east"]});
        let required = json!({"nodeSelectorTerms": [{"matchExpressions": [requirement]}]});
        let affinity = json!({"requiredDuringSchedulingIgnoredDuringExecution": required});
        tolerant("affinity")
            .with(|driver| driver.pod["affinity"] = json!({"nodeAffinity": affinity}))
            .install_with_pod();
        Driver::new("taint").install_with_pod();

        let code = "driver-not-on-node";
        cause_of("affinity", code).says("its node affinity requires zone");
        cause_of("selector", code).says("disk=ssd").paste();
        cause_of("taint", code).says("team=data:NoSchedule").paste();

        wait_until_registered("selector");
        wait_until_registered("taint");
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn a_start_up_taint_that_was_never_removed_is_reported() {
    with_images(|| {
        let taint = "late.example.com/agent-not-ready";
        lab::kubectl(&format!("taint node {NODE} {taint}:NoSchedule"));
        Driver::new("late").install();
        Pod::new("plain").create();

        // At first, the taint that waits for the driver also keeps the driver's own pod off the
        // node.
        let both = ["driver-not-on-node", "startup-taint-remains"];
        findings("--pod plain", &both).paste();
        cause_of("plain", "startup-taint-remains")
            .says("late.example.com is registered, but nothing has removed the taint")
            .paste();

        wait_until_running("plain");
        all_clear("--pod plain");
    });
}
