//! Tests for a pod's Flexvolumes. Drivers that really mount something are tested against a real
//! kubelet elsewhere.

use std::fs;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::fixture::*;

async fn world_with_flex_driver() -> World {
    let world = World::new().await;
    world.install_flex_driver().await;
    world
}

fn spec_with_secret(world: &World, secret_type: &str) -> Value {
    let secret = json!({"type": secret_type, "data": {"password": "aHVudGVyMg=="}});
    world
        .api
        .create_or_patch("/api/v1/namespaces/shop/secrets/login", secret);
    let source = json!({"driver": FLEX_DRIVER, "secretRef": {"name": "login"}});
    json!({"volumes": [{"name": "v", "flexVolume": source}]})
}

#[tokio::test]
async fn a_driver_mounts_with_its_secret_and_unmounts_after_a_restart() {
    let mut world = world_with_flex_driver().await;
    let _ = world
        .mount(&world.create_pod("a", spec_with_secret(&world, FLEX_DRIVER)))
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
async fn a_secret_of_another_type_is_not_passed_to_the_driver() {
    let world = world_with_flex_driver().await;

    let error = world
        .mount_expecting_error(&world.create_pod("a", spec_with_secret(&world, "Opaque")))
        .await;

    assert_error(&error, "recreate it with the type example.com/share", true);
    assert!(
        !fs::read_to_string(world.path("calls"))
            .unwrap()
            .contains("mount")
    );
}

#[tokio::test]
async fn an_unmount_fails_while_a_mount_call_from_a_killed_host_is_running() {
    let world = world_with_flex_driver().await;
    let volumes = world
        .mount(&world.create_pod("a", spec_with_secret(&world, FLEX_DRIVER)))
        .await;
    let mut command = Command::new("sh");
    command
        .args(["-c", "read line", "mount"])
        .arg(volumes.mounted()[0].path());
    let mut mount_call = command
        .stdin(Stdio::piped())
        .process_group(0)
        .spawn()
        .unwrap();
    // `spawn` can return before the kernel has set the new process's command line.
    let command_line = format!("/proc/{}/cmdline", mount_call.id());
    let has_started = || fs::read(&command_line).unwrap().starts_with(b"sh\0");
    nodeplug_testkit::eventually_async("the call has started", has_started).await;

    let error = world.pods().unmount_volumes("uid-a").await.unwrap_err();
    assert_error(&error, &format!("as process {}", mount_call.id()), true);

    // `wait` closes the process's standard input, which makes it exit.
    mount_call.wait().unwrap();
    world.pods().unmount_volumes("uid-a").await.unwrap();
}

#[tokio::test]
async fn an_unmount_removes_a_leftover_symlink_but_not_its_target() {
    let world = world_with_flex_driver().await;
    let volumes = world
        .mount(&world.create_pod("a", spec_with_secret(&world, FLEX_DRIVER)))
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
async fn an_unmount_reports_why_its_driver_is_not_loaded() {
    let mut world = world_with_flex_driver().await;
    let _ = world.mount(&world.create_pod_with_flexvolume("a")).await;
    let driver = world.path("volumeplugins/example.com~share/share");
    rustix::fs::chmod(driver, 0o777.into()).unwrap();
    world.restart().await;

    let error = world.pods().unmount_volumes("uid-a").await.unwrap_err();

    assert_error(&error, "chmod o-w", true);
}

#[tokio::test]
async fn an_unmount_fails_while_the_volumes_directory_still_has_files() {
    let world = world_with_flex_driver().await;
    let volumes = world.mount(&world.create_pod_with_flexvolume("a")).await;
    let file = volumes.mounted()[0].path().join("password");
    fs::write(&file, "secret").unwrap();

    let error = world.pods().unmount_volumes("uid-a").await.unwrap_err();
    assert_error(&error, "still has files", true);

    fs::remove_file(file).unwrap();
    world.pods().unmount_volumes("uid-a").await.unwrap();
}
