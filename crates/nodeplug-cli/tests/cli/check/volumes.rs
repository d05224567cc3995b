//! Tests of `check --volumes`: each case catches its defect, and the check leaves nothing behind.

use std::fs;
use std::path::Path;

use nodeplug_testkit::isolation::in_namespaces;
use nodeplug_testkit::{Process, eventually};
use rustix::process::Signal;

use super::{cases_not_passed, check, example, seen_in};
use crate::fixture::{CommandOutput, NODEPLUG, Root};

const FLAGS: &str = "-o json --volumes --csi-endpoint {root}/csi.sock --only \
    volume-lifecycle,volume-repeat,volume-data,volume-read-only,volume-kill,volume-cleanup";

fn check_driver(root: &Root, defect: &str, more_flags: &str) -> CommandOutput {
    let driver = example("defective-driver");
    root.run(&format!(
        "check {FLAGS} {more_flags} -- {driver} {{root}} {defect}"
    ))
}

fn disks(root: &Root) -> usize {
    fs::read_dir(root.path("disks")).unwrap().count()
}

/// Returns the cases that failed or warned, without those that were skipped as a result.
fn failures_of(defect: &str) -> Vec<String> {
    let root = Root::new();
    let output = check_driver(&root, defect, "--strict").fails(1, "");
    assert_eq!(disks(&root), 0, "{output:?}");
    let mut cases = cases_not_passed(&output);
    cases.retain(|case| !case.starts_with("skip"));
    cases
}

#[test]
fn a_healthy_driver_passes_and_nothing_is_left() {
    let root = Root::new();

    let output = check_driver(&root, "none", "--strict").ok();

    assert_eq!(output.json()["cases"].as_array().unwrap().len(), 6);
    assert_eq!(disks(&root), 0);
    assert_eq!(fs::read_dir(root.path("pods")).unwrap().count(), 0);
}

#[test]
fn a_healthy_driver_passes_in_a_temporary_directory_with_no_sticky_bit() {
    let temporary = Root::new();
    rustix::fs::chmod(temporary.path(""), 0o777.into()).unwrap();
    let driver = example("defective-driver");
    let mut command = std::process::Command::new(NODEPLUG);
    command.env("TMPDIR", temporary.path("")).arg("check");
    command.args(FLAGS.split_whitespace());

    CommandOutput::run(command.args(["--strict", "--", &driver, "{root}", "none"])).ok();
}

#[test]
fn a_driver_that_mounts_nothing_fails_the_lifecycle() {
    assert_eq!(failures_of("mounts-nothing"), ["fail volume-lifecycle"]);
}

#[test]
fn an_advertised_call_that_is_unimplemented_fails_the_lifecycle() {
    assert_eq!(failures_of("lacks-stats"), ["fail volume-lifecycle"]);
}

#[test]
fn a_driver_that_crashes_or_refuses_to_undo_still_deletes_the_volume() {
    assert_eq!(failures_of("crashes"), ["fail volume-lifecycle"]);
    assert_eq!(failures_of("refuses-both"), ["fail volume-lifecycle"]);
}

#[test]
fn an_unwritable_volume_fails_data() {
    assert_eq!(failures_of("never-writable"), ["fail volume-data"]);
}

#[test]
fn a_call_that_works_only_once_fails_repeat() {
    assert_eq!(failures_of("publishes-once"), ["fail volume-repeat"]);
}

#[test]
fn lost_data_fails_data() {
    assert_eq!(failures_of("loses-data"), ["fail volume-data"]);
}

#[test]
fn a_writable_read_only_target_fails_read_only() {
    assert_eq!(failures_of("ignores-read-only"), ["fail volume-read-only"]);
}

#[test]
fn a_driver_that_forgets_its_mounts_fails_kill() {
    assert_eq!(failures_of("forgets-mounts"), ["fail volume-kill"]);
}

#[test]
fn a_leftover_file_fails_cleanup() {
    assert_eq!(failures_of("leaves-file"), ["fail volume-cleanup"]);
}

