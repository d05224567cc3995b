//! Tests of `doctor` as a kubectl plugin, and with restricted RBAC permissions.

use std::process::Command;
use std::{env, fs};

use nodeplug_testkit::lab::{self, NODE};

use super::diagnosis::{all_clear, cause_of, findings};
use super::manifests::{Driver, IMAGE, Pod};
use super::{doctor, wait_until_running};
use crate::fixture::{CommandOutput, NODEPLUG};
use crate::pods::{deploy, with_images};

/// Returns the `--kubeconfig` flag for a user who has only this ClusterRole.
fn as_user_with(role: &str) -> String {
    lab::kubectl(&format!("create serviceaccount {role}"));
    lab::kubectl(&format!(
        "create clusterrolebinding {role} --clusterrole={role} --serviceaccount=default:{role}"
    ));
    let token = lab::kubectl(&format!("create token {role}"));

    let file = lab::path(role);
    fs::write(&file, lab::file("admin.conf")).unwrap();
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
        Driver::new("healthy").install_with_pod();
        Driver::new("attach")
            .with(|driver| driver.csidriver["attachRequired"] = true.into())
            .install_with_pod();
        Pod::with_claim_of_class("unbound", "none").create();
        deploy("doctor-rbac.yaml");
        let shipped = as_user_with("nodeplug-doctor");
        lab::kubectl("create clusterrole few --verb=get --resource=pods,persistentvolumeclaims");
        let few = as_user_with("few");

        all_clear(&format!("{shipped} --pod healthy"));
        all_clear(&format!("{shipped} --cluster"));
        for (flags, code) in [
            ("--pod unbound", "claim-not-bound"),
            ("--pod attach", "attachment-not-served"),
            ("--node lab-node", "attachment-not-served"),
        ] {
            let diagnosis = findings(&format!("{shipped} {flags}"), &[code]);
            assert_eq!(diagnosis.report["skipped"], serde_json::json!([]));
        }

        CommandOutput::run(&mut doctor(&format!("{few} --pod attach")))
            .fails(2, "")
            .prints("cannot read the PersistentVolume attach")
            .prints("Incomplete: no findings");
        CommandOutput::run(&mut doctor(&format!("{few} --node {NODE}"))).fails(2, "forbidden");
        CommandOutput::run(&mut doctor(&format!(
            "{shipped} --pod healthy --image {IMAGE}"
        )))
        .fails(2, "")
        .prints("cannot create the debug pod");
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn kubectl_runs_it_as_a_plugin_with_a_namespace() {
    with_images(|| {
        assert!(env::var("PATH").unwrap().starts_with(&lab::path("bin")));
        std::os::unix::fs::symlink(NODEPLUG, lab::path("bin/kubectl-nodeplug")).unwrap();
        Pod::new("runs").create();
        Pod::with_claim("stuck", "absent").create();
        wait_until_running("runs");
        cause_of("stuck", "driver-not-installed");
        lab::kubectl("config set-context --current --namespace=kube-public");

        kubectl_nodeplug("doctor --pod runs").fails(2, "kube-public");
        kubectl_nodeplug("doctor --pod runs -n default").ok();
        kubectl_nodeplug("-n default doctor --pod stuck")
            .fails(1, "")
            .prints("driver-not-installed");
        kubectl_nodeplug("doctor --help").prints("Usage: kubectl nodeplug doctor");
    });
}
