//! Tests for a pod's CSI volumes. A separate test compares the CSI requests with those that a real
//! kubelet sends.

use std::fs;

use nodeplug_kube::migration::Controller;
use nodeplug_kube::pods::{ErrorKind, Pod};
use nodeplug_testkit::eventually_async;
use serde_json::json;

use crate::fixture::*;

#[tokio::test]
async fn a_volume_is_staged_once_for_two_pods_and_leaves_nothing_behind() {
    let world = World::new().await;
    world.bind_pvc_to_disk("data");
    for name in ["a", "b"] {
        let _ = world
            .mount(&world.create_pod_with_pvcs(name, &["data"]))
            .await;
    }

    for uid in world.pods().uids() {
        world.pods().unmount_volumes(&uid).await.unwrap();
    }

    assert_eq!(
        world.take_calls(),
        [STAGE, PUBLISH, PUBLISH, UNPUBLISH, UNPUBLISH, UNSTAGE]
    );
    for dir in [
        "pods",
        "pod-records",
        "volumes",
        "plugins/kubernetes.io/csi/disk.example.com",
    ] {
        assert_eq!(fs::read_dir(world.path(dir)).unwrap().count(), 0, "{dir}");
    }
}

#[tokio::test]
async fn the_other_volumes_are_reported_when_one_fails() {
    let world = World::new().await;
    world.bind_pvc_to_disk("data");
    world.bind_pvc("share", json!({"nfs": {"server": "nfs.example.com"}}));
    world
        .api
        .create_or_patch(&pvc_path("late"), json!({"status": {"phase": "Pending"}}));
    let pod = world.create_pod_with_pvcs("a", &["late", "data", "share"]);

    let volumes = world.pods().mount_volumes(&pod).await.unwrap();

    let path = world.path("pods/uid-a/volumes/kubernetes.io~csi/pv-data/mount");
    assert_eq!(volumes.mounted()[0].path(), path);
    assert_eq!(volumes.others(), ["share"]);
    assert_error(
        volumes.failed()[0].error(),
        "shop/late is not bound yet",
        true,
    );
}

#[tokio::test]
async fn a_missing_dependency_is_a_retryable_error_that_names_it() {
    let world = World::new().await;
    let secret = json!({"name": "login", "namespace": "vault"});
    world.bind_pvc_to_disk("secret");
    world.bind_pvc("secret", json!({"csi": {"nodePublishSecretRef": secret}}));
    world.bind_pvc(
        "driver",
        json!({"csi": {"driver": "late.example.com", "volumeHandle": "x"}}),
    );
    world.bind_pvc(
        "ebs",
        json!({"awsElasticBlockStore": {"volumeID": "vol-1"}}),
    );
    world.bind_pvc_to_disk("stolen");
    world.bind_pvc("stolen", json!({"claimRef": {"uid": "another"}}));

    for (claim, text) in [
        ("none", "the PersistentVolumeClaim shop/none does not exist"),
        ("secret", "the Secret vault/login does not exist"),
        ("driver", "late.example.com is not registered"),
        (
            "ebs",
            "kubernetes.io/aws-ebs is migrated to it and there is no in-tree fallback",
        ),
        ("stolen", "pv-stolen is not bound to"),
    ] {
        let error = world
            .mount_expecting_error(&world.create_pod_with_pvcs(claim, &[claim]))
            .await;
        assert_error(&error, text, true);
        let kind = match claim {
            "driver" | "ebs" => ErrorKind::PluginAbsent,
            _ => ErrorKind::NotReady,
        };
        assert_eq!(error.kind(), kind, "{error}");
    }
    assert_eq!(world.take_calls(), [""; 0]);
}

#[tokio::test]
async fn a_secret_that_the_node_may_not_read_is_reported_as_a_missing_role_binding() {
    let world = World::new().await;
    let secret = json!({"name": "login", "namespace": "vault"});
    world.bind_pvc_to_disk("data");
    world.bind_pvc("data", json!({"csi": {"nodeStageSecretRef": secret}}));
    world.api.state().forbids = Some("secrets");

    let error = world
        .mount_expecting_error(&world.create_pod_with_pvcs("a", &["data"]))
        .await;

    assert_error(&error, "the namespace vault lacks a RoleBinding", true);
    assert_eq!(error.kind(), ErrorKind::Forbidden);
}

