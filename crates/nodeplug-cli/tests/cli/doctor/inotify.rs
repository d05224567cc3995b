//! Tests of the inotify findings. They need their own mount namespace and limits.

use std::fs;
use std::process::Command;

use nodeplug_testkit::isolation::in_namespaces;
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};

use super::assert_findings;
use crate::fixture::Root;

const DOCTOR: &str = "doctor -o json --kubeconfig /no/cluster";

#[test]
#[ignore = "needs namespaces: run scripts/cluster-tests"]
fn a_mount_in_the_registry_is_a_warning() {
    in_namespaces(|| {
        let root = Root::new();
        let volume = root.path("plugins_registry/volume");
        fs::create_dir_all(&volume).unwrap();
        let mount = Command::new("mount")
            .args(["-t", "tmpfs", "none"])
            .arg(&volume)
            .status();
        assert!(mount.unwrap().success());
        // A host that starts after the mount always warns about it too, and `doctor` must not
        // report it twice.
        let _host = root.start_host("");
        let status = root.run("status -o json").succeeds().json();
        assert!(
            status["warnings"][0]
                .as_str()
                .unwrap()
                .ends_with("mount point")
        );

        assert_findings(
            &root.run(DOCTOR).succeeds(),
            &["warning mount-in-registry volume"],
        );
    });
}

#[test]
#[ignore = "needs namespaces: run scripts/cluster-tests"]
fn inotify_watches_are_a_warning_near_the_limit_and_an_error_at_the_limit() {
    in_namespaces(|| {
        let root = Root::new();
        let _host = root.start_host("");
        let watches = inotify::init(CreateFlags::CLOEXEC).unwrap();
        for index in 0..200 {
            let dir = root.path(index.to_string());
            fs::create_dir(&dir).unwrap();
            inotify::add_watch(&watches, dir, WatchFlags::CREATE).unwrap();
        }

        for (limit, severity) in [("220", "warning"), ("200", "error")] {
            // This limit belongs to the test's own user namespace.
            fs::write("/proc/sys/user/max_inotify_watches", limit).unwrap();
            let expected = format!("{severity} inotify-limit fs.inotify.max_user_watches");
            assert_findings(&root.run(DOCTOR), &[&expected]);
        }
    });
}
