//! Where a test runs: inside private namespaces, in which it may mount or use a real Kubernetes,
//! and beside which programs.
//!
//! A process with several threads cannot enter a user namespace. So the test program starts itself
//! again under a wrapper, for the one test, and the body runs only in that second process.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

/// This variable is set in the second process.
const INSIDE: &str = "NODEPLUG_TEST_INSIDE";

/// Runs `body` beside a fresh cluster. The options are those of `scripts/kube-lab`.
pub fn in_lab(options: &[&str], body: impl FnOnce()) {
    in_lab_with(options, &[], body);
}

/// Like [`in_lab`], with settings for the script's environment.
pub fn in_lab_with(options: &[&str], settings: &[(&str, &str)], body: impl FnOnce()) {
    let mut lab = Command::new(repository().join("scripts/kube-lab"));
    lab.args(options).envs(settings.iter().copied());
    rerun_under(lab, body);
}

/// Runs `body` with mounts and per-user limits of its own.
pub fn in_namespaces(body: impl FnOnce()) {
    let mut unshare = Command::new("unshare");
    unshare.args(["--user", "--map-root-user", "--mount"]);
    rerun_under(unshare, body);
}

/// Runs `body` with mounts of its own, as the real root user, who may mount disks.
pub fn in_mount_namespace(body: impl FnOnce()) {
    let mut unshare = Command::new("unshare");
    unshare.arg("--mount");
    rerun_under(unshare, body);
}

fn rerun_under(mut wrapper: Command, body: impl FnOnce()) {
    if env::var_os(INSIDE).is_some() {
        body();
        return;
    }

    let thread = std::thread::current();
    let test = match thread.name() {
        None | Some("main") => panic!("a test runs on a thread of its name"),
        Some(name) => name,
    };
    let output = wrapper
        .env(INSIDE, "1")
        .arg(env::current_exe().unwrap())
        .args([test, "--exact", "--include-ignored"])
        .output()
        .unwrap();

    let text = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{text}");
    // The harness also succeeds when the name matches no test.
    assert!(text.contains("1 passed"), "{text}");
}

/// The top directory of the source tree.
pub fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

/// One of this project's programs, from the build that an example belongs to.
pub fn own_program(name: &str) -> PathBuf {
    let example = env::current_exe().unwrap();
    let examples_dir = example.parent().unwrap();
    examples_dir.with_file_name(name)
}

/// A program that this project neither builds nor ships.
pub fn outside_program(name: &str) -> Command {
    let dir = env::var_os("NODEPLUG_TEST_PROGRAMS")
        .expect("set NODEPLUG_TEST_PROGRAMS; see docs/testing.md");
    Command::new(Path::new(&dir).join(name))
}
