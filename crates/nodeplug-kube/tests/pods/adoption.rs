//! Taking over the mounts and the allocations of an agent that switches to nodeplug.

use std::fs;
use std::os::unix::fs::symlink;

use nodeplug::device::ExistingAllocation;
use nodeplug_kube::pods::{ExistingMount, Pod};
use nodeplug_testkit::Script;
use serde_json::json;

use crate::fixture::{PUBLISH, STAGE, UNPUBLISH, UNSTAGE, World, assert_error};

const GPU: &str = "example.com/gpu";

/// Returns a pod whose claim the agent has mounted at `agent/web`.
fn pod_with_existing_mount(world: &World) -> (Pod, ExistingMount) {
    world.bind_pvc_to_disk("data");
    for dir in ["disks/vol-data", "agent/staging"] {
        fs::create_dir_all(world.path(dir)).unwrap();
    }
    symlink(world.path("disks/vol-data"), world.path("agent/web")).unwrap();
    let mount = ExistingMount::at(world.path("agent/web")).staged_at(world.path("agent/staging"));
    (world.create_pod_with_pvcs("web", &["data"]), mount)
}

#[tokio::test]
async fn an_adopted_volume_keeps_its_paths_until_it_is_unmounted() {
    let mut world = World::new().await;
    let (pod, mount) = pod_with_existing_mount(&world);

    world
        .pods()
        .adopt_volume(&pod, "data", mount)
        .await
        .unwrap();
    world.restart().await;

    assert_eq!(
        world.mount(&pod).await.mounted()[0].path(),
        world.path("agent/web")
    );
    let other = world.create_pod_with_pvcs("other", &["data"]);
    let _ = world.mount(&other).await;
    assert!(
        world
            .driver
            .script()
            .storage
            .last_request(PUBLISH)
            .contains("agent/staging")
    );
    for pod in [pod, other] {
        world.pods().unmount_volumes(pod.uid()).await.unwrap();
    }
    let storage = world.driver.script().storage;
    assert!(storage.is_idle() && storage.last_request(UNSTAGE).contains("agent/staging"));
    assert!(!world.path("agent/web").is_symlink());
    assert!(world.path("agent").is_dir());
}

#[tokio::test]
async fn a_failed_adoption_leaves_the_volume_mounted() {
    for method in [STAGE, PUBLISH] {
        let world = World::new().await;
        let (pod, mount) = pod_with_existing_mount(&world);
        world.inject_failure(method);

        world
            .pods()
            .adopt_volume(&pod, "data", mount.clone())
            .await
            .unwrap_err();
        world.clear_failures();
        world
            .pods()
            .adopt_volume(&pod, "data", mount)
            .await
            .unwrap();

        let calls = world.take_calls();
        assert!(
            !calls.contains(&UNPUBLISH) && !calls.contains(&UNSTAGE),
            "{calls:?}"
        );
    }
}

#[tokio::test]
async fn a_wrong_or_incomplete_description_is_refused_before_any_call() {
    let world = World::new().await;
    let (pod, _) = pod_with_existing_mount(&world);

    for (path, reason) in [
        ("agent/staging", "nothing is mounted"),
        ("agent/web", "staged_at"),
    ] {
        let result = world
            .pods()
            .adopt_volume(&pod, "data", ExistingMount::at(world.path(path)))
            .await;
        assert_error(&result.unwrap_err(), reason, false);
    }
    assert_eq!(world.take_calls(), [""; 0]);
}

#[tokio::test]
async fn adopted_devices_stay_with_their_pod_although_their_plugin_comes_later() {
    let world = World::new().await;
    let container = |name: &str| json!({"name": name, "resources": {"limits": {GPU: 1}}});
    let old = world.create_pod(
        "old",
        json!({"initContainers": [container("init")], "containers": [container("main")]}),
    );
    let new = world.create_pod("new", json!({"containers": [container("main")]}));
    let first = ExistingAllocation::new(GPU, ["0"]).env("IDS", "first");

    world
        .pods()
        .adopt_devices(&old, [("main", first.clone()), ("init", first.clone())])
        .await
        .unwrap();

    assert_error(
        &world
            .pods()
            .adopt_devices(&new, [("main", first)])
            .await
            .unwrap_err(),
        "another owner",
        false,
    );
    let two = ExistingAllocation::new(GPU, ["1", "2"]);
    assert_error(
        &world
            .pods()
            .adopt_devices(&new, [("main", two)])
            .await
            .unwrap_err(),
        "a limit of 1",
        false,
    );
    assert_eq!(
        world
            .pods()
            .allocate_devices(&old)
            .await
            .unwrap()
            .of("main")[0]
            .envs()["IDS"],
        "first"
    );
    world.pods().pre_start(&old, "main").await.unwrap();
    let _plugin = world.register_plugin(Script::device(GPU).devices(2)).await;
    assert_eq!(
        world
            .pods()
            .allocate_devices(&new)
            .await
            .unwrap()
            .of("main")[0]
            .device_ids(),
        ["1"]
    );
}

#[tokio::test]
async fn a_wrong_staging_path_is_refused_and_can_be_corrected() {
    let world = World::new().await;
    let (pod, mount) = pod_with_existing_mount(&world);
    let adopt = async |staging: &str| {
        let mount = mount.clone().staged_at(world.path(staging));
        world.pods().adopt_volume(&pod, "data", mount).await
    };

    assert_error(
        &adopt("agent/typo").await.unwrap_err(),
        "does not exist",
        false,
    );
    let refusal = nodeplug_wire::tonic::Status::failed_precondition("staged elsewhere");
    world
        .driver
        .edit(|script| drop(script.failing.insert(STAGE, refusal)));
    adopt("disks").await.unwrap_err();
    world.clear_failures();

    adopt("agent/staging").await.unwrap();
    assert!(
        world
            .driver
            .script()
            .storage
            .last_request(PUBLISH)
            .contains("agent/staging")
    );
    assert!(
        adopt("disks")
            .await
            .unwrap_err()
            .to_string()
            .contains("asked to stage it at")
    );
    assert!(!world.take_calls().contains(&UNSTAGE));
}
