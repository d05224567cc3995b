//! Helpers that create CSIDrivers, claims and pods in the namespace `default`.

use nodeplug_testkit::lab;
use serde_json::{Value, json};

pub(crate) fn create(api: &str, kind: &str, name: &str, spec: Value) {
    lab::create(
        &json!({"apiVersion": api, "kind": kind, "metadata": {"name": name}, "spec": spec}),
    );
}

pub(crate) fn create_csidriver(name: &str, spec: Value) {
    create("storage.k8s.io/v1", "CSIDriver", name, spec);
}

/// Fills in the fields that are missing from `spec`.
fn with_defaults(mut spec: Value, defaults: Value) -> Value {
    for (key, value) in defaults.as_object().unwrap() {
        if spec[key].is_null() {
            spec[key] = value.clone();
        }
    }
    spec
}

/// Creates the PersistentVolume `pv-CLAIM`, and returns the spec that a matching claim needs.
pub(super) fn create_persistent_volume(claim: &str, spec: Value) -> Value {
    let size = json!({"storage": "1Gi"});
    let defaults = json!({
        "accessModes": ["ReadWriteOnce"],
        "capacity": size,
        "claimRef": {"namespace": "default", "name": claim},
    });
    let spec = with_defaults(spec, defaults);
    create(
        "v1",
        "PersistentVolume",
        &format!("pv-{claim}"),
        spec.clone(),
    );
    json!({
        "accessModes": spec["accessModes"],
        "volumeMode": spec["volumeMode"],
        "storageClassName": spec["storageClassName"],
        "volumeName": format!("pv-{claim}"),
        "resources": {"requests": size},
    })
}

/// Creates a PersistentVolume with `spec`, and a claim for it. The controller manager binds them.
pub(super) fn create_claim(name: &str, spec: Value) {
    create(
        "v1",
        "PersistentVolumeClaim",
        name,
        create_persistent_volume(name, spec),
    );
}

pub(super) fn wait_until_bound() {
    lab::kubectl("wait pvc --all --for=jsonpath={.status.phase}=Bound --timeout=120s");
}

pub(super) fn claim_volume(name: &str) -> Value {
    json!({"name": name, "persistentVolumeClaim": {"claimName": name}})
}

/// Creates a pod on the lab's node whose container uses every volume. A volume named `block` is
/// used as a device.
pub(crate) fn create_pod(name: &str, spec: Value) {
    let (mut mounts, mut devices) = (Vec::new(), Vec::new());
    for volume in spec["volumes"].as_array().into_iter().flatten() {
        let name = volume["name"].as_str().unwrap();
        if name == "block" {
            devices.push(json!({"name": name, "devicePath": "/dev/block"}));
        } else {
            mounts.push(json!({"name": name, "mountPath": format!("/mnt/{name}")}));
        }
    }
    let container = json!({
        "name": "main",
        "image": "lab.invalid/busybox:1",
        "command": ["sleep", "3600"],
        "volumeMounts": mounts,
        "volumeDevices": devices,
    });
    let defaults = json!({
        "nodeName": lab::NODE,
        "automountServiceAccountToken": false,
        "terminationGracePeriodSeconds": 1,
        "containers": [container],
    });
    create("v1", "Pod", name, with_defaults(spec, defaults));
}

/// Allocates and reserves the ResourceClaim `name` for a pod, as the scheduler would.
pub(crate) fn allocate_claim(name: &str, pod: &str) {
    let result = json!({"request": "first", "driver": "dra", "pool": "p", "device": name});
    let uid = &lab::get(&format!("pod/{pod}"))["metadata"]["uid"];
    let patch = json!({"status": {
        "allocation": {"devices": {"results": [result]}},
        "reservedFor": [{"resource": "pods", "name": pod, "uid": uid}],
    }});
    lab::kubectl(&format!(
        "patch resourceclaim {name} --subresource=status --type=merge -p {patch}"
    ));
}
