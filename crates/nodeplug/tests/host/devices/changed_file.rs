//! Tests external changes to the allocation file. No device may get a second owner.
//!
//! A *held file* is a separate copy of the host's own allocations. The host writes one at a
//! checkpoint, and when the allocation file is damaged or conflicts with those allocations.

use std::fs;
use std::path::PathBuf;

use nodeplug::device::{Error, Manager};
use nodeplug_testkit::{FakePlugin, eventually_async};

use super::fixture::{DeviceCounts, GPU, SOCKET, gpus, node_with_plugin, wait_for_counts};
use crate::fixture::Node;

const FILE: &str = "allocations";
/// The start of the name of each held file.
const HELD_FILE: &str = "allocations.held";

/// Allocates one device to `owner`, and returns the device's ID.
async fn allocate(node: &Node, owner: &str) -> String {
    let allocation = node.devices.allocate(GPU, owner, 1).await.unwrap();
    allocation.device_ids().concat()
}

/// Returns the content of an allocation file that assigns devices `0`, `1` and so on to `owners`.
async fn backup_with_owners(owners: &[&str]) -> Vec<u8> {
    let (node, _fake) = node_with_plugin(gpus(4)).await;
    for owner in owners {
        allocate(&node, owner).await;
    }
    fs::read(node.path(FILE)).unwrap()
}

/// Formats each allocation as `owner=device`.
fn format_allocations(manager: &Manager) -> Vec<String> {
    let allocations = manager.allocations();
    allocations
        .iter()
        .map(|allocation| {
            format!(
                "{}={}",
                allocation.owner(),
                allocation.device_ids().concat()
            )
        })
        .collect()
}

fn reopen_manager(node: &Node) -> Manager {
    Manager::open(node.path(FILE))
}

/// Returns the path and content of each file whose name starts with `prefix`.
fn read_files_with_prefix(node: &Node, prefix: &str) -> Vec<(PathBuf, Vec<u8>)> {
    let entries = fs::read_dir(node.path("")).unwrap().flatten();
    entries
        .filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix))
        .filter_map(|entry| Some((entry.path(), fs::read(entry.path()).ok()?)))
        .collect()
}

/// Writes a checkpoint, as a host does when it stops, and returns a backup of the allocation file
/// and the held files.
async fn checkpoint_and_back_up(node: &Node) -> Vec<(PathBuf, Vec<u8>)> {
    node.devices.checkpoint().await.unwrap();
    read_files_with_prefix(node, FILE)
}

fn restore(backup: Vec<(PathBuf, Vec<u8>)>) {
    for (path, content) in backup {
        fs::write(path, content).unwrap();
    }
}

#[tokio::test]
async fn a_restore_of_all_files_does_not_replace_the_last_checkpoint() {
    let (node, _fake) = node_with_plugin(gpus(4)).await;
    allocate(&node, "a").await;
    let backup = checkpoint_and_back_up(&node).await;
    allocate(&node, "b").await;
    node.devices.checkpoint().await.unwrap();

    restore(backup);

    assert_eq!(format_allocations(&reopen_manager(&node)), ["a=0", "b=1"]);
}

#[tokio::test]
async fn a_restored_checkpoint_does_not_take_a_device_from_its_new_owner() {
    let (node, _fake) = node_with_plugin(gpus(4)).await;
    allocate(&node, "a").await;
    let backup = checkpoint_and_back_up(&node).await;
    node.devices.release("a").await.unwrap();
    allocate(&node, "b").await;
    node.devices.checkpoint().await.unwrap();

    restore(backup);

    let restarted = reopen_manager(&node);
    assert_eq!(format_allocations(&restarted), ["b=0"]);
    assert!(restarted.warning().unwrap().contains("conflicts"));
}

#[tokio::test]
async fn a_held_file_that_is_restored_while_the_host_runs_does_not_undo_a_release() {
    let (node, _fake) = node_with_plugin(gpus(4)).await;
    allocate(&node, "a").await;
    fs::copy(node.path(FILE), node.path(HELD_FILE)).unwrap();

    node.devices.release("a").await.unwrap();

    assert_eq!(format_allocations(&reopen_manager(&node)), [""; 0]);
}

#[tokio::test]
async fn a_held_file_from_an_earlier_nodeplug_version_is_read() {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join(HELD_FILE), backup_with_owners(&["a"]).await).unwrap();

    assert_eq!(
        format_allocations(&Manager::open(dir.path().join(FILE))),
        ["a=0"]
    );
}

#[tokio::test]
async fn a_damaged_held_file_blocks_no_release_if_a_newer_one_can_be_read() {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join(format!("{HELD_FILE}-5")), "{").unwrap();
    fs::write(
        dir.path().join(format!("{HELD_FILE}-6")),
        backup_with_owners(&["a"]).await,
    )
    .unwrap();

    let devices = Manager::open(dir.path().join(FILE));

    assert_eq!(devices.release("a").await.unwrap().len(), 1);
}

