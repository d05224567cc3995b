//! Tests in which the driver's pod does not start, or keeps crashing.

use std::fs;

use nodeplug_testkit::lab::{self, NODE};
use serde_json::json;

use super::diagnosis::{wait_for_clean_report, wait_for_findings, wait_for_only_finding};
use super::manifests::{Driver, Pod, host_path_volume, push};
use super::{wait_until_registered, wait_until_running};
use crate::fixture::NODEPLUG;
use crate::pods::{BUSYBOX, with_images};

fn driver_with_extra_volume(name: &str, mut volume: serde_json::Value) -> Driver {
    volume["name"] = "extra".into();
    Driver::new(name).with(|driver| {
        push(&mut driver.pod_spec["volumes"], volume);
        let mount = json!({"name": "extra", "mountPath": "/extra"});
        push(&mut driver.pod_spec["containers"][0]["volumeMounts"], mount);
    })
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn each_pod_reports_why_its_own_driver_cannot_start() {
    with_images(|| {
        Driver::new("healthy").install_with_workload();
        Driver::new("image")
            .with(|driver| driver.pod_spec["containers"][0]["image"] = "lab.invalid/none:1".into())
            .install_with_workload();
        driver_with_extra_volume("map", json!({"configMap": {"name": "settings"}}))
            .install_with_workload();
        let secret = json!([{"secretRef": {"name": "password"}}]);
        Driver::new("secret")
            .with(|driver| driver.pod_spec["containers"][0]["envFrom"] = secret)
            .install_with_workload();
        let missing = json!({"hostPath": {"path": "/var/lib/iscsi", "type": "Directory"}});
        driver_with_extra_volume("path", missing).install_with_workload();

        wait_for_only_finding("image", "driver-image-missing")
            .assert_contains("lab.invalid/none:1");
        wait_for_only_finding("map", "driver-config-missing")
            .assert_contains(r#"configmap "settings" not found"#);
        wait_for_only_finding("secret", "driver-config-missing")
            .assert_contains(r#"secret "password" not found"#);
        let host_path_diagnosis = wait_for_only_finding("path", "driver-host-path-missing")
            .assert_contains("/var/lib/iscsi");
        wait_for_clean_report("--pod healthy");
        wait_for_findings(
            &format!("--node {NODE}"),
            &[
                "driver-config-missing",
                "driver-config-missing",
                "driver-host-path-missing",
                "driver-image-missing",
            ],
        );

        host_path_diagnosis.run_suggested_command();
        wait_until_registered("path");
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn a_crashing_drivers_last_log_lines_are_quoted_and_escaped() {
    with_images(|| {
        let script = r"seq 500; printf '\033[2Jno zone%05000d\n' 0; exit 3";
        Driver::new("crash")
            .with(|driver| {
                driver.pod_spec["containers"][0]["image"] = BUSYBOX.into();
                driver.pod_spec["containers"][0]["command"] = json!(["sh", "-c", script]);
            })
            .install_with_workload();

        let diagnosis = wait_for_only_finding("crash", "driver-crashes")
            .assert_contains("exited with status 3")
            .assert_contains("[2Jno zone");

        assert!(diagnosis.text.lines().count() < 40);

        let pods = lab::get("pods -A");
        let mut pods = pods["items"].as_array().unwrap().iter();
        let metadata = &pods
            .find(|pod| pod["metadata"]["ownerReferences"].is_array())
            .unwrap()["metadata"];
        let driver_pod = format!("{}/{}", metadata["namespace"], metadata["name"]).replace('"', "");
        wait_for_findings(&format!("--pod {driver_pod}"), &["driver-crashes"]);
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn a_driver_that_crashes_after_its_registration_is_found() {
    with_images(|| {
        nodeplug_testkit::lab::run_command(&format!("lab-image lab.invalid/shell:1 {NODEPLUG}"));
        let script = r#"
            /nodeplug "$@" &
            until [ -e /extra/fail ]; do sleep 0.2; done
            echo 'the token has expired'; exit 1"#;
        driver_with_extra_volume("later", host_path_volume("", "/var/lib/switch"))
            .with(|driver| {
                driver.pod_spec["containers"][0]["image"] = "lab.invalid/shell:1".into();
                driver.pod_spec["containers"][0]["command"] = json!(["sh", "-c", script, "sh"]);
            })
            .install_with_workload();
        wait_until_running("later");
        wait_for_clean_report(&format!("--node {NODE}"));

        fs::write("/var/lib/switch/fail", "").unwrap();
        Pod::with_claim("second", "later").create();

        wait_for_only_finding("second", "driver-crashes").assert_contains("the token has expired");
    });
}
