//! Tests the output of `mount-pod` and `unmount-pod`, and their behaviour on errors.

use std::process::Command;

use nodeplug::flex::Executable;
use nodeplug_testkit::eventually;
use nodeplug_testkit::isolation::in_lab;

use super::objects::{
    claim_volume, create, create_claim, create_csidriver, create_pod, wait_until_bound,
};
use super::*;
use crate::fixture::CommandOutput;

const DRIVER: &str = "disk.example.com";
const APPLY_RBAC: &str = "apply -f ../../deploy/pod-volumes-rbac.yaml";
/// A FlexVolume driver that attaches the device named in its options. It reports all other calls as
/// not supported, so the host uses its built-in fallbacks.
const ATTACH_ONLY_DRIVER: &str = r#"#!/bin/sh
case $1 in
  init) echo '{"status": "Success"}' ;;
  attach) echo "$2" | sed 's/.*"device":"\([^"]*\)".*/{"status": "Success", "device": "\1"}/' ;;
  *) echo '{"status": "Not supported"}' ;;
esac
"#;

#[test]
fn mount_pod_reports_that_the_host_is_not_in_a_cluster() {
    let root = Root::new();
    let _host = root.start_host("");

    root.run("volume mount-pod default/a")
        .fails(1, "--kubeconfig");
    root.run("volume mount-pod a").fails(2, "NAMESPACE/NAME");
    root.run("volume unmount-pod default/a")
        .succeeds()
        .prints("had no volumes on this node");
}

#[test]
fn a_pod_whose_record_is_damaged_is_not_reported_as_having_no_volumes() {
    let root = Root::new();
    std::fs::create_dir(root.path("pod-records")).unwrap();
    std::fs::write(root.path("pod-records/uid-a.json"), "{").unwrap();
    let _host = root.start_host("");

    root.run("volume unmount-pod default/a").fails(1, "--uid");
    root.run("volume unmount-pod default/a --uid uid-a")
        .fails(1, "damaged");
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn each_volume_is_reported_and_an_unmount_needs_no_api_server() {
    in_lab(&["--controller-manager"], || {
        create_managed_node();
        let root = Root::new();
        let _host = root.start_host_as_service_account("");
        let driver = serve_driver(&root, DRIVER, &[]);
        let _attacher = Attacher::start();
        create_csidriver(DRIVER, json!({"tokenRequests": [{"audience": "vault"}]}));
        lab::kubectl(APPLY_RBAC);
        create_claim(
            "data",
            json!({"csi": {"driver": DRIVER, "volumeHandle": "data"}}),
        );
        wait_until_bound();
        let unbound =
            json!({"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "1"}}});
        create("v1", "PersistentVolumeClaim", "late", unbound);
        let volumes = json!([claim_volume("data"), {"name": "scratch", "emptyDir": {}}]);
        create_pod(
            "a",
            json!({"volumes": volumes, "serviceAccountName": "default"}),
        );
        create_pod("b", json!({"volumes": [claim_volume("late")]}));

        let mounted = root
            .run("volume mount-pod default/a --wait 30s -o json")
            .succeeds()
            .json();
        assert_eq!(mounted["volumes"][0]["driver"], DRIVER);
        assert_eq!(mounted["others"], json!(["scratch"]));
        let output = root
            .run("volume mount-pod default/b")
            .prints("default/late is not bound");
        assert_eq!(output.code, 1);
        root.run("volume mount-pod default/c")
            .fails(1, "there is no pod default/c");

        lab::run_command("stop-apiserver");
        root.run("volume unmount-pod default/a").succeeds();
        assert!(driver.script().storage.is_idle());
        lab::run_command("start-apiserver");
        eventually("nothing is in use", || {
            let node = lab::node();
            !node.is_null() && node["status"]["volumesInUse"].is_null()
        });
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn an_unmount_cancels_a_mount_that_waits_for_its_claim() {
    in_lab(&[], || {
        create_managed_node();
        let root = Root::new();
        let _host = root.start_host_as_node("");
        create_pod("a", json!({"volumes": [claim_volume("late")]}));
        let mut mounting = root.spawn("volume mount-pod default/a --wait 10m");
        // The API server counts a request only after it has responded.
        eventually("the mount has found no claim", || {
            let metrics = lab::kubectl("get --raw /metrics");
            let mut lines = metrics.lines();
            lines.any(|line| {
                line.starts_with(r#"apiserver_request_total{code="404""#)
                    && line.contains(r#"resource="persistentvolumeclaims""#)
            })
        });

        root.run("volume unmount-pod default/a").succeeds();

        assert_eq!(mounting.wait(), Some(1));
        mounting.wait_for_log("unmounted");
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn the_service_account_gets_secrets_and_tokens_only_in_namespaces_that_grant_them() {
    in_lab(&[], || {
        lab::kubectl(APPLY_RBAC);

        let account = "system:serviceaccount:kube-system:nodeplug";
        for action in ["get secrets", "create serviceaccounts --subresource=token"] {
            let is_allowed_in = |namespace| {
                let question = format!("auth can-i {action} -n {namespace} --as {account}");
                lab::try_kubectl(&question, "").is_ok()
            };
            eventually("the namespace default grants it", || {
                is_allowed_in("default")
            });
            assert!(!is_allowed_in("kube-system"), "{action}");
        }
    });
}

/// A loop device that is backed by a file. It is detached on drop.
struct LoopDevice(String);

impl LoopDevice {
    fn attach(file: &str) -> Self {
        let output = CommandOutput::run(Command::new("losetup").args(["--find", "--show", file]));
        Self(output.succeeds().stdout.trim().to_owned())
    }
}

impl Drop for LoopDevice {
    fn drop(&mut self) {
        let _ = Command::new("losetup").args(["--detach", &self.0]).status();
    }
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn a_fallback_mounts_a_device_and_never_formats_one() {
    in_lab(&["--controller-manager"], || {
        create_managed_node();
        let root = Root::at(lab::KUBELET_ROOT);
        let executable = Executable::new(root.path("volumeplugins"), "example.com/bare").unwrap();
        executable.install(ATTACH_ONLY_DRIVER.as_bytes()).unwrap();
        let _host = root.start_host_as_node("");
        let zeros = vec![0; 8 << 20];
        let image = root.write("disk.img", &zeros);
        let device = LoopDevice::attach(&image);
        let source = json!({"driver": "example.com/bare", "readOnly": true, "options": {"device": device.0}});
        create_pod(
            "a",
            json!({"volumes": [{"name": "v", "flexVolume": source}]}),
        );

        let refused = root
            .run("volume mount-pod default/a")
            .prints("nodeplug never does");
        assert_eq!(refused.code, 1);
        assert!(std::fs::read(&image).unwrap() == zeros);

        CommandOutput::run(Command::new("mkfs.ext4").arg(&device.0)).succeeds();
        let mounted = root
            .run("volume mount-pod default/a -o json")
            .succeeds()
            .json();
        let path = std::path::Path::new(mounted["volumes"][0]["path"].as_str().unwrap());
        assert!(path.join("lost+found").exists());
        let error = std::fs::write(path.join("file"), "").unwrap_err();
        assert_eq!(error.kind(), std::io::ErrorKind::ReadOnlyFilesystem);

        root.run("volume unmount-pod default/a").succeeds();
        let mounts = std::fs::read_to_string("/proc/self/mounts").unwrap();
        assert!(!mounts.contains(&format!("{} ", device.0)), "{mounts}");
    });
}