/// Restarts a manager whose allocation file has `a=0` and `b=1`, and whose only held file is
/// damaged. Also returns the path of that held file.
async fn start_with_a_damaged_held_file() -> (Node, PathBuf) {
    let mut node = Node::stopped();
    let held = node.path(format!("{HELD_FILE}-5"));
    fs::write(node.path(FILE), backup_with_owners(&["a", "b"]).await).unwrap();
    fs::write(&held, "{").unwrap();
    node.devices = reopen_manager(&node);
    (node, held)
}

#[tokio::test]
async fn a_damaged_held_file_hides_no_allocation_and_blocks_no_release() {
    let (node, held) = start_with_a_damaged_held_file().await;
    assert_eq!(format_allocations(&node.devices), ["a=0", "b=1"]);

    assert_eq!(node.devices.release("a").await.unwrap().len(), 1);

    assert_eq!(format_allocations(&reopen_manager(&node)), ["b=1"]);
    assert_eq!(fs::read_to_string(held).unwrap(), "{");
}

#[tokio::test]
async fn a_damaged_held_file_blocks_allocations_until_it_is_moved_away() {
    let (node, held) = start_with_a_damaged_held_file().await;
    let _fake = gpus(4).serve(node.path(SOCKET));
    let node = node.start(|builder| builder).await;
    wait_for_counts(&node, DeviceCounts::with_owned(4, 2)).await;

    let error = node.devices.allocate(GPU, "c", 1).await.unwrap_err();

    assert!(error.to_string().contains("held-5 is damaged"), "{error}");
    fs::remove_file(held).unwrap();
    assert_eq!(allocate(&node, "c").await, "2");
}

#[tokio::test]
async fn a_damaged_held_file_is_not_superseded_by_a_new_one() {
    let (node, _) = start_with_a_damaged_held_file().await;
    node.devices.checkpoint().await.unwrap_err();
    fs::write(node.path(FILE), "{").unwrap();
    node.devices.sync().await.unwrap_err();
    fs::remove_file(node.path(FILE)).unwrap();

    let warning = reopen_manager(&node).warning().unwrap();

    assert!(warning.contains("held-5 is damaged"), "{warning}");
}

#[tokio::test]
async fn a_conflict_error_does_not_say_both_versions_are_kept_if_the_held_file_is_damaged() {
    let (node, _) = start_with_a_damaged_held_file().await;
    fs::write(node.path(FILE), backup_with_owners(&["x"]).await).unwrap();

    let error = node.devices.sync().await.unwrap_err().to_string();

    assert!(error.contains("conflicts with this host's"), "{error}");
    assert!(!error.contains("Both versions are kept"), "{error}");
}

#[tokio::test]
async fn a_repaired_held_file_adds_its_allocations_and_undoes_no_release() {
    let (node, held) = start_with_a_damaged_held_file().await;
    node.devices.release("a").await.unwrap();

    fs::write(held, backup_with_owners(&["a", "b", "c"]).await).unwrap();
    node.devices.sync().await.unwrap();

    assert_eq!(format_allocations(&reopen_manager(&node)), ["b=1", "c=2"]);
}

#[tokio::test]
async fn a_repaired_held_file_that_conflicts_blocks_allocations_until_an_owner_is_released() {
    for (released, expected) in [("a", ["b=1", "x=0"]), ("x", ["a=0", "b=1"])] {
        let (node, held) = start_with_a_damaged_held_file().await;
        fs::write(held, backup_with_owners(&["x"]).await).unwrap();
        let error = node.devices.sync().await.unwrap_err();
        assert!(error.to_string().contains("held-5 conflicts"), "{error}");

        node.devices.release(released).await.unwrap();
        node.devices.sync().await.unwrap();

        assert_eq!(format_allocations(&reopen_manager(&node)), expected);
    }
}

#[tokio::test]
async fn missing_allocations_are_added_to_a_restored_file_automatically() {
    let (node, _fake) = node_with_plugin(gpus(4)).await;
    allocate(&node, "a").await;
    allocate(&node, "b").await;

    fs::write(node.path(FILE), backup_with_owners(&["a"]).await).unwrap();

    eventually_async("the file has both allocations", || {
        format_allocations(&reopen_manager(&node)) == ["a=0", "b=1"]
    })
    .await;
}

#[tokio::test]
async fn a_backup_restored_after_startup_is_merged_before_the_next_allocation() {
    let backup = backup_with_owners(&["a"]).await;
    let (node, _fake) = node_with_plugin(gpus(4)).await;
    // The manager writes a new resource's name to the file in the background. Wait for that write,
    // because it could overwrite the restored backup.
    node.devices.sync().await.unwrap();

    fs::write(node.path(FILE), backup).unwrap();

    assert_eq!(allocate(&node, "c").await, "1");
    assert_eq!(format_allocations(&reopen_manager(&node)), ["a=0", "c=1"]);
}

