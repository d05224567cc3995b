//! A container's mounts, and its subPaths.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use nodeplug_kube::pods::{ContainerSettings, Error, Pod, Volumes};
use serde_json::{Value, json};

use crate::fixture::{UNPUBLISH, World, assert_error, run_isolated};

/// Mounts the claim `data` for a pod whose container has these `volumeMounts`.
async fn mounted_pod(world: &World, mounts: Value) -> (Pod, Volumes) {
    world.bind_pvc_to_disk("data");
    let volumes = json!([{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}, {"name": "scratch", "emptyDir": {}}]);
    let pod = world.create_pod(
        "web",
        json!({"volumes": volumes, "containers": [{"name": "main", "volumeMounts": mounts}]}),
    );
    let volumes = world.mount(&pod).await;
    (pod, volumes)
}

async fn host_paths(world: &World, (pod, volumes): &(Pod, Volumes)) -> Result<Vec<PathBuf>, Error> {
    let settings = ContainerSettings::new().env("POD", "web");
    let mounts = world
        .pods()
        .container_mounts(pod, "main", volumes, &settings)
        .await?;
    Ok(mounts
        .iter()
        .map(|mount| mount.host_path().to_owned())
        .collect())
}

fn mount_count(dir: &Path) -> usize {
    let table = fs::read_to_string("/proc/self/mountinfo").unwrap();
    table.matches(&format!(" {}/", dir.display())).count()
}

#[test]
#[ignore = "needs namespaces: run scripts/cluster-tests"]
fn a_directory_and_a_file_are_mounted_once_and_removed_after_a_restart() {
    run_isolated(async || {
        let mut world = World::new().await;
        let mounts = json!([{"name": "data"}, {"name": "data", "subPathExpr": "logs/$(POD)"}, {"name": "data", "subPath": "config"}]);
        let pod = mounted_pod(&world, mounts).await;
        let disk = world.path("disks/vol-data");
        fs::write(disk.join("config"), "kept").unwrap();

        let paths = host_paths(&world, &pod).await.unwrap();

        assert_eq!(paths[0], pod.1.mounted()[0].path());
        assert_eq!(
            paths[1],
            world.path("pods/uid-web/volume-subpaths/pv-data/main/1")
        );
        fs::write(paths[1].join("line"), "").unwrap();
        assert_eq!(fs::read_to_string(&paths[2]).unwrap(), "kept");
        assert_eq!(host_paths(&world, &pod).await.unwrap(), paths);
        assert_eq!(mount_count(&world.path("pods")), 2);

        world.restart().await;
        world.pods().unmount_volumes("uid-web").await.unwrap();
        assert!(!world.path("pods/uid-web").exists());
        assert!(disk.join("logs/web/line").exists() && disk.join("config").exists());
    });
}

#[test]
#[ignore = "needs namespaces: run scripts/cluster-tests"]
fn a_restarted_container_gets_a_replaced_directory_but_never_a_symlink_to_the_node() {
    run_isolated(async || {
        let world = World::new().await;
        let pod = mounted_pod(&world, json!([{"name": "data", "subPath": "a"}])).await;
        let (dir, target) = (
            world.path("disks/vol-data/a"),
            host_paths(&world, &pod).await.unwrap().remove(0),
        );

        fs::rename(&dir, dir.with_file_name("old")).unwrap();
        symlink("/etc", &dir).unwrap();
        assert!(!target.join("passwd").exists());
        assert_error(
            &host_paths(&world, &pod).await.unwrap_err(),
            "leads out of the volume",
            true,
        );
        world.api.wait_for_event(&["Pod Failed:", "subPath"]).await;

        fs::remove_file(&dir).unwrap();
        fs::write(&dir, "new").unwrap();
        host_paths(&world, &pod).await.unwrap();
        assert_eq!(fs::read_to_string(target).unwrap(), "new");
        assert_eq!(mount_count(&world.path("pods")), 1);
    });
}

#[test]
#[ignore = "needs namespaces: run scripts/cluster-tests"]
fn a_volume_is_not_unpublished_while_its_sub_path_is_busy() {
    run_isolated(async || {
        let world = World::new().await;
        let pod = mounted_pod(&world, json!([{"name": "data", "subPath": "a"}])).await;
        let in_use = fs::File::open(&host_paths(&world, &pod).await.unwrap()[0]).unwrap();

        let error = world.pods().unmount_volumes("uid-web").await.unwrap_err();
        assert_error(&error, "cannot remove the subPath mount", true);
        assert!(!world.take_calls().contains(&UNPUBLISH));

        drop(in_use);
        nodeplug_testkit::eventually_async("the retry succeeds", || world.pods().uids().is_empty())
            .await;
    });
}

#[test]
#[ignore = "needs namespaces: run scripts/cluster-tests"]
fn the_sub_path_of_an_agents_volume_is_found_after_a_restart() {
    run_isolated(async || {
        let mut world = World::new().await;
        let container =
            json!({"name": "main", "volumeMounts": [{"name": "scratch", "subPath": "a"}]});
        let pod = world.create_pod(
            "web",
            json!({"volumes": [{"name": "scratch", "emptyDir": {}}], "containers": [container]}),
        );
        let settings = ContainerSettings::new().agent_volume("scratch", world.path("scratch"));
        fs::create_dir(world.path("scratch")).unwrap();
        let volumes = world.mount(&pod).await;
        world
            .pods()
            .container_mounts(&pod, "main", &volumes, &settings)
            .await
            .unwrap();

        world.restart().await;

        assert_eq!(Vec::from_iter(world.pods().uids()), ["uid-web"]);
        world.pods().unmount_volumes("uid-web").await.unwrap();
        assert_eq!(mount_count(&world.path("pods")), 0);
        assert!(world.pods().uids().is_empty());
    });
}

