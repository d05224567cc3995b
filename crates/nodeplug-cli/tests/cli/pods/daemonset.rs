//! Tests of `csi-daemonset.yaml` and `csi-workload.yaml`.

use std::fs;
use std::process::Command;

use nodeplug_testkit::lab;
use serde_json::{Value, json};

use super::{
    BUSYBOX, deploy, wait_for_rollout, wait_for_success_and_read_log, wait_until, with_images,
};
use crate::fixture::CommandOutput;

const DRIVER: &str = "csi.example.com";
const DAEMONSET: &str = "daemonset/csi-example";

fn driver_pod() -> Value {
    lab::get("pods -n kube-system -l app=csi-example")["items"][0].take()
}

fn restart_count(container: &str) -> u64 {
    let pod = driver_pod();
    let mut statuses = pod["status"]["containerStatuses"]
        .as_array()
        .unwrap()
        .iter();
    let status = statuses.find(|status| status["name"] == container).unwrap();
    status["restartCount"].as_u64().unwrap()
}

/// Runs the sample workload, which appends a line to its file, and returns the number of lines.
fn append_line_and_count() -> usize {
    deploy("csi-workload.yaml");
    let log = wait_for_success_and_read_log("csi-example");
    lab::kubectl("delete pod csi-example");
    log.matches("hello\n").count()
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn it_serves_a_volume_through_a_kubelet_restart_and_a_rolling_update() {
    with_images(|| {
        deploy("csi-daemonset.yaml");
        wait_for_rollout(DAEMONSET);
        assert_eq!(append_line_and_count(), 1);

        lab::run_command("stop-kubelet");
        lab::run_command("start-kubelet");
        assert_eq!(append_line_and_count(), 2);
        assert_eq!(
            ["driver", "registrar", "liveness"].map(restart_count),
            [0; 3]
        );

        lab::kubectl(&format!("rollout restart -n kube-system {DAEMONSET}"));
        wait_for_rollout(DAEMONSET);
        assert_eq!(append_line_and_count(), 3);

        wait_until("the volume is unstaged", || {
            !fs::read_to_string("/proc/mounts")
                .unwrap()
                .contains("globalmount")
        });
    });
}

/// A loop device that is backed by a file in the lab. It is detached on drop.
struct LoopDevice(String);

impl LoopDevice {
    fn with_content(text: &str) -> Self {
        let file = lab::file_path("disk");
        fs::write(&file, format!("{text:4096}")).unwrap();
        let attached =
            CommandOutput::run(Command::new("losetup").args(["--find", "--show", &file]));
        Self(attached.succeeds().stdout.trim().into())
    }
}

impl Drop for LoopDevice {
    fn drop(&mut self) {
        CommandOutput::run(Command::new("losetup").args(["--detach", &self.0]));
    }
}

fn block_workload(device: &str) -> Value {
    let modes = ["ReadWriteOnce"];
    let volume = json!({
        "capacity": {"storage": "4Ki"},
        "accessModes": modes,
        "volumeMode": "Block",
        "csi": {"driver": DRIVER, "volumeHandle": "disk", "volumeAttributes": {"device": device}},
    });
    let claim = json!({
        "volumeName": "block",
        "storageClassName": "",
        "accessModes": modes,
        "volumeMode": "Block",
        "resources": {"requests": {"storage": "4Ki"}},
    });
    let pod = json!({
        "restartPolicy": "Never",
        "containers": [{
            "name": "reader",
            "image": BUSYBOX,
            "command": ["head", "-n1", "/dev/block"],
            "volumeDevices": [{"name": "disk", "devicePath": "/dev/block"}],
        }],
        "volumes": [{"name": "disk", "persistentVolumeClaim": {"claimName": "block"}}],
    });

    let objects = [
        ("PersistentVolume", volume),
        ("PersistentVolumeClaim", claim),
        ("Pod", pod),
    ];
    let items = objects.map(|(kind, spec)| {
        json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": "block"}, "spec": spec})
    });
    json!({"apiVersion": "v1", "kind": "List", "items": items})
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn it_serves_a_block_device_that_appears_after_its_start() {
    with_images(|| {
        deploy("csi-daemonset.yaml");
        wait_for_rollout(DAEMONSET);
        let disk = LoopDevice::with_content("on the disk\n");
        // The lab has a private /dev.
        fs::hard_link(&disk.0, "/dev/attached").unwrap();

        lab::create(&block_workload("/dev/attached"));

        assert_eq!(wait_for_success_and_read_log("block"), "on the disk\n");
        lab::kubectl("delete pod block");
        wait_until("the kubelet has released the device", || {
            !fs::read_to_string("/proc/mounts")
                .unwrap()
                .contains("volumeDevices")
        });
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn the_driver_passes_its_probes_while_the_registrar_keeps_exiting() {
    with_images(|| {
        let socket = format!("{}/plugins_registry/{DRIVER}-reg.sock", lab::KUBELET_ROOT);
        fs::write(socket, "in the way").unwrap();

        deploy("csi-daemonset.yaml");

        wait_until("the driver has passed its startup probe", || {
            let status = &driver_pod()["status"]["containerStatuses"][0];
            status["name"] == "driver"
                && status["started"] == true
                && restart_count("registrar") > 0
        });
        assert_eq!(restart_count("driver"), 0);
    });
}
