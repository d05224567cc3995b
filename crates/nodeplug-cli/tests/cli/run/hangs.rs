//! A path into a hung mount affects only what depends on that path.

use std::fs;
use std::os::unix::fs::symlink;

use nodeplug_testkit::isolation::in_namespaces;
use nodeplug_testkit::{HungMount, Process, Script, eventually, http_get, usage};

use crate::fixture::{Root, metrics_address};

const HUNG_MOUNT_HINT: &str = "look for a mount that hangs";

/// Asserts that a new plugin registers, `status` responds, and SIGTERM stops the host cleanly.
#[track_caller]
fn assert_host_still_works(root: &Root, mut host: Process) {
    let _other = root.serve("other", Script::csi("other"));
    root.wait_for_state("other", "registered");
    assert_eq!(host.terminate(), Some(0));
}

#[test]
#[ignore = "needs namespaces: run scripts/cluster-tests"]
fn a_new_symlink_into_a_hung_mount_causes_a_warning() {
    in_namespaces(|| {
        let root = Root::new();
        let hung = HungMount::mount_at(root.path("hung"));
        let host = root.start_host("");

        symlink(hung.join("a.sock"), root.path("plugins_registry/link")).unwrap();

        assert!(
            root.wait_for_warning(HUNG_MOUNT_HINT)
                .contains("plugins_registry/link")
        );
        assert_host_still_works(&root, host);
    });
}

#[test]
#[ignore = "needs namespaces: run scripts/cluster-tests"]
fn scanning_many_hung_symlinks_uses_few_threads() {
    in_namespaces(|| {
        let root = Root::new();
        let hung = HungMount::mount_at(root.path("hung"));
        let registry = root.path("plugins_registry");
        fs::create_dir(&registry).unwrap();
        for name in (0..200).map(|index| index.to_string()) {
            symlink(hung.join(&name), registry.join(name)).unwrap();
        }

        let host = root.start_host("");

        root.wait_for_warning(HUNG_MOUNT_HINT);
        let threads = usage::thread_count(host.id());
        assert!(threads < 20, "{threads}");
        assert_host_still_works(&root, host);
    });
}

#[test]
#[ignore = "needs namespaces: run scripts/cluster-tests"]
fn a_socket_that_replaces_a_hung_symlink_is_registered() {
    in_namespaces(|| {
        let root = Root::new();
        let hung = HungMount::mount_at(root.path("hung"));
        let _host = root.start_host("");
        let link = root.path("plugins_registry/a");
        symlink(hung.join("a.sock"), &link).unwrap();
        root.wait_for_warning(HUNG_MOUNT_HINT);

        fs::remove_file(link).unwrap();
        let _plugin = root.serve("a", Script::csi("a"));

        root.wait_for_state("a", "registered");
        eventually("the warning is gone", || root.warnings().is_empty());
    });
}

#[test]
#[ignore = "needs namespaces: run scripts/cluster-tests"]
fn a_hung_endpoint_fails_only_its_own_plugin() {
    in_namespaces(|| {
        let root = Root::new();
        let hung = HungMount::mount_at(root.path("hung"));
        let host = root.start_host("");

        let _plugin = root.serve("a", Script::csi("a").endpoint(hung.join("csi.sock")));

        let plugin = root.wait_for_state("a", "failed");
        assert!(
            plugin["error"].as_str().unwrap().contains(HUNG_MOUNT_HINT),
            "{plugin}"
        );
        assert_host_still_works(&root, host);
    });
}

#[test]
#[ignore = "needs namespaces: run scripts/cluster-tests"]
fn a_hung_flexvolume_executable_fails_only_its_own_driver() {
    in_namespaces(|| {
        let root = Root::new();
        let hung = HungMount::mount_at(root.path("hung"));
        let dir = root.path("volumeplugins/v~a");
        fs::create_dir_all(&dir).unwrap();
        symlink(hung.join("a"), dir.join("a")).unwrap();

        let host = root.start_host("--with-samples");

        let driver = root.wait_for_state("v/a", "failed");
        assert!(
            driver["error"].as_str().unwrap().contains(HUNG_MOUNT_HINT),
            "{driver}"
        );
        root.wait_for_state("example.com/bind", "registered");
        assert_host_still_works(&root, host);
    });
}

#[test]
#[ignore = "needs namespaces: run scripts/cluster-tests"]
fn a_hung_flexvolume_directory_causes_a_warning() {
    in_namespaces(|| {
        let root = Root::new();
        let _hung = HungMount::mount_at(root.path("volumeplugins"));

        let host = root.start_host("");

        assert!(
            root.wait_for_warning(HUNG_MOUNT_HINT)
                .contains("volumeplugins")
        );
        assert_host_still_works(&root, host);
    });
}

#[test]
#[ignore = "needs namespaces: run scripts/cluster-tests"]
fn a_root_that_hangs_at_startup_is_an_error() {
    in_namespaces(|| {
        let root = Root::new();
        let _hung = HungMount::mount_at(root.path(""));

        root.run("run").fails(1, HUNG_MOUNT_HINT);
        root.run("status").fails(2, HUNG_MOUNT_HINT);
    });
}

/// Starts a host that scans every second instead of watching, because mounting over a directory
/// causes no inotify event. Returns the process and the address of its health probes.
fn start_polling_host(root: &Root) -> (Process, String) {
    let host = root.start_host("--max-watches 0 --metrics-address 127.0.0.1:0");
    let address = metrics_address(&host);
    (host, address)
}

fn expect_readiness(address: &str, status: u16) {
    eventually(&format!("/readyz says {status}"), || {
        http_get(address, "/readyz").0 == status
    });
}

#[test]
#[ignore = "needs namespaces: run scripts/cluster-tests"]
fn a_root_that_starts_to_hang_fails_readiness_but_not_liveness_or_sigterm() {
    in_namespaces(|| {
        let root = Root::new();
        let (mut host, address) = start_polling_host(&root);

        let _hung = HungMount::mount_at(root.path(""));

        expect_readiness(&address, 503);
        host.wait_for_log(HUNG_MOUNT_HINT);
        assert_eq!(http_get(&address, "/healthz").0, 200);
        assert_eq!(host.terminate(), Some(0));
        host.wait_for_log("cannot remove the control socket");
    });
}

#[test]
#[ignore = "needs namespaces: run scripts/cluster-tests"]
fn discovery_resumes_once_the_registry_responds_again() {
    in_namespaces(|| {
        let root = Root::new();
        let (host, address) = start_polling_host(&root);
        let hung = HungMount::mount_at(root.path("plugins_registry"));
        root.wait_for_warning(HUNG_MOUNT_HINT);

        drop(hung);

        expect_readiness(&address, 200);
        assert_host_still_works(&root, host);
    });
}
