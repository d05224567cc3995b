//! No user data is deleted, no secret leaks, and no name escapes the root directory.

use std::fs;

use tonic::Status;

use super::*;

#[test]
fn a_mounted_volume_is_not_removed() {
    let node = Node::with_volume();
    node.mount("a");

    node.run_volume_command("remove data")
        .fails(1, r#"mounted for "a""#);

    assert!(!node.take_calls().contains(&DELETE));
}

#[test]
fn a_target_that_has_files_is_refused_since_a_driver_may_delete_them() {
    let node = Node::with_volume();
    fs::create_dir(node.root.path("mine")).unwrap();
    node.root.write("mine/thesis", "");

    let target = node.root.path("mine");
    let output = node.run_volume_command(&format!(
        "mount data --owner a --target {}",
        target.display()
    ));

    output.fails(1, "is not empty");
    assert_eq!(node.take_calls(), [""; 0]);
}

#[test]
fn files_that_were_written_while_a_mount_was_lost_are_protected_from_the_driver() {
    let mut node = Node::with_volume();
    let target = node.mount("a");
    node.reboot();
    fs::create_dir(&target).unwrap();
    fs::write(target.join("thesis"), "").unwrap();

    node.run_volume_command("unmount data --owner a")
        .fails(1, "move them away");

    fs::rename(target.join("thesis"), node.root.path("thesis")).unwrap();
    node.expect_state("ready");
}

#[test]
fn files_that_were_written_to_a_lost_target_are_not_hidden_by_a_repair() {
    let node = Node::with_volume();
    let target = node.mount("a");
    fs::remove_file(&target).unwrap();
    fs::create_dir(&target).unwrap();
    fs::write(target.join("thesis"), "").unwrap();

    node.run_volume_command("mount data --owner a")
        .fails(1, "move them away");

    assert!(target.join("thesis").exists());
}

#[test]
fn the_driver_may_delete_the_files_that_it_wrote_to_a_target() {
    let node = Node::with_volume();
    node.driver.edit(|script| script.storage.dir = None);
    let target = node.mount("a");

    node.run_volume_command("unmount data --owner a").succeeds();

    assert!(!target.exists());
}

#[test]
fn a_target_that_overlaps_the_target_of_a_lost_mount_is_refused() {
    let mut node = Node::with_volume();
    let target = node.root.path("outer/middle");
    node.run_volume_command(&format!(
        "mount data --owner a --target {}",
        target.display()
    ))
    .succeeds();
    node.reboot();

    for other in ["outer", "outer/middle", "outer/middle/inner"] {
        let other = node.root.path(other);
        node.run_volume_command(&format!(
            "mount data --owner b --target {}",
            other.display()
        ))
        .fails(1, "is the target of data");
    }
}

#[test]
fn no_name_or_owner_escapes_the_root() {
    let node = Node::with_volume();

    node.run_volume_command(&format!("create ../x --driver {DRIVER}"))
        .fails(1, "letters, digits");
    let path = node.mount("../../../x");

    assert_eq!(path.parent().unwrap(), node.root.path("mounts/data"));
}

#[test]
fn secrets_are_read_for_each_call() {
    let node = Node::new();
    let file = node.root.write("secrets", "password: first");
    node.create("data", &format!("--secrets-file {file}"));
    assert!(node.storage().last_request(CREATE).contains("first"));

    node.root.write("secrets", "password: second");
    node.mount("a");
    assert!(node.storage().last_request(STAGE).contains("second"));

    fs::remove_file(&file).unwrap();
    node.run_volume_command("mount data --owner b")
        .fails(1, &file);
}

#[test]
fn secrets_and_flags_that_the_driver_quotes_are_redacted_from_all_output() {
    let node = Node::in_root(Root::new(), "--log-level trace");
    let file = node.root.write("secrets", "password: hunter2");
    node.create(
        "data",
        &format!("--secrets-file {file} --mount-flag key=sesame"),
    );
    node.fail_call(
        STAGE,
        Status::unavailable("mount -o key=sesame with hunter2 failed"),
    );

    let mount = node
        .run_volume_command("mount data --owner a")
        .fails(1, "[redacted]");
    node.host.wait_for_log("NodeStageVolume failed");

    let list = node.run_volume_command("list -o json").prints("[redacted]");
    for text in [mount.stderr, list.stdout, node.host.log()] {
        assert!(
            !text.contains("hunter2") && !text.contains("sesame"),
            "{text}"
        );
    }
    let record = fs::read_to_string(node.root.path("volumes/data.json")).unwrap();
    assert!(!record.contains("hunter2"), "{record}");
}

#[test]
fn service_account_tokens_are_refused_as_an_attribute_since_they_would_be_stored() {
    let node = Node::new();
    let attribute = "--attribute csi.storage.k8s.io/serviceAccount.tokens=x";

    node.run_volume_command(&format!(
        "import data --driver {DRIVER} --handle h {attribute}"
    ))
    .fails(1, "must not be stored on disk");
}

#[test]
fn a_target_in_one_of_the_hosts_own_directories_is_refused() {
    let node = Node::with_volume();

    for dir in ["volumes/x", "plugins_registry/x", "pod-records"] {
        let target = node.root.path(dir);
        node.run_volume_command(&format!(
            "mount data --owner a --target {}",
            target.display()
        ))
        .fails(1, "is the host's own directory");
    }
}

#[test]
fn a_mount_that_somebody_has_unmounted_is_listed_as_lost_and_has_no_stats() {
    let node = Node::with_volume();

    fs::remove_file(node.mount("a")).unwrap();

    assert_eq!(node.list_entry()["state"], "lost");
    node.run_volume_command("stats data")
        .fails(1, "is lost; mount it again");
}

#[test]
fn an_unmount_of_a_lost_mount_is_finished_before_the_next_mount() {
    let node = Node::with_volume();
    fs::remove_file(node.mount("a")).unwrap();
    node.fail_call(UNPUBLISH, Status::internal("not now"));
    node.run_volume_command("unmount data --owner a")
        .fails(1, "not now");
    node.take_calls();

    node.run_volume_command("mount data --owner a")
        .fails(1, "not now");

    assert!(!node.take_calls().contains(&PUBLISH));
}

#[test]
fn creating_an_existing_volume_with_other_settings_names_the_difference() {
    let node = Node::with_volume();

    for (flags, setting) in [
        ("--size 2Gi", "size"),
        ("--size 1Gi --fs-type xfs", "file system type"),
    ] {
        node.run_volume_command(&format!("create data --driver {DRIVER} {flags}"))
            .fails(1, &format!("with a different {setting}"));
    }
}

#[test]
fn an_unmount_for_a_mistyped_owner_names_the_real_one() {
    let node = Node::with_volume();
    node.mount("job-1");

    node.run_volume_command("unmount data --owner job1")
        .succeeds()
        .prints("it is mounted for job-1");
}

#[test]
fn a_target_is_recognised_through_a_symlinked_parent() {
    let mut node = Node::with_volume();
    node.create("other", "");
    fs::create_dir(node.root.path("run")).unwrap();
    std::os::unix::fs::symlink("run", node.root.path("var-run")).unwrap();
    let [real, linked] = ["run/a", "var-run/a"].map(|path| node.root.path(path));
    node.run_volume_command(&format!(
        "mount data --owner a --target {}",
        linked.display()
    ))
    .succeeds();
    node.reboot();

    node.run_volume_command(&format!(
        "mount other --owner b --target {}",
        real.display()
    ))
    .fails(1, "is the target of data");
}

#[test]
fn a_password_in_an_unpublish_error_is_redacted_even_after_a_restart() {
    let mut node = Node::new();
    let file = node.root.write("secrets", "key: h@nt/r2");
    node.create(
        "data",
        &format!("--secrets-file {file} --mount-flag nfsvers=4.1"),
    );
    node.mount("a");
    node.restart_host();
    node.fail_call(
        UNPUBLISH,
        Status::internal("nfsvers=4.1 h@nt/r2 h%40nt%2Fr2 h@nt\\/r2"),
    );

    let unmount = node.run_volume_command("unmount data --owner a --wait 0s");

    unmount.fails(1, "nfsvers=4.1 [redacted] [redacted] [redacted]");
    node.host.wait_for_log("NodeUnpublishVolume failed");
    let list = node.run_volume_command("list").prints("[redacted]");
    assert!(!(list.stdout + &node.host.log()).contains("h@nt"));
}
