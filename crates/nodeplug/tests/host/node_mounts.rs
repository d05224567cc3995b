//! Node-only mounts, as a program that embeds the volume manager uses them.

use std::fs;

use nodeplug::csi;
use nodeplug::volume::{Definition, ErrorKind, Manager, NodeMountRequest};
use nodeplug_testkit::storage::{NodeCall, Storage};
use nodeplug_testkit::{Fake, Script};

use crate::fixture::{Node, in_time};

const DRIVER: &str = "disk.example.com";
const STAGE: &str = "NodeStageVolume";
const PUBLISH: &str = "NodePublishVolume";
const UNPUBLISH: &str = "NodeUnpublishVolume";
const UNSTAGE: &str = "NodeUnstageVolume";

async fn node_with_driver() -> (Node, Fake) {
    let node = Node::running().await;
    let storage = Storage {
        node: vec![NodeCall::StageUnstageVolume],
        dir: Some(node.path("disks")),
        ..Storage::default()
    };
    let script = Script::csi(DRIVER).storage(storage);
    let driver = script.serve(node.path("registry/disk.sock"));
    let registered = node.registry().wait_for(csi::PLUGIN_TYPE, DRIVER);
    in_time("the driver is registered", registered).await;
    (node, driver)
}

/// Opens a manager. Opening another one is like a restart of the program.
fn open(node: &Node) -> Manager {
    Manager::open(node.path("root"), node.csi.clone(), node.registry().clone())
}

fn disk(handle: &str) -> csi::Volume {
    csi::Volume::new(handle, csi::Access::file_system())
}

fn request(node: &Node, owner: &str) -> NodeMountRequest {
    let target = node.path(format!("jobs/{owner}/data"));
    NodeMountRequest::new(DRIVER, disk("vol-1"), owner, target)
}

#[tokio::test]
async fn a_volume_is_staged_once_and_is_unmounted_after_a_restart() {
    let (node, driver) = node_with_driver().await;
    let volumes = open(&node);
    for owner in ["a", "b"] {
        let mount = volumes.mount_on_node("v", request(&node, owner)).await;
        assert!(mount.unwrap().path().exists());
    }

    let volumes = open(&node);
    for owner in ["a", "b"] {
        assert!(volumes.is_mounted("v", owner).await);
        volumes.unmount("v", owner).await.unwrap();
    }

    assert_eq!(
        driver.script().storage.methods(),
        [STAGE, PUBLISH, PUBLISH, UNPUBLISH, UNPUBLISH, UNSTAGE]
    );
    assert_eq!(open(&node).list(), []);
}

#[tokio::test]
async fn a_repeated_request_passes_new_secrets_that_are_not_recorded() {
    let (node, driver) = node_with_driver().await;
    let volumes = open(&node);

    for password in ["hunter1", "hunter2"] {
        let secrets = csi::Secrets::from_iter([("password", password)]);
        let request = request(&node, "a").publish_secrets(secrets);
        volumes.mount_on_node("v", request).await.unwrap();
    }

    assert_eq!(driver.script().storage.methods(), [STAGE, PUBLISH, PUBLISH]);
    assert!(driver.script().storage.request(PUBLISH).contains("hunter2"));
    let record = fs::read_to_string(node.path("root/volumes/v.json")).unwrap();
    assert!(!record.contains("hunter"), "{record}");
}

#[tokio::test]
async fn a_setup_is_pending_after_a_mount_and_after_a_repair_but_not_after_a_republish() {
    let (node, _driver) = node_with_driver().await;
    let volumes = open(&node);
    let mount = async || {
        let request = request(&node, "a").needs_setup(true);
        volumes.mount_on_node("v", request).await.unwrap()
    };
    let is_pending_after_restart = || open(&node).node_mount("v", "a").unwrap().is_setup_pending();

    let first = mount().await;
    assert!(is_pending_after_restart());

    volumes.finish_setup("v", "a").await.unwrap();
    mount().await;
    assert!(!is_pending_after_restart());

    fs::remove_file(first.path()).unwrap();
    mount().await;
    assert!(is_pending_after_restart());
}

#[tokio::test]
async fn a_target_that_contains_files_is_refused() {
    let (node, driver) = node_with_driver().await;
    fs::create_dir_all(node.path("jobs/a/data/precious")).unwrap();
    let volumes = open(&node);

    let result = volumes.mount_on_node("v", request(&node, "a")).await;

    assert_eq!(result.unwrap_err().kind(), ErrorKind::Conflict);
    assert_eq!(driver.script().storage.methods(), [""; 0]);
    assert_eq!(volumes.list(), []);
}

#[tokio::test]
async fn the_name_of_a_different_volume_is_refused() {
    let (node, _driver) = node_with_driver().await;
    let volumes = open(&node);
    let imported = Definition::import(DRIVER, disk("vol-2"));
    volumes.add("imported", imported).await.unwrap();
    let other = NodeMountRequest::new(DRIVER, disk("vol-3"), "b", node.path("jobs/b/data"));
    volumes.mount_on_node("other", other).await.unwrap();

    for name in ["imported", "other"] {
        let result = volumes.mount_on_node(name, request(&node, "a")).await;
        assert_eq!(result.unwrap_err().kind(), ErrorKind::Conflict, "{name}");
    }
}
