//! Tests for applying a pod's `fsGroup`, on real mounts. A *walk* is the traversal of a volume that
//! changes the group and the mode of each file.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use nodeplug_kube::pods::Pod;
use nodeplug_testkit::disks::mount_tmpfs;
use nodeplug_testkit::{HungMount, eventually_async};
use rustix::mount::{UnmountFlags, mount_bind, unmount};
use serde_json::{Value, json};
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::fixture::*;

/// Creates a pod with `fsGroup: 0`, which is the only group in the test's user namespace.
fn create_pod_with_fs_group(world: &World, name: &str, volume: Value) -> Pod {
    let spec = json!({"securityContext": {"fsGroup": 0}, "volumes": [volume]});
    world.create_pod(name, spec)
}

fn file_mode(path: &Path) -> u32 {
    fs::metadata(path).unwrap().mode() & 0o7777
}

/// Blocks the next publish call, mounts a tmpfs on its target as a driver would, and lets the call
/// finish. Returns the volume's record as it was during the call.
async fn mount_tmpfs_during_publish(world: &World, target: &Path) -> Vec<u8> {
    let calls_before = world.driver.call_count(PUBLISH);
    world
        .driver
        .edit(|script| script.hanging = [PUBLISH].into());
    let is_publishing = || world.driver.call_count(PUBLISH) > calls_before;
    eventually_async("the publish hangs", is_publishing).await;
    let record = fs::read(world.volume_record_path()).unwrap();
    // The scripted driver has created a file in the target. A driver that really mounts would not.
    fs::remove_file(target.join("file")).unwrap();
    mount_tmpfs(target, c"mode=700");
    world.driver.edit(|script| script.hanging.clear());
    record
}

#[test]
#[ignore = "needs namespaces: run scripts/cluster-tests"]
fn the_fs_group_is_applied_if_the_node_crashes_after_a_republish_repairs_the_mount() {
    run_isolated(async || {
        let mut world = World::new().await;
        let without_periodic_republish =
            |node: nodeplug_kube::NodeBuilder| node.republish_period(Duration::MAX);
        world.restart_with(without_periodic_republish).await;
        world.driver.edit(|script| script.storage.dir = None);
        let spec = json!({"requiresRepublish": true, "fsGroupPolicy": "File"});
        world
            .api
            .create_or_patch(CSIDRIVER_PATH, json!({"spec": spec}));
        let pod =
            create_pod_with_fs_group(&world, "a", json!({"name": "v", "csi": {"driver": DRIVER}}));
        let target = world.path("pods/uid-a/volumes/kubernetes.io~csi/v/mount");
        let _ = tokio::join!(
            mount_tmpfs_during_publish(&world, &target),
            world.mount(&pod)
        );

        // The mount is lost, and a republish repairs it.
        world.stop().await;
        unmount(&target, UnmountFlags::empty()).unwrap();
        world.start();
        let record = mount_tmpfs_during_publish(&world, &target).await;
        eventually_async("the repair is done", || file_mode(&target) == 0o2770).await;
        let _ = world.mount(&pod).await;

        // Recreate the record and the mode that a crash just after that publish would leave.
        world.restart_with(without_periodic_republish).await;
        let _ = world.mount(&pod).await;
        world.stop().await;
        fs::write(world.volume_record_path(), record).unwrap();
        rustix::fs::chmod(&target, 0o700.into()).unwrap();
        world.start_with(without_periodic_republish);

        let _ = world.mount(&pod).await;

        assert_eq!(file_mode(&target), 0o2770);
    });
}

