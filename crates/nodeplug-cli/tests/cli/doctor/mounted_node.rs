//! Tests of `doctor` on a node's file system under `--host-root`, with no kubelet and no cluster.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::os::unix::net::UnixListener;
use std::process::Command;

use nodeplug_testkit::{FakePlugin, Script};
use tonic::Status;

use super::{assert_findings, doctor, healthy_plugins, unconfirmed_plugins};
use crate::fixture::{CommandOutput, NODEPLUG, Root};

const GOOD_PLUGIN: &str = "example.com/good";

/// A node with one working plugin. The kubelet's root is the k0s path, behind an absolute symlink.
struct Node {
    plugins: Vec<FakePlugin>,
    root: Root,
    host_root: Root,
}

impl Node {
    fn new() -> Self {
        let host = empty_host_root();
        for dir in ["plugins_registry", "plugins", "device-plugins"] {
            fs::create_dir_all(host.path("data/kubelet").join(dir)).unwrap();
        }
        fs::create_dir_all(host.path("var/lib/k0s")).unwrap();
        symlink("/data/kubelet", host.path("var/lib/k0s/kubelet")).unwrap();

        let node = Self {
            plugins: Vec::new(),
            root: Root::at(host.path("data/kubelet").to_str().unwrap()),
            host_root: host,
        };
        node.with_plugin("good", Script::device(GOOD_PLUGIN))
    }

    /// Serves a plugin on the socket `file`, which is relative to the registry.
    fn with_plugin(mut self, file: &str, script: Script) -> Self {
        self.plugins.push(self.root.serve(file, script));
        self
    }

    fn with_stale_socket(self, file: &str) -> Self {
        let socket = self.root.path("plugins_registry").join(file);
        drop(UnixListener::bind(&socket).unwrap());
        crate::fixture::wait_until_stale(&socket);
        self
    }

    /// Runs `doctor`, and asserts that it called neither `NotifyRegistrationStatus` nor
    /// `ListAndWatch` on any plugin.
    #[track_caller]
    fn run_doctor(&self) -> CommandOutput {
        let host_root_path = self.host_root.path("");
        let output = doctor(&format!(
            "--host-root {} --kubeconfig /no/cluster",
            host_root_path.display()
        ));

        for plugin in &self.plugins {
            assert!(
                plugin.registration_results().is_empty(),
                "{:?}",
                plugin.path()
            );
            assert_eq!(plugin.call_count("ListAndWatch"), 0, "{:?}", plugin.path());
        }
        output
    }

    /// Runs `doctor` and asserts its findings and exit status. Also asserts that [`GOOD_PLUGIN`] is
    /// the only plugin without a finding.
    #[track_caller]
    fn assert_finds(&self, expected: &[&str]) {
        let output = self.run_doctor();
        assert_findings(&output, expected);
        assert_eq!(unconfirmed_plugins(&output), [GOOD_PLUGIN]);
        assert_eq!(healthy_plugins(&output), [""; 0]);

        let has_error = expected.iter().any(|line| line.starts_with("error"));
        assert_eq!(output.code, i32::from(has_error), "{output:?}");
    }
}

/// Creates a node's file system with its own `proc`, so that `doctor` does not see this machine's
/// processes.
fn empty_host_root() -> Root {
    let host_root = Root::new();
    fs::create_dir_all(host_root.path("proc/1")).unwrap();
    host_root
}

#[test]
fn with_no_kubelet_a_responding_plugin_is_unconfirmed() {
    Node::new().assert_finds(&[]);
}

#[test]
fn with_no_kubelet_the_report_is_incomplete() {
    let node = Node::new();
    let flags = format!(
        "--host-root {} --kubeconfig /no/cluster",
        node.host_root.path("").display()
    );

    let output = CommandOutput::run(Command::new(NODEPLUG).arg("doctor").args(flags.split(' ')));

    let output = output
        .succeeds()
        .prints("found no kubelet")
        .prints("Incomplete: no findings");
    assert!(!output.stdout.contains("No problem"), "{output:?}");
}

#[test]
fn a_root_whose_kubelet_has_stopped_is_an_error() {
    let node = Node::new();
    fs::create_dir(node.root.path("pod-resources")).unwrap();
    node.assert_finds(&["error kubelet-down the kubelet"]);
}

