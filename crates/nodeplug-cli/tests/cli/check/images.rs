//! Tests of a plugin's image under real Podman: signals reach the plugin, and no container is left
//! behind.

use std::process::Command;

use nodeplug_testkit::isolation::in_lab;
use nodeplug_testkit::{Process, eventually};
use rustix::process::Signal;

use super::{case_observation, cases_not_passed, check, example_path};
use crate::fixture::{CommandOutput, NODEPLUG, Root};

const IMAGE: &str = "lab.invalid/plugin:1";

fn list_containers() -> String {
    let listing = ["ps", "--all", "--quiet"];
    CommandOutput::run(Command::new("podman").args(listing))
        .succeeds()
        .stdout
}

/// Runs a test with an image whose entry point is `program`, and asserts that no container is left.
fn with_image(program: &str, test: impl FnOnce()) {
    in_lab(&["--podman"], || {
        CommandOutput::run(Command::new("lab-image").args([IMAGE, program])).succeeds();
        test();
        assert_eq!(list_containers(), "");
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn a_driver_that_expects_the_kubelets_own_paths_passes_every_case() {
    with_image(NODEPLUG, || {
        let flags = format!("-o json --timeout 30s --strict --image {IMAGE}");

        let output = check(&flags, &["--root-dir", "/var/lib/kubelet", "mock", "csi"]).succeeds();

        assert_eq!(case_observation(&output, "kill-9"), "registers again");
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn a_driver_in_a_container_mounts_a_volume() {
    with_image(NODEPLUG, || {
        let flags = format!(
            "-o json --timeout 30s --image {IMAGE} --csi-endpoint {{root}}/csi.sock --volumes \
             --only volume-data,volume-kill,volume-cleanup"
        );
        let arguments = [
            "--root-dir",
            "{root}",
            "mock",
            "csi",
            "--endpoint",
            "{root}/csi.sock",
        ];

        let output = check(&flags, &arguments).succeeds();

        assert_eq!(cases_not_passed(&output), [""; 0]);
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn the_kill_9_case_kills_a_plugin_inside_a_plain_podman_run() {
    with_image(&example_path("defective-plugin"), || {
        let line = format!(
            "podman run --rm -v {{root}}:{{root}} {IMAGE} {{root}} trips-over-stale-socket"
        );

        let output = check(
            "-o json --timeout 30s --only kill-9",
            &Vec::from_iter(line.split(' ')),
        );

        assert_eq!(cases_not_passed(&output), ["fail kill-9"], "{output:?}");
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn an_interrupt_leaves_no_container() {
    with_image("/bin/sleep", || {
        let root = Root::new();
        let line = format!("check --timeout 1m --image {IMAGE} -- 600");
        let mut check = Process::spawn(&mut root.command(&line));
        eventually("there is a container", || !list_containers().is_empty());

        check.signal(Signal::INT);

        assert_eq!(check.wait(), Some(2));
    });
}