#[tokio::test]
async fn a_bad_entry_is_refused_with_its_name() {
    for (mount, reason, should_retry) in [
        (
            json!({"name": "data", "subPath": "../other"}),
            "relative path",
            false,
        ),
        (
            json!({"name": "data", "subPath": "/etc"}),
            "relative path",
            false,
        ),
        (
            json!({"name": "data", "subPathExpr": "$(NODE)"}),
            "variable NODE",
            true,
        ),
        (json!({"name": "scratch"}), "agent_volume", false),
        (json!({"name": "nothing"}), "no volume named", false),
    ] {
        let world = World::new().await;
        let pod = mounted_pod(&world, json!([mount])).await;

        let error = host_paths(&world, &pod).await.unwrap_err();

        assert_error(&error, reason, should_retry);
        assert_error(
            &error,
            &format!("volumeMount {}", mount["name"]),
            should_retry,
        );
    }
}

#[tokio::test]
async fn a_volume_that_has_been_unmounted_is_not_given_to_a_container() {
    let world = World::new().await;
    let pod = mounted_pod(&world, json!([{"name": "data"}])).await;

    world.pods().unmount_volumes("uid-web").await.unwrap();

    assert_error(
        &host_paths(&world, &pod).await.unwrap_err(),
        "not mounted",
        true,
    );
}

#[test]
#[ignore = "needs namespaces: run scripts/cluster-tests"]
fn a_busy_sub_path_of_another_volume_does_not_keep_a_disk_mounted() {
    run_isolated(async || {
        let world = World::new().await;
        let (pod, volumes) = mounted_pod(
            &world,
            json!([{"name": "scratch", "subPath": "a"}, {"name": "data", "subPath": "a"}]),
        )
        .await;
        fs::create_dir(world.path("scratch")).unwrap();
        let settings = ContainerSettings::new().agent_volume("scratch", world.path("scratch"));
        let mounts = world
            .pods()
            .container_mounts(&pod, "main", &volumes, &settings)
            .await
            .unwrap();
        let in_use = fs::File::open(mounts[0].host_path()).unwrap();

        world.pods().unmount_volumes("uid-web").await.unwrap_err();
        assert!(world.driver.script().storage.is_idle());

        drop(in_use);
        world.pods().unmount_volumes("uid-web").await.unwrap();
        assert!(!world.path("pods/uid-web").exists());
    });
}

#[test]
#[ignore = "needs namespaces: run scripts/cluster-tests"]
fn a_lost_mount_concerns_only_its_pod_and_a_repair_removes_dead_sub_paths() {
    let test = async {
        let world = World::with_frequent_checks(&[
            nodeplug_testkit::storage::NodeCapability::GetVolumeStats,
        ])
        .await;
        world.driver.edit(|script| script.storage.dir = None);
        // The driver mounts nothing itself, so put a mount where it publishes.
        let target = world.path("pods/uid-web/volumes/kubernetes.io~csi/pv-data/mount");
        fs::create_dir_all(&target).unwrap();
        fs::create_dir(world.path("disk")).unwrap();
        let disk = nodeplug_testkit::disks::LoopDisk::mount("ext4", world.path("disk"));
        rustix::mount::mount_bind(world.path("disk"), &target).unwrap();
        let pod = mounted_pod(&world, json!([{"name": "data", "subPath": "a"}])).await;
        let other = world.create_pod_with_pvcs("writer", &["data"]);
        let _ = world.mount(&other).await;
        let sub_path = host_paths(&world, &pod).await.unwrap().remove(0);

        rustix::mount::unmount(&target, rustix::mount::UnmountFlags::DETACH).unwrap();

        assert_error(
            &host_paths(&world, &pod).await.unwrap_err(),
            "not mounted",
            true,
        );
        world
            .api
            .wait_for_event(&["Pod VolumeConditionAbnormal:"])
            .await;
        assert!(world.pods().volume_stats(pod.0.uid()).await["data"].is_err());
        assert!(world.pods().volume_stats(other.uid()).await["data"].is_ok());

        // Only a subPath that is dead is removed, whichever pod is mounted next.
        let _ = world.mount(&other).await;
        assert!(sub_path.exists());
        disk.shut_down_and_unmount();
        let _ = world.mount(&other).await;
        assert_eq!(mount_count(&world.path("pods")), 0);

        let _ = world.mount(&pod.0).await;
        host_paths(&world, &pod).await.unwrap();
        world
            .api
            .wait_for_event(&["Pod VolumeConditionNormal:"])
            .await;
        world.pods().unmount_volumes("uid-web").await.unwrap();
    };
    // A loop device requires the real root user.
    nodeplug_testkit::isolation::in_mount_namespace(|| {
        tokio::runtime::Runtime::new().unwrap().block_on(test)
    });
}
