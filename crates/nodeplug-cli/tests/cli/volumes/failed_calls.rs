//! A failed call may still have taken effect, so the host either undoes the call or repeats it with
//! the same volume name.

use nodeplug_testkit::storage::ControllerCapability;
use tonic::Status;

use super::*;

#[test]
fn a_call_that_fails_after_taking_effect_is_undone() {
    for method in [ATTACH, STAGE, PUBLISH] {
        let node = Node::with_volume();
        node.driver
            .edit(|script| script.storage.acts_before_failing = true);
        node.fail_call(method, Status::internal("half way"));

        node.run_volume_command("mount data --owner a")
            .fails(1, "half way");

        assert!(node.storage().is_idle(), "{method}");
    }
}

#[test]
fn an_error_from_undoing_a_failed_stage_or_publish_is_ignored() {
    for (method, undo_method) in [(STAGE, UNSTAGE), (PUBLISH, UNPUBLISH)] {
        let node = Node::with_volume();
        node.fail_call(method, Status::internal("bad superblock"));
        node.fail_call(undo_method, Status::internal("not mounted"));

        node.run_volume_command("mount data --owner a")
            .fails(1, "bad superblock");

        assert_eq!(node.list_entry()["state"], "ready", "{method}");
    }
}

#[test]
fn retries_of_a_failed_creation_leave_one_volume() {
    let mut node = Node::new();
    node.driver
        .edit(|script| script.storage.acts_before_failing = true);
    node.fail_call(CREATE, Status::internal("the array is busy"));
    for pool in ["a", "a", "b"] {
        node.run_volume_command(&format!(
            "create data --driver {DRIVER} --parameter pool={pool}"
        ))
        .fails(1, "the array is busy");
    }
    node.restart_host();
    assert_eq!(node.list_entry()["state"], "failed");

    node.clear_faults();
    node.create("data", "--parameter pool=c");

    assert_eq!(node.storage().volumes.len(), 1);
}

#[test]
fn remove_deletes_the_volume_that_a_failed_creation_left_behind() {
    let node = Node::new();
    node.driver
        .edit(|script| script.storage.acts_before_failing = true);
    node.fail_call(CREATE, Status::internal("the array is busy"));
    node.run_volume_command(&format!("create data --driver {DRIVER}"))
        .fails(1, "or remove it");
    node.clear_faults();

    node.run_volume_command("remove data").succeeds();

    assert!(node.storage().volumes.is_empty());
}

#[test]
fn a_creation_that_keeps_failing_is_abandoned_only_by_force() {
    let node = Node::new();
    node.fail_call(CREATE, Status::internal("no such pool"));
    node.run_volume_command(&format!("create data --driver {DRIVER}"))
        .fails(1, "no such pool");

    node.run_volume_command("remove data").fails(1, "--force");

    node.run_volume_command("remove data --force")
        .succeeds()
        .prints("removed the record of data");
    assert_eq!(node.list_entry(), Value::Null);
}

#[test]
fn a_reply_of_70_kilobytes_is_accepted() {
    let node = Node::new();

    // The driver returns the parameters as the volume's attributes.
    node.create("data", &format!("--parameter large={}", "a".repeat(70_000)));

    assert_eq!(node.list_entry()["state"], "ready");
}

#[test]
fn a_size_that_the_driver_rejects_as_too_large_is_not_retried() {
    let node = Node::new();
    node.fail_call(CREATE, Status::out_of_range("the size is too large"));

    node.run_volume_command(&format!("create data --driver {DRIVER} --size 9Ti"))
        .fails(1, "too large");

    assert_eq!(node.list_entry()["state"], "failed");
}

#[test]
fn not_found_from_a_detach_keeps_the_volume_from_being_deleted() {
    let node = Node::with_volume();
    node.mount("a");
    node.fail_call(DETACH, Status::not_found("no such node"));

    node.run_volume_command("unmount data --owner a")
        .fails(1, "may still be attached");
    node.run_volume_command("remove data")
        .fails(1, "may still be attached");

    assert!(!node.take_calls().contains(&DELETE));
    node.run_volume_command("unmount data --owner a --force")
        .succeeds();
    assert_eq!(node.list_entry()["state"], "ready");
}

#[test]
fn a_mistyped_handle_leaves_no_attachment_to_undo() {
    for error in [
        Status::not_found("bad handle"),
        Status::invalid_argument("bad handle"),
    ] {
        let node = Node::new();
        node.run_volume_command(&format!("import data --driver {DRIVER} --handle typo"))
            .succeeds();
        node.fail_call(ATTACH, error.clone());
        node.fail_call(DETACH, error);

        node.run_volume_command("mount data --owner a")
            .fails(1, "bad handle");

        node.run_volume_command("remove data").succeeds();
    }
}

#[test]
fn force_finishes_a_teardown_whose_detach_the_driver_keeps_refusing() {
    let node = Node::with_volume();
    node.fail_call(ATTACH, Status::internal("no such disk"));
    node.fail_call(DETACH, Status::internal("no such disk"));
    node.run_volume_command("mount data --owner a")
        .fails(1, "no such disk");

    node.run_volume_command("unmount data --owner a")
        .fails(1, "--force");

    node.run_volume_command("unmount data --owner a --force")
        .succeeds()
        .prints("unmounted data");
    assert_eq!(node.list_entry()["state"], "ready");
}

#[test]
fn rejected_parameters_do_not_replace_those_that_may_have_created_a_volume() {
    let node = Node::new();
    let create = |pool: &str| {
        node.run_volume_command(&format!(
            "create data --driver {DRIVER} --parameter pool={pool}"
        ))
    };
    node.fail_call(CREATE, Status::internal("half way"));
    create("first").fails(1, "half way");
    node.fail_call(CREATE, Status::invalid_argument("no such pool"));
    create("typo").fails(1, "no such pool");
    node.clear_faults();

    node.run_volume_command("remove data").succeeds();

    assert!(node.storage().last_request(CREATE).contains("first"));
}

#[test]
fn a_volume_that_the_driver_reports_on_another_node_is_deleted_only_by_force() {
    for call in [
        ControllerCapability::GetVolume,
        ControllerCapability::ListVolumes,
    ] {
        let mut node = Node::with_volume();
        // This volume comes first in the driver's list.
        node.create("another", "");
        node.upgrade_driver(|script| {
            let calls = [call, ControllerCapability::ListVolumesPublishedNodes];
            script.storage.controller_capabilities.extend(calls);
            script.storage.published_nodes = vec!["node-9".into()];
        });

        node.run_volume_command("remove data")
            .fails(1, r#"published on the node "node-9""#);

        assert!(!node.take_calls().contains(&DELETE));
        node.run_volume_command("remove data --force")
            .succeeds()
            .prints("deleted data");
    }
}

#[test]
fn an_unrecorded_attachment_to_this_node_is_undone_before_the_deletion() {
    let mut node = Node::with_volume();
    node.upgrade_driver(|script| {
        let calls = [
            ControllerCapability::GetVolume,
            ControllerCapability::ListVolumesPublishedNodes,
        ];
        script.storage.controller_capabilities.extend(calls);
        script.storage.published_nodes = vec!["node-1".into()];
    });

    node.run_volume_command("remove data").succeeds();

    assert_eq!(node.take_calls(), [DETACH, DELETE]);
}
