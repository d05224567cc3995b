//! Tests of the later stages in a volume's life, and of the lists of stuck objects.

use std::fs;
use std::path::PathBuf;

use nodeplug_testkit::HungMount;
use nodeplug_testkit::lab::{self, KUBELET_ROOT, NODE};
use serde_json::json;

use super::diagnosis::{wait_for_findings, wait_for_only_finding};
use super::manifests::{Driver, Pod, create, driver_name};
use super::{doctor_command, wait_until_running};
use crate::fixture::CommandOutput;
use crate::pods::{BUSYBOX, wait_until, with_images};

/// Returns the path at which the kubelet has the volume of a pod from [`Pod::with_claim`] mounted.
fn mount_point(pod: &str) -> PathBuf {
    let uid = lab::get(&format!("pod/{pod}"))["metadata"]["uid"].take();
    format!(
        "{KUBELET_ROOT}/pods/{}/volumes/kubernetes.io~csi/{pod}/mount",
        uid.as_str().unwrap()
    )
    .into()
}

fn create_class(name: &str, driver: &str) {
    lab::create(&json!({
        "apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": {"name": name},
        "provisioner": driver_name(driver), "allowVolumeExpansion": true,
    }));
}

fn patch(object: &str, patch: &serde_json::Value) {
    lab::try_kubectl(
        &format!("patch {object} --patch-file /dev/stdin"),
        &patch.to_string(),
    )
    .unwrap();
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn each_stage_before_a_pod_runs_is_explained_and_listed_by_cause() {
    with_images(|| {
        Driver::new("disk").install();
        let labels = json!({"app": "controller"});
        let containers = json!([
            {"name": "csi-provisioner", "image": BUSYBOX, "command": ["sh", "-c", "echo no login; exit 1"], "args": [driver_name("disk")]},
        ]);
        let template = json!({"metadata": {"labels": labels}, "spec": {"hostNetwork": true, "containers": containers}});
        create(
            "apps/v1",
            "Deployment",
            "controller",
            &json!({"selector": {"matchLabels": labels}, "template": template}),
        );
        create_class("fast", "disk");
        Pod::with_claim_of_class("unprovisioned", "fast").create();

        let far_away = Pod::with_claim("far-away", "disk");
        let term =
            json!({"matchExpressions": [{"key": "zone", "operator": "In", "values": ["south"]}]});
        patch(
            "pv/far-away",
            &json!({"spec": {"nodeAffinity": {"required": {"nodeSelectorTerms": [term]}}}}),
        );
        far_away.create();
        for name in ["first", "second"] {
            let mut pod = Pod::with_volume(name, json!({"secret": {"secretName": "login"}}));
            pod.spec["containers"][0]["env"] = json!([{"name": "PASSWORD", "value": "hunter2"}]);
            pod.spec["containers"][0]["command"] = json!(["sh", "-c", "exec sleep 999 # hunter2"]);
            pod.create();
        }
        let mut sub_path = Pod::with_claim("sub-path", "disk");
        sub_path.spec["containers"][0]["volumeMounts"][0] =
            json!({"name": "data", "mountPath": "/bin/busybox", "subPath": "missing"});
        sub_path.create();

        wait_for_only_finding("far-away", "volume-unreachable").assert_contains("zone In (south)");
        wait_for_only_finding("sub-path", "container-mount-fails")
            .assert_contains("subPath missing");
        wait_for_findings("pvc/unprovisioned", &["controller-fails"]).assert_contains("no login");
        wait_for_findings("deploy/controller", &["pod-stuck"]);
        let codes = [
            "container-mount-fails",
            "controller-fails",
            "mount-fails",
            "pod-stuck",
            "volume-unreachable",
        ];
        wait_for_findings("-n default", &codes).assert_contains(
            "what: Secret default/login for: pod default/first pod default/second",
        );
        assert!(!lab::read_file("facts.json").contains("hunter2"));
        CommandOutput::run(&mut doctor_command("-n defualt"))
            .fails(2, "there is no namespace defualt");
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn each_stage_after_a_pod_has_started_is_explained() {
    with_images(|| {
        Driver::new("disk").install();
        create_class("fast", "disk");
        let growing = Pod::with_claim_of_class("growing", "fast");
        let source = json!({"driver": driver_name("disk"), "volumeHandle": "growing"});
        let spec = json!({"capacity": {"storage": "1Gi"}, "accessModes": ["ReadWriteOnce"], "storageClassName": "fast", "csi": source});
        create("v1", "PersistentVolume", "growing", &spec);
        growing.create();
        for name in ["dead", "leaving", "holding"] {
            let mut pod = Pod::with_claim(name, "disk");
            pod.spec["terminationGracePeriodSeconds"] = 1.into();
            pod.create();
        }
        for name in ["growing", "dead", "leaving", "holding"] {
            wait_until_running(name);
        }

        patch(
            "pvc/growing",
            &json!({"spec": {"resources": {"requests": {"storage": "2Gi"}}}}),
        );
        lab::kubectl("delete pvc/holding pv/dead --wait=false");
        // An open file makes each unmount fail.
        let _busy = fs::File::open(mount_point("leaving")).unwrap();
        lab::kubectl("delete pod/leaving --wait=false");
        let on_node = || CommandOutput::run(&mut doctor_command(&format!("--node-name {NODE}")));
        on_node().succeeds();
        HungMount::mount_at(mount_point("dead")).kill_server();

        on_node()
            .fails(1, "")
            .prints("volume-unusable")
            .prints("default/dead");
        wait_for_only_finding("growing", "resize-stuck")
            .assert_contains("requests 2Gi, but still has 1Gi");
        wait_for_only_finding("leaving", "unmount-stuck").assert_contains("stuck Terminating");
        wait_for_findings("pvc/holding", &["claim-terminating"]).assert_contains("pod/holding");
        wait_for_findings("pv/dead", &["volume-not-deleted"]).assert_contains("still bound");
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn a_volume_on_another_node_is_traced_to_its_pod_and_then_to_its_detach() {
    with_images(|| {
        Driver::new("disk")
            .with(|driver| driver.csidriver["attachRequired"] = true.into())
            .install();
        let annotations = json!({"volumes.kubernetes.io/controller-managed-attach-detach": "true"});
        lab::create(
            &json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "other", "annotations": annotations}}),
        );
        let mut old = Pod::with_claim("old", "disk");
        old.spec["nodeName"] = "other".into();
        old.create();

        // Play the attacher.
        wait_until("the volume has a VolumeAttachment", || {
            lab::get("volumeattachments")["items"][0].is_object()
        });
        let attachment = lab::kubectl("get volumeattachments -o name");
        let attachment = attachment.trim();
        patch(
            attachment,
            &json!({"metadata": {"finalizers": ["external-attacher/lab"]}}),
        );
        patch(
            &format!("{attachment} --subresource status"),
            &json!({"status": {"attached": true}}),
        );
        Pod::with_volume(
            "new",
            json!({"persistentVolumeClaim": {"claimName": "old"}}),
        )
        .bound_to_node()
        .create();
        wait_for_only_finding("new", "multi-attach")
            .assert_contains("attached to other")
            .assert_contains("pod old");

        lab::kubectl("delete pod/old --force");
        patch(
            &format!("{attachment} --subresource status"),
            &json!({"status": {"detachError": {"message": "the disk is busy"}}}),
        );
        wait_for_only_finding("new", "detach-fails").assert_contains("the disk is busy");
    });
}
