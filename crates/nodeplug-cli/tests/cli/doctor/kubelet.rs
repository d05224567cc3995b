//! Tests of how `doctor` finds a real kubelet, and which evidence of registration it gets from it.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;

use nodeplug_testkit::isolation::in_lab;
use nodeplug_testkit::lab::{self, KUBELET_ROOT, NODE};
use nodeplug_testkit::{Process, Script, eventually};
use serde_json::json;

use super::{assert_findings, doctor, healthy_plugins, unconfirmed_plugins};
use crate::fixture::{CommandOutput, NODEPLUG, Root};

const MOVED_ROOT: &str = "/var/lib/bigdisk";

fn wait_for_kubelet_in(root: &str) {
    eventually("the kubelet watches its registry", || {
        Root::at(root).path("plugins_registry").exists()
            && doctor("").json()["findings"] == json!([])
    });
}

/// Creates a root with an empty registry, as a Helm chart's `DirectoryOrCreate` hostPath does.
fn create_root_with_registry(dir: &str) -> Root {
    let root = Root::at(dir);
    fs::create_dir_all(root.path("plugins_registry")).unwrap();
    root
}

/// Replaces the lab's kubelet with one that `script` starts. The script gets the original command
/// line as `"$@"`.
fn replace_kubelet(script: &str) -> Process {
    let pid = lab::read_file("kubelet.pid");
    let command_line = fs::read_to_string(format!("/proc/{}/cmdline", pid.trim())).unwrap();
    lab::run_command("stop-kubelet");
    // The kubelet has made its root a mount point.
    lab::run_command(&format!("umount {KUBELET_ROOT}"));
    fs::remove_dir_all(KUBELET_ROOT).unwrap();

    let mut shell = Command::new("unshare");
    shell.args(["--mount", "bash", "-ec", script, "bash"]);
    Process::spawn(shell.args(command_line.split_terminator('\0')))
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn each_plugin_type_is_healthy_until_the_kubelet_hangs_or_stops() {
    in_lab(&["--kubelet"], || {
        let root = Root::at(KUBELET_ROOT);
        let _mocks = ["csi", "dra", "device --kubelet-socket --socket x.sock"].map(|mock| {
            let mock = root.spawn(&format!("mock {mock}"));
            mock.wait_for_log("registered");
            mock
        });
        let names = ["csi.example.com", "dra.example.com", "example.com/widget"];

        // The Node may not list the devices yet, which must not be reported as a problem.
        eventually("all are healthy", || {
            let output = doctor("");
            assert_eq!(output.json()["skipped"], json!([]));
            healthy_plugins(&output) == names
        });
        assert_findings(&doctor("").succeeds(), &[]);

        let pid = lab::read_file("kubelet.pid");
        lab::run_command(&format!("kill -STOP {}", pid.trim()));
        let output_while_hung = doctor("");
        lab::run_command(&format!("kill -CONT {}", pid.trim()));
        lab::run_command("stop-kubelet");

        for output in [output_while_hung, doctor(&format!("--node-name {NODE}"))] {
            assert_findings(&output, &["error kubelet-down the kubelet"]);
            assert_eq!(healthy_plugins(&output), [""; 0]);
            assert_eq!(unconfirmed_plugins(&output).len(), 3);
        }
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn a_recreated_registry_and_a_deleted_kubelet_socket_are_reported() {
    in_lab(&["--kubelet"], || {
        wait_for_kubelet_in(KUBELET_ROOT);
        let root = Root::at(KUBELET_ROOT);
        fs::remove_dir(root.path("plugins_registry")).unwrap();
        fs::create_dir(root.path("plugins_registry")).unwrap();
        fs::remove_file(root.path("device-plugins/kubelet.sock")).unwrap();

        let _dra = root.serve("a", Script::new("DRAPlugin", "a", "v1.DRAPlugin"));
        let _devices = root.serve("../device-plugins/b", Script::device("example.com/b"));

        assert_findings(
            &doctor(""),
            &[
                "error registry-not-watched plugins_registry",
                "error kubelet-socket-missing kubelet.sock",
                "error not-registered a",
                "error no-allocatable-devices b",
            ],
        );
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn a_plugin_type_disabled_by_a_nested_drop_in_is_reported() {
    in_lab(&["--kubelet"], || {
        fs::create_dir_all("/run/drop-ins/a/b").unwrap();
        let drop_in = json!({
            "apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration",
            "featureGates": {"DynamicResourceAllocation": false},
            // The kubelet loses the lab's empty list when it merges the two files.
            "enforceNodeAllocatable": ["none"],
        });
        fs::write("/run/drop-ins/a/b/c.conf", drop_in.to_string()).unwrap();
        lab::run_command("stop-kubelet");
        lab::run_command("start-kubelet --config-dir /run/drop-ins");

        let driver = Root::at(KUBELET_ROOT).spawn("mock dra");
        driver.wait_for_log("refused");

        assert_findings(&doctor(""), &["error plugin-type-disabled dra.example.com"]);
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn a_kubelet_with_another_name_and_no_arguments_is_found_in_its_moved_root() {
    in_lab(&["--kubelet"], || {
        // Like k3s, the process then shows only a title as its command line.
        let _kubelet = replace_kubelet(&format!(
            r#"printf 'k3s server' >/run/title
               nsenter --mount=/proc/1/ns/mnt mount --bind /run/title /proc/$$/cmdline
               exec nsenter --mount=/proc/1/ns/mnt "$@" --root-dir {MOVED_ROOT}"#
        ));
        wait_for_kubelet_in(MOVED_ROOT);
        let _chart = create_root_with_registry(KUBELET_ROOT).serve("chart", Script::csi("a"));

        let output = doctor(&format!("--node-name {NODE}"));

        assert_eq!(output.json()["root"], MOVED_ROOT);
        assert_findings(&output, &["error unwatched-directory chart"]);
        assert_eq!(
            output.json()["skipped"][0]["subject"],
            "the kubelet's configuration"
        );
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn a_containerized_kubelets_paths_are_resolved_in_its_mount_namespace() {
    in_lab(&["--kubelet"], || {
        // In its mount namespace, the kubelet uses the default root, which is `MOVED_ROOT` on the
        // node. The kubelet cannot see the node's files in `/run/hidden`.
        let _kubelet = replace_kubelet(&format!(
            r#"mkdir -p {MOVED_ROOT} {KUBELET_ROOT} /run/hidden
               mount --bind {MOVED_ROOT} {KUBELET_ROOT}
               mount -t tmpfs none /run/hidden
               exec "$@""#
        ));
        wait_for_kubelet_in(MOVED_ROOT);
        let root = Root::at(MOVED_ROOT);
        let _good = root.serve("good", Script::csi("good"));
        let _endpoint =
            create_root_with_registry("/run/hidden").serve("../csi.sock", Script::csi("hidden"));
        let _hidden = root.serve(
            "hidden",
            Script::csi("hidden").endpoint("/run/hidden/csi.sock"),
        );
        let _chart = create_root_with_registry(KUBELET_ROOT).serve("chart", Script::csi("chart"));
        lab::expect_csi_drivers(&["good"]);

        let output = doctor("");

        assert_eq!(healthy_plugins(&output), ["good"]);
        assert_findings(
            &output,
            &[
                "error endpoint-unreachable hidden",
                "error unwatched-directory chart",
            ],
        );
        output.prints(&format!("Mount {MOVED_ROOT}/plugins_registry"));
    });
}

/// Starts a mock in its own namespaces. Its root is the mount that `mount_args` describes, like a
/// pod's hostPath volume.
fn start_mock_in_container(mount_args: &str, mock_args: &str) -> Process {
    let script = format!(
        "mkdir -p /run/root; mount {mount_args} /run/root; exec {NODEPLUG} mock {mock_args} --root-dir /run/root"
    );
    let mock =
        Process::spawn(Command::new("unshare").args(["--mount", "--net", "sh", "-ec", &script]));
    mock.wait_for_log("waiting");
    mock
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn plugins_in_unwatched_directories_are_found_through_their_processes() {
    in_lab(&["--kubelet"], || {
        wait_for_kubelet_in(KUBELET_ROOT);
        fs::create_dir(MOVED_ROOT).unwrap();
        let volume = format!("--bind {MOVED_ROOT}");
        let _mocks = [
            start_mock_in_container(&volume, "csi --socket csi"),
            start_mock_in_container(&volume, "device --kubelet-socket --socket device"),
            start_mock_in_container("-t tmpfs none", "dra --socket dra"),
        ];
        // These plugins belong to another host, so they must not be reported.
        let other_root = Root::new();
        let _other_host = other_root.start_host("--with-samples");

        let expected =
            ["csi", "device", "dra"].map(|name| format!("error unwatched-directory {name}"));
        eventually("all three have their sockets", || {
            doctor("").json()["findings"].as_array().unwrap().len() == 3
        });

        let output = doctor("");
        assert_findings(&output, &expected.each_ref().map(String::as_str));
        output
            .prints(&format!("{MOVED_ROOT}/plugins_registry/csi"))
            .prints("inside its container");
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn the_kubelets_kubeconfig_is_the_fallback_and_its_paths_resolve_on_the_node() {
    in_lab(&["--kubelet"], || {
        // As with kubeadm, the kubeconfig names a symlink, whose target is absolute.
        fs::create_dir("/run/pki").unwrap();
        fs::copy(
            lab::file_path("certs/apiserver.crt"),
            "/run/pki/ca-2026.crt",
        )
        .unwrap();
        symlink("/run/pki/ca-2026.crt", "/run/pki/ca.crt").unwrap();
        let kubeconfig = lab::read_file("node.conf")
            .replace(&lab::file_path("certs/apiserver.crt"), "/run/pki/ca.crt");
        fs::write(lab::node_kubeconfig(), kubeconfig).unwrap();
        let _driver = Root::at(KUBELET_ROOT).serve("a", Script::csi("a"));
        lab::expect_csi_drivers(&["a"]);

        let pod_mount_setup =
            "mkdir -p /var/log/host; mount --rbind / /var/log/host; mount -t tmpfs none /run";
        let flags_with_kubeconfig = format!(
            "--host-root /var/log/host --kubeconfig /var/log/host{}",
            lab::node_kubeconfig()
        );
        for (setup, flags) in [
            ("true", ""),
            (pod_mount_setup, "--host-root /var/log/host"),
            (pod_mount_setup, &flags_with_kubeconfig),
        ] {
            let script = format!("{setup}; exec {NODEPLUG} doctor -o json {flags}");
            let mut shell = Command::new("unshare");
            shell
                .args(["--mount", "sh", "-ec", &script])
                .env("KUBECONFIG", "/dev/null");

            let output = CommandOutput::run(&mut shell).succeeds();

            assert_eq!(output.json()["skipped"], json!([]), "{flags}");
            assert_eq!(healthy_plugins(&output), ["a"]);
        }
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn the_node_object_of_another_machine_does_not_confirm_a_plugin() {
    in_lab(&["--kubelet"], || {
        let _driver = Root::at(KUBELET_ROOT).serve("a", Script::csi("a"));
        lab::expect_csi_drivers(&["a"]);
        lab::create(&json!({
            "apiVersion": "v1", "kind": "Node", "metadata": {"name": "other"},
            "status": {"nodeInfo": {"bootID": "another"}},
        }));

        let output = doctor("--node-name other")
            .succeeds()
            .prints("is another machine");

        assert_eq!(unconfirmed_plugins(&output), ["a"]);
    });
}