#[tokio::test]
async fn a_backup_restored_during_an_allocation_keeps_its_device() {
    let backup = backup_with_owners(&["a"]).await;
    let (node, fake) = node_with_plugin(gpus(4).hanging("Allocate")).await;
    // The manager writes a new resource's name to the file in the background. Wait for that write,
    // because it could overwrite the restored backup.
    node.devices.sync().await.unwrap();
    let restore = async {
        fake.wait_until(|script| script.calls.contains(&"Allocate"))
            .await;
        fs::write(node.path(FILE), backup).unwrap();
        fake.edit(|script| script.hanging.clear());
    };

    let (device, ()) = tokio::join!(allocate(&node, "c"), restore);

    assert_eq!(device, "1");
    assert_eq!(format_allocations(&reopen_manager(&node)), ["a=0", "c=1"]);
}

#[tokio::test]
async fn a_deleted_file_is_recreated_automatically() {
    let (node, _fake) = node_with_plugin(gpus(4)).await;
    allocate(&node, "a").await;

    fs::remove_file(node.path(FILE)).unwrap();

    eventually_async("the file is recreated", || {
        format_allocations(&reopen_manager(&node)) == ["a=0"]
    })
    .await;
}

#[tokio::test]
async fn allocations_survive_a_restart_while_the_file_is_damaged() {
    let (node, _fake) = node_with_plugin(gpus(4)).await;
    allocate(&node, "a").await;

    fs::write(node.path(FILE), "{").unwrap();
    node.devices.sync().await.unwrap_err();

    assert_eq!(format_allocations(&reopen_manager(&node)), ["a=0"]);
    assert_eq!(fs::read_to_string(node.path(FILE)).unwrap(), "{");
}

/// Sets up a conflict: the host has allocated device `0` to `ours`, but the file assigns it to
/// `theirs`. The file also assigns device `1` to `other`, which is no conflict.
async fn node_in_conflict() -> (Node, FakePlugin, Vec<u8>) {
    let backup = backup_with_owners(&["theirs", "other"]).await;
    let (node, fake) = node_with_plugin(gpus(4)).await;
    allocate(&node, "ours").await;
    fs::write(node.path(FILE), &backup).unwrap();
    (node, fake, backup)
}

#[tokio::test]
async fn a_conflict_blocks_allocations_and_its_error_names_both_owners() {
    let (node, _fake, _) = node_in_conflict().await;

    let error = node.devices.allocate(GPU, "c", 1).await.unwrap_err();

    assert!(matches!(error, Error::UnusableFile(_)), "{error:?}");
    let expected = r#"assigns device "0" of example.com/gpu to "theirs", but "ours" has that"#;
    assert!(error.to_string().contains(expected), "{error}");
    assert_eq!(node.devices.warning(), Some(error.to_string()));
}

#[tokio::test]
async fn both_sides_of_a_conflict_survive_a_restart() {
    let (node, _fake, backup) = node_in_conflict().await;
    node.devices.sync().await.unwrap_err();

    let restarted = reopen_manager(&node);

    assert_eq!(fs::read(node.path(FILE)).unwrap(), backup);
    assert_eq!(format_allocations(&restarted), ["other=1", "ours=0"]);
    assert_eq!(restarted.warning(), node.devices.warning());
}

#[tokio::test]
async fn releasing_either_owner_ends_a_conflict() {
    for (released, expected) in [
        ("ours", ["c=2", "other=1", "theirs=0"]),
        ("theirs", ["c=2", "other=1", "ours=0"]),
    ] {
        let (node, _fake, _) = node_in_conflict().await;

        assert_eq!(node.devices.release(released).await.unwrap().len(), 1);

        allocate(&node, "c").await;
        assert_eq!(format_allocations(&reopen_manager(&node)), expected);
        assert_eq!(read_files_with_prefix(&node, HELD_FILE), []);
    }
}

#[tokio::test]
async fn moving_a_conflicting_file_away_keeps_what_did_not_conflict() {
    let (node, _fake, _) = node_in_conflict().await;
    node.devices.sync().await.unwrap_err();

    fs::remove_file(node.path(FILE)).unwrap();

    allocate(&node, "c").await;
    let expected = ["c=2", "other=1", "ours=0"];
    assert_eq!(format_allocations(&reopen_manager(&node)), expected);
}

#[tokio::test(start_paused = true)]
async fn a_paused_clock_does_not_make_the_disk_count_as_hung() {
    let dir = tempfile::tempdir().unwrap();
    let manager = Manager::open(dir.path().join(FILE));

    manager.sync().await.unwrap();
}
