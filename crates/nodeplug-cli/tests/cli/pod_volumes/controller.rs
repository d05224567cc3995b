//! Tests that the real attach/detach controller leaves a volume attached for as long as nodeplug
//! uses it.

use nodeplug_testkit::eventually;
use nodeplug_testkit::isolation::in_lab;

use super::objects::{claim_volume, create_claim, create_pod, wait_until_bound};
use super::*;

const DRIVER: &str = "disk.example.com";

/// Returns the names of the PersistentVolumes that have a VolumeAttachment.
fn attached_volumes() -> Vec<Value> {
    let volume_name =
        |mut attachment: Value| attachment["spec"]["source"]["persistentVolumeName"].take();
    attachments().into_iter().map(volume_name).collect()
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn a_deleted_pods_volume_stays_attached_until_it_is_unstaged() {
    in_lab(&["--controller-manager"], || {
        create_managed_node();
        let root = Root::new();
        let mut host = root.start_host_as_node("");
        let driver = serve_driver(&root, DRIVER, &[NodeCapability::StageUnstageVolume]);
        let _attacher = Attacher::start();
        // Two of the volumes are never mounted. When the controller detaches one of them, that
        // shows it has had the chance to detach the mounted one too.
        for name in ["ours", "first", "second"] {
            create_claim(
                name,
                json!({"csi": {"driver": DRIVER, "volumeHandle": name}}),
            );
            wait_until_bound();
            create_pod(name, json!({"volumes": [claim_volume(name)]}));
        }
        root.run("volume mount-pod default/ours").succeeds();
        eventually("all are attached", || attached_volumes().len() == 3);

        lab::kubectl("delete pod ours first --force");
        eventually("the unused volume is detached", || {
            attached_volumes().len() == 2
        });
        assert!(attached_volumes().contains(&"pv-ours".into()));

        driver.edit(|script| script.hanging = ["NodeUnstageVolume"].into());
        let _unmounting = root.spawn("volume unmount-pod default/ours");
        eventually("the volume is being unstaged", || {
            driver.call_count("NodeUnstageVolume") == 1
        });
        host.kill();
        let _host = root.start_host_as_node("");
        eventually("the new host retries the unstage", || {
            driver.call_count("NodeUnstageVolume") == 2
        });
        lab::kubectl("delete pod second --force");
        eventually("only ours is attached", || {
            attached_volumes() == ["pv-ours"]
        });

        driver.edit(|script| script.hanging.clear());
        eventually("ours is detached", || attached_volumes().is_empty());
    });
}
