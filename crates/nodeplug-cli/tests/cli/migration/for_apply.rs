//! Tests that `migration translate --for-apply` prints an object only if it is safe to apply.

use serde_json::{Value, json};

use crate::fixture::{CommandOutput, Root};

fn translate_for_apply(object: &Value, flags: &str) -> CommandOutput {
    let root = Root::new();
    let input = root.write("input", object.to_string());
    let args = format!("migration translate --to csi --for-apply -o json {input} {flags}");
    root.run(args.trim_end())
}

#[track_caller]
fn assert_refused(object: &Value, flags: &str, message: &str) {
    assert_eq!(
        translate_for_apply(object, flags).fails(1, message).stdout,
        ""
    );
}

fn volume(mut spec: Value) -> Value {
    spec["capacity"] = json!({"storage": "1Gi"});
    json!({"kind": "PersistentVolume", "metadata": {"name": "pv-1"}, "spec": spec})
}

fn pod_with_read_only_volume() -> Value {
    let volume = json!({"name": "v", "cinder": {"volumeID": "c", "readOnly": true}});
    json!({"kind": "Pod", "metadata": {"namespace": "shop"}, "spec": {"volumes": [volume]}})
}

#[test]
fn a_volume_whose_deletion_would_destroy_its_data_is_refused() {
    for policy in ["Delete", "Recycle"] {
        let spec = json!({"cinder": {"volumeID": "c"}, "persistentVolumeReclaimPolicy": policy});
        assert_refused(&volume(spec), "", "kubectl patch pv pv-1");
    }
}

#[test]
fn a_portworx_volume_stays_read_only() {
    let spec = json!({"portworxVolume": {"volumeID": "px", "readOnly": true}});

    let output = translate_for_apply(&volume(spec), "").succeeds();

    assert_eq!(output.json()["spec"]["csi"]["readOnly"], true);
    assert_eq!(output.stderr, "");
}

#[test]
fn a_read_only_inline_volume_is_mounted_read_only_through_its_claim() {
    let list = translate_for_apply(&pod_with_read_only_volume(), "--claim v=c:1Gi")
        .succeeds()
        .json();
    assert_eq!(list["items"][0]["spec"]["mountOptions"], json!(["ro"]));
}

#[test]
fn an_inline_volume_with_no_namespace_is_refused() {
    let mut pod = pod_with_read_only_volume();
    pod["metadata"] = json!({});
    assert_refused(&pod, "--claim v=c:1Gi", "metadata.namespace");
}

#[test]
fn a_volume_that_would_lose_a_setting_is_refused() {
    let spec = json!({"vsphereVolume": {"volumePath": "[s] a.vmdk", "storagePolicyID": "1"}});
    assert_refused(&volume(spec), "", "storagePolicyID is dropped");
}

#[test]
fn a_handle_with_a_placeholder_is_refused() {
    let spec = json!({"cinder": {"volumeID": "${ID}"}});
    assert_refused(&volume(spec), "", "placeholder");
}

#[test]
fn a_gce_disk_with_no_project_is_refused() {
    let spec = json!({"gcePersistentDisk": {"pdName": "d"}});
    assert_refused(&volume(spec), "--gce-zone us-east1-z", "--gce-project");
}

#[test]
fn the_flags_complete_a_gce_handle() {
    let spec = json!({"gcePersistentDisk": {"pdName": "d"}});

    let output =
        translate_for_apply(&volume(spec), "--gce-project p --gce-zone us-east1-z").succeeds();

    let handle = &output.json()["spec"]["csi"]["volumeHandle"];
    assert_eq!(handle, "projects/p/zones/us-east1-z/disks/d");
}

fn gce_volume_with_affinity(zones: &[&str]) -> Value {
    let zone = json!({"key": "topology.kubernetes.io/zone", "operator": "In", "values": zones});
    let affinity = json!({"required": {"nodeSelectorTerms": [{"matchExpressions": [zone]}]}});
    volume(json!({"gcePersistentDisk": {"pdName": "d"}, "nodeAffinity": affinity}))
}

#[test]
fn a_gce_zone_is_taken_from_an_affinity_with_one_zone() {
    let output = translate_for_apply(
        &gce_volume_with_affinity(&["us-east1-a"]),
        "--gce-project p",
    )
    .succeeds();

    let handle = &output.json()["spec"]["csi"]["volumeHandle"];
    assert_eq!(handle, "projects/p/zones/us-east1-a/disks/d");
}

#[test]
fn an_affinity_with_several_zones_needs_the_gce_zone_flag() {
    let volume = gce_volume_with_affinity(&["us-east1-a", "us-east1-b"]);

    assert_refused(&volume, "--gce-project p", "--gce-zone");
    let output = translate_for_apply(&volume, "--gce-project p --gce-zone us-east1-b").succeeds();

    let handle = &output.json()["spec"]["csi"]["volumeHandle"];
    assert_eq!(handle, "projects/p/zones/us-east1-b/disks/d");
}

#[test]
fn a_gce_zone_that_contradicts_the_affinity_is_refused() {
    for zones in [&["us-east1-a"][..], &["us-east1-a", "us-east1-b"]] {
        let volume = gce_volume_with_affinity(zones);
        assert_refused(
            &volume,
            "--gce-project p --gce-zone us-east1-c",
            "nodeAffinity",
        );
    }
}

#[test]
fn a_gce_zone_label_that_contradicts_the_affinity_is_refused() {
    let mut volume = gce_volume_with_affinity(&["us-east1-a"]);
    volume["metadata"]["labels"] = json!({"topology.kubernetes.io/zone": "us-east1-c"});
    assert_refused(&volume, "--gce-project p", "nodeAffinity");
}

#[test]
fn the_spaces_in_a_list_of_zones_are_removed() {
    let class = json!({
        "kind": "StorageClass",
        "metadata": {"name": "fast"},
        "provisioner": "kubernetes.io/gce-pd",
        "parameters": {"Zones": "a, b"},
    });

    let class = translate_for_apply(&class, "").succeeds().json();

    let zones = &class["allowedTopologies"][0]["matchLabelExpressions"][0]["values"];
    assert_eq!(*zones, json!(["a", "b"]));
}

#[test]
fn a_region_is_refused_as_a_gce_zone() {
    let spec = json!({"gcePersistentDisk": {"pdName": "d"}});
    translate_for_apply(&volume(spec), "--gce-project p --gce-zone us-east1")
        .fails(2, "not a region");
}

#[test]
fn a_misspelled_field_of_the_source_is_refused() {
    let mut pod = pod_with_read_only_volume();
    pod["spec"]["volumes"][0]["cinder"] = json!({"volumeID": "c", "readonly": true});
    assert_refused(&pod, "--claim v=c:1Gi", "cinder.readonly");
}
