//! Tests in which all of the driver's containers are running, but the driver is not registered.

use std::fs;
use std::process::Command;

use nodeplug_testkit::isolation::external_program;
use nodeplug_testkit::lab::{self, KUBELET_ROOT, NODE};
use serde_json::json;

use super::diagnosis::{wait_for_clean_report, wait_for_only_finding};
use super::manifests::{Driver, Pod};
use super::{wait_until_registered, wait_until_running, wait_until_unregistered};
use crate::fixture::CommandOutput;
use crate::pods::{wait_for_rollout, with_images};

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn a_topology_collision_fix_does_not_change_a_label_that_another_driver_needs() {
    with_images(|| {
        lab::kubectl(&format!("label node {NODE} rack=1"));
        Driver::new("first")
            .with_flag("--topology=zone=east")
            .install();
        wait_until_registered("first");
        Driver::new("zone")
            .with_flag("--topology=zone=west")
            .install_with_workload();
        Driver::new("rack")
            .with_flag("--topology=rack=2")
            .install_with_workload();

        let zone = wait_for_only_finding("zone", "topology-collision")
            .assert_contains("first.example.com depends on it");
        assert!(!zone.text.contains("kubectl label"));

        wait_for_only_finding("rack", "topology-collision").run_suggested_command();
        wait_until_registered("rack");
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn a_lost_registration_is_reported_and_its_fix_restores_it() {
    with_images(|| {
        Driver::new("lost").install();
        wait_for_rollout("daemonset/lost");
        wait_until_registered("lost");

        // Simulate a rolling update in which the old registrar exits after the new one has started,
        // and deletes the new one's socket. Our registrar would recreate the socket, so pause it
        // first.
        let pids = CommandOutput::run(
            Command::new("busybox").args(["pidof", "csi-node-driver-registrar"]),
        );
        lab::run_command(&format!(
            "busybox kill -STOP {}",
            pids.succeeds().stdout.trim()
        ));
        let socket = format!("{KUBELET_ROOT}/plugins_registry/lost.example.com-reg.sock");
        fs::remove_file(socket).unwrap();
        wait_until_unregistered("lost");
        Pod::with_claim("lost", "lost").bound_to_node().create();

        wait_for_only_finding("lost", "registration-lost").run_suggested_command();
        wait_until_running("lost");
        wait_for_clean_report("--pod lost");
    });
}

/// Tests with upstream's registrar, which most drivers use.
mod third_party {
    use super::*;

    fn driver_with_upstream_registrar(name: &str, root: &str) -> Driver {
        Driver::with_root(name, root).with(|driver| {
            driver.pod_spec["containers"][1]["image"] = "lab.invalid/registrar:1".into();
        })
    }

    #[test]
    #[ignore = "needs the lab and Go programs: see docs/testing.md"]
    fn the_upstream_registrars_log_distinguishes_a_rejection_a_wrong_root_and_a_rolling_update() {
        with_images(|| {
            let registrar = external_program("csi-node-driver-registrar");
            let program = registrar.get_program().display();
            lab::run_command(&format!("lab-image lab.invalid/registrar:1 {program}"));
            lab::kubectl(&format!("label node {NODE} zone=east"));
            driver_with_upstream_registrar("zone", KUBELET_ROOT)
                .with_flag("--topology=zone=west")
                .install_with_workload();
            driver_with_upstream_registrar("root", "/var/lib/k0s/kubelet").install_with_workload();
            driver_with_upstream_registrar("surge", KUBELET_ROOT).install_with_workload();

            wait_for_only_finding("zone", "topology-collision");
            wait_for_only_finding("root", "unwatched-directory");
            wait_for_clean_report("--pod surge");

            let strategy = json!({"rollingUpdate": {"maxSurge": 1, "maxUnavailable": 0}});
            let patch = json!({"spec": {"updateStrategy": strategy}});
            lab::kubectl(&format!("patch -n kube-system daemonset/surge -p {patch}"));
            lab::kubectl("rollout restart -n kube-system daemonset/surge");
            wait_for_rollout("daemonset/surge");
            wait_until_unregistered("surge");
            Pod::with_claim("after", "surge").bound_to_node().create();

            wait_for_only_finding("after", "registration-lost").run_suggested_command();
            wait_until_running("after");
        });
    }
}
