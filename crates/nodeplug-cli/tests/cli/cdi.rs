//! The CDI files that `nodeplug run --cdi-dir` writes. `volumes/podman.rs` tests them with Podman.

use std::fs;

use nodeplug_testkit::disks::{fill_disk, mount_small_disk};
use nodeplug_testkit::isolation::in_namespaces;
use nodeplug_testkit::{Process, Script};
use nodeplug_wire::proto::device::CdiDevice;
use serde_json::{Value, json};

use crate::devices::allocate;
use crate::fixture::{CommandOutput, Root};

/// The CDI file of a device plugin, which defines `nodeplug.test/gpu=0`.
pub(crate) const VENDOR_SPEC: &str = "cdiVersion: 0.5.0
kind: nodeplug.test/gpu
containerEdits: {env: [SHARED=yes]}
devices:
  - {name: 0, containerEdits: {env: [GPU=0]}}
  - {name: 1, containerEdits: {env: [GPU=1]}}
";

fn start_host(root: &Root, cdi_dir: &Root) -> Process {
    let dir = cdi_dir.path("");
    root.start_host(&format!("--with-samples --cdi-dir {}", dir.display()))
}

/// Reads the CDI files that the host has written.
fn read_specs(cdi_dir: &Root) -> Vec<Value> {
    let mut specs = Vec::new();
    for entry in fs::read_dir(cdi_dir.path("")).unwrap().flatten() {
        if entry.file_name().to_string_lossy().starts_with("nodeplug-") {
            specs.push(serde_json::from_slice(&fs::read(entry.path()).unwrap()).unwrap());
        }
    }
    specs
}

/// Allocates the only device of a plugin. `edit` sets up the plugin's response to `Allocate`.
pub(crate) fn allocate_gpu(root: &Root, edit: impl FnOnce(&mut Script)) -> CommandOutput {
    let script = Script::device("example.com/gpu").devices(1).with(edit);
    let _plugin = root.serve("gpu.sock", script);
    root.run("device allocate example.com/gpu --owner a --wait 60s -o json")
}

pub(crate) fn add_cdi_device(script: &mut Script) {
    let name = "nodeplug.test/gpu=0".into();
    script.allocation.cdi_devices.push(CdiDevice { name });
}

#[track_caller]
fn assert_includes_the_vendors_device(edit: impl FnOnce(&mut Script)) {
    let (root, cdi_dir) = (Root::new(), Root::new());
    cdi_dir.write("vendor.yaml", VENDOR_SPEC.replace("0.5.0", "0.6.0"));
    let _host = start_host(&root, &cdi_dir);

    allocate_gpu(&root, edit).succeeds();

    let spec = read_specs(&cdi_dir).remove(0);
    let env = &spec["devices"][0]["containerEdits"]["env"];
    assert_eq!(*env, json!(["SHARED=yes", "GPU=0", "IDS=0"]));
    assert_eq!(spec["cdiVersion"], "0.6.0");
}

#[test]
fn a_cdi_device_in_the_allocate_response_is_included() {
    assert_includes_the_vendors_device(add_cdi_device);
}

#[test]
fn a_cdi_device_in_an_annotation_is_included() {
    assert_includes_the_vendors_device(|script| {
        let annotations = &mut script.allocation.annotations;
        annotations.insert("cdi.k8s.io/gpu".into(), "nodeplug.test/gpu=0".into());
    });
}

#[test]
fn a_cdi_device_that_no_file_defines_fails_the_request() {
    let (root, cdi_dir) = (Root::new(), Root::new());
    let _host = start_host(&root, &cdi_dir);

    allocate_gpu(&root, add_cdi_device).fails(1, "nodeplug.test/gpu=0");

    assert!(read_specs(&cdi_dir).is_empty());
}

#[test]
fn a_cdi_file_is_removed_once_the_vendors_spec_is_deleted() {
    let (root, cdi_dir) = (Root::new(), Root::new());
    let vendor_file = cdi_dir.write("vendor.yaml", VENDOR_SPEC);
    let mut host = start_host(&root, &cdi_dir);
    allocate_gpu(&root, add_cdi_device).succeeds();
    host.kill();
    fs::remove_file(vendor_file).unwrap();

    let _host = start_host(&root, &cdi_dir);

    root.wait_for_warning("nodeplug.test/gpu=0");
    assert!(read_specs(&cdi_dir).is_empty());
}

#[test]
fn a_cdi_directory_restored_from_a_backup_is_brought_up_to_date() {
    let (root, cdi_dir) = (Root::new(), Root::new());
    let _host = start_host(&root, &cdi_dir);
    let only_file = || {
        let mut files = fs::read_dir(cdi_dir.path("")).unwrap();
        files.next().unwrap().unwrap().path()
    };
    allocate(&root, "--owner old --wait 60s").succeeds();
    let (old_file, old_content) = (only_file(), fs::read(only_file()).unwrap());
    root.run("device release --owner old").succeeds();
    allocate(&root, "--owner new").succeeds();
    let new_file = only_file();
    fs::remove_file(&new_file).unwrap();
    fs::write(&old_file, old_content).unwrap();

    root.run("device release --owner other").succeeds();

    assert!(new_file.exists() && !old_file.exists());
}

#[test]
fn a_file_that_is_overwritten_is_written_again() {
    let (root, cdi_dir) = (Root::new(), Root::new());
    let _host = start_host(&root, &cdi_dir);
    allocate(&root, "--owner a --wait 60s").succeeds();
    let before = read_specs(&cdi_dir);
    for entry in fs::read_dir(cdi_dir.path("")).unwrap() {
        fs::write(entry.unwrap().path(), "{}").unwrap();
    }

    root.run("device release --owner other").succeeds();

    assert_eq!(read_specs(&cdi_dir), before);
}

#[test]
fn a_restart_without_cdi_dir_removes_the_cdi_files() {
    let (root, cdi_dir) = (Root::new(), Root::new());
    let mut host = start_host(&root, &cdi_dir);
    allocate(&root, "--owner a --wait 60s").succeeds();
    host.kill();

    let _host = root.start_host("");

    assert!(read_specs(&cdi_dir).is_empty());
}

/// Sets up a host on which the owner `a` has a CDI file, and the owner `b` has a device but no disk
/// space for its file.
fn start_host_with_full_cdi_dir() -> (Process, Root, Root, fs::File) {
    let (root, cdi_dir) = (Root::new(), Root::new());
    mount_small_disk(&cdi_dir.path(""));
    let host = start_host(&root, &cdi_dir);
    allocate(&root, "--owner a --wait 60s").succeeds();
    let filler = fill_disk(&cdi_dir.path(""));
    allocate(&root, "--owner b").fails(1, "No space left");
    (host, root, cdi_dir, filler)
}

#[test]
#[ignore = "needs namespaces: run scripts/cluster-tests"]
fn a_release_removes_its_cdi_file_on_a_full_disk() {
    in_namespaces(|| {
        let (_host, root, cdi_dir, _filler) = start_host_with_full_cdi_dir();

        root.run("device release --owner a").succeeds();

        for spec in read_specs(&cdi_dir) {
            let name = spec["devices"][0]["name"].as_str().unwrap();
            assert!(name.starts_with("b-"), "{name}");
        }
    });
}

#[test]
#[ignore = "needs namespaces: run scripts/cluster-tests"]
fn the_host_starts_when_the_cdi_directorys_disk_is_full() {
    in_namespaces(|| {
        let (mut host, root, cdi_dir, _filler) = start_host_with_full_cdi_dir();
        host.kill();

        let _host = start_host(&root, &cdi_dir);

        root.wait_for_warning("No space left");
    });
}
