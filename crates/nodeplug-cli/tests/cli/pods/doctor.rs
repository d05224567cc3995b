//! Tests of the two ways to run `doctor` in a pod that `docs/doctor.md` describes.

use std::fs;

use nodeplug_testkit::isolation::repository_root;
use nodeplug_testkit::lab::{self, KUBELET_ROOT};

use super::{deploy, wait_for_success_and_read_log, with_images};
use crate::fixture::Root;

/// Asserts that the report lists the driver and found no problem. A complete report includes the
/// checks against the cluster, which need the kubelet's kubeconfig.
#[track_caller]
fn assert_report_is_complete(log: &str) {
    assert!(log.contains("on-the-node"), "{log}");
    assert!(log.contains("No problem found"), "{log}");
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn its_manifest_and_its_kubectl_debug_command_find_the_nodes_driver() {
    with_images(|| {
        let driver = Root::at(KUBELET_ROOT).spawn("mock csi --name on-the-node");
        driver.wait_for_log("registered");

        deploy("doctor-pod.yaml");
        let log = wait_for_success_and_read_log("nodeplug-doctor");
        assert_report_is_complete(&log);

        let page = fs::read_to_string(repository_root().join("docs/doctor.md")).unwrap();
        let command = page
            .lines()
            .find_map(|line| line.strip_prefix("kubectl debug "));
        lab::kubectl(&format!(
            "debug {}",
            command.unwrap().replace("my-node", lab::NODE)
        ));
        let pods = lab::kubectl("get pods -o name");
        let debugger = pods
            .lines()
            .find(|pod| pod.contains("node-debugger"))
            .unwrap();
        let log = wait_for_success_and_read_log(debugger.trim_start_matches("pod/"));
        assert_report_is_complete(&log);
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn an_unprivileged_pod_reports_the_inotify_check_as_skipped() {
    with_images(|| {
        let manifest =
            fs::read_to_string(repository_root().join("deploy/doctor-pod.yaml")).unwrap();
        let manifest = manifest
            .replace("my-node", lab::NODE)
            .replace("privileged: true", "privileged: false");
        lab::try_kubectl("apply -f -", &manifest).unwrap();

        let log = wait_for_success_and_read_log("nodeplug-doctor");

        assert!(log.contains("skipped: inotify"), "{log}");
        assert!(!log.contains("No problem found"), "{log}");
    });
}
