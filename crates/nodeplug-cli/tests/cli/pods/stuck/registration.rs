//! Tests in which all of the driver's containers are running, but the driver is not registered.

use std::fs;
use std::process::Command;

use nodeplug_testkit::isolation::external_program;
use nodeplug_testkit::lab::{self, KUBELET_ROOT, NODE};
use serde_json::json;

use super::diagnosis::{all_clear, cause_of};
use super::manifests::{Driver, Pod};
use super::{wait_until_registered, wait_until_running, wait_until_unregistered};
use crate::fixture::CommandOutput;
use crate::pods::{wait_for_rollout, with_images};

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn a_collision_fix_does_not_change_a_label_that_another_driver_needs() {
    with_images(|| {
        lab::kubectl(&format!("label node {NODE} rack=1"));
        Driver::new("first")
            .with_flag("--topology=zone=east")
            .install();
        wait_until_registered("first");
        Driver::new("zone")
            .with_flag("--topology=zone=west")
            .install_with_pod();
        Driver::new("rack")
            .with_flag("--topology=rack=2")
            .install_with_pod();

        let zone = cause_of("zone", "topology-collision").says("first.example.com depends on it");
        assert!(!zone.text.contains("kubectl label"));

        cause_of("rack", "topology-collision").paste();
        wait_until_registered("rack");
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn a_registration_that_was_lost_is_named_and_its_fix_restores_it() {
    with_images(|| {
        Driver::new("lost").install();
        wait_for_rollout("daemonset/lost");
        wait_until_registered("lost");

        // Simulate an old registrar that exits last and deletes the socket. Our registrar would
        // recreate the socket, so it is paused first.
        let pids = CommandOutput::run(
            Command::new("busybox").args(["pidof", "csi-node-driver-registrar"]),
        );
        lab::control(&format!("busybox kill -STOP {}", pids.ok().stdout.trim()));
        let socket = format!("{KUBELET_ROOT}/plugins_registry/lost.example.com-reg.sock");
        fs::remove_file(socket).unwrap();
        wait_until_unregistered("lost");
        Pod::with_claim("lost", "lost").on_node().create();

        cause_of("lost", "registration-lost").paste();
        wait_until_running("lost");
        all_clear("--pod lost");
    });
}

/// Tests with upstream's registrar, which most drivers use.
mod outside {
    use super::*;

    fn with_upstreams_registrar(name: &str, root: &str) -> Driver {
        Driver::with_root(name, root).with(|driver| {
            driver.pod["containers"][1]["image"] = "lab.invalid/registrar:1".into();
        })
    }

    #[test]
    #[ignore = "needs the lab and Go programs: see docs/testing.md"]
    fn upstreams_log_distinguishes_a_rejection_a_wrong_root_and_a_rolling_update() {
        with_images(|| {
            let registrar = external_program("csi-node-driver-registrar");
            let program = registrar.get_program().display();
            lab::control(&format!("lab-image lab.invalid/registrar:1 {program}"));
            lab::kubectl(&format!("label node {NODE} zone=east"));
            with_upstreams_registrar("zone", KUBELET_ROOT)
                .with_flag("--topology=zone=west")
                .install_with_pod();
            with_upstreams_registrar("root", "/var/lib/k0s/kubelet").install_with_pod();
            with_upstreams_registrar("surge", KUBELET_ROOT).install_with_pod();

            cause_of("zone", "topology-collision");
            cause_of("root", "unwatched-directory");
            all_clear("--pod surge");

            let strategy = json!({"rollingUpdate": {"maxSurge": 1, "maxUnavailable": 0}});
            let patch = json!({"spec": {"updateStrategy": strategy}});
            lab::kubectl(&format!("patch -n kube-system daemonset/surge -p {patch}"));
            lab::kubectl("rollout restart -n kube-system daemonset/surge");
            wait_for_rollout("daemonset/surge");
            wait_until_unregistered("surge");
            Pod::with_claim("after", "surge").on_node().create();

            cause_of("after", "registration-lost").paste();
            wait_until_running("after");
        });
    }
}