#[test]
fn the_microk8s_root_is_expanded_and_its_full_path_counts_towards_the_length_limit() {
    let host_root = empty_host_root();
    let root = "var/snap/microk8s/common/var/lib/kubelet";
    fs::create_dir_all(host_root.path("proc/20")).unwrap();
    host_root.write(
        "proc/20/cmdline",
        "/snap/kubelite\0--kubelet-args-file=/args\0",
    );
    host_root.write("proc/20/environ", "SNAP_COMMON=/var/snap/microk8s/common\0");
    host_root.write(
        "args",
        "--root-dir=${SNAP_COMMON}/var/lib/kubelet\n--hostname-override=worker-1\n",
    );
    fs::create_dir_all(host_root.path(root).join("plugins_registry")).unwrap();
    // The socket's path has 112 bytes under the MicroK8s root, and 86 under /var/lib/kubelet.
    let socket = "a-long-namespace-name.cephfs.csi.example.com-reg.sock";
    let _driver = Root::at(host_root.path(root).to_str().unwrap()).serve(socket, Script::csi("a"));
    fs::create_dir_all(host_root.path("var/lib")).unwrap();
    symlink(format!("/{root}"), host_root.path("var/lib/kubelet")).unwrap();

    let output = doctor(&format!(
        "--host-root {} --kubeconfig /no/cluster",
        host_root.path("").display()
    ));

    assert_eq!(output.json()["node"], "worker-1");
    assert_eq!(output.json()["findings"][0]["code"], "socket-path-too-long");
}

#[test]
fn a_registry_directory_too_deep_to_scan_makes_the_report_inconclusive() {
    let node = Node::new();
    fs::create_dir_all(node.root.path("plugins_registry/1/2/3/4/5/6/7/8/9")).unwrap();
    assert_eq!(node.run_doctor().code, 2);
}

#[test]
fn an_endpoint_that_belongs_to_another_driver_is_an_error() {
    let other = "/var/lib/k0s/kubelet/plugins/other";
    let endpoint = Script::csi("other").failing("GetInfo", Status::unimplemented(""));
    Node::new()
        .with_plugin("../plugins/other", endpoint)
        .with_plugin("misdirected", Script::csi("a").endpoint(other))
        .assert_finds(&["error wrong-endpoint misdirected"]);
}

#[test]
fn the_root_is_reported_as_the_node_sees_it() {
    let report = Node::new().run_doctor().succeeds().json();
    assert_eq!(report["root"], "/var/lib/k0s/kubelet");
}

#[test]
fn a_cluster_that_cannot_be_reached_is_skipped() {
    let report = Node::new().run_doctor().succeeds().json();
    assert_eq!(report["skipped"][0]["subject"], "the cluster");
}

#[test]
fn exits_with_status_2_if_no_root_is_found() {
    let host_root = empty_host_root();
    doctor(&format!("--host-root {}", host_root.path("").display())).fails(2, "--root-dir");
}

#[test]
fn exits_with_status_2_if_the_root_has_no_registry() {
    let root = Root::new();
    doctor(&format!("--root-dir {}", root.path("").display())).fails(2, "cannot read");
}

#[test]
fn a_plugin_in_the_legacy_directory_is_unwatched() {
    Node::new()
        .with_plugin("../plugins/legacy", Script::csi("legacy"))
        .assert_finds(&["error unwatched-directory legacy"]);
}

#[test]
fn a_device_plugin_under_a_moved_root_is_unwatched() {
    Node::new()
        .with_plugin(
            "../device-plugins/misplaced",
            Script::device("example.com/misplaced"),
        )
        .assert_finds(&["error unwatched-directory misplaced"]);
}

#[test]
fn a_socket_with_no_listener_is_stale() {
    Node::new()
        .with_stale_socket("stale")
        .assert_finds(&["error stale-socket stale"]);
}

#[test]
fn a_plugin_that_does_not_answer_get_info_is_reported_as_hanging() {
    Node::new()
        .with_plugin("hung-plugin", Script::csi("a").hanging("GetInfo"))
        .assert_finds(&["error plugin-hangs hung-plugin"]);
}

