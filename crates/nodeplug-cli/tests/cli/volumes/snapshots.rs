//! Tests of snapshots, restores and clones.

use nodeplug_testkit::storage::ControllerCapability;
use tonic::Status;

use super::*;

const CREATE_SNAPSHOT: &str = "CreateSnapshot";
const DELETE_SNAPSHOT: &str = "DeleteSnapshot";
const TAKE: &str = "snapshot create monday --volume data";

fn snapshot_state(node: &Node) -> Value {
    node.root.run("snapshot list -o json").succeeds().json()["snapshots"][0]["state"].clone()
}

fn node_with_snapshot() -> Node {
    let node = Node::with_volume();
    node.root.run(TAKE).succeeds();
    node.take_calls();
    node
}

fn kill_host_during_call(node: &mut Node, command: &str, method: &'static str) {
    node.hang_call(method);
    let _command = node.root.spawn(command);
    node.expect_call(method);
    node.host.kill();
    node.clear_faults();
    node.restart_host();
}

#[test]
fn a_restore_and_a_clone_have_the_data_of_their_moment() {
    nodeplug_testkit::isolation::in_namespaces(|| {
        let root = Root::new();
        let _host = root.start_host("--with-samples");
        root.wait_for_state("csi.example.com", "registered");
        let file_in = |volume: &str| {
            let mounted = root
                .run(&format!("volume mount {volume} --owner a"))
                .succeeds();
            PathBuf::from(mounted.stdout.trim_end()).join("note")
        };
        root.run("volume create data").succeeds();
        std::fs::write(file_in("data"), "old").unwrap();
        root.run(TAKE).succeeds();
        std::fs::write(file_in("data"), "new").unwrap();

        root.run("volume create restored --from-snapshot monday")
            .succeeds();
        root.run("volume create cloned --from-volume data")
            .succeeds();

        let read = |volume| std::fs::read_to_string(file_in(volume)).unwrap();
        assert_eq!(["restored", "cloned"].map(read), ["old", "new"]);
        root.run("volume unmount --all").succeeds();
    });
}

#[test]
fn create_waits_until_the_snapshot_is_ready() {
    let node = Node::with_volume();
    node.driver
        .edit(|script| script.storage.snapshots_are_pending = true);

    let mut command = node.root.spawn(TAKE);
    eventually("the driver is asked again", || {
        node.storage().called_methods().len() > 1
    });
    assert!(command.is_running());
    node.run_volume_command("create early --from-snapshot monday")
        .fails(1, "monday");
    node.driver
        .edit(|script| script.storage.snapshots_are_pending = false);

    assert_eq!(command.wait(), Some(0));
    assert_eq!(node.storage().snapshots.len(), 1);
}

#[test]
fn an_interrupted_creation_and_deletion_leave_no_snapshot_behind() {
    let mut node = Node::with_volume();

    kill_host_during_call(&mut node, TAKE, CREATE_SNAPSHOT);
    eventually("the snapshot is ready", || snapshot_state(&node) == "ready");
    assert_eq!(node.storage().snapshots.len(), 1);

    kill_host_during_call(&mut node, "snapshot remove monday", DELETE_SNAPSHOT);
    eventually("the snapshot is removed", || {
        snapshot_state(&node).is_null()
    });
    assert!(node.storage().snapshots.is_empty());
}

#[test]
fn an_interrupted_restore_is_finished_from_the_same_snapshot() {
    let mut node = node_with_snapshot();

    kill_host_during_call(
        &mut node,
        "volume create copy --from-snapshot monday",
        CREATE,
    );

    eventually("the copy is ready", || {
        node.inspect("copy")["state"] == "ready"
    });
    assert!(
        node.storage()
            .last_request(CREATE)
            .contains("snapshot_id: \"monday")
    );
    assert_eq!(node.storage().volumes.len(), 2);
}

#[test]
fn a_failed_call_that_has_taken_a_snapshot_is_undone_by_remove() {
    let node = Node::with_volume();
    node.driver
        .edit(|script| script.storage.acts_before_failing = true);
    node.fail_call(CREATE_SNAPSHOT, Status::internal("lost the reply"));
    node.root.run(TAKE).fails(1, "lost the reply");
    assert_eq!(node.storage().snapshots.len(), 1);
    node.clear_faults();

    node.root.run("snapshot remove monday").succeeds();

    assert!(node.storage().snapshots.is_empty());
}

#[test]
fn a_reply_that_ignores_the_source_is_refused_and_leaves_no_empty_volume() {
    for source in ["--from-snapshot monday", "--from-volume data"] {
        let node = node_with_snapshot();
        node.driver
            .edit(|script| script.storage.ignores_content_source = true);

        node.run_volume_command(&format!("create copy {source}"))
            .fails(1, "without confirming");

        node.run_volume_command("mount copy --owner a")
            .fails(1, "copy");
        node.run_volume_command("remove copy");
        assert_eq!(node.storage().volumes.len(), 1, "{source}");
    }
}

#[test]
fn a_driver_without_the_capability_is_not_called() {
    let mut node = Node::with_volume();
    node.upgrade_driver(|script| {
        script.storage.controller_capabilities = vec![ControllerCapability::CreateDeleteVolume];
    });

    node.root.run(TAKE).fails(1, "does not take snapshots");
    node.run_volume_command("create copy --from-volume data")
        .fails(1, "clone");

    assert_eq!(node.take_calls(), [""; 0]);
    assert!(snapshot_state(&node).is_null());
}

#[test]
fn a_name_is_not_reused_for_another_volumes_snapshot() {
    let node = node_with_snapshot();
    node.create("other", "");

    node.root
        .run("snapshot create monday --volume other")
        .fails(1, "another volume");
}

#[test]
fn forget_keeps_the_snapshot() {
    let node = node_with_snapshot();

    node.root.run("snapshot forget monday").succeeds();

    assert_eq!(node.storage().snapshots.len(), 1);
    assert!(snapshot_state(&node).is_null());
}

#[test]
fn a_repeated_restore_says_that_it_copies_nothing_and_is_refused_for_a_newer_snapshot() {
    let node = node_with_snapshot();
    let restore = "create copy --from-snapshot monday";
    node.run_volume_command(restore).succeeds();
    node.run_volume_command(restore).warns("nothing was copied");

    node.root.run("snapshot remove monday").succeeds();
    node.root.run(TAKE).succeeds();

    node.run_volume_command(restore)
        .fails(1, "an earlier version");
}
