//! Tests in which the driver's DaemonSet has no pod on the node, or a taint keeps all pods off the
//! node.

use nodeplug_testkit::lab::{self, NODE};
use serde_json::json;

use super::diagnosis::{wait_for_clean_report, wait_for_findings, wait_for_only_finding};
use super::manifests::{Driver, Pod};
use super::{wait_until_registered, wait_until_running};
use crate::pods::with_images;

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn the_selector_affinity_or_taint_that_excludes_a_driver_is_reported() {
    with_images(|| {
        lab::kubectl(&format!("taint node {NODE} team=data:NoSchedule"));
        let driver_with_toleration = |name| {
            Driver::new(name)
                .with(|driver| driver.pod_spec["tolerations"] = json!([{"operator": "Exists"}]))
        };
        driver_with_toleration("selector")
            .with(|driver| driver.pod_spec["nodeSelector"] = json!({"disk": "ssd"}))
            .install_with_workload();
        let requirement = json!({"key": "zone", "operator": "In", "values": ["east"]});
        let required = json!({"nodeSelectorTerms": [{"matchExpressions": [requirement]}]});
        let affinity = json!({"requiredDuringSchedulingIgnoredDuringExecution": required});
        driver_with_toleration("affinity")
            .with(|driver| driver.pod_spec["affinity"] = json!({"nodeAffinity": affinity}))
            .install_with_workload();
        Driver::new("taint").install_with_workload();

        let code = "driver-not-on-node";
        wait_for_only_finding("affinity", code).assert_contains("its node affinity requires zone");
        wait_for_only_finding("selector", code)
            .assert_contains("disk=ssd")
            .run_suggested_command();
        wait_for_only_finding("taint", code)
            .assert_contains("team=data:NoSchedule")
            .run_suggested_command();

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

        // At first, the startup taint, which should be removed once the driver registers, also
        // keeps the driver's own pod off the node.
        let both = ["driver-not-on-node", "startup-taint-remains"];
        wait_for_findings("--pod plain", &both).run_suggested_command();
        wait_for_only_finding("plain", "startup-taint-remains")
            .assert_contains("late.example.com is registered, but nothing has removed the taint")
            .run_suggested_command();

        wait_until_running("plain");
        wait_for_clean_report("--pod plain");
    });
}
