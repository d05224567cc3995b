//! Tests for the files and directories that pods leave in the root directory, including after the
//! agent is killed.

use std::fs;
use std::os::unix::fs::MetadataExt;

use nodeplug_testkit::eventually_async;
use rustix::fs::Mode;

use crate::fixture::*;

const VOLUME_DIR: &str = "pods/uid-a/volumes/kubernetes.io~csi/pv-data";

#[tokio::test]
async fn startup_removes_the_temporary_files_of_interrupted_writes() {
    let mut world = World::new().await;
    world.stop().await;
    fs::create_dir_all(world.path("pod-records")).unwrap();
    let temporary_files = [
        "pod-records/uid-a.json.new",
        "device-allocations.json.new",
        "device-allocations.json.held.new",
    ];
    for file in temporary_files.iter().chain(&["agent.json.new"]) {
        fs::write(world.path(file), "{").unwrap();
    }

    world.start();

    assert_eq!(
        temporary_files.map(|file| world.path(file).exists()),
        [false; 3]
    );
    assert!(world.path("agent.json.new").exists());
}

#[tokio::test]
async fn startup_removes_the_empty_directories_of_a_deleted_pod() {
    let mut world = World::new().await;
    world.stop().await;
    fs::create_dir_all(world.path(VOLUME_DIR)).unwrap();

    world.start();

    assert!(!world.path("pods/uid-a").exists());
}

#[tokio::test]
async fn startup_keeps_the_agents_own_empty_directories() {
    let mut world = World::new().await;
    world.stop().await;
    let empty_dir = world.path("pods/uid-a/volumes/kubernetes.io~empty-dir/scratch");
    let pod_dir = world.path("pods/uid-b");
    for dir in [&world.path(VOLUME_DIR), &empty_dir, &pod_dir] {
        fs::create_dir_all(dir).unwrap();
    }

    world.start();

    assert!(empty_dir.exists() && pod_dir.exists());
}

#[tokio::test]
async fn an_unmount_that_was_killed_before_its_cleanup_leaves_no_directory() {
    let mut world = World::new().await;
    world.bind_pvc_to_disk("data");
    let _ = world
        .mount(&world.create_pod_with_pvcs("a", &["data"]))
        .await;
    let record = fs::read(world.path("pod-records/uid-a.json")).unwrap();
    world.pods().unmount_volumes("uid-a").await.unwrap();
    world.stop().await;
    // Recreate the state just after the volume manager has deleted the volume's record.
    fs::write(world.path("pod-records/uid-a.json"), record).unwrap();
    fs::create_dir_all(world.path(VOLUME_DIR)).unwrap();
    fs::write(world.path(VOLUME_DIR).join("vol_data.json"), "{}").unwrap();
    world.start();

    world.pods().unmount_volumes("uid-a").await.unwrap();

    assert!(!world.path("pods/uid-a").exists());
}

#[tokio::test]
async fn an_unmount_that_needs_a_retry_leaves_no_directory() {
    let world = World::new().await;
    world.install_flex_driver().await;
    world.bind_pvc_to_disk("data");
    world.bind_pvc(
        "share",
        serde_json::json!({"flexVolume": {"driver": FLEX_DRIVER}}),
    );
    let pod = world.create_pod_with_pvcs("a", &["data", "share"]);
    let _ = world.mount(&pod).await;
    world.inject_failure(UNPUBLISH);
    world.pods().unmount_volumes(pod.uid()).await.unwrap_err();

    world.clear_failures();

    eventually_async("the pod is released", || world.pods().uids().is_empty()).await;
    assert!(!world.path("pods/uid-a").exists());
}

#[test]
#[ignore = "needs namespaces: run scripts/cluster-tests"]
fn file_modes_stay_restrictive_under_a_lax_umask() {
    run_isolated(async || {
        let world = World::new().await;
        world.install_flex_driver().await;
        rustix::process::umask(Mode::empty());

        let _ = world.mount(&world.create_pod_with_flexvolume("a")).await;

        let mode = |path| fs::metadata(world.path(path)).unwrap().mode() & 0o777;
        let volume = "pods/uid-a/volumes/example.com~share/v";
        assert_eq!(["pods", "pods/uid-a", volume].map(mode), [0o750; 3]);
        assert_eq!(mode("pod-records") & 0o022, 0);
        assert_eq!(mode("pod-records/uid-a.json"), 0o600);
    });
}

#[test]
#[ignore = "needs namespaces: run scripts/cluster-tests"]
fn vol_data_is_not_writable_by_others_under_a_lax_umask() {
    run_isolated(async || {
        let world = World::new().await;
        world.bind_pvc_to_disk("data");
        rustix::process::umask(Mode::empty());

        let _ = world
            .mount(&world.create_pod_with_pvcs("a", &["data"]))
            .await;

        let file = world.path("pods/uid-a/volumes/kubernetes.io~csi/pv-data/vol_data.json");
        assert_eq!(fs::metadata(file).unwrap().mode() & 0o777, 0o644);
    });
}
