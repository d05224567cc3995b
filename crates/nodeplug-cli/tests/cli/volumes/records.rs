//! Tests in which another program deletes, replaces or damages a volume's record.

use std::fs;

use super::*;

#[test]
fn a_deleted_record_is_written_again() {
    let node = Node::with_volume();
    node.mount("a");
    let before = fs::read(node.root.path(RECORD_PATH)).unwrap();

    fs::remove_dir_all(node.root.path("volumes")).unwrap();

    eventually("the record is rewritten", || {
        fs::read(node.root.path(RECORD_PATH)).is_ok_and(|current| current == before)
    });
}

#[test]
fn a_record_that_is_replaced_while_the_host_runs_is_moved_aside() {
    let mut node = Node::with_volume();
    let backup = fs::read(node.root.path(RECORD_PATH)).unwrap();
    node.mount("a");

    node.root.write(RECORD_PATH, &backup);

    node.host.wait_for_log("moved aside");
    let files = || fs::read_dir(node.root.path("volumes")).unwrap().flatten();
    assert!(files().any(|file| fs::read(file.path()).is_ok_and(|found| found == backup)));
    eventually("the host's record is rewritten", || {
        node.root.path(RECORD_PATH).exists()
    });
    node.restart_host();
    assert_eq!(node.list_entry()["state"], "mounted");
}

#[test]
fn a_damaged_record_affects_only_its_volume_until_it_is_repaired() {
    let mut node = Node::with_volume();
    let valid = fs::read(node.root.path(RECORD_PATH)).unwrap();
    node.host.kill();
    node.root.write(RECORD_PATH, &valid[..40]);
    node.restart_host();

    node.root.wait_for_warning("data.json is damaged");
    node.run_volume_command(&format!("create data --driver {DRIVER}"))
        .fails(1, "is damaged");
    node.create("other", "");
    assert_eq!(fs::read(node.root.path(RECORD_PATH)).unwrap(), valid[..40]);

    node.root.write(RECORD_PATH, &valid);
    node.expect_state("ready");
}

#[test]
fn a_record_from_before_a_mount_does_not_let_the_volume_be_deleted() {
    for has_custom_target in [false, true] {
        let mut node = Node::with_volume();
        let backup = node.read_record();
        let mut mount = "mount data --owner a".to_owned();
        if has_custom_target {
            mount += &format!(" --target {}", node.root.path("here").display());
        }
        node.run_volume_command(&mount).succeeds();

        node.restore_record(&backup);

        node.run_volume_command("remove data")
            .fails(1, r#"mounted for "a""#);
        node.run_volume_command("unmount data --owner a").succeeds();
        assert!(node.storage().is_idle());
    }
}

#[test]
fn a_restored_pending_removal_does_not_delete_a_mounted_volume() {
    let mut node = Node::with_volume();
    let mut backup: Value = serde_json::from_slice(&node.read_record()).unwrap();
    backup["removing"] = true.into();
    node.mount("a");

    node.restore_record(backup.to_string().as_bytes());

    node.expect_state("mounted");
    assert!(!node.take_calls().contains(&DELETE));
}

#[test]
fn the_volume_is_attached_again_after_restoring_a_record_from_before_an_unmount() {
    let mut node = Node::with_volume();
    node.upgrade_driver(|script| script.storage.node_capabilities.clear());
    node.mount("a");
    let backup = node.read_record();
    node.run_volume_command("unmount data --owner a").succeeds();
    node.restore_record(&backup);
    node.take_calls();

    node.mount("b");

    assert_eq!(node.take_calls(), [ATTACH, PUBLISH]);
}

#[test]
fn a_new_volume_does_not_take_over_the_mounts_of_one_whose_record_was_deleted() {
    let mut node = Node::with_volume();
    node.mount("a");
    node.host.kill();
    fs::remove_file(node.root.path(RECORD_PATH)).unwrap();
    node.restart_host();

    node.run_volume_command(&format!("create data --driver {DRIVER}"))
        .fails(1, "its record is missing");
}

#[test]
fn the_temporary_file_of_a_killed_host_is_removed_at_the_next_start() {
    let mut node = Node::new();
    node.host.kill();
    let temporary = node.root.write("volumes/gone.json.new", "{");

    node.restart_host();

    assert!(!fs::exists(temporary).unwrap());
}

#[test]
fn a_record_from_an_earlier_boot_is_corrected_if_its_mount_exists() {
    let mut node = Node::with_volume();
    node.mount("a");
    let mut backup: Value = serde_json::from_slice(&node.read_record()).unwrap();
    backup["bootId"] = "earlier".into();
    node.restore_record(backup.to_string().as_bytes());
    node.take_calls();

    node.mount("a");

    assert_eq!(node.take_calls(), [""; 0]);
}
