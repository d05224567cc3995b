//! Tests of `check --volumes`: each case catches its defect, and the check leaves nothing behind.

use std::fs;
use std::path::Path;

use nodeplug_testkit::isolation::in_namespaces;
use nodeplug_testkit::{Process, eventually};
use rustix::process::Signal;

use super::{case_observation, cases_not_passed, check, example_path};
use crate::fixture::{CommandOutput, NODEPLUG, Root};

const FLAGS: &str = "-o json --volumes --csi-endpoint {root}/csi.sock --only \
    volume-lifecycle,volume-repeat,volume-data,volume-read-only,volume-kill,volume-cleanup";

fn check_driver(root: &Root, defect: &str, more_flags: &str) -> CommandOutput {
    let driver = example_path("defective-driver");
    root.run(&format!(
        "check {FLAGS} {more_flags} -- {driver} {{root}} {defect}"
    ))
}

fn disk_count(root: &Root) -> usize {
    fs::read_dir(root.path("disks")).unwrap().count()
}

/// Checks a driver that has `defect`, and asserts that the check fails and leaves no disk behind.
/// Returns the cases that failed or warned, without those that were skipped as a result.
fn check_and_list_failures(defect: &str) -> Vec<String> {
    let root = Root::new();
    let output = check_driver(&root, defect, "--strict").fails(1, "");
    assert_eq!(disk_count(&root), 0, "{output:?}");
    let mut cases = cases_not_passed(&output);
    cases.retain(|case| !case.starts_with("skip"));
    cases
}

#[test]
fn a_healthy_driver_passes_and_nothing_is_left() {
    let root = Root::new();

    let output = check_driver(&root, "none", "--strict").succeeds();

    assert_eq!(output.json()["cases"].as_array().unwrap().len(), 6);
    assert_eq!(disk_count(&root), 0);
    assert_eq!(fs::read_dir(root.path("pods")).unwrap().count(), 0);
}

#[test]
fn a_healthy_driver_passes_in_a_temporary_directory_with_no_sticky_bit() {
    let temp_dir = Root::new();
    rustix::fs::chmod(temp_dir.path(""), 0o777.into()).unwrap();
    let driver = example_path("defective-driver");
    let mut command = std::process::Command::new(NODEPLUG);
    command.env("TMPDIR", temp_dir.path("")).arg("check");
    command.args(FLAGS.split_whitespace());

    CommandOutput::run(command.args(["--strict", "--", &driver, "{root}", "none"])).succeeds();
}

#[test]
fn a_driver_that_mounts_nothing_fails_the_lifecycle_case() {
    assert_eq!(
        check_and_list_failures("mounts-nothing"),
        ["fail volume-lifecycle"]
    );
}

#[test]
fn an_advertised_call_that_is_unimplemented_fails_the_lifecycle_case() {
    assert_eq!(
        check_and_list_failures("lacks-stats"),
        ["fail volume-lifecycle"]
    );
}

#[test]
fn the_volume_is_deleted_even_if_the_driver_crashes_or_fails_to_unpublish() {
    assert_eq!(
        check_and_list_failures("crashes"),
        ["fail volume-lifecycle"]
    );
    assert_eq!(
        check_and_list_failures("refuses-both"),
        ["fail volume-lifecycle"]
    );
}

#[test]
fn an_unwritable_volume_fails_the_data_case() {
    assert_eq!(
        check_and_list_failures("never-writable"),
        ["fail volume-data"]
    );
}

#[test]
fn a_call_that_works_only_once_fails_the_repeat_case() {
    assert_eq!(
        check_and_list_failures("publishes-once"),
        ["fail volume-repeat"]
    );
}

#[test]
fn lost_data_fails_the_data_case() {
    assert_eq!(check_and_list_failures("loses-data"), ["fail volume-data"]);
}

#[test]
fn a_writable_read_only_target_fails_the_read_only_case() {
    assert_eq!(
        check_and_list_failures("ignores-read-only"),
        ["fail volume-read-only"]
    );
}

#[test]
fn a_driver_that_forgets_its_mounts_fails_the_kill_case() {
    assert_eq!(
        check_and_list_failures("forgets-mounts"),
        ["fail volume-kill"]
    );
}

#[test]
fn a_leftover_file_fails_the_cleanup_case() {
    assert_eq!(
        check_and_list_failures("leaves-file"),
        ["fail volume-cleanup"]
    );
}

#[test]
fn an_existing_volume_is_left_as_it_was() {
    let root = Root::new();
    fs::create_dir_all(root.path("disks/mine")).unwrap();
    fs::write(root.path("disks/mine/data"), "precious").unwrap();

    check_driver(&root, "none", "--strict --handle mine").succeeds();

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

    let output = check_driver(&root, "changes-node-id", "--handle mine --assume-unused").succeeds();

    assert!(case_observation(&output, "volume-lifecycle").contains("ControllerUnpublishVolume"));
}

#[test]
fn a_volume_is_detached_from_the_node_that_it_was_attached_to() {
    let root = Root::new();

    check_driver(&root, "changes-node-id", "--strict").succeeds();

    assert_eq!(fs::read_dir(root.path("attachments")).unwrap().count(), 0);
}

#[test]
fn a_volume_left_by_a_failed_create_is_deleted() {
    assert_eq!(
        check_and_list_failures("fails-after-creating"),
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
        case_observation(&output, "volume-lifecycle").contains("password"),
        "{output:?}"
    );
    assert!(!format!("{output:?}").contains("hunter2"), "{output:?}");
}

#[test]
fn an_interrupt_during_a_call_cleans_up_the_volume() {
    let root = Root::new();
    let driver = example_path("defective-driver");
    let mut check =
        Process::spawn(&mut root.command(&format!("check {FLAGS} -- {driver} {{root}} hangs")));
    let hung_target = || fs::read_to_string(root.path("hangs")).unwrap_or_default();
    eventually("the publish hangs", || !hung_target().is_empty());

    check.signal(Signal::INT);

    assert_eq!(check.wait(), Some(2));
    assert!(!Path::new(&hung_target()).is_symlink());
    assert_eq!(disk_count(&root), 0);
}

#[test]
fn the_volumes_flag_fails_for_a_device_plugin() {
    let command = [NODEPLUG, "--root-dir", "{root}", "mock", "device"];
    let output = check("-o json --volumes --only volume-lifecycle", &command).fails(1, "");
    assert!(case_observation(&output, "volume-lifecycle").contains("no CSI driver"));
}

#[test]
#[ignore = "needs namespaces: run scripts/cluster-tests"]
fn the_sample_driver_passes_with_real_mounts() {
    in_namespaces(|| {
        let command = [NODEPLUG, "--root-dir", "{root}", "mock", "csi"];

        let output = check("-o json --strict --volumes", &command).succeeds();

        assert!(case_observation(&output, "volume-read-only").contains("Read-only file system"));
        let calls = case_observation(&output, "volume-lifecycle");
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