#[tokio::test]
async fn an_invalid_use_of_a_volume_is_a_permanent_error() {
    let world = World::new().await;
    world.bind_pvc_to_disk("data");
    world.api.create_or_patch(
        CSIDRIVER_PATH,
        json!({"spec": {"volumeLifecycleModes": ["Persistent"]}}),
    );
    let inline = json!({"volumes": [{"name": "v", "csi": {"driver": DRIVER}}]});
    let as_block_device = json!({
        "volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": "data"}}],
        "containers": [{"name": "main", "volumeDevices": [{"name": "v"}]}],
    });

    assert_error(
        &world
            .mount_expecting_error(&world.create_pod("a", inline))
            .await,
        "lacks Ephemeral",
        false,
    );
    assert_error(
        &world
            .mount_expecting_error(&world.create_pod("b", as_block_device))
            .await,
        "move it to volumeMounts",
        false,
    );
}

#[tokio::test]
async fn the_volume_mode_is_checked_for_each_name_of_a_shared_claim() {
    let world = World::new().await;
    world.bind_pvc_to_disk("data");
    let claim = json!({"claimName": "data"});
    let spec = json!({
        "volumes": [
            {"name": "first", "persistentVolumeClaim": claim},
            {"name": "second", "persistentVolumeClaim": claim},
        ],
        "containers": [{"name": "main", "volumeDevices": [{"name": "second"}]}],
    });

    let volumes = world
        .pods()
        .mount_volumes(&world.create_pod("a", spec))
        .await
        .unwrap();

    // The two names share one mount, so both fail.
    assert_eq!(volumes.failed().len(), 2);
    assert_error(
        volumes.failed()[1].error(),
        "move it to volumeMounts",
        false,
    );
}

#[tokio::test]
async fn an_ephemeral_volume_rejects_a_claim_that_the_pod_does_not_own() {
    let world = World::new().await;
    world.bind_pvc_to_disk("a-v");
    let pod = world.create_pod("a", json!({"volumes": [{"name": "v", "ephemeral": {}}]}));

    assert_error(
        &world.mount_expecting_error(&pod).await,
        "was not created for this pod",
        true,
    );
}

#[tokio::test]
async fn a_volume_of_an_unmigrated_plugin_is_left_to_the_caller() {
    let world = World::new().await;
    world
        .api
        .create_or_patch("/version", json!({"gitVersion": "v1.25.3"}));
    world.bind_pvc("px", json!({"portworxVolume": {"volumeID": "1"}}));

    let volumes = world.mount(&world.create_pod_with_pvcs("a", &["px"])).await;

    assert_eq!(volumes.others(), ["px"]);
}

#[tokio::test]
async fn explicit_controller_settings_override_the_api_servers_version() {
    let mut world = World::new().await;
    world.bind_pvc("px", json!({"portworxVolume": {"volumeID": "1"}}));
    let pod = world.create_pod_with_pvcs("a", &["px"]);
    assert_error(
        &world.mount_expecting_error(&pod).await,
        "is migrated to it",
        true,
    );

    world
        .restart_with(|node| node.migration(Controller::for_release(25)))
        .await;

    assert_eq!(world.mount(&pod).await.others(), ["px"]);
}

#[tokio::test]
async fn two_volumes_of_one_claim_share_one_mount() {
    let world = World::new().await;
    world.bind_pvc_to_disk("data");
    let volume = |name, read_only| json!({"name": name, "persistentVolumeClaim": {"claimName": "data", "readOnly": read_only}});
    let pod = world.create_pod(
        "a",
        json!({"volumes": [volume("ro", true), volume("rw", false)]}),
    );

    let volumes = world.mount(&pod).await;

    assert!(
        world
            .driver
            .script()
            .storage
            .last_request(PUBLISH)
            .contains("readonly: false")
    );
    assert_eq!(world.take_calls(), [STAGE, PUBLISH]);
    let read_only = Vec::from_iter(volumes.mounted().iter().map(|volume| volume.is_read_only()));
    assert_eq!(read_only, [true, false]);
}

#[tokio::test]
async fn a_repeated_mount_needs_neither_the_driver_nor_the_api_server() {
    let mut world = World::new().await;
    world.bind_pvc_to_disk("data");
    let pod = world.create_pod_with_pvcs("a", &["data"]);
    let first = world.mount(&pod).await;
    world.take_calls();
    world.api.state().is_down = true;
    world.restart().await;

    assert_eq!(world.mount(&pod).await, first);

    assert_eq!(world.take_calls(), [""; 0]);
}

#[tokio::test]
async fn a_lost_mount_is_repaired() {
    let world = World::new().await;
    world.bind_pvc_to_disk("data");
    let pod = world.create_pod_with_pvcs("a", &["data"]);
    let volumes = world.mount(&pod).await;
    world.take_calls();

    fs::remove_file(volumes.mounted()[0].path()).unwrap();
    let _ = world.mount(&pod).await;

    assert_eq!(world.take_calls(), [UNPUBLISH, STAGE, PUBLISH]);
}

