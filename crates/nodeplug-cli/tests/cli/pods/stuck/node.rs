//! Tests in which the problem is the node itself, or is unrelated to plugins.

use std::fs;

use nodeplug_testkit::lab::{self, NODE};

use super::diagnosis::{wait_for_clean_report, wait_for_findings, wait_for_only_finding};
use super::manifests::Pod;
use super::{doctor_command, wait_until_registered};
use crate::fixture::CommandOutput;
use crate::pods::{deploy, wait_for_rollout, wait_for_success_and_read_log, with_images};

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn the_sample_manifests_have_no_findings_until_the_kubelet_stops() {
    with_images(|| {
        deploy("csi-daemonset.yaml");
        wait_for_rollout("daemonset/csi-example");
        wait_until_registered("csi");
        deploy("csi-workload.yaml");
        wait_for_success_and_read_log("csi-example");
        wait_for_clean_report("--pod csi-example");
        wait_for_clean_report(&format!("--node {NODE}"));
        wait_for_clean_report("--cluster");

        lab::run_command("stop-kubelet");

        // The Node stays Ready for almost another minute.
        CommandOutput::run(&mut doctor_command(&format!("--node {NODE}")))
            .fails(1, "")
            .prints("error: kubelet-down");
        wait_for_findings("--cluster", &["kubelet-down"]);
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn an_unrelated_failure_is_reported_as_pod_stuck_and_a_not_ready_node_is_reported() {
    with_images(|| {
        let mut pod = Pod::new("own-fault");
        pod.spec["containers"][0]["image"] = "lab.invalid/none:1".into();
        pod.create();
        wait_for_only_finding("own-fault", "pod-stuck").assert_contains("stage: container start");

        fs::remove_file(lab::file_path("cni/lab.conflist")).unwrap();
        wait_for_findings(&format!("--node {NODE}"), &["node-not-ready"])
            .assert_contains("NetworkPluginNotReady");
        Pod::with_claim("waits", "any").create();
        wait_for_only_finding("waits", "node-not-ready");
    });
}
