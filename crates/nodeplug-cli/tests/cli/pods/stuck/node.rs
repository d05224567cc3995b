//! Tests in which the problem is the node itself, or is unrelated to plugins.

use std::fs;

use nodeplug_testkit::lab::{self, NODE};

use super::diagnosis::{all_clear, cause_of, findings};
use super::manifests::Pod;
use super::{doctor, wait_until_registered};
use crate::fixture::CommandOutput;
use crate::pods::{deploy, log_after_success, wait_for_rollout, with_images};

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn the_sample_manifests_have_no_findings_until_the_kubelet_stops() {
    with_images(|| {
        deploy("csi-daemonset.yaml");
        wait_for_rollout("daemonset/csi-example");
        wait_until_registered("csi");
        deploy("csi-workload.yaml");
        log_after_success("csi-example");
        all_clear("--pod csi-example");
        all_clear(&format!("--node {NODE}"));
        all_clear("--cluster");

        lab::control("stop-kubelet");

        // The Node stays Ready for almost another minute.
        CommandOutput::run(&mut doctor(&format!("--node {NODE}")))
            .fails(1, "")
            .prints("error: kubelet-down");
        findings("--cluster", &["kubelet-down"]);
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn an_unrelated_failure_is_pod_stuck_and_a_not_ready_node_is_reported() {
    with_images(|| {
        let mut pod = Pod::new("own-fault");
        pod.spec["containers"][0]["image"] = "lab.invalid/none:1".into();
        pod.create();
        cause_of("own-fault", "pod-stuck").says("no plugin problem was found");

        fs::remove_file(lab::path("cni/lab.conflist")).unwrap();
        findings(&format!("--node {NODE}"), &["node-not-ready"]).says("NetworkPluginNotReady");
        Pod::with_claim("waits", "any").create();
        cause_of("waits", "node-not-ready");
    });
}
