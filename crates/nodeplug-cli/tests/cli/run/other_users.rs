//! What the machine's other users can do to a host.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use nodeplug_testkit::Process;

use crate::fixture::{NODEPLUG, Root};

fn mode(path: &Path) -> u32 {
    fs::metadata(path).unwrap().permissions().mode() & 0o777
}

fn open_to_all(path: &Path) {
    fs::set_permissions(path, Permissions::from_mode(0o777)).unwrap();
}

#[test]
fn under_umask_zero_nothing_is_made_for_others_to_write_to() {
    let parent = Root::new();
    let root = Root::at(parent.path("a/root").to_str().unwrap());
    let script = r#"umask 0; exec "$0" run --with-samples --root-dir "$1""#;
    let mut command = Command::new("sh");
    let _host = Process::spawn(command.args(["-c", script, NODEPLUG]).arg(root.path("")));
    root.run("wait example.com/bind").ok();
    root.run("device allocate example.com/widget --owner a --wait 60s")
        .ok();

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
    assert_eq!(root.warnings(), Vec::<String>::new());
}

#[test]
fn a_directory_that_others_can_write_to_is_a_warning() {
    for name in [
        "",
        "plugins_registry",
        "device-plugins",
        "volumeplugins",
        "volumeplugins/v~a",
    ] {
        let root = Root::new();
        let dir = root.path(name);
        fs::create_dir_all(&dir).unwrap();
        open_to_all(&dir);

        let _host = root.host("");

        let dir = dir.to_str().unwrap().trim_end_matches('/');
        root.expect_warning(&format!("every user can write to {dir}"));
    }
}

#[test]
fn a_driver_that_others_can_write_to_is_a_warning() {
    let root = Root::new();
    let _host = root.host("--with-samples");
    root.expect("example.com/bind", "registered");
    let driver = root.path("volumeplugins/example.com~bind/bind");

    open_to_all(&driver);

    root.expect_warning(&format!("every user can write to {}", driver.display()));
}

#[test]
fn a_lock_on_the_root_itself_keeps_no_host_out() {
    let root = Root::new();
    let dir = File::open(root.path("")).unwrap();
    dir.lock().unwrap();

    let _host = root.host("--with-samples");

    root.expect("csi.example.com", "registered");
}
