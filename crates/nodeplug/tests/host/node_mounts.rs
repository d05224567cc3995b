//! Tests `Manager::mount_on_node`, in the way that a program that embeds the volume manager uses
//! it.

use std::fs;

use nodeplug::csi;
use nodeplug::volume::{Definition, ErrorKind, Manager, NodeMountRequest};
use nodeplug_testkit::storage::{NodeCapability, Storage};
use nodeplug_testkit::{FakePlugin, Script};

use crate::fixture::{Node, with_timeout};

const DRIVER: &str = "disk.example.com";
const STAGE: &str = "NodeStageVolume";
const PUBLISH: &str = "NodePublishVolume";
const UNPUBLISH: &str = "NodeUnpublishVolume";
const UNSTAGE: &str = "NodeUnstageVolume";

async fn node_with_driver() -> (Node, FakePlugin) {
    let node = Node::running().await;
    let storage = Storage {
        node_capabilities: vec![NodeCapability::StageUnstageVolume],
        dir: Some(node.path("disks")),
        ..Storage::default()
    };
    let script = Script::csi(DRIVER).storage(storage);
    let driver = script.serve(node.path("registry/disk.sock"));
    let registered = node.registry().wait_for(csi::PLUGIN_TYPE, DRIVER);
    with_timeout("the driver is registered", registered).await;
    (node, driver)
}

/// Opens a manager. Opening another one is like a restart of the program.
fn open_manager(node: &Node) -> Manager {
    Manager::open(node.path("root"), node.csi.clone(), node.registry().clone())
}

fn disk(handle: &str) -> csi::Volume {
    csi::Volume::new(handle, csi::Access::file_system())
}

fn mount_request(node: &Node, owner: &str) -> NodeMountRequest {
    let target = node.path(format!("jobs/{owner}/data"));
    NodeMountRequest::new(DRIVER, disk("vol-1"), owner, target)
}

#[tokio::test]
async fn a_volume_is_staged_once_and_is_unmounted_after_a_restart() {
    let (node, driver) = node_with_driver().await;
    let volumes = open_manager(&node);
    for owner in ["a", "b"] {
        let mount = volumes
            .mount_on_node("v", mount_request(&node, owner))
            .await;
        assert!(mount.unwrap().path().exists());
    }

    let volumes = open_manager(&node);
    for owner in ["a", "b"] {
        assert!(volumes.is_mounted("v", owner).await);
        volumes.unmount("v", owner).await.unwrap();
    }

    assert_eq!(
        driver.script().storage.called_methods(),
        [STAGE, PUBLISH, PUBLISH, UNPUBLISH, UNPUBLISH, UNSTAGE]
    );
    assert_eq!(open_manager(&node).list(), []);
}

#[tokio::test]
async fn a_repeated_request_passes_new_secrets_that_are_not_recorded() {
    let (node, driver) = node_with_driver().await;
    let volumes = open_manager(&node);

    for password in ["hunter1", "hunter2"] {
        let secrets = csi::Secrets::from_iter([("password", password)]);
        let request = mount_request(&node, "a").publish_secrets(secrets);
        volumes.mount_on_node("v", request).await.unwrap();
    }

    assert_eq!(
        driver.script().storage.called_methods(),
        [STAGE, PUBLISH, PUBLISH]
    );
    assert!(
        driver
            .script()
            .storage
            .last_request(PUBLISH)
            .contains("hunter2")
    );
    let record = fs::read_to_string(node.path("root/volumes/v.json")).unwrap();
    assert!(!record.contains("hunter"), "{record}");
}

#[tokio::test]
async fn a_setup_is_pending_after_a_mount_and_after_a_repair_but_not_after_a_republish() {
    let (node, _driver) = node_with_driver().await;
    let volumes = open_manager(&node);
    let mount = async || {
        let request = mount_request(&node, "a").needs_setup(true);
        volumes.mount_on_node("v", request).await.unwrap()
    };
    let is_pending_after_restart = || {
        open_manager(&node)
            .node_mount("v", "a")
            .unwrap()
            .is_setup_pending()
    };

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
    let volumes = open_manager(&node);

    let result = volumes.mount_on_node("v", mount_request(&node, "a")).await;

    assert_eq!(result.unwrap_err().kind(), ErrorKind::Conflict);
    assert_eq!(driver.script().storage.called_methods(), [""; 0]);
    assert_eq!(volumes.list(), []);
}

#[tokio::test]
async fn a_name_that_belongs_to_a_different_volume_is_refused() {
    let (node, _driver) = node_with_driver().await;
    let volumes = open_manager(&node);
    let imported = Definition::import(DRIVER, disk("vol-2"));
    volumes.add("imported", imported).await.unwrap();
    let other = NodeMountRequest::new(DRIVER, disk("vol-3"), "b", node.path("jobs/b/data"));
    volumes.mount_on_node("other", other).await.unwrap();

    for name in ["imported", "other"] {
        let result = volumes.mount_on_node(name, mount_request(&node, "a")).await;
        assert_eq!(result.unwrap_err().kind(), ErrorKind::Conflict, "{name}");
    }
}
