//! A host is protected from the machine's other users.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use nodeplug_testkit::Process;

use crate::fixture::{CommandOutput, NODEPLUG, Root};

fn mode(path: &Path) -> u32 {
    fs::metadata(path).unwrap().permissions().mode() & 0o777
}

fn set_mode(path: &Path, mode: u32) {
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}

#[test]
fn the_run_command_creates_nothing_that_others_can_write_to_under_umask_zero() {
    let parent = Root::new();
    let root = Root::at(parent.path("a/root").to_str().unwrap());
    let script = r#"umask 0; exec "$0" run --with-samples --root-dir "$1" --cdi-dir "$1/cdi""#;
    let mut command = Command::new("sh");
    let _host = Process::spawn(command.args(["-c", script, NODEPLUG]).arg(root.path("")));
    root.run("wait example.com/bind").succeeds();
    root.run("device allocate example.com/widget --owner a --wait 60s")
        .succeeds();

    for (path, expected) in [
        ("..", 0o755),
        ("", 0o755),
        ("plugins_registry", 0o755),
        ("plugins", 0o755),
        ("device-plugins", 0o755),
        ("device-plugins/kubelet.sock", 0o700),
        ("volumeplugins", 0o755),
        ("volumeplugins/example.com~bind", 0o755),
        ("volumeplugins/example.com~bind/bind", 0o755),
        ("device-allocations.json", 0o600),
        ("nodeplug.lock", 0o600),
    ] {
        assert_eq!(mode(&root.path(path)), expected, "{path}");
    }
    root.run("wait csi.example.com").succeeds();
    root.run("volume create v --driver csi.example.com --size 1Mi")
        .succeeds();
    let mut find = Command::new("find");
    find.arg(root.path(""))
        .args(["-perm", "/022", "!", "-type", "l"]);
    assert_eq!(CommandOutput::run(&mut find).succeeds().stdout, "");
    assert_eq!(root.warnings(), Vec::<String>::new());
}

#[track_caller]
fn assert_run_refuses(root: &Root, world_writable: &Path) {
    let mut host = root.spawn("run");
    host.wait_for_log("every user can write to");
    let advice = format!("chmod o-w {}", world_writable.display());
    assert!(
        host.log().contains(advice.trim_end_matches('/')),
        "{}",
        host.log()
    );
    assert_eq!(host.wait(), Some(1));
}

#[test]
fn a_world_writable_record_or_mount_directory_is_refused() {
    for name in ["volumes", "pod-records", "target-links", "mounts", "pods"] {
        let root = Root::new();
        let dir = root.path(name);
        fs::create_dir_all(&dir).unwrap();
        set_mode(&dir, 0o777);

        assert_run_refuses(&root, &dir);
    }
}

#[test]
fn a_world_writable_cdi_directory_is_refused() {
    let (root, cdi_dir) = (Root::new(), Root::new());
    set_mode(&cdi_dir.path(""), 0o777);

    let mut host = root.spawn(&format!("run --cdi-dir {}", cdi_dir.path("").display()));

    host.wait_for_log("chmod o-w");
    assert_eq!(host.wait(), Some(1));
}

#[test]
fn a_world_writable_root_or_socket_directory_is_refused() {
    for name in ["", "plugins_registry", "device-plugins"] {
        let root = Root::new();
        let dir = root.path(name);
        fs::create_dir_all(&dir).unwrap();
        set_mode(&dir, 0o1777);

        assert_run_refuses(&root, &dir);
    }
}

/// Sets the permissions of `parent` to `mode`, and returns a root inside `parent`.
fn root_with_parent_mode(parent: &Root, mode: u32) -> Root {
    set_mode(&parent.path(""), mode);
    Root::at(parent.path("root").to_str().unwrap())
}

#[test]
fn a_root_that_anyone_can_replace_is_refused() {
    let parent = Root::new();
    assert_run_refuses(&root_with_parent_mode(&parent, 0o777), &parent.path(""));
}

#[test]
fn a_root_in_a_sticky_directory_is_accepted() {
    let parent = Root::new();
    let root = root_with_parent_mode(&parent, 0o1777);

    let _host = root.start_host("");

    assert_eq!(root.warnings(), Vec::<String>::new());
}

#[test]
fn a_world_writable_directory_added_later_causes_a_warning() {
    let root = Root::new();
    let _host = root.start_host("");
    let dir = root.path("plugins_registry/vendor");

    fs::create_dir(root.path("vendor")).unwrap();
    set_mode(&root.path("vendor"), 0o777);
    fs::rename(root.path("vendor"), &dir).unwrap();

    root.wait_for_warning(&format!("every user can write to {}", dir.display()));
}

/// A root with the driver `acme/disk`, which creates the file `ran` in the root when it runs.
fn root_with_driver() -> Root {
    let root = Root::new();
    let marker = root.path("ran");
    let script = format!("#!/bin/sh\n: >{marker:?}\necho '{{\"status\":\"Success\"}}'");
    let source = root.write("source", script);
    root.run(&format!("flex install acme/disk {source}"))
        .succeeds();
    root
}

#[test]
fn a_driver_that_anyone_can_change_is_not_run() {
    for path in [
        "volumeplugins",
        "volumeplugins/acme~disk",
        "volumeplugins/acme~disk/disk",
    ] {
        let root = root_with_driver();
        set_mode(&root.path(path), 0o1777);

        let output = root.run("flex call acme/disk init");

        let quoted = nodeplug_util::text::shell_quote(root.path(path).display());
        output.fails(1, &format!("chmod o-w {quoted}"));
        assert!(!root.path("ran").exists());
    }
}

#[test]
fn a_refused_driver_is_loaded_once_its_directory_is_protected() {
    let root = root_with_driver();
    set_mode(&root.path("volumeplugins"), 0o777);
    let _host = root.start_host("");
    assert!(!root.path("ran").exists());
    root.wait_for_state("acme/disk", "failed");

    set_mode(&root.path("volumeplugins"), 0o755);

    root.wait_for_state("acme/disk", "registered");
}

#[test]
fn the_check_command_creates_nothing_that_others_can_write_to_under_umask_zero() {
    let dir = Root::new();
    let plugin = r#"stat -c %a "$0" >root-mode"#;
    let script = r#"umask 0; exec "$0" check --junit report -- sh -c "$1" {root}"#;
    let mut command = Command::new("sh");
    command.args(["-c", script, NODEPLUG, plugin]);

    CommandOutput::run(command.current_dir(dir.path("")));

    assert_eq!(mode(&dir.path("report")), 0o644);
    assert_eq!(fs::read(dir.path("root-mode")).unwrap(), b"755\n");
}

#[test]
fn a_lock_on_the_root_directory_itself_does_not_block_the_host() {
    let root = Root::new();
    let dir = File::open(root.path("")).unwrap();
    dir.lock().unwrap();

    let _host = root.start_host("--with-samples");

    root.wait_for_state("csi.example.com", "registered");
}
