//! A failed call may have taken effect, so it is undone or repeated under the same name.

use nodeplug_testkit::storage::ControllerCall;
use tonic::Status;

use super::*;

#[test]
fn a_call_that_is_refused_after_its_effect_is_undone() {
    for method in [ATTACH, STAGE, PUBLISH] {
        let node = Node::with_volume();
        node.driver
            .edit(|script| script.storage.acts_before_failing = true);
        node.fail(method, Status::internal("half way"));

        node.volume("mount data --owner a").fails(1, "half way");

        assert!(node.storage().is_idle(), "{method}");
    }
}

#[test]
fn a_driver_may_refuse_to_undo_what_it_has_refused_to_do() {
    for (method, reverse) in [(STAGE, UNSTAGE), (PUBLISH, UNPUBLISH)] {
        let node = Node::with_volume();
        node.fail(method, Status::internal("bad superblock"));
        node.fail(reverse, Status::internal("not mounted"));

        node.volume("mount data --owner a")
            .fails(1, "bad superblock");

        assert_eq!(node.listed()["state"], "ready", "{method}");
    }
}

#[test]
fn retries_of_a_failed_creation_leave_one_volume() {
    let mut node = Node::new();
    node.driver
        .edit(|script| script.storage.acts_before_failing = true);
    node.fail(CREATE, Status::internal("the array is busy"));
    for pool in ["a", "a", "b"] {
        node.volume(&format!(
            "create data --driver {DRIVER} --parameter pool={pool}"
        ))
        .fails(1, "the array is busy");
    }
    node.restart_host();
    assert_eq!(node.listed()["state"], "failed");

    node.clear_faults();
    node.create("data", "--parameter pool=c");

    assert_eq!(node.storage().volumes.len(), 1);
}

#[test]
fn removing_a_failed_creation_deletes_what_the_driver_has_left() {
    let node = Node::new();
    node.driver
        .edit(|script| script.storage.acts_before_failing = true);
    node.fail(CREATE, Status::internal("the array is busy"));
    node.volume(&format!("create data --driver {DRIVER}"))
        .fails(1, "or remove it");
    node.clear_faults();

    node.volume("remove data").ok();

    assert!(node.storage().volumes.is_empty());
}

#[test]
fn a_creation_that_keeps_failing_is_abandoned_only_by_force() {
    let node = Node::new();
    node.fail(CREATE, Status::internal("no such pool"));
    node.volume(&format!("create data --driver {DRIVER}"))
        .fails(1, "no such pool");

    node.volume("remove data").fails(1, "--force");

    node.volume("remove data --force")
        .ok()
        .prints("forgot data");
    assert_eq!(node.listed(), Value::Null);
}

#[test]
fn a_reply_of_70_kilobytes_is_accepted() {
    let node = Node::new();

    // The driver returns the parameters as the volume's attributes.
    node.create("data", &format!("--parameter large={}", "a".repeat(70_000)));

    assert_eq!(node.listed()["state"], "ready");
}

#[test]
fn a_size_that_the_driver_rejects_as_too_large_is_not_retried() {
    let node = Node::new();
    node.fail(CREATE, Status::out_of_range("the size is too large"));

    node.volume(&format!("create data --driver {DRIVER} --size 9Ti"))
        .fails(1, "too large");

    assert_eq!(node.listed()["state"], "failed");
}

#[test]
fn not_found_from_a_detach_keeps_the_volume_from_being_deleted() {
    let node = Node::with_volume();
    node.mount("a");
    node.fail(DETACH, Status::not_found("no such node"));

    node.volume("unmount data --owner a")
        .fails(1, "may still be attached");
    node.volume("remove data").fails(1, "may still be attached");

    assert!(!node.take_calls().contains(&DELETE));
    node.volume("unmount data --owner a --force").ok();
    assert_eq!(node.listed()["state"], "ready");
}

#[test]
fn a_mistyped_handle_leaves_no_attachment_to_undo() {
    for error in [
        Status::not_found("bad handle"),
        Status::invalid_argument("bad handle"),
    ] {
        let node = Node::new();
        node.volume(&format!("import data --driver {DRIVER} --handle typo"))
            .ok();
        node.fail(ATTACH, error.clone());
        node.fail(DETACH, error);

        node.volume("mount data --owner a").fails(1, "bad handle");

        node.volume("remove data").ok();
    }
}

#[test]
fn force_finishes_a_teardown_whose_detach_the_driver_keeps_refusing() {
    let node = Node::with_volume();
    node.fail(ATTACH, Status::internal("no such disk"));
    node.fail(DETACH, Status::internal("no such disk"));
    node.volume("mount data --owner a").fails(1, "no such disk");

    node.volume("unmount data --owner a").fails(1, "--force");

    node.volume("unmount data --owner a --force")
        .ok()
        .prints("unmounted data");
    assert_eq!(node.listed()["state"], "ready");
}

#[test]
fn a_correction_that_the_driver_rejects_keeps_the_settings_that_may_have_left_a_volume() {
    let node = Node::new();
    let create = |pool: &str| {
        node.volume(&format!(
            "create data --driver {DRIVER} --parameter pool={pool}"
        ))
    };
    node.fail(CREATE, Status::internal("half way"));
    create("first").fails(1, "half way");
    node.fail(CREATE, Status::invalid_argument("no such pool"));
    create("typo").fails(1, "no such pool");
    node.clear_faults();

    node.volume("remove data").ok();

    assert!(node.storage().request(CREATE).contains("first"));
}

#[test]
fn a_volume_that_the_driver_reports_on_another_node_is_deleted_only_by_force() {
    for call in [ControllerCall::GetVolume, ControllerCall::ListVolumes] {
        let mut node = Node::with_volume();
        // This volume comes first in the driver's list.
        node.create("another", "");
        node.upgrade_driver(|script| {
            let calls = [call, ControllerCall::ListVolumesPublishedNodes];
            script.storage.controller.extend(calls);
            script.storage.published_nodes = vec!["node-9".into()];
        });

        node.volume("remove data")
            .fails(1, r#"published on the node "node-9""#);

        assert!(!node.take_calls().contains(&DELETE));
        node.volume("remove data --force")
            .ok()
            .prints("deleted data");
    }
}

#[test]
fn an_unrecorded_attachment_to_this_node_is_undone_before_the_deletion() {
    let mut node = Node::with_volume();
    node.upgrade_driver(|script| {
        let calls = [
            ControllerCall::GetVolume,
            ControllerCall::ListVolumesPublishedNodes,
        ];
        script.storage.controller.extend(calls);
        script.storage.published_nodes = vec!["node-1".into()];
    });

    node.volume("remove data").ok();

    assert_eq!(node.take_calls(), [DETACH, DELETE]);
}
