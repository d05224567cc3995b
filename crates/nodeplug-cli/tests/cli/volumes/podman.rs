//! Tests with real Podman containers that use a volume or a device.

use std::process::Command;

use nodeplug_testkit::isolation::in_lab;
use nodeplug_wire::proto::device::{DeviceSpec, Mount};

use super::*;
use crate::cdi::{VENDOR_SPEC, allocate_gpu, name_a_cdi_device};

/// The lab's Podman expects its volume plugin at this socket.
const FLAGS: &str = "--with-samples --serve-volumes /run/nodeplug/volumes.sock --cdi-dir /run/cdi";

fn podman(args: &str) -> CommandOutput {
    CommandOutput::run(Command::new("podman").args(args.split(' ')))
}

/// Runs a script in a container.
fn run(flags: &str, script: &str) -> CommandOutput {
    let mut command = Command::new("podman");
    command
        .args(["run", "--rm", "--entrypoint=sh"])
        .args(flags.split(' '));
    CommandOutput::run(command.args(["lab.invalid/busybox:1", "-ec", script]))
}

fn host(root: &Root) -> Process {
    let host = root.host(FLAGS);
    root.expect("csi.example.com", "registered");
    host
}

fn state(root: &Root) -> Value {
    root.run("volume list -o json").ok().json()["volumes"][0]["state"].clone()
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn one_container_writes_to_a_volume_and_another_reads_it_after_the_host_was_killed() {
    in_lab(&["--podman"], || {
        let root = Root::at("/var/lib/nodeplug");
        let mut first_host = host(&root);
        podman("volume create --driver nodeplug -o driver=csi.example.com -o size=1Gi data").ok();
        run("-v data:/data", "echo hello >/data/note").ok();
        assert_eq!(state(&root), "ready");
        podman("run -d --name keeper -v data:/data lab.invalid/busybox:1").ok();

        first_host.kill();
        let _host = host(&root);

        run("-v data:/data", "cat /data/note").ok().prints("hello");
        assert_eq!(state(&root), "mounted");
        podman("rm --force --time 0 keeper").ok();
        assert_eq!(state(&root), "ready");
        podman("volume rm data").ok();
        assert_eq!(state(&root), Value::Null);
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn a_prune_deletes_only_the_volumes_that_podman_has_created() {
    in_lab(&["--podman"], || {
        let root = Root::at("/var/lib/nodeplug");
        let _host = host(&root);
        root.run("volume create photos --driver csi.example.com")
            .ok();
        podman("volume create --driver nodeplug scratch").ok();
        podman("volume reload").ok().prints("photos");

        podman("volume prune --force");

        let volumes = root.run("volume list").ok().prints("photos").stdout;
        assert!(!volumes.contains("scratch"), "{volumes}");
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn the_engines_mount_is_not_unmounted_under_a_running_container() {
    in_lab(&["--podman"], || {
        let root = Root::at("/var/lib/nodeplug");
        let _host = host(&root);
        podman("volume create --driver nodeplug data").ok();
        podman("run -d --name keeper -v data:/data lab.invalid/busybox:1").ok();

        root.run("volume unmount data --owner container-engines")
            .fails(1, "has it mounted at /data");

        podman("rm --force --time 0 keeper").ok();
        assert_eq!(state(&root), "ready");
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn an_allocated_device_survives_a_reboot_and_is_usable_until_released() {
    in_lab(&["--podman"], || {
        let root = Root::at("/var/lib/nodeplug");
        let mut first_host = host(&root);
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
        let name = root.run(&allocate).ok().json()["cdiName"].take();
        let device = format!("--device {}", name.as_str().unwrap());
        let script = "test -c /dev/nought; echo $IDS $(cat /firmware)";
        run(&device, script).ok().prints("0 v2");

        first_host.kill();
        std::fs::remove_dir_all("/run/cdi").unwrap();
        let _host = host(&root);
        run(&device, script).ok().prints("0 v2");

        root.run(&format!("device release {owner}")).ok();
        assert_ne!(run(&device, "true").code, 0);
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn a_container_gets_the_cdi_devices_that_the_plugin_names() {
    in_lab(&["--podman"], || {
        let root = Root::at("/var/lib/nodeplug");
        let _host = host(&root);
        std::fs::write("/run/cdi/vendor.yaml", VENDOR_SPEC).unwrap();

        let name = allocate_gpu(&root, name_a_cdi_device).ok().json()["cdiName"].take();

        let device = format!("--device {}", name.as_str().unwrap());
        run(&device, "echo $SHARED $GPU $IDS")
            .ok()
            .prints("yes 0 0");
    });
}