#[tokio::test]
async fn an_inline_volume_is_repaired_without_being_deleted() {
    let world = World::new().await;
    let pod = world.create_pod(
        "a",
        json!({"volumes": [{"name": "v", "csi": {"driver": DRIVER}}]}),
    );
    let volumes = world.mount(&pod).await;
    world.take_calls();

    fs::remove_file(volumes.mounted()[0].path()).unwrap();
    let _ = world.mount(&pod).await;

    assert_eq!(world.take_calls(), [PUBLISH]);
}

#[tokio::test]
async fn a_node_that_starts_without_an_api_server_can_unmount() {
    let mut world = World::new().await;
    world.bind_pvc_to_disk("data");
    let _ = world
        .mount(&world.create_pod_with_pvcs("a", &["data"]))
        .await;
    world.api.state().is_down = true;
    world.restart().await;

    // If the driver has not been discovered yet, this fails and is retried in the background.
    let _ = world.pods().unmount_volumes("uid-a").await;

    eventually_async("the pod is released", || world.pods().uids().is_empty()).await;
    assert!(world.driver.script().storage.is_idle());
}

#[tokio::test]
async fn republishing_continues_after_the_csidriver_is_recreated() {
    let world = World::new().await;
    world
        .api
        .create_or_patch(CSIDRIVER_PATH, json!({"spec": {"requiresRepublish": true}}));
    world.bind_pvc_to_disk("data");
    let pod = world.create_pod_with_pvcs("a", &["data"]);
    let volumes = world.mount(&pod).await;

    let object = world.api.state().objects.remove(CSIDRIVER_PATH).unwrap();
    fs::remove_file(volumes.mounted()[0].path()).unwrap();
    assert_error(
        &world.mount_expecting_error(&pod).await,
        "no longer exists",
        true,
    );
    let calls_before = world.driver.call_count(PUBLISH);
    world.api.create_or_patch(CSIDRIVER_PATH, object);

    let has_resumed = || world.driver.call_count(PUBLISH) > calls_before + 2;
    eventually_async("the volume is published again", has_resumed).await;
}

/// Returns a stopped node that has mounted a volume whose driver requires republishing.
async fn stopped_world_requiring_republish() -> (World, Pod) {
    let mut world = World::new().await;
    let spec = json!({"spec": {"requiresRepublish": true}});
    world.api.create_or_patch(CSIDRIVER_PATH, spec);
    world.bind_pvc_to_disk("data");
    let pod = world.create_pod_with_pvcs("a", &["data"]);
    let _ = world.mount(&pod).await;
    world.stop().await;
    world.take_calls();
    (world, pod)
}

#[tokio::test]
async fn republishing_continues_after_a_restart_if_the_pods_record_cannot_be_written() {
    let (mut world, pod) = stopped_world_requiring_republish().await;
    make_writes_fail(&world.path("pod-records/uid-a.json"));

    world.start();

    eventually_async("the volume is republished", || {
        world.driver.call_count(PUBLISH) > 2
    })
    .await;
    assert_eq!(world.mount(&pod).await.mounted().len(), 1);
}

#[tokio::test]
async fn republishing_continues_after_a_restart_without_the_volumes_record() {
    let (mut world, _) = stopped_world_requiring_republish().await;
    let record = world.volume_record_path();
    fs::remove_file(&record).unwrap();

    world.start();

    eventually_async("the volume is republished", || {
        world.driver.call_count(PUBLISH) > 2
    })
    .await;
    assert!(record.exists());
}

