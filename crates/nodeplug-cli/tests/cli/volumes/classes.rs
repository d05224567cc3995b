//! Tests of `run --classes`.

use serde_json::json;

use super::*;

pub(super) const CLASS: &str = "\
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: nas
provisioner: disk.example.com
";
const SECRET: &str = "\
apiVersion: v1
kind: Secret
metadata: {name: login, namespace: storage}
stringData: {password: hunter2}
";
const SECRET_PARAMETERS: &str = "\
parameters:
  pool: fast
  csi.storage.k8s.io/fstype: xfs
  csi.storage.k8s.io/node-stage-secret-name: login
  csi.storage.k8s.io/node-stage-secret-namespace: storage
mountOptions: [noatime]
";

/// Returns a node that serves the engines, and whose directory of classes has this file.
pub(super) fn node_with_classes(text: &str) -> Node {
    let root = Root::new();
    std::fs::create_dir(root.path("classes")).unwrap();
    root.write("classes/nas.yaml", text);
    let flags = format!(
        "--classes {} --serve-volumes {}",
        root.path("classes").display(),
        root.path("engines.sock").display()
    );
    Node::in_root(root, &flags)
}

fn with_annotation(annotation: &str) -> String {
    CLASS.replace(
        "  name: nas\n",
        &format!("  name: nas\n  annotations:\n    {annotation}\n"),
    )
}

