//! Tests with drivers that are absent, are upgraded, have no registrar, or have a separate
//! controller.

use nodeplug_testkit::storage::ControllerCapability;

use super::*;

/// Serves a scripted driver outside the registry directory.
fn serve_outside_registry(root: &Root, file: &str, script: Script) -> FakePlugin {
    root.serve(&format!("../{file}"), script)
}

#[test]
fn a_teardown_waits_for_its_driver_and_keeps_other_mounts() {
    let mut node = Node::with_volume();
    node.mount("a");
    let kept_target = node.mount("b");
    node.driver.unlink();
    node.root.wait_for_no_plugins();

    node.run_volume_command("unmount data --owner a")
        .fails(1, "no driver of this name is registered");
    node.driver = node.root.serve("disk.sock", node.driver.script());

    node.expect_state("mounted");
    let volume = node.storage().volumes.into_values().next().unwrap();
    assert_eq!(Vec::from_iter(volume.targets), [kept_target]);
}

#[test]
fn calls_go_to_the_newest_instance() {
    let mut node = Node::with_volume();
    node.mount("a");
    node.take_calls();
    let script = node
        .driver
        .script()
        .with(|script| script.notifications.clear());
    let old = std::mem::replace(&mut node.driver, node.root.serve("new.sock", script));
    eventually("the new instance is registered", || {
        node.driver.registration_results() == [true]
    });

    node.run_volume_command("unmount data --owner a").succeeds();

    assert_eq!(node.take_calls(), [UNPUBLISH, UNSTAGE, DETACH]);
    assert_eq!(old.script().storage.called_methods(), [""; 0]);
}

#[test]
fn the_wait_flag_waits_for_a_driver_that_starts_late() {
    let root = Root::new();
    let _host = root.start_host("");
    let mut create = root.spawn(&format!("volume create data --driver {DRIVER} --wait 60s"));

    let _driver = root.serve("disk.sock", full_driver_script(&root));

    assert_eq!(create.wait(), Some(0));
}

#[test]
fn a_driver_with_no_registrar_is_registered_through_csi_endpoint() {
    let root = Root::new();
    let _host = root.start_host(&format!(
        "--csi-endpoint {}",
        root.path("csi.sock").display()
    ));
    root.wait_for_warning("correct --csi-endpoint");

    let driver = serve_outside_registry(&root, "csi.sock", full_driver_script(&root));

    root.wait_for_state(DRIVER, "registered");
    root.run(&format!("volume create data --driver {DRIVER}"))
        .succeeds();
    assert_eq!(
        driver.call_count("GetInfo") + driver.call_count("NotifyRegistrationStatus"),
        0
    );
}

#[test]
fn controller_calls_are_sent_to_the_separate_controller_socket() {
    let root = Root::new();
    let socket = root.path("controller.sock");
    let node = Node::in_root(
        root,
        &format!("--csi-controller {DRIVER}={}", socket.display()),
    );
    node.driver
        .edit(|script| script.storage.controller_capabilities.clear());
    let controller = serve_outside_registry(
        &node.root,
        "controller.sock",
        full_driver_script(&node.root),
    );

    node.create("data", "");
    node.mount("a");

    assert_eq!(
        controller.script().storage.called_methods(),
        [CREATE, ATTACH]
    );
    assert_eq!(node.take_calls(), [STAGE, PUBLISH]);
}

#[test]
fn a_driver_with_no_controller_supports_only_imported_volumes() {
    let root = Root::new();
    let _host = root.start_host("");
    let driver = root.serve("disk.sock", Script::csi(DRIVER));
    root.wait_for_state(DRIVER, "registered");

    root.run(&format!("volume create data --driver {DRIVER}"))
        .fails(1, "import one that exists");
    root.run(&format!("volume import data --driver {DRIVER} --handle h"))
        .succeeds();
    root.run("volume mount data --owner a").succeeds();

    assert_eq!(driver.script().storage.called_methods(), [PUBLISH]);
}

#[test]
fn after_a_reboot_with_a_new_node_id_the_volume_is_moved_to_the_new_node() {
    let mut node = Node::with_volume();
    node.mount("a");
    node.driver
        .edit(|script| script.node_info.node_id = "node-2".into());
    node.reboot();

    node.mount("a");

    let storage = node.storage();
    assert!(storage.last_request(DETACH).contains("node-1"));
    assert!(storage.last_request(ATTACH).contains("node-2"));
    assert!(
        storage
            .called_methods()
            .ends_with(&[UNSTAGE, DETACH, ATTACH, STAGE, PUBLISH])
    );
}

#[test]
fn a_resumed_mount_is_staged_if_the_upgraded_driver_requires_it() {
    let mut node = Node::with_volume();
    let node_capabilities = node.storage().node_capabilities;
    node.upgrade_driver(|script| script.storage.node_capabilities.clear());
    node.fail_call(ATTACH, tonic::Status::aborted("busy"));
    node.run_volume_command("mount data --owner a")
        .fails(1, "busy");

    node.upgrade_driver(|script| {
        script.storage.node_capabilities = node_capabilities;
        script.failing.clear();
    });

    node.expect_state("mounted");
    assert!(node.take_calls().ends_with(&[ATTACH, STAGE, PUBLISH]));
}

#[test]
fn a_driver_that_no_longer_supports_attach_does_not_block_an_unmount() {
    let mut node = Node::with_volume();
    node.mount("a");
    node.upgrade_driver(|script| {
        script.storage.controller_capabilities = vec![ControllerCapability::CreateDeleteVolume];
    });
    node.fail_call(DETACH, tonic::Status::unimplemented("no longer"));

    node.run_volume_command("unmount data --owner a").succeeds();
}
