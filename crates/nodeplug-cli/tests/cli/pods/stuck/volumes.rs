//! Tests in which the driver is running, and the problem is in the objects between the driver and
//! the pod.

use nodeplug_testkit::lab;
use serde_json::{Value, json};

use super::diagnosis::{all_clear, cause_of};
use super::manifests::{Driver, Pod, driver_name};
use super::{doctor, wait_until_registered, wait_until_running};
use crate::fixture::CommandOutput;
use crate::pods::with_images;

fn create_inline_pod(name: &str, driver: &str) {
    Pod::with_volume(name, json!({"csi": {"driver": driver_name(driver)}})).create();
}

fn without_object(name: &str) -> Driver {
    Driver::new(name).with(|driver| driver.csidriver = Value::Null)
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn a_missing_driver_or_a_disallowed_volume_mode_is_reported() {
    with_images(|| {
        Driver::new("storage").install();
        without_object("bare").install();
        Pod::with_claim("typo", "stroage").create();
        Pod::with_claim("absent", "not-anywhere-at-all").create();
        create_inline_pod("inline", "storage");
        create_inline_pod("no-object", "bare");
        let in_tree = json!({"awsElasticBlockStore": {"volumeID": "vol-1"}});
        Pod::with_volume("migrated", in_tree).on_node().create();

        cause_of("typo", "driver-not-installed").says("Did you mean storage.example.com?");
        let absent = cause_of("absent", "driver-not-installed");
        assert!(!absent.text.contains("Did you mean"));
        cause_of("migrated", "migrated-without-driver").says("ebs.csi.aws.com");
        CommandOutput::run(&mut doctor(""))
            .fails(1, "")
            .prints("the node is missing stroage.example.com");
        cause_of("inline", "volume-mode-not-allowed").paste();
        cause_of("no-object", "csidriver-missing").paste();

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
            .install_with_pod();
        without_object("bare").install_with_pod();
        Driver::new("full")
            .with_flag("--max-volumes=1")
            .install_with_pod();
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

        cause_of("no-claim", "claim-not-bound").says("the PersistentVolumeClaim does not exist");
        cause_of("no-class", "claim-not-bound").says("Did you mean fast?");
        cause_of("no-provisioner", "claim-not-bound").says("csi-provisioner");
        cause_of("attach", "attachment-not-served").says("csi-attacher");
        cause_of("one-more", "volume-limit-reached").says("volume limit on lab-node is 1.");
        cause_of("bare", "csidriver-missing").says("a VolumeAttachment that no attacher handles");
        wait_until_running("full");
        all_clear("--pod full");
    });
}
