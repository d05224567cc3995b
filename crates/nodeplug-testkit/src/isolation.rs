//! Runs a test inside private namespaces, where it can mount file systems or use a real Kubernetes
//! cluster. Also locates the programs that tests run.
//!
//! A multi-threaded process cannot enter a user namespace. So the test binary re-executes itself
//! under a wrapper command, such as `unshare`, and selects only the current test. The test's body
//! runs only in that child process.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

/// This environment variable is set in the child process.
const CHILD_MARKER_VAR: &str = "NODEPLUG_TEST_INSIDE";

/// Runs `body` in a fresh lab, which is a single-node Kubernetes cluster in private namespaces.
/// `options` are passed to `scripts/kube-lab`.
pub fn in_lab(options: &[&str], body: impl FnOnce()) {
    in_lab_with(options, &[], body);
}

/// Like [`in_lab`], with environment variables for the script.
pub fn in_lab_with(options: &[&str], env_vars: &[(&str, &str)], body: impl FnOnce()) {
    let mut lab = Command::new(repository_root().join("scripts/kube-lab"));
    lab.args(options).envs(env_vars.iter().copied());
    rerun_under(lab, body);
}

/// Runs `body` beside a real Docker engine, in the private namespaces of `scripts/docker-lab`.
pub fn in_docker_lab(body: impl FnOnce()) {
    rerun_under(
        Command::new(repository_root().join("scripts/docker-lab")),
        body,
    );
}

/// Runs `body` in new user and mount namespaces, so that its mounts and per-user limits are
/// private.
pub fn in_namespaces(body: impl FnOnce()) {
    let mut unshare = Command::new("unshare");
    unshare.args(["--user", "--map-root-user", "--mount"]);
    rerun_under(unshare, body);
}

/// Runs `body` in a new mount namespace as the real root user, who may mount block devices.
pub fn in_mount_namespace(body: impl FnOnce()) {
    let mut unshare = Command::new("unshare");
    unshare.arg("--mount");
    rerun_under(unshare, body);
}

fn rerun_under(mut wrapper: Command, body: impl FnOnce()) {
    if env::var_os(CHILD_MARKER_VAR).is_some() {
        body();
        return;
    }

    let thread = std::thread::current();
    let test = match thread.name() {
        None | Some("main") => panic!("call this from the thread that is named after the test"),
        Some(name) => name,
    };
    let output = wrapper
        .env(CHILD_MARKER_VAR, "1")
        .arg(env::current_exe().unwrap())
        .args([test, "--exact", "--include-ignored"])
        .output()
        .unwrap();

    let text = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{text}");
    // The test harness also exits successfully when the name matches no test, so check that one
    // test ran.
    assert!(text.contains("1 passed"), "{text}");
}

/// Returns the root directory of the source tree.
pub fn repository_root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

/// Returns the path of one of this project's binaries, from the same build as the running
/// executable.
pub fn workspace_binary_path(name: &str) -> PathBuf {
    let current_exe = env::current_exe().unwrap();
    let current_exe_dir = current_exe.parent().unwrap();
    current_exe_dir.with_file_name(name)
}

/// Returns a command for a third-party program in the `NODEPLUG_TEST_PROGRAMS` directory.
pub fn external_program(name: &str) -> Command {
    let dir = env::var_os("NODEPLUG_TEST_PROGRAMS")
        .expect("set NODEPLUG_TEST_PROGRAMS; see docs/testing.md");
    Command::new(Path::new(&dir).join(name))
}
