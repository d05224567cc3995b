//! Tests in which the host is killed during a call, or the machine reboots.

use tonic::Status;

use super::*;

/// Starts `volume <command>`, and kills the host after the call `method` has taken effect but
/// before the driver has responded. Then starts the host again.
fn restart_host_during_call(node: &mut Node, command: &str, method: &'static str) {
    node.hang_call(method);
    let _command = node.root.spawn(&format!("volume {command}"));
    node.expect_call(method);
    node.host.kill();
    node.clear_faults();
    node.restart_host();
}

#[test]
fn a_mount_completes_after_the_host_is_killed_during_any_call() {
    for method in [ATTACH, STAGE, PUBLISH] {
        let mut node = Node::with_volume();

        restart_host_during_call(&mut node, "mount data --owner a", method);

        node.expect_state("mounted");
        node.run_volume_command("unmount data --owner a").succeeds();
        assert!(node.storage().is_idle(), "{method}");
    }
}

#[test]
fn a_teardown_completes_after_the_host_is_killed_during_any_call() {
    for method in [UNPUBLISH, UNSTAGE, DETACH] {
        let mut node = Node::with_volume();
        node.mount("a");

        restart_host_during_call(&mut node, "unmount data --owner a", method);

        node.expect_state("ready");
        assert!(node.storage().is_idle(), "{method}");
    }
}

#[test]
fn an_interrupted_creation_and_deletion_leave_no_volume_behind() {
    let mut node = Node::new();

    restart_host_during_call(&mut node, &format!("create data --driver {DRIVER}"), CREATE);
    node.expect_state("ready");
    assert_eq!(node.storage().volumes.len(), 1);

    restart_host_during_call(&mut node, "remove data", DELETE);
    eventually("the volume is removed", || node.list_entry().is_null());
    assert!(node.storage().volumes.is_empty());
}

#[test]
fn an_unconfirmed_volume_is_forgotten_only_when_the_driver_rejects_its_parameters() {
    let node = Node::new();
    node.fail_call(CREATE, Status::aborted("busy"));
    node.run_volume_command(&format!("create data --driver {DRIVER}"))
        .fails(1, "busy");

    node.fail_call(CREATE, Status::internal("the array is down"));
    node.run_volume_command("remove data")
        .fails(1, "a volume named data-");
    assert_eq!(node.list_entry()["state"], "removing");

    node.fail_call(CREATE, Status::invalid_argument("no such pool"));
    eventually("the volume is removed", || node.list_entry().is_null());
}

#[test]
fn a_call_with_an_unknown_outcome_is_retried_automatically() {
    let node = Node::with_volume();
    node.fail_call(STAGE, Status::aborted("busy"));
    node.run_volume_command("mount data --owner a")
        .fails(1, "the host keeps trying");

    node.clear_faults();

    node.expect_state("mounted");
}

#[test]
fn a_retried_publish_stages_again_if_the_staging_directory_is_missing() {
    let mut node = Node::with_volume();
    node.mount("a");
    node.fail_call(PUBLISH, Status::aborted("busy"));
    node.run_volume_command("mount data --owner b")
        .fails(1, "busy");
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
    assert_eq!(node.list_entry()["state"], "lost");

    assert_eq!(node.mount("a"), path);

    assert_eq!(node.take_calls(), [UNPUBLISH, ATTACH, STAGE, PUBLISH]);
    assert!(path.is_symlink());
}

#[test]
fn a_repair_continues_when_the_driver_refuses_to_unpublish_a_missing_mount() {
    let node = Node::with_volume();
    let path = node.mount("a");
    std::fs::remove_file(&path).unwrap();
    node.fail_call(UNPUBLISH, Status::internal("not mounted"));

    node.mount("a");

    assert!(path.is_symlink());
}

#[test]
fn restarting_the_host_makes_no_volume_calls() {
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

    restart_host_during_call(&mut node, "mount data --owner a", PUBLISH);

    assert!(node.mount("a").join("file").exists());
    node.run_volume_command("unmount data --owner a").succeeds();
    assert!(node.storage().is_idle());
}

#[test]
fn files_in_a_custom_target_are_moved_aside_after_an_interrupted_mount() {
    let node = Node::with_volume();
    let (parent, target) = (node.root.path("srv"), node.root.path("srv/web"));
    node.fail_call(PUBLISH, Status::aborted("busy"));
    node.run_volume_command(&format!(
        "mount data --owner a --target {}",
        target.display()
    ))
    .fails(1, "busy");
    std::fs::create_dir(node.root.path("new")).unwrap();
    node.root.write("new/thesis", "");
    std::fs::rename(node.root.path("new"), &target).unwrap();

    node.run_volume_command("unmount data --owner a").succeeds();

    let mut entries = std::fs::read_dir(parent).unwrap();
    assert!(entries.any(|dir| dir.unwrap().path().join("thesis").exists()));
}

#[test]
fn a_retried_repair_republishes_the_volume_for_every_owner() {
    let mut node = Node::with_volume();
    let targets = [node.mount("a"), node.mount("b")];
    node.driver
        .edit(|script| script.node_info.node_id = "node-2".into());
    node.reboot();
    node.fail_call(STAGE, Status::internal("the server is down"));
    node.run_volume_command("mount data --owner a")
        .fails(1, "the server is down");
    node.clear_faults();

    node.mount("a");

    assert!(targets.iter().all(|target| target.is_symlink()));
}
