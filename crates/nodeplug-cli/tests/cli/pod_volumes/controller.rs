//! Tests that the real attach/detach controller leaves a volume attached for as long as nodeplug
//! uses it.

use nodeplug_testkit::eventually;
use nodeplug_testkit::isolation::in_lab;

use super::objects::{claim, claim_volume, pod, wait_until_bound};
use super::*;

const DRIVER: &str = "disk.example.com";

/// Returns the names of the PersistentVolumes that have a VolumeAttachment.
fn attached() -> Vec<Value> {
    let volume_of = |mut one: Value| one["spec"]["source"]["persistentVolumeName"].take();
    attachments().into_iter().map(volume_of).collect()
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn a_deleted_pods_volume_stays_attached_until_our_last_call() {
    in_lab(&["--controller-manager"], || {
        create_managed_node();
        let root = Root::new();
        let mut host = root.node_host("");
        let driver = serve_driver(&root, DRIVER, &[NodeCall::StageUnstageVolume]);
        let _attacher = Attacher::start();
        // Two of the volumes are never mounted. When the controller detaches one of them, that
        // shows it has had the chance to detach the mounted one too.
        for name in ["ours", "first", "second"] {
            claim(
                name,
                json!({"csi": {"driver": DRIVER, "volumeHandle": name}}),
            );
            wait_until_bound();
            pod(name, json!({"volumes": [claim_volume(name)]}));
        }
        root.run("volume mount-pod default/ours").ok();
        eventually("all are attached", || attached().len() == 3);

        lab::kubectl("delete pod ours first --force");
        eventually("the unused volume is detached", || attached().len() == 2);
        assert!(attached().contains(&"pv-ours".into()));

        driver.edit(|script| script.hanging = ["NodeUnstageVolume"].into());
        let _unmounting = root.spawn("volume unmount-pod default/ours");
        eventually("it is being unstaged", || {
            driver.calls("NodeUnstageVolume") == 1
        });
        host.kill();
        let _host = root.node_host("");
        eventually("it is unstaged again", || {
            driver.calls("NodeUnstageVolume") == 2
        });
        lab::kubectl("delete pod second --force");
        eventually("only ours is attached", || attached() == ["pv-ours"]);

        driver.edit(|script| script.hanging.clear());
        eventually("ours is detached", || attached().is_empty());
    });
}
