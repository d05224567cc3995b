//! A pod's Flexvolumes. Those that mount are tested beside a real kubelet.

use std::fs;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::fixture::*;

async fn world_with_driver() -> World {
    let world = World::new().await;
    world.install_flex_driver().await;
    world
}

fn spec_with_secret(world: &World, kind: &str) -> Value {
    let secret = json!({"type": kind, "data": {"password": "aHVudGVyMg=="}});
    world
        .api
        .put("/api/v1/namespaces/shop/secrets/login", secret);
    let source = json!({"driver": FLEX, "secretRef": {"name": "login"}});
    json!({"volumes": [{"name": "v", "flexVolume": source}]})
}

#[tokio::test]
async fn a_driver_mounts_with_its_secret_and_unmounts_after_a_restart() {
    let mut world = world_with_driver().await;
    let _ = world
        .mount(&world.pod("a", spec_with_secret(&world, FLEX)))
        .await;
    world.restart().await;

    world.pods().unmount_volumes("uid-a").await.unwrap();

    let dir = world.path("pods/uid-a/volumes/example.com~share/v");
    let calls = fs::read_to_string(world.path("calls")).unwrap();
    assert!(
        calls.contains(r#""kubernetes.io/secret/password":"aHVudGVyMg==""#),
        "{calls}"
    );
    assert!(
        calls.ends_with(&format!("unmount {}\n", dir.display())),
        "{calls}"
    );
    assert!(!world.path("pods/uid-a").exists());
}

#[tokio::test]
async fn a_secret_of_another_type_is_kept_from_the_driver() {
    let world = world_with_driver().await;

    let error = world
        .failure(&world.pod("a", spec_with_secret(&world, "Opaque")))
        .await;

    assert_says(&error, "make it anew with the type example.com/share", true);
    assert!(
        !fs::read_to_string(world.path("calls"))
            .unwrap()
            .contains("mount")
    );
}

#[tokio::test]
async fn an_unmount_waits_for_a_mount_that_has_outlived_its_host() {
    let world = world_with_driver().await;
    let volumes = world
        .mount(&world.pod("a", spec_with_secret(&world, FLEX)))
        .await;
    let mut command = Command::new("sh");
    command
        .args(["-c", "read line", "mount"])
        .arg(volumes.mounted()[0].path());
    let mut call = command
        .stdin(Stdio::piped())
        .process_group(0)
        .spawn()
        .unwrap();

    let error = world.pods().unmount_volumes("uid-a").await.unwrap_err();
    assert_says(&error, &format!("as the process {}", call.id()), true);

    // This closes its input.
    call.wait().unwrap();
    world.pods().unmount_volumes("uid-a").await.unwrap();
}

#[tokio::test]
async fn a_link_that_the_driver_leaves_goes_and_its_target_stays() {
    let world = world_with_driver().await;
    let volumes = world
        .mount(&world.pod("a", spec_with_secret(&world, FLEX)))
        .await;
    let (link, data) = (volumes.mounted()[0].path(), world.path("data"));
    fs::write(&data, "kept").unwrap();
    fs::remove_dir(link).unwrap();
    std::os::unix::fs::symlink(&data, link).unwrap();

    world.pods().unmount_volumes("uid-a").await.unwrap();

    assert!(!link.is_symlink());
    assert_eq!(fs::read_to_string(data).unwrap(), "kept");
}

#[tokio::test]
async fn an_unmount_says_why_its_driver_is_not_loaded() {
    let mut world = world_with_driver().await;
    let _ = world.mount(&world.pod_with_flexvolume("a")).await;
    let driver = world.path("volumeplugins/example.com~share/share");
    rustix::fs::chmod(driver, 0o777.into()).unwrap();
    world.restart().await;

    let error = world.pods().unmount_volumes("uid-a").await.unwrap_err();

    assert_says(&error, "chmod o-w", true);
}

#[tokio::test]
async fn an_unmount_fails_while_the_drivers_files_are_left() {
    let world = world_with_driver().await;
    let volumes = world.mount(&world.pod_with_flexvolume("a")).await;
    let file = volumes.mounted()[0].path().join("password");
    fs::write(&file, "secret").unwrap();

    let error = world.pods().unmount_volumes("uid-a").await.unwrap_err();
    assert_says(&error, "still has files", true);

    fs::remove_file(file).unwrap();
    world.pods().unmount_volumes("uid-a").await.unwrap();
}
