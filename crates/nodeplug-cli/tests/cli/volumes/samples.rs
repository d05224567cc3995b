//! Tests of the sample driver's volumes, used as the README describes.

use std::fs;
use std::os::unix::fs::MetadataExt;

use nodeplug_testkit::isolation::in_namespaces;

use super::*;

/// Starts a host with the samples, and creates `data`.
pub(super) fn start_host_with_sample_volume(root: &Root) -> Process {
    let host = root.spawn("run --with-samples");
    root.run("volume create data --driver csi.example.com --wait 60s")
        .succeeds();
    host
}

/// Mounts `data`, and returns the target path.
pub(super) fn mount(root: &Root, flags: &str) -> PathBuf {
    root.run(&format!("volume mount data {flags}"))
        .succeeds()
        .stdout
        .trim_end()
        .into()
}

#[test]
fn an_unprivileged_user_can_use_a_volume() {
    let root = Root::new();
    // If the test runs as the root user, run the host as `nobody`, because a test must not mount
    // outside a namespace.
    let mut command = root.command("run --with-samples");
    if rustix::process::geteuid().is_root() {
        const NOBODY: u32 = 65534;
        let program = root.path("nodeplug");
        // Copy the binary with `cp`. If this process opened the copy, a child that another test
        // forks would inherit the descriptor, and the kernel refuses to run a file that is open for
        // writing.
        let mut copy = std::process::Command::new("cp");
        CommandOutput::run(copy.arg(crate::fixture::NODEPLUG).arg(&program)).succeeds();
        std::os::unix::fs::chown(root.path(""), Some(NOBODY), Some(NOBODY)).unwrap();
        command = std::process::Command::new("setpriv");
        command
            .args(["--reuid=65534", "--regid=65534", "--clear-groups"])
            .arg(program);
        command
            .args(["run", "--with-samples", "--root-dir"])
            .arg(root.path(""));
    }
    let _host = Process::spawn(&mut command);
    root.run("volume create data --driver csi.example.com --wait 60s")
        .succeeds();

    fs::write(mount(&root, "--owner a").join("note"), "hello").unwrap();
    root.run("volume unmount data --owner a").succeeds();

    assert!(mount(&root, "--owner b").join("note").exists());
}

#[test]
#[ignore = "mounts: run scripts/cluster-tests"]
fn the_root_user_gets_bind_mounts_that_outlive_the_host() {
    in_namespaces(|| {
        let root = Root::new();
        let mut host = start_host_with_sample_volume(&root);
        let writable = mount(&root, "--owner a");
        let read_only = mount(&root, "--owner b --read-only");
        fs::write(writable.join("note"), "hello").unwrap();

        host.kill();
        assert!(!writable.is_symlink());
        assert_eq!(fs::metadata(read_only.join("note")).unwrap().size(), 5);
        assert!(fs::write(read_only.join("note"), "").is_err());

        let _host = start_host_with_sample_volume(&root);
        for owner in ["a", "b"] {
            root.run(&format!("volume unmount data --owner {owner} --wait 60s"))
                .succeeds();
        }
        root.run("volume remove data").succeeds();
        let mounts = fs::read_to_string("/proc/self/mountinfo").unwrap();
        assert!(
            !mounts.contains(root.path("").to_str().unwrap()),
            "{mounts}"
        );
    });
}

#[test]
#[ignore = "mounts: run scripts/cluster-tests"]
fn a_mount_that_somebody_has_unmounted_is_repaired() {
    in_namespaces(|| {
        let root = Root::new();
        let _host = start_host_with_sample_volume(&root);
        let path = mount(&root, "--owner a");
        fs::write(path.join("note"), "hello").unwrap();

        rustix::mount::unmount(&path, rustix::mount::UnmountFlags::empty()).unwrap();

        assert!(mount(&root, "--owner a").join("note").exists());
    });
}
