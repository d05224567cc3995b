//! Tests in which the driver's pod does not start, or keeps crashing.

use std::fs;

use nodeplug_testkit::lab::{self, NODE};
use serde_json::json;

use super::diagnosis::{all_clear, cause_of, findings};
use super::manifests::{Driver, Pod, host_path, push};
use super::{wait_until_registered, wait_until_running};
use crate::fixture::NODEPLUG;
use crate::pods::{BUSYBOX, with_images};

fn with_volume(name: &str, mut volume: serde_json::Value) -> Driver {
    volume["name"] = "extra".into();
    Driver::new(name).with(|driver| {
        push(&mut driver.pod["volumes"], volume);
        let mount = json!({"name": "extra", "mountPath": "/extra"});
        push(&mut driver.pod["containers"][0]["volumeMounts"], mount);
    })
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn each_pod_reports_why_its_own_driver_cannot_start() {
    with_images(|| {
        Driver::new("healthy").install_with_pod();
        Driver::new("image")
            .with(|driver| driver.pod["containers"][0]["image"] = "lab.invalid/none:1".into())
            .install_with_pod();
        with_volume("map", json!({"configMap": {"name": "settings"}})).install_with_pod();
        let secret = json!([{"secretRef": {"name": "password"}}]);
        Driver::new("secret")
            .with(|driver| driver.pod["containers"][0]["envFrom"] = secret)
            .install_with_pod();
        let missing = json!({"hostPath": {"path": "/var/lib/iscsi", "type": "Directory"}});
        with_volume("path", missing).install_with_pod();

        cause_of("image", "driver-image-missing").says("lab.invalid/none:1");
        cause_of("map", "driver-config-missing").says(r#"configmap "settings" not found"#);
        cause_of("secret", "driver-config-missing").says(r#"secret "password" not found"#);
        let path = cause_of("path", "driver-host-path-missing").says("/var/lib/iscsi");
        all_clear("--pod healthy");
        findings(
            &format!("--node {NODE}"),
            &[
                "driver-config-missing",
                "driver-config-missing",
                "driver-host-path-missing",
                "driver-image-missing",
            ],
        );

        path.paste();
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
                driver.pod["containers"][0]["image"] = BUSYBOX.into();
                driver.pod["containers"][0]["command"] = json!(["sh", "-c", script]);
            })
            .install_with_pod();

        let diagnosis = cause_of("crash", "driver-crashes")
            .says("exited with status 3")
            .says("[2Jno zone");

        assert!(diagnosis.text.lines().count() < 40);

        let pods = lab::get("pods -A");
        let mut pods = pods["items"].as_array().unwrap().iter();
        let own = &pods
            .find(|pod| pod["metadata"]["ownerReferences"].is_array())
            .unwrap()["metadata"];
        let own = format!("{}/{}", own["namespace"], own["name"]).replace('"', "");
        findings(&format!("--pod {own}"), &["driver-crashes"]);
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn a_driver_that_crashes_after_its_registration_is_found() {
    with_images(|| {
        nodeplug_testkit::lab::control(&format!("lab-image lab.invalid/shell:1 {NODEPLUG}"));
        let script = r#"
            /nodeplug "$@" &
            until [ -e /extra/fail ]; do sleep 0.2; done
            echo 'the token has expired'; exit 1"#;
        with_volume("later", host_path("", "/var/lib/switch"))
            .with(|driver| {
                driver.pod["containers"][0]["image"] = "lab.invalid/shell:1".into();
                driver.pod["containers"][0]["command"] = json!(["sh", "-c", script, "sh"]);
            })
            .install_with_pod();
        wait_until_running("later");
        all_clear(&format!("--node {NODE}"));

        fs::write("/var/lib/switch/fail", "").unwrap();
        Pod::with_claim("second", "later").create();

        cause_of("second", "driver-crashes").says("the token has expired");
    });
}