#[test]
fn an_existing_volume_is_left_as_it_was() {
    let root = Root::new();
    fs::create_dir_all(root.path("disks/mine")).unwrap();
    fs::write(root.path("disks/mine/data"), "precious").unwrap();

    check_driver(&root, "none", "--strict --handle mine").ok();

    assert_eq!(fs::read_dir(root.path("disks/mine")).unwrap().count(), 1);
    assert_eq!(fs::read(root.path("disks/mine/data")).unwrap(), b"precious");
}

#[test]
fn an_existing_volume_that_may_be_in_use_is_neither_attached_nor_detached() {
    let root = Root::new();
    fs::create_dir_all(root.path("disks/mine")).unwrap();

    check_driver(&root, "changes-node-id", "--handle mine").fails(2, "add --assume-unused");

    assert!(!root.path("attachments").exists());
}

#[test]
fn an_existing_volume_is_tested_with_assume_unused() {
    let root = Root::new();
    fs::create_dir_all(root.path("disks/mine")).unwrap();

    let output = check_driver(&root, "changes-node-id", "--handle mine --assume-unused").ok();

    assert!(seen_in(&output, "volume-lifecycle").contains("ControllerUnpublishVolume"));
}

#[test]
fn a_volume_is_detached_from_the_node_that_it_was_attached_to() {
    let root = Root::new();

    check_driver(&root, "changes-node-id", "--strict").ok();

    assert_eq!(fs::read_dir(root.path("attachments")).unwrap().count(), 0);
}

#[test]
fn a_volume_left_by_a_failed_create_is_deleted() {
    assert_eq!(
        failures_of("fails-after-creating"),
        ["fail volume-lifecycle"]
    );
}

#[test]
fn secrets_reach_the_driver_and_not_the_report() {
    let root = Root::new();
    let file = root.path("secrets.yaml");
    fs::write(&file, "password: hunter2-hunter2").unwrap();

    let output = check_driver(
        &root,
        "quotes-secrets",
        &format!("--secrets-file {}", file.display()),
    );

    assert!(
        seen_in(&output, "volume-lifecycle").contains("password"),
        "{output:?}"
    );
    assert!(!format!("{output:?}").contains("hunter2"), "{output:?}");
}

#[test]
fn an_interrupt_during_a_call_cleans_up_the_volume() {
    let root = Root::new();
    let driver = example("defective-driver");
    let mut check =
        Process::spawn(&mut root.command(&format!("check {FLAGS} -- {driver} {{root}} hangs")));
    let target = || fs::read_to_string(root.path("hangs")).unwrap_or_default();
    eventually("the publish hangs", || !target().is_empty());

    check.signal(Signal::INT);

    assert_eq!(check.wait(), Some(2));
    assert!(!Path::new(&target()).is_symlink());
    assert_eq!(disks(&root), 0);
}

#[test]
fn asking_for_volumes_of_a_device_plugin_fails() {
    let command = [NODEPLUG, "--root-dir", "{root}", "mock", "device"];
    let output = check("-o json --volumes --only volume-lifecycle", &command).fails(1, "");
    assert!(seen_in(&output, "volume-lifecycle").contains("no CSI driver"));
}

#[test]
#[ignore = "needs namespaces: run scripts/cluster-tests"]
fn the_sample_driver_passes_with_real_mounts() {
    in_namespaces(|| {
        let command = [NODEPLUG, "--root-dir", "{root}", "mock", "csi"];

        let output = check("-o json --strict --volumes", &command).ok();

        assert!(seen_in(&output, "volume-read-only").contains("Read-only file system"));
        let calls = seen_in(&output, "volume-lifecycle");
        for call in [
            "NodeStageVolume",
            "NodeGetVolumeStats",
            "ControllerExpandVolume",
            "DeleteVolume",
        ] {
            assert!(calls.contains(call), "{calls}");
        }
    });
}
