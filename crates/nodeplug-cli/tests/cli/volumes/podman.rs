//! Tests with real Podman containers that use a volume or a device.

use std::process::Command;

use nodeplug_testkit::isolation::in_lab;
use nodeplug_wire::proto::device::{DeviceSpec, Mount};

use super::*;
use crate::cdi::{VENDOR_SPEC, add_cdi_device, allocate_gpu};

/// The lab's Podman expects its volume plugin at the socket that `--serve-volumes` names here.
const HOST_FLAGS: &str =
    "--with-samples --serve-volumes /run/nodeplug/volumes.sock --cdi-dir /run/cdi";

fn podman(args: &str) -> CommandOutput {
    CommandOutput::run(Command::new("podman").args(args.split(' ')))
}

/// Runs a script in a container.
fn run_in_container(flags: &str, script: &str) -> CommandOutput {
    let mut command = Command::new("podman");
    command
        .args(["run", "--rm", "--entrypoint=sh"])
        .args(flags.split(' '));
    CommandOutput::run(command.args(["lab.invalid/busybox:1", "-ec", script]))
}

fn start_host(root: &Root) -> Process {
    let host = root.start_host(HOST_FLAGS);
    root.wait_for_state("csi.example.com", "registered");
    host
}

fn volume_state(root: &Root) -> Value {
    root.run("volume list -o json").succeeds().json()["volumes"][0]["state"].clone()
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn one_container_writes_to_a_volume_and_another_reads_it_after_the_host_was_killed() {
    in_lab(&["--podman"], || {
        let root = Root::at("/var/lib/nodeplug");
        let mut first_host = start_host(&root);
        podman("volume create --driver nodeplug -o driver=csi.example.com -o size=1Gi data")
            .succeeds();
        run_in_container("-v data:/data", "echo hello >/data/note").succeeds();
        assert_eq!(volume_state(&root), "ready");
        podman("run -d --name keeper -v data:/data lab.invalid/busybox:1").succeeds();

        first_host.kill();
        let _host = start_host(&root);

        run_in_container("-v data:/data", "cat /data/note")
            .succeeds()
            .prints("hello");
        assert_eq!(volume_state(&root), "mounted");
        podman("rm --force --time 0 keeper").succeeds();
        assert_eq!(volume_state(&root), "ready");
        podman("volume rm data").succeeds();
        assert_eq!(volume_state(&root), Value::Null);
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn a_prune_deletes_only_the_volumes_that_podman_has_created() {
    in_lab(&["--podman"], || {
        let root = Root::at("/var/lib/nodeplug");
        let _host = start_host(&root);
        root.run("volume create photos --driver csi.example.com")
            .succeeds();
        podman("volume create --driver nodeplug scratch").succeeds();
        podman("volume reload").succeeds().prints("photos");

        podman("volume prune --force");

        let volumes = root.run("volume list").succeeds().prints("photos").stdout;
        assert!(!volumes.contains("scratch"), "{volumes}");
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn a_volume_is_not_unmounted_while_a_running_container_uses_it() {
    in_lab(&["--podman"], || {
        let root = Root::at("/var/lib/nodeplug");
        let _host = start_host(&root);
        podman("volume create --driver nodeplug data").succeeds();
        podman("run -d --name keeper -v data:/data lab.invalid/busybox:1").succeeds();

        root.run("volume unmount data --owner container-engines")
            .fails(1, "has it mounted at /data");

        podman("rm --force --time 0 keeper").succeeds();
        assert_eq!(volume_state(&root), "ready");
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn an_allocated_device_survives_a_reboot_and_is_usable_until_released() {
    in_lab(&["--podman"], || {
        let root = Root::at("/var/lib/nodeplug");
        let mut first_host = start_host(&root);
        let script = Script::device("example.com/zero")
            .devices(1)
            .with(|script| {
                script.allocation.devices.push(DeviceSpec {
                    host_path: "/dev/zero".into(),
                    container_path: "/dev/nought".into(),
                    permissions: "rw".into(),
                });
                script.allocation.mounts.push(Mount {
                    host_path: root.write("firmware", "v2"),
                    container_path: "/firmware".into(),
                    read_only: true,
                });
            });
        let _plugin = root.serve("zero.sock", script);
        let owner = "--owner ../jöb=1,/";
        let allocate = format!("device allocate example.com/zero {owner} --wait 60s -o json");
        let name = root.run(&allocate).succeeds().json()["cdiName"].take();
        let device = format!("--device {}", name.as_str().unwrap());
        let script = "test -c /dev/nought; echo $IDS $(cat /firmware)";
        run_in_container(&device, script).succeeds().prints("0 v2");

        first_host.kill();
        std::fs::remove_dir_all("/run/cdi").unwrap();
        let _host = start_host(&root);
        run_in_container(&device, script).succeeds().prints("0 v2");

        root.run(&format!("device release {owner}")).succeeds();
        assert_ne!(run_in_container(&device, "true").code, 0);
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn a_container_gets_the_cdi_devices_that_the_plugin_names() {
    in_lab(&["--podman"], || {
        let root = Root::at("/var/lib/nodeplug");
        let _host = start_host(&root);
        std::fs::write("/run/cdi/vendor.yaml", VENDOR_SPEC).unwrap();

        let name = allocate_gpu(&root, add_cdi_device).succeeds().json()["cdiName"].take();

        let device = format!("--device {}", name.as_str().unwrap());
        run_in_container(&device, "echo $SHARED $GPU $IDS")
            .succeeds()
            .prints("yes 0 0");
    });
}
