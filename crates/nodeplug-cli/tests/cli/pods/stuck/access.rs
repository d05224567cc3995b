//! Tests of `doctor` as a kubectl plugin, and with restricted RBAC permissions.

use std::process::Command;
use std::{env, fs};

use nodeplug_testkit::lab::{self, NODE};

use super::diagnosis::{
    skipped_checks, wait_for_clean_report, wait_for_findings, wait_for_only_finding,
};
use super::manifests::{Driver, IMAGE, Pod};
use super::{doctor_command, wait_until_running};
use crate::fixture::{CommandOutput, NODEPLUG};
use crate::pods::{deploy, with_images};

/// Creates a service account that has only this ClusterRole, and returns the `--kubeconfig` flag
/// for it.
fn create_user_with_role(role: &str) -> String {
    lab::kubectl(&format!("create serviceaccount {role}"));
    lab::kubectl(&format!(
        "create clusterrolebinding {role} --clusterrole={role} --serviceaccount=default:{role}"
    ));
    let token = lab::kubectl(&format!("create token {role}"));

    let file = lab::file_path(role);
    fs::write(&file, lab::read_file("admin.conf")).unwrap();
    let flag = format!("--kubeconfig={file}");
    lab::kubectl(&format!(
        "config {flag} set-credentials lab --token={}",
        token.trim()
    ));
    flag
}

fn kubectl_nodeplug(args: &str) -> CommandOutput {
    let mut kubectl = Command::new("kubectl");
    kubectl.arg("nodeplug").args(args.split(' '));
    CommandOutput::run(&mut kubectl)
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn the_shipped_role_is_sufficient_and_missing_permissions_are_reported() {
    with_images(|| {
        Driver::new("healthy").install_with_workload();
        deploy("doctor-rbac.yaml");
        let shipped_role_flag = create_user_with_role("nodeplug-doctor");
        lab::kubectl("create clusterrole few --verb=get --resource=pods,persistentvolumeclaims");
        let minimal_role_flag = create_user_with_role("few");

        wait_for_clean_report(&format!("{shipped_role_flag} --pod healthy"));
        wait_for_clean_report(&format!("{shipped_role_flag} --cluster"));
        Driver::new("attach")
            .with(|driver| driver.csidriver["attachRequired"] = true.into())
            .install_with_workload();
        Pod::with_claim_of_class("unbound", "none").create();
        for (flags, code) in [
            ("--pod unbound", "claim-not-bound"),
            ("--pod attach", "attachment-not-served"),
            ("--node lab-node", "attachment-not-served"),
        ] {
            let diagnosis = wait_for_findings(&format!("{shipped_role_flag} {flags}"), &[code]);
            assert_eq!(skipped_checks(&diagnosis.report), [""; 0]);
        }

        CommandOutput::run(&mut doctor_command(
            "--as system:serviceaccount:default:few healthy",
        ))
        .fails(2, "")
        .prints("cannot read the PersistentVolume healthy")
        .prints("Incomplete: no findings");
        CommandOutput::run(&mut doctor_command(&format!(
            "{minimal_role_flag} --node {NODE}"
        )))
        .fails(2, "forbidden");
        CommandOutput::run(&mut doctor_command(&format!(
            "{shipped_role_flag} --pod healthy --image {IMAGE}"
        )))
        .fails(2, "")
        .prints("cannot create the debug pod");
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn kubectl_runs_it_as_a_plugin_with_a_namespace() {
    with_images(|| {
        assert!(
            env::var("PATH")
                .unwrap()
                .starts_with(&lab::file_path("bin"))
        );
        std::os::unix::fs::symlink(NODEPLUG, lab::file_path("bin/kubectl-nodeplug")).unwrap();
        Pod::new("runs").create();
        Pod::with_claim("stuck", "absent").create();
        wait_until_running("runs");
        wait_for_only_finding("stuck", "driver-not-installed");
        lab::kubectl("config set-context --current --namespace=kube-public");

        kubectl_nodeplug("doctor --pod runs").fails(2, "kube-public");
        kubectl_nodeplug("doctor --pod runs -n default").succeeds();
        kubectl_nodeplug("-n default doctor --pod stuck")
            .fails(1, "")
            .prints("driver-not-installed");
        kubectl_nodeplug("doctor --help").prints("Usage: kubectl nodeplug doctor");
    });
}
