//! A volume gets the requested name, size and settings, or the request fails.

use super::*;

#[test]
fn volume_names_sent_to_the_driver_differ_in_their_first_24_characters() {
    let node = Node::new();

    node.create("paperless-ngx-homeoffice_data", "");
    node.create("paperless-ngx-homeoffice_media", "");

    let names = Vec::from_iter(node.storage().volumes.into_keys());
    assert_ne!(names[0][..24], names[1][..24]);
}

#[test]
fn a_new_volume_that_is_smaller_than_requested_is_deleted() {
    let node = Node::new();
    node.driver
        .edit(|script| script.storage.max_capacity = Some(1000));

    node.run_volume_command(&format!("create data --driver {DRIVER} --size 1Gi"))
        .fails(1, "only 1000 bytes");

    assert!(node.storage().volumes.is_empty());
    assert_eq!(node.list_entry(), Value::Null);
}

#[test]
fn an_expansion_below_the_requested_size_fails() {
    let node = Node::with_volume();
    node.driver
        .edit(|script| script.storage.max_capacity = Some(1 << 30));

    node.run_volume_command("expand data --size 2Gi")
        .fails(1, "reports only");
}

#[test]
fn a_mounted_volume_is_not_expanded_if_the_driver_expands_only_offline() {
    let mut node = Node::with_volume();
    node.upgrade_driver(|script| script.storage.expands_only_offline = true);
    node.mount("a");

    node.run_volume_command("expand data --size 2Gi")
        .fails(1, "unmount it first");

    node.run_volume_command("unmount data --owner a").succeeds();
    assert!(!node.take_calls().contains(&"ControllerExpandVolume"));
    node.run_volume_command("expand data --size 2Gi").succeeds();
}

#[test]
fn the_fstype_parameter_of_a_storage_class_sets_the_file_system_type() {
    let node = Node::new();

    node.create("data", "--parameter csi.storage.k8s.io/fstype=xfs");

    let storage = node.storage();
    assert!(storage.last_request(CREATE).contains(r#"fs_type: "xfs""#));
    assert!(!storage.last_request(CREATE).contains("csi.storage.k8s.io"));
}

#[test]
fn a_reserved_parameter_that_would_have_no_effect_is_refused() {
    let node = Node::new();

    for (flags, advice) in [
        ("node-stage-secret-name=a", "secrets file"),
        ("fs-type=xfs", "check its spelling"),
        ("fstype=xfs --fs-type ext4", "specify only one"),
    ] {
        node.run_volume_command(&format!(
            "create data --driver {DRIVER} --parameter csi.storage.k8s.io/{flags}"
        ))
        .fails(1, advice);
    }
}
