//! Tests in which the problem is in an object that connects the pod to its driver, such as the
//! claim, the CSIDriver or the VolumeAttachment.

use nodeplug_testkit::lab;
use serde_json::{Value, json};

use super::diagnosis::{wait_for_clean_report, wait_for_only_finding};
use super::manifests::{Driver, Pod, driver_name};
use super::{doctor_command, wait_until_registered, wait_until_running};
use crate::fixture::CommandOutput;
use crate::pods::with_images;

fn create_pod_with_inline_volume(name: &str, driver: &str) {
    Pod::with_volume(name, json!({"csi": {"driver": driver_name(driver)}})).create();
}

fn driver_without_csidriver(name: &str) -> Driver {
    Driver::new(name).with(|driver| driver.csidriver = Value::Null)
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn a_missing_driver_or_a_disallowed_volume_mode_is_reported() {
    with_images(|| {
        Driver::new("storage").install();
        driver_without_csidriver("bare").install();
        Pod::with_claim("typo", "stroage").create();
        Pod::with_claim("absent", "not-anywhere-at-all").create();
        create_pod_with_inline_volume("inline", "storage");
        create_pod_with_inline_volume("no-object", "bare");
        let in_tree = json!({"awsElasticBlockStore": {"volumeID": "vol-1"}});
        Pod::with_volume("migrated", in_tree)
            .bound_to_node()
            .create();

        wait_for_only_finding("typo", "driver-not-installed")
            .assert_contains("Did you mean storage.example.com?");
        let absent = wait_for_only_finding("absent", "driver-not-installed");
        assert!(!absent.text.contains("Did you mean"));
        wait_for_only_finding("migrated", "migrated-without-driver")
            .assert_contains("ebs.csi.aws.com");
        CommandOutput::run(&mut doctor_command(""))
            .fails(1, "")
            .prints("the node is missing stroage.example.com");
        wait_for_only_finding("inline", "volume-mode-not-allowed").run_suggested_command();
        wait_for_only_finding("no-object", "csidriver-missing").run_suggested_command();

        for driver in ["storage", "bare"] {
            let object = lab::get(&format!("csidriver/{}", driver_name(driver)));
            let modes = &object["spec"]["volumeLifecycleModes"];
            assert_eq!(modes, &json!(["Persistent", "Ephemeral"]));
        }
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn an_unbound_claim_an_unserved_attachment_and_a_full_node_are_explained() {
    with_images(|| {
        Driver::new("attach")
            .with(|driver| driver.csidriver["attachRequired"] = true.into())
            .install_with_workload();
        driver_without_csidriver("bare").install_with_workload();
        Driver::new("full")
            .with_flag("--max-volumes=1")
            .install_with_workload();
        lab::create(&json!({
            "apiVersion": "storage.k8s.io/v1",
            "kind": "StorageClass",
            "metadata": {"name": "fast"},
            "provisioner": driver_name("full"),
        }));
        Pod::with_claim_of_class("no-class", "fats").create();
        Pod::with_claim_of_class("no-provisioner", "fast").create();
        let no_claim = json!({"persistentVolumeClaim": {"claimName": "nothing"}});
        Pod::with_volume("no-claim", no_claim).create();
        wait_until_registered("full");
        Pod::with_claim("one-more", "full").create();

        wait_for_only_finding("no-claim", "claim-not-bound")
            .assert_contains("the PersistentVolumeClaim does not exist");
        wait_for_only_finding("no-class", "claim-not-bound").assert_contains("Did you mean fast?");
        wait_for_only_finding("no-provisioner", "claim-not-bound")
            .assert_contains("csi-provisioner");
        wait_for_only_finding("attach", "attachment-not-served").assert_contains("csi-attacher");
        wait_for_only_finding("one-more", "volume-limit-reached")
            .assert_contains("attach limit on lab-node is 1.");
        wait_for_only_finding("bare", "csidriver-missing")
            .assert_contains("a VolumeAttachment that no attacher handles");
        wait_until_running("full");
        wait_for_clean_report("--pod full");
    });
}