#[tokio::test]
async fn republishing_stops_if_the_record_lists_a_volume_that_was_unmounted() {
    let (mut world, pod) = stopped_world_requiring_republish().await;
    let file = world.path("pod-records/uid-a.json");
    let outdated_record = fs::read(&file).unwrap();
    world.start();
    world.node.ready().await.unwrap();
    world.pods().unmount_volumes(pod.uid()).await.unwrap();
    world.stop().await;
    fs::write(&file, outdated_record).unwrap();

    world.start();

    let has_stopped = || {
        fs::read_to_string(&file)
            .unwrap()
            .contains(r#""republish": false"#)
    };
    eventually_async("the republishing has stopped", has_stopped).await;
    assert!(!world.path("pods/uid-a").exists());
}

#[tokio::test]
async fn a_failed_unmount_is_retried_automatically_after_a_restart() {
    let mut world = World::new().await;
    world.bind_pvc_to_disk("data");
    let _ = world
        .mount(&world.create_pod_with_pvcs("a", &["data"]))
        .await;
    world.inject_failure(UNSTAGE);
    let error = world.pods().unmount_volumes("uid-a").await.unwrap_err();
    assert_error(
        &error,
        "volume data: disk.example.com: NodeUnstageVolume",
        true,
    );

    world.restart().await;
    world.clear_failures();

    eventually_async("the pod is released", || world.pods().uids().is_empty()).await;
    assert!(world.driver.script().storage.is_idle());
}

#[tokio::test]
async fn a_volume_is_republished_with_a_new_token_and_stays_mounted_if_that_fails() {
    let world = World::new().await;
    let spec = json!({"requiresRepublish": true, "tokenRequests": [{"audience": "vault"}]});
    world
        .api
        .create_or_patch(CSIDRIVER_PATH, json!({"spec": spec}));
    world.bind_pvc_to_disk("data");
    let volumes = world
        .mount(&world.create_pod_with_pvcs("a", &["data"]))
        .await;

    world.inject_failure(PUBLISH);
    eventually_async("two republishes have failed", || {
        world.driver.call_count(PUBLISH) >= 3
    })
    .await;

    assert!(
        !world
            .driver
            .script()
            .storage
            .last_request(PUBLISH)
            .contains("token-number-1\\")
    );
    assert!(
        world
            .driver
            .script()
            .storage
            .last_request(PUBLISH)
            .contains("token-number-")
    );
    assert!(!world.take_calls().contains(&UNPUBLISH));
    assert!(
        volumes.mounted()[0]
            .path()
            .with_file_name("vol_data.json")
            .exists()
    );
}

#[tokio::test]
async fn no_secret_or_token_reaches_a_record_or_an_error() {
    let world = World::new().await;
    world.api.create_or_patch(
        CSIDRIVER_PATH,
        json!({"spec": {"tokenRequests": [{"audience": ""}]}}),
    );
    let secret = json!({"data": {"password": "aHVudGVyMg=="}});
    world
        .api
        .create_or_patch("/api/v1/namespaces/shop/secrets/login", secret);
    world.bind_pvc_to_disk("data");
    let source = json!({"nodePublishSecretRef": {"name": "login"}});
    world.bind_pvc(
        "data",
        json!({"csi": source, "mountOptions": ["key=swordfish"]}),
    );
    let _ = world
        .mount(&world.create_pod_with_pvcs("a", &["data"]))
        .await;
    let status = nodeplug_wire::tonic::Status::internal("hunter2 swordfish token-number-2");
    world
        .driver
        .edit(|script| drop(script.failing.insert(PUBLISH, status)));

    let mut error_and_records = world
        .mount_expecting_error(&world.create_pod_with_pvcs("b", &["data"]))
        .await
        .to_string();

    for dir in ["volumes", "pod-records"] {
        for file in fs::read_dir(world.path(dir)).unwrap() {
            error_and_records += &fs::read_to_string(file.unwrap().path()).unwrap();
        }
    }
    assert!(
        error_and_records.contains("[redacted]") && error_and_records.contains("vol-data"),
        "{error_and_records}"
    );
    for secret in ["hunter2", "swordfish", "token-number"] {
        assert!(!error_and_records.contains(secret), "{error_and_records}");
    }
}

#[tokio::test]
async fn a_damaged_record_is_left_alone_until_it_is_repaired() {
    let mut world = World::new().await;
    world.bind_pvc_to_disk("data");
    let _ = world
        .mount(&world.create_pod_with_pvcs("a", &["data"]))
        .await;
    world.stop().await;
    let file = world.path("pod-records/uid-a.json");
    let valid_record = fs::read(&file).unwrap();
    fs::write(&file, "{").unwrap();
    world.start();

    let error = world.pods().unmount_volumes("uid-a").await.unwrap_err();
    assert_error(&error, "uid-a.json is damaged", true);
    assert!(world.node.warnings().contains(&error.to_string()));

    fs::write(&file, valid_record).unwrap();
    world.pods().unmount_volumes("uid-a").await.unwrap();
    assert!(world.driver.script().storage.is_idle());
}

#[tokio::test]
async fn a_pod_whose_record_was_deleted_is_still_unmounted() {
    let mut world = World::new().await;
    world.bind_pvc_to_disk("data");
    let _ = world
        .mount(&world.create_pod_with_pvcs("a", &["data"]))
        .await;
    world.stop().await;
    fs::remove_file(world.path("pod-records/uid-a.json")).unwrap();
    world.start();

    assert!(world.pods().uids().contains("uid-a"));
    world.pods().unmount_volumes("uid-a").await.unwrap();

    assert!(world.driver.script().storage.is_idle());
}

#[tokio::test]
async fn names_cannot_escape_the_root_directory() {
    let world = World::new().await;
    let pod = world.create_pod(
        "a",
        json!({"volumes": [{"name": "..", "csi": {"driver": DRIVER}}]}),
    );

    assert_error(
        &world.mount_expecting_error(&pod).await,
        "is not a valid directory name",
        false,
    );
    let error = world.pods().unmount_volumes("../a").await.unwrap_err();
    assert_error(&error, "letters, digits and hyphens", false);
}
