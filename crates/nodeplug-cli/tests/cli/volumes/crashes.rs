//! Tests in which the host is killed during a call, or the machine reboots.

use tonic::Status;

use super::*;

/// Kills the host after a command's call has taken effect, and before the driver has responded.
fn kill_during(node: &mut Node, command: &str, method: &'static str) {
    node.hang(method);
    let _command = node.root.spawn(&format!("volume {command}"));
    node.expect_call(method);
    node.host.kill();
    node.clear_faults();
    node.restart_host();
}

#[test]
fn a_mount_is_finished_after_a_kill_in_any_of_its_calls() {
    for method in [ATTACH, STAGE, PUBLISH] {
        let mut node = Node::with_volume();

        kill_during(&mut node, "mount data --owner a", method);

        node.expect_state("mounted");
        node.volume("unmount data --owner a").ok();
        assert!(node.storage().is_idle(), "{method}");
    }
}

#[test]
fn a_teardown_finishes_automatically_after_a_kill_in_any_of_its_calls() {
    for method in [UNPUBLISH, UNSTAGE, DETACH] {
        let mut node = Node::with_volume();
        node.mount("a");

        kill_during(&mut node, "unmount data --owner a", method);

        node.expect_state("ready");
        assert!(node.storage().is_idle(), "{method}");
    }
}

#[test]
fn an_interrupted_creation_and_deletion_leave_no_volume_behind() {
    let mut node = Node::new();

    kill_during(&mut node, &format!("create data --driver {DRIVER}"), CREATE);
    node.expect_state("ready");
    assert_eq!(node.storage().volumes.len(), 1);

    kill_during(&mut node, "remove data", DELETE);
    eventually("the volume is removed", || node.listed().is_null());
    assert!(node.storage().volumes.is_empty());
}

#[test]
fn a_volume_that_may_have_been_created_is_forgotten_only_if_the_driver_rules_that_out() {
    let node = Node::new();
    node.fail(CREATE, Status::aborted("busy"));
    node.volume(&format!("create data --driver {DRIVER}"))
        .fails(1, "busy");

    node.fail(CREATE, Status::internal("the array is down"));
    node.volume("remove data").fails(1, "a volume named data-");
    assert_eq!(node.listed()["state"], "removing");

    node.fail(CREATE, Status::invalid_argument("no such pool"));
    eventually("the volume is removed", || node.listed().is_null());
}

#[test]
fn an_uncertain_call_is_retried_automatically() {
    let node = Node::with_volume();
    node.fail(STAGE, Status::aborted("busy"));
    node.volume("mount data --owner a")
        .fails(1, "the host keeps trying");

    node.clear_faults();

    node.expect_state("mounted");
}

#[test]
fn a_publish_is_not_repeated_from_a_missing_staging_directory() {
    let mut node = Node::with_volume();
    node.mount("a");
    node.fail(PUBLISH, Status::aborted("busy"));
    node.volume("mount data --owner b").fails(1, "busy");
    node.host.kill();
    std::fs::remove_dir_all(node.root.path("plugins/kubernetes.io")).unwrap();
    node.clear_faults();
    node.take_calls();

    node.restart_host();

    node.expect_state("mounted");
    assert_eq!(node.take_calls(), [ATTACH, STAGE, PUBLISH]);
}

#[test]
fn mounting_again_repairs_a_mount_after_a_reboot() {
    let mut node = Node::with_volume();
    let path = node.mount("a");
    node.reboot();
    node.take_calls();
    assert_eq!(node.listed()["state"], "lost");

    assert_eq!(node.mount("a"), path);

    assert_eq!(node.take_calls(), [UNPUBLISH, ATTACH, STAGE, PUBLISH]);
    assert!(path.is_symlink());
}

#[test]
fn a_repair_continues_when_the_driver_refuses_to_unpublish_a_missing_mount() {
    let node = Node::with_volume();
    let path = node.mount("a");
    std::fs::remove_file(&path).unwrap();
    node.fail(UNPUBLISH, Status::internal("not mounted"));

    node.mount("a");

    assert!(path.is_symlink());
}

#[test]
fn a_restart_of_the_host_makes_no_call() {
    let mut node = Node::with_volume();
    let path = node.mount("a");
    node.take_calls();

    node.restart_host();

    assert_eq!(node.mount("a"), path);
    assert_eq!(node.take_calls(), [""; 0]);
}

#[test]
fn a_kill_while_the_driver_writes_plain_files_blocks_neither_mount_nor_unmount() {
    let mut node = Node::with_volume();
    node.driver.edit(|script| script.storage.dir = None);

    kill_during(&mut node, "mount data --owner a", PUBLISH);

    assert!(node.mount("a").join("file").exists());
    node.volume("unmount data --owner a").ok();
    assert!(node.storage().is_idle());
}

#[test]
fn files_in_a_chosen_target_whose_mount_was_interrupted_are_moved_aside() {
    let node = Node::with_volume();
    let (parent, target) = (node.root.path("srv"), node.root.path("srv/web"));
    node.fail(PUBLISH, Status::aborted("busy"));
    node.volume(&format!(
        "mount data --owner a --target {}",
        target.display()
    ))
    .fails(1, "busy");
    std::fs::create_dir(node.root.path("new")).unwrap();
    node.root.write("new/thesis", "");
    std::fs::rename(node.root.path("new"), &target).unwrap();

    node.volume("unmount data --owner a").ok();

    let mut left = std::fs::read_dir(parent).unwrap();
    assert!(left.any(|dir| dir.unwrap().path().join("thesis").exists()));
}

#[test]
fn a_retried_repair_publishes_the_other_owners_again() {
    let mut node = Node::with_volume();
    let targets = [node.mount("a"), node.mount("b")];
    node.driver
        .edit(|script| script.node.node_id = "node-2".into());
    node.reboot();
    node.fail(STAGE, Status::internal("the server is down"));
    node.volume("mount data --owner a")
        .fails(1, "the server is down");
    node.clear_faults();

    node.mount("a");

    assert!(targets.iter().all(|target| target.is_symlink()));
}