#[test]
#[ignore = "needs namespaces: run scripts/cluster-tests"]
fn a_thousand_fs_group_walks_on_a_hung_share_do_not_block_another_pod() {
    const POD_COUNT: usize = 1000;
    run_isolated(async || {
        let world = World::new().await;
        world.install_flex_driver().await;
        let share = HungMount::mount_at(world.path("share"));
        let mut hung_pods = Vec::new();
        for index in 0..POD_COUNT {
            let volume = json!({"name": "v", "flexVolume": {"driver": FLEX_DRIVER}});
            let pod = create_pod_with_fs_group(&world, &format!("p{index}"), volume);
            let target = world.path(&format!("pods/{}/volumes/example.com~share/v", pod.uid()));
            fs::create_dir_all(&target).unwrap();
            mount_bind(share.join(""), &target).unwrap();
            hung_pods.push(pod);
        }

        let mut mounts = JoinSet::new();
        for pod in hung_pods.clone() {
            let pods = world.pods().clone();
            mounts.spawn(async move { pods.mount_volumes(&pod).await });
        }
        for pod in &hung_pods {
            let steps = || {
                world
                    .pods()
                    .pending_steps(pod.namespace(), pod.name())
                    .concat()
            };
            eventually_async("the walk has begun", || steps().contains("group")).await;
        }

        let healthy_pod = async {
            let volume = json!({"name": "v", "flexVolume": {"driver": FLEX_DRIVER}});
            let _ = world
                .mount(&create_pod_with_fs_group(&world, "a", volume))
                .await;
            world.pods().unmount_volumes("uid-a").await.unwrap();
        };
        timeout(Duration::from_secs(60), healthy_pod).await.unwrap();
    });
}

fn count_disk_threads() -> usize {
    let threads = fs::read_dir("/proc/self/task").unwrap().flatten();
    let names = threads.filter_map(|thread| fs::read_to_string(thread.path().join("comm")).ok());
    names.filter(|name| name.trim() == "nodeplug-disk").count()
}

#[test]
#[ignore = "needs namespaces: run scripts/cluster-tests"]
fn a_pod_that_is_restarted_a_thousand_times_on_a_hung_share_leaks_no_threads() {
    run_isolated(async || {
        let world = World::new().await;
        world.install_flex_driver().await;
        let target = world.path("pods/uid-a/volumes/example.com~share/v");
        fs::create_dir_all(&target).unwrap();
        mount_tmpfs(&target, c"mode=700");
        let _share = HungMount::mount_at(target.join("share"));
        let volume = json!({"name": "v", "flexVolume": {"driver": FLEX_DRIVER}});
        let (pods, pod) = (world.pods(), create_pod_with_fs_group(&world, "a", volume));

        for _ in 0..1000 {
            let cancelling = async {
                let is_walking = || pods.pending_steps("shop", "a").concat().contains("group");
                eventually_async("the walk has begun", is_walking).await;
                pods.cancel_mounts("shop", "a", None);
            };
            tokio::join!(world.mount_expecting_error(&pod), cancelling);
        }

        // One thread is stuck, and a few are idle.
        assert!(count_disk_threads() < 20, "{}", count_disk_threads());
    });
}

#[test]
#[ignore = "needs namespaces: run scripts/cluster-tests"]
fn an_unreadable_directory_of_a_flexvolume_causes_a_warning() {
    run_isolated(async || {
        let world = World::new().await;
        world.install_flex_driver().await;
        let target = world.path("pods/uid-a/volumes/example.com~share/v");
        fs::create_dir_all(&target).unwrap();
        mount_tmpfs(&target, c"mode=700");
        HungMount::mount_at(target.join("dead")).kill_server();
        let volume = json!({"name": "v", "flexVolume": {"driver": FLEX_DRIVER}});

        let volumes = world
            .mount(&create_pod_with_fs_group(&world, "a", volume))
            .await;

        let warning = volumes.mounted()[0].warnings().concat();
        assert!(warning.contains("/dead"), "{warning}");
        assert_eq!(file_mode(&target), 0o2770);
    });
}

#[test]
#[ignore = "needs namespaces: run scripts/cluster-tests"]
fn a_slow_walk_reports_its_progress_in_an_event() {
    run_isolated(async || {
        let world = World::new().await;
        world.install_flex_driver().await;
        let pod = create_pod_with_fs_group(
            &world,
            "a",
            json!({"name": "v", "flexVolume": {"driver": FLEX_DRIVER}}),
        );
        let _share = HungMount::mount_at(world.path("pods/uid-a/volumes/example.com~share/v"));
        let steps = || {
            world
                .pods()
                .pending_steps(pod.namespace(), pod.name())
                .concat()
        };
        let observing = async {
            eventually_async("the walk has begun", || steps().contains("group")).await;
            nodeplug_testkit::skip_time(Duration::from_secs(31)).await;
            world
                .api
                .wait_for_event(&["Pod VolumePermissionChangeInProgress:", "processed"])
                .await;
        };

        tokio::select! {
            result = world.pods().mount_volumes(&pod) => panic!("{result:?}"),
            () = observing => {}
        }
    });
}
