//! The node itself is at fault, or nothing of a plugin's is.

use std::fs;

use nodeplug_testkit::lab::{self, NODE};

use super::diagnosis::{all_clear, cause_of, findings};
use super::manifests::Pod;
use super::{doctor, wait_until_registered};
use crate::fixture::Ran;
use crate::pods::{deploy, log_after_success, wait_for_rollout, with_images};

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn the_sample_manifests_give_no_finding_until_the_kubelet_stops() {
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

        // The Node is marked ready for most of a minute more.
        Ran::of(&mut doctor(&format!("--node {NODE}")))
            .fails(1, "")
            .prints("error: kubelet-down");
        findings("--cluster", &["kubelet-down"]);
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn a_node_that_is_not_ready_is_blamed_and_an_ordinary_fault_is_not() {
    with_images(|| {
        let mut pod = Pod::new("own-fault");
        pod.spec["containers"][0]["image"] = "lab.invalid/none:1".into();
        pod.create();
        cause_of("own-fault", "pod-stuck").says("no fault of a plugin");

        fs::remove_file(lab::path("cni/lab.conflist")).unwrap();
        findings(&format!("--node {NODE}"), &["node-not-ready"]).says("NetworkPluginNotReady");
        Pod::with_claim("waits", "any").create();
        cause_of("waits", "node-not-ready");
    });
}