#[test]
fn a_driver_that_does_not_answer_node_get_info_is_reported_as_hanging() {
    Node::new()
        .with_plugin("slow-node", Script::csi("a").hanging("NodeGetInfo"))
        .assert_finds(&["error plugin-hangs slow-node"]);
}

#[test]
fn a_socket_of_another_api_is_a_warning() {
    let other_api = Script::csi("a").failing("GetInfo", Status::unimplemented(""));
    Node::new()
        .with_plugin("other-api", other_api)
        .assert_finds(&["warning not-a-registration-socket other-api"]);
}

#[test]
fn a_stock_tonic_server_rejects_the_kubelets_authority() {
    Node::new()
        .with_plugin(
            "tonic",
            Script::csi("a").with(|script| script.is_stock_tonic = true),
        )
        .assert_finds(&["error authority-rejected tonic"]);
}

#[test]
fn a_path_that_the_kubelet_cannot_dial_is_too_long() {
    let long = "x".repeat(90);
    Node::new()
        .with_plugin(&long, Script::csi("a"))
        .assert_finds(&[&format!("error socket-path-too-long {long}")]);
}

#[test]
fn two_plugins_with_one_name_are_a_warning() {
    Node::new()
        .with_plugin("twin-1", Script::csi("twin"))
        .with_plugin("twin-2", Script::csi("twin"))
        .assert_finds(&["warning duplicate-name twin"]);
}

#[test]
fn an_endpoint_path_that_exists_only_in_the_container_is_unreachable() {
    Node::new()
        .with_plugin("container-only", Script::csi("a").endpoint("/csi/csi.sock"))
        .assert_finds(&["error endpoint-unreachable container-only"]);
}

#[test]
fn a_misspelt_type_is_unknown() {
    Node::new()
        .with_plugin("misspelt-type", Script::new("csi", "a", "1.0.0"))
        .assert_finds(&["error unknown-type misspelt-type"]);
}

#[test]
fn a_drivers_name_with_an_underscore_is_invalid() {
    Node::new()
        .with_plugin("with-underscore", Script::csi("a_"))
        .assert_finds(&["error invalid-name with-underscore"]);
}

#[test]
fn a_version_of_another_plugin_type_is_unsupported() {
    Node::new()
        .with_plugin("csi-version", Script::new("DRAPlugin", "a", "1.0.0"))
        .assert_finds(&["error unsupported-version csi-version"]);
}

#[test]
fn an_empty_node_id_is_invalid() {
    Node::new()
        .with_plugin("empty-node-id", Script::csi("a").node_id(""))
        .assert_finds(&["error invalid-node-info empty-node-id"]);
}

#[test]
fn a_flexvolume_driver_that_is_not_executable_is_broken() {
    let node = Node::new();
    let dir = node
        .host_root
        .path("usr/libexec/kubernetes/kubelet-plugins/volume/exec/acme~flex");
    fs::create_dir_all(&dir).unwrap();
    fs::write(dir.join("flex"), "#!/bin/sh\n").unwrap();

    node.assert_finds(&["error flex-driver-broken flex"]);
}

#[test]
fn hanging_plugins_do_not_hide_other_findings() {
    // If `doctor` probed the three hanging plugins one at a time, it would exceed its deadline.
    Node::new()
        .with_plugin("a", Script::csi("a").hanging("GetInfo"))
        .with_plugin("b", Script::csi("b").hanging("NodeGetInfo"))
        .with_plugin("c", Script::csi("c").hanging("NodeGetInfo"))
        .with_plugin("d", Script::csi("d_"))
        .with_stale_socket("e")
        .assert_finds(&[
            "error plugin-hangs a",
            "error plugin-hangs b",
            "error plugin-hangs c",
            "error invalid-name d",
            "error stale-socket e",
        ]);
}

#[test]
fn host_facts_are_printed_even_if_a_socket_name_is_not_utf8() {
    let node = Node::new();
    let name = OsStr::from_bytes(b"stale-\xff");
    drop(UnixListener::bind(node.root.path("plugins_registry").join(name)).unwrap());

    let flags = format!(
        "--host-facts --host-root {}",
        node.host_root.path("").display()
    );
    let output = doctor(&flags)
        .succeeds()
        .prints(GOOD_PLUGIN)
        .prints("stale-");

    assert_eq!(output.json()["sockets"].as_array().unwrap().len(), 2);
}