#[test]
fn each_setting_of_a_class_reaches_only_the_calls_that_need_it() {
    let node = node_with_classes(&format!("{CLASS}{SECRET_PARAMETERS}---\n{SECRET}"));

    node.engine_call("Create", &json!({"Name": "data", "Opts": {"class": "nas"}}))
        .unwrap();
    node.engine_call_ok("Mount", "a");

    let storage = node.storage();
    let (create, stage) = (storage.last_request(CREATE), storage.last_request(STAGE));
    assert!(
        create.contains(r#""pool": "fast""#) && !create.contains("csi.storage.k8s.io"),
        "{create}"
    );
    for expected in ["xfs", "noatime", "hunter2"] {
        assert!(stage.contains(expected), "{stage}");
    }
    for text in [
        create,
        storage.last_request(PUBLISH),
        &node.host.log(),
        &node.inspect("data").to_string(),
    ] {
        assert!(!text.contains("hunter2"), "{text}");
    }
    assert!(
        !String::from_utf8(node.read_record())
            .unwrap()
            .contains("hunter2")
    );
}

#[test]
fn a_changed_secret_is_used_without_a_restart() {
    let node = node_with_classes(&format!("{CLASS}{SECRET_PARAMETERS}"));
    node.root.write("classes/secret.yaml", SECRET);
    node.run_volume_command("create data --class nas")
        .succeeds();

    node.root
        .write("classes/secret.yaml", SECRET.replace("hunter2", "rotated"));
    node.mount("a");

    assert!(node.storage().last_request(STAGE).contains("rotated"));
}

#[test]
fn the_default_class_applies_unless_a_driver_is_named() {
    let node = node_with_classes(&with_annotation(
        r#"storageclass.kubernetes.io/is-default-class: "true""#,
    ));

    node.run_volume_command("create data").succeeds();
    node.create("plain", "");

    assert_eq!(node.inspect("data")["class"], "nas");
    assert_eq!(node.inspect("plain")["class"], Value::Null);
}

#[test]
fn a_mistake_in_a_class_names_the_file_and_the_nearest_key_and_changes_nothing() {
    let node = node_with_classes(CLASS);
    for (addition, expected) in [
        ("reclaimPolcy: Retain", "did you mean reclaimPolicy?"),
        ("reclaimPolicy: Keep", "Retain"),
        ("parameters:\n  reclaimPolicy: Retain", "indent it"),
        ("parameters: {mode: 0755}", "in quotes"),
        (
            "parameters: {csi.storage.k8s.io/fstyp: xfs}",
            "did you mean csi.storage.k8s.io/fstype?",
        ),
        ("parameters: {reclaimpolicy: Retain}", "indent it"),
        (
            "parameters: {nodeplug/host-id: a}",
            "under metadata.annotations",
        ),
        ("parameters: {reclaim-polcy: Retain}", "indent it"),
        ("allowedTopologies: [{reclaimPolicy: Retain}]", "indent it"),
        ("reclaimPolicy:", "has no value"),
        ("reclaimPolicy: Retain\nreclaimPolicy: Delete", "twice"),
        (
            "---\nreclaimPolicy: Retain # any kind of data",
            "has no kind",
        ),
        ("reclaimPolicy: Retain\n'reclaimPolicy': Delete", "twice"),
        ("parameters: [", "not valid YAML"),
    ] {
        node.root
            .write("classes/nas.yaml", format!("{CLASS}{addition}\n"));

        node.run_volume_command("create data --class nas")
            .fails(1, "nas.yaml")
            .fails(1, expected);
    }
    assert_eq!(node.take_calls(), [""; 0]);
    assert!(node.list_entry().is_null());
}

#[test]
fn a_misspelled_class_gets_the_nearest_name() {
    let node = node_with_classes(CLASS);

    node.run_volume_command("create data --class nsa")
        .fails(1, "did you mean nas?");
}

#[test]
fn a_broken_file_does_not_affect_a_class_in_another_file() {
    let node = node_with_classes(CLASS);
    node.root.write("classes/other.yaml", "a: [");

    node.run_volume_command("create data --class nas")
        .succeeds();

    node.run_volume_command("list")
        .succeeds()
        .prints("other.yaml");
}

#[test]
fn a_class_with_a_host_id_finds_its_data_after_the_root_is_lost() {
    let class = with_annotation("nodeplug/host-id: attic");
    let handles = [
        &class,
        &class,
        &class.replace("attic", "cellar"),
        CLASS,
        CLASS,
    ]
    .map(|class| {
        let node = node_with_classes(class);
        node.run_volume_command("create data --class nas")
            .succeeds();
        node.inspect("data")["handle"].take()
    });

    assert_eq!(handles[0], handles[1]);
    assert_ne!(handles[0], handles[2]);
    assert_ne!(handles[3], handles[4]);
}

#[test]
fn a_class_with_a_host_id_retains_its_volumes_by_default() {
    let node = node_with_classes(&with_annotation("nodeplug/host-id: attic"));

    node.run_volume_command("create data --class nas")
        .succeeds();

    assert_eq!(node.inspect("data")["reclaimPolicy"], "Retain");
}

#[test]
fn the_top_directory_gets_the_requested_mode() {
    use std::os::unix::fs::MetadataExt;
    let node = node_with_classes(CLASS);
    let uid = rustix::process::geteuid().as_raw();
    let options = json!({"class": "nas", "uid": uid.to_string(), "mode": "0710"});
    node.engine_call("Create", &json!({"Name": "data", "Opts": options}))
        .unwrap();

    let metadata = node.mount("a").metadata().unwrap();

    assert_eq!((metadata.uid(), metadata.mode() & 0o7777), (uid, 0o710));
}

#[test]
fn a_mistake_in_the_default_class_does_not_give_a_volume_without_a_class() {
    for annotation in [
        r#"storageclass.kubernetes.io/is-default-clas: "true""#,
        r#"storageclass.kubernetes.io/is-default-class: "Yes""#,
        r#"storageclass.kubernetes.io/is-default-class:"true""#,
        r#"snapshot.storage.kubernetes.io/is-default-class: "true""#,
        r#"is-default-class: "true""#,
        "reclaimPolicy: Retain",
        "reclaimPolcy: Retain",
        "host-id: attic",
        "hostId: attic",
        "storageclass.kubernetes.io/is-default-class:",
        r#"storageclass.kubernetes.io/is-default: "true""#,
        "a: b\n  host_id: attic",
        "a: b\n  reclaimpolicy: Retain",
    ] {
        let node = node_with_classes(&with_annotation(annotation));

        node.run_volume_command("create data")
            .fails(1, "nas.yaml is not valid");
    }
}

#[test]
fn a_stable_name_does_not_take_over_a_volume_that_was_imported_under_another_name() {
    let node = node_with_classes(&with_annotation("nodeplug/host-id: attic"));
    node.run_volume_command("create data --class nas")
        .succeeds();
    let file = node.root.write("saved", node.inspect("data").to_string());
    node.run_volume_command("forget data").succeeds();
    node.run_volume_command(&format!("import moved --file {file}"))
        .succeeds();

    node.run_volume_command("create data --class nas")
        .fails(1, "already has as moved");

    assert!(node.list_entry().is_null());
    node.run_volume_command("mount moved --owner a").succeeds();
}

#[test]
fn a_directory_that_is_named_after_the_claim_is_retained_and_differs_between_host_ids() {
    let template = "parameters: {subDir: '${pvc.metadata.namespace}/${pvc.metadata.name}'}\n";
    for (class, namespace) in [
        (CLASS.to_owned(), "default"),
        (with_annotation("nodeplug/host-id: attic"), "attic"),
    ] {
        let node = node_with_classes(&(class + template));

        node.run_volume_command("create data --class nas")
            .succeeds();

        assert_eq!(node.inspect("data")["reclaimPolicy"], "Retain");
        assert!(
            node.storage()
                .last_request(CREATE)
                .contains(&format!(r#"pvc/namespace": "{namespace}""#))
        );
    }
}

#[test]
fn a_clone_keeps_the_settings_that_override_its_sources_class() {
    let node = node_with_classes(&format!(
        "{CLASS}parameters: {{tier: slow, csi.storage.k8s.io/fstype: ext4}}\n"
    ));
    node.run_volume_command(
        "create data --class nas --parameter tier=fast --fs-type xfs --reclaim-policy Retain",
    )
    .succeeds();

    node.run_volume_command("create copy --from-volume data")
        .succeeds();

    let (source, copy) = (node.inspect("data"), node.inspect("copy"));
    for key in ["class", "parameters", "fsType", "reclaimPolicy"] {
        assert_eq!(source[key], copy[key], "{key}");
    }
}

#[test]
fn a_snapshot_class_with_the_policy_retain_prevents_an_ordinary_removal() {
    let node = node_with_classes(&format!(
        "{{kind: VolumeSnapshotClass, metadata: {{name: kept}}, driver: {DRIVER}, deletionPolicy: Retain}}"
    ));
    node.create("data", "");
    node.root
        .run("snapshot create monday --volume data")
        .succeeds();

    node.root
        .run("snapshot remove monday")
        .fails(1, "--delete-data");
    assert_eq!(node.storage().snapshots.len(), 1);

    node.root
        .run("snapshot remove monday --delete-data")
        .succeeds();
    assert!(node.storage().snapshots.is_empty());
}

#[test]
fn an_engines_mount_waits_for_a_secret_whose_file_system_is_late() {
    let node = node_with_classes(&format!("{CLASS}{SECRET_PARAMETERS}"));
    let secret = node.root.write("classes/secret.yaml", SECRET);
    node.run_volume_command("create data --class nas")
        .succeeds();
    std::fs::remove_file(secret).unwrap();

    let mount = node.send_engine_request("Mount", &json!({"Name": "data", "ID": "a"}));
    node.host.wait_for_log("retrying for up to");
    node.root.write("classes/secret.yaml", SECRET);

    assert_eq!(nodeplug_testkit::read_http_response(mount).unwrap().0, 200);
}

#[test]
fn an_import_with_an_unknown_class_is_refused() {
    let node = node_with_classes(CLASS);
    let options = json!({"handle": "a", "driver": DRIVER, "class": "absent"});

    let error = node
        .engine_call("Create", &json!({"Name": "data", "Opts": options}))
        .unwrap_err();

    assert!(error.contains("no StorageClass absent"), "{error}");
}

#[test]
fn a_copy_of_a_moved_volume_is_retained_and_gets_the_parameters_of_its_class() {
    let node = node_with_classes(&format!("{CLASS}parameters: {{server: attic}}\n"));
    node.run_volume_command("create data --class nas")
        .succeeds();
    let file = node.root.write("saved", node.inspect("data").to_string());
    node.run_volume_command("forget data").succeeds();
    node.run_volume_command(&format!("import data --file {file}"))
        .succeeds();
    node.root
        .run("snapshot create monday --volume data")
        .succeeds();

    for (name, source) in [
        ("clone", "--from-volume data"),
        ("restored", "--from-snapshot monday"),
    ] {
        node.run_volume_command(&format!("create {name} {source}"))
            .succeeds();

        let copy = node.inspect(name);
        assert_eq!(copy["reclaimPolicy"], "Retain");
        assert_eq!(copy["parameters"]["server"], "attic");
    }
}

#[test]
fn a_repeated_snapshot_request_can_protect_the_snapshot() {
    let node = node_with_classes(CLASS);
    node.create("data", "");
    node.root
        .run("snapshot create monday --volume data")
        .succeeds();
    let class = format!(
        "{{kind: VolumeSnapshotClass, metadata: {{name: kept}}, driver: {DRIVER}, deletionPolicy: Retain}}"
    );
    node.root.write("classes/kept.yaml", class);

    node.root
        .run("snapshot create monday --volume data --class kept")
        .succeeds();

    node.root
        .run("snapshot remove monday")
        .fails(1, "--delete-data");
}

#[test]
fn a_retained_volume_does_not_get_the_secret_of_another_class() {
    let node = node_with_classes(&format!(
        "{CLASS}{SECRET_PARAMETERS}reclaimPolicy: Retain\n---\n{SECRET}"
    ));
    let other = format!("{CLASS}{SECRET_PARAMETERS}---\n{SECRET}")
        .replace("login", "other")
        .replace("name: nas", "name: other");
    node.root.write("classes/other.yaml", other);
    node.run_volume_command("create data --class nas")
        .succeeds();
    node.run_volume_command("remove data").succeeds();

    node.run_volume_command("create data --class other")
        .fails(1, "its class cannot change");
}

#[test]
fn a_copy_never_has_the_stable_name_of_an_earlier_volume() {
    let node = node_with_classes(&with_annotation("nodeplug/host-id: attic"));
    node.run_volume_command("create data --class nas")
        .succeeds();
    node.root
        .run("snapshot create monday --volume data")
        .succeeds();

    for _ in 0..2 {
        node.run_volume_command("forget data").succeeds();
        node.run_volume_command("create data --class nas --from-snapshot monday")
            .succeeds();
    }

    assert_eq!(node.storage().volumes.len(), 3);
}

#[test]
fn an_empty_file_is_not_taken_for_the_absence_of_a_default_class() {
    for text in ["", "---\n", "# The class for the NAS\n"] {
        node_with_classes(text)
            .run_volume_command("create data")
            .fails(1, "nas.yaml: it is empty");
    }
}

const NAMED_AFTER_CLAIM: &str = "parameters: {subDir: '${pvc.metadata.name}'}\n";

#[test]
fn a_copy_does_not_get_the_directory_of_an_earlier_volume_of_its_name() {
    let node = node_with_classes(&format!("{CLASS}{NAMED_AFTER_CLAIM}"));
    let has_plain_name = || {
        node.storage()
            .last_request(CREATE)
            .contains(r#"pvc/name": "data""#)
    };
    node.run_volume_command("create data --class nas")
        .succeeds();
    assert!(has_plain_name());
    node.root
        .run("snapshot create monday --volume data")
        .succeeds();

    for flags in ["", "--class nas"] {
        node.run_volume_command("forget data").succeeds();
        node.run_volume_command(&format!("create data --from-snapshot monday {flags}"))
            .succeeds();

        assert!(!has_plain_name());
        assert!(
            node.storage()
                .last_request(CREATE)
                .contains(r#"pvc/name": "data-"#)
        );
    }
}

#[test]
fn removing_a_failed_creation_does_not_delete_a_directory_that_is_named_after_the_claim() {
    let node = node_with_classes(&format!("{CLASS}{NAMED_AFTER_CLAIM}"));
    node.fail_call(CREATE, tonic::Status::internal("no"));
    node.run_volume_command("create data --class nas")
        .fails(1, CREATE);
    node.take_calls();

    node.run_volume_command("remove data").succeeds();

    assert_eq!(node.take_calls(), [""; 0]);
}

#[test]
fn a_volume_from_an_imported_snapshot_gets_the_default_class_or_else_is_retained() {
    let default = with_annotation(r#"storageclass.kubernetes.io/is-default-class: "true""#);
    for (class, name) in [
        (default + "reclaimPolicy: Retain\n", json!("nas")),
        (CLASS.into(), Value::Null),
    ] {
        let node = node_with_classes(&class);
        node.create("source", "");
        node.root
            .run("snapshot create monday --volume source")
            .succeeds();
        let handle = node.storage().snapshots.keys().next().unwrap().clone();
        node.root.run("snapshot forget monday").succeeds();
        node.root
            .run(&format!(
                "snapshot import found --driver {DRIVER} --handle {handle}"
            ))
            .succeeds();

        node.run_volume_command("create data --from-snapshot found")
            .succeeds();

        node.root
            .run("snapshot remove found --delete-data")
            .fails(1, "it was imported");
        assert_eq!(node.inspect("data")["class"], name);
        assert_eq!(node.inspect("data")["reclaimPolicy"], "Retain");
    }
}

#[test]
fn a_copy_does_not_get_the_parameters_of_another_drivers_class() {
    let node = node_with_classes(CLASS);
    node.run_volume_command("create data --class nas")
        .succeeds();
    let file = node.root.write("saved", node.inspect("data").to_string());
    node.run_volume_command("forget data").succeeds();
    node.run_volume_command(&format!("import data --file {file}"))
        .succeeds();
    node.root.write(
        "classes/nas.yaml",
        CLASS.replace(DRIVER, "other.example.com"),
    );

    node.run_volume_command("create copy --from-volume data")
        .fails(1, "is for other.example.com");
}
