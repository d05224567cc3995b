//! Tests of moving a volume to another host, and of preparing a host for its uninstallation.

use super::*;

#[test]
fn a_moved_volume_keeps_its_settings_and_neither_host_deletes_it() {
    for format in ["json", "yaml"] {
        let (old, new) = (Node::new(), Node::new());
        old.create(
            "data",
            "--size 1Gi --fs-type xfs --mount-flag noatime --mode 0750",
        );
        let before = old.inspect("data");
        let saved = old
            .run_volume_command(&format!("inspect data -o {format}"))
            .succeeds()
            .stdout;

        old.run_volume_command("forget data").succeeds();
        let file = new.root.write("saved", saved);
        new.run_volume_command(&format!("import data --file {file}"))
            .succeeds();

        let after = new.inspect("data");
        for key in [
            "handle",
            "attributes",
            "capacity",
            "fsType",
            "mountFlags",
            "mode",
        ] {
            assert!(
                !before[key].is_null() && before[key] == after[key],
                "{key}: {before} {after}"
            );
        }
        new.run_volume_command("remove data").succeeds();
        assert_eq!([old.take_calls(), new.take_calls()].concat(), [CREATE]);
    }
}

#[test]
fn a_mounted_volume_is_not_forgotten() {
    let node = Node::with_volume();
    node.mount("a");

    node.run_volume_command("forget data").fails(1, "mounted");
}

#[test]
fn a_persistent_volume_is_imported() {
    let node = Node::new();
    let text = format!(
        "apiVersion: v1\nkind: PersistentVolume\nmetadata: {{name: pv}}\nspec:\n  mountOptions: [noatime]\n  \
         csi: {{driver: {DRIVER}, volumeHandle: disk-7, volumeAttributes: {{share: /a}}}}\n"
    );
    let misspelled = node.root.write(
        "bad.yaml",
        text.replace("volumeAttributes", "volumeAtributes"),
    );
    node.run_volume_command(&format!("import data --file {misspelled}"))
        .fails(2, "did you mean volumeAttributes?");

    let misplaced = node
        .root
        .write("bad.yaml", format!("{text}  readOnly: true\n"));
    node.run_volume_command(&format!("import data --file {misplaced}"))
        .fails(2, "put it under spec.csi");

    let file = node.root.write("pv.yaml", text);
    node.run_volume_command(&format!("import data --file {file}"))
        .succeeds();
    node.mount("a");

    let storage = node.storage();
    for expected in ["disk-7", r#""share": "/a""#, "noatime"] {
        assert!(storage.last_request(STAGE).contains(expected), "{expected}");
    }
}

#[test]
fn a_password_in_a_mount_flag_is_not_exported_and_has_to_be_given_again() {
    let node = Node::new();
    node.create("data", "--mount-flag password=hunter2");
    let saved = node.inspect("data").to_string();
    assert!(!saved.contains("hunter2"), "{saved}");
    node.run_volume_command("forget data").succeeds();

    let file = node.root.write("saved", saved);

    node.run_volume_command(&format!("import data --file {file}"))
        .fails(2, "--mount-flag");
}

#[test]
fn list_all_finds_a_forgotten_volume() {
    let root = Root::new();
    let _host = root.start_host("--with-samples");
    root.wait_for_state("csi.example.com", "registered");
    root.run("volume create known").succeeds();
    let handle = root.run("volume create lost -o json").succeeds().json()["handle"].take();
    root.run("volume forget lost").succeeds();

    let unknown = root
        .run("volume list --driver csi.example.com --all -o json")
        .succeeds()
        .json()["unknown"]
        .take();

    assert_eq!(unknown.as_array().unwrap().len(), 1);
    assert_eq!(unknown[0]["handle"], handle);
}

#[test]
fn unmount_all_unmounts_every_owner_of_every_volume_and_deletes_nothing() {
    let node = Node::with_volume();
    node.create("other", "");
    node.mount("a");
    node.mount("b");
    node.run_volume_command("mount other --owner c").succeeds();

    node.run_volume_command("unmount --all").succeeds();

    assert!(node.storage().is_idle());
    assert_eq!(node.storage().volumes.len(), 2);
}

#[test]
fn unmount_all_fails_while_a_mount_that_has_no_record_is_in_the_root() {
    nodeplug_testkit::isolation::in_namespaces(|| {
        let node = Node::new();
        let stray = node.root.path("stray");
        std::fs::create_dir(&stray).unwrap();
        nodeplug_testkit::lab::run_command(&format!("mount -t tmpfs none {}", stray.display()));

        node.run_volume_command("unmount --all")
            .fails(1, "stray\" is still mounted");

        nodeplug_testkit::lab::run_command(&format!("umount {}", stray.display()));
    });
}

#[test]
fn inspect_redacts_the_parameters_that_are_secrets_and_no_others() {
    let node = Node::new();
    node.create(
        "data",
        "--parameter adminKey=hunter2 --parameter credentials=hunter3 --parameter bypass=false",
    );

    let parameters = node.inspect("data")["parameters"].take();

    assert!(!parameters.to_string().contains("hunter"), "{parameters}");
    assert_eq!(parameters["bypass"], "false");
}
