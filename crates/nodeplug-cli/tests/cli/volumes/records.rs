//! Somebody else deletes, replaces or damages a volume's record.

use std::fs;

use super::*;

const RECORD: &str = "volumes/data.json";

#[test]
fn a_deleted_record_is_written_again() {
    let node = Node::with_volume();
    node.mount("a");
    let before = fs::read(node.root.path(RECORD)).unwrap();

    fs::remove_dir_all(node.root.path("volumes")).unwrap();

    eventually("it is back", || {
        fs::read(node.root.path(RECORD)).is_ok_and(|now| now == before)
    });
}

#[test]
fn a_record_that_is_replaced_under_the_host_is_kept_aside() {
    let mut node = Node::with_volume();
    let backup = fs::read(node.root.path(RECORD)).unwrap();
    node.mount("a");

    node.root.write(RECORD, &backup);

    node.host.wait_for_log("kept aside");
    let files = || fs::read_dir(node.root.path("volumes")).unwrap().flatten();
    assert!(files().any(|file| fs::read(file.path()).is_ok_and(|found| found == backup)));
    eventually("the host's own is back", || node.root.path(RECORD).exists());
    node.restart_host();
    assert_eq!(node.listed()["state"], "mounted");
}

#[test]
fn a_damaged_record_costs_only_its_volume_until_it_is_mended() {
    let mut node = Node::with_volume();
    let sound = fs::read(node.root.path(RECORD)).unwrap();
    node.host.kill();
    node.root.write(RECORD, &sound[..40]);
    node.restart_host();

    node.root.expect_warning("data.json is damaged");
    node.volume(&format!("create data --driver {DRIVER}"))
        .fails(1, "is damaged");
    node.create("other", "");
    assert_eq!(fs::read(node.root.path(RECORD)).unwrap(), sound[..40]);

    node.root.write(RECORD, &sound);
    node.expect_state("ready");
}
