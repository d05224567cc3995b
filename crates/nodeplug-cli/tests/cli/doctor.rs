use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::symlink;
use std::os::unix::net::UnixListener;
use std::process::Command;

use nodeplug_testkit::isolation::{in_lab, in_namespaces, repository};
use nodeplug_testkit::lab::{self, KUBELET_ROOT, NODE};
use nodeplug_testkit::{Script, eventually};
use serde_json::json;
use tonic::Status;

use crate::fixture::{NODEPLUG, Ran, Root};

fn doctor(flags: &str) -> Ran {
    Ran::of(
        Command::new(NODEPLUG)
            .args(["doctor", "-o", "json"])
            .args(flags.split_whitespace())
            .env_remove("NODEPLUG_ROOT_DIR"),
    )
}

/// Each finding as `severity code subject`, with only the last part of a path. Every code must be documented.
fn findings(ran: &Ran) -> BTreeSet<String> {
    let (report, manual) = (
        ran.json(),
        fs::read_to_string(repository().join("docs/doctor.md")).unwrap(),
    );
    let line = |finding: &serde_json::Value| {
        let [severity, code, subject, fix] =
            ["severity", "code", "subject", "fix"].map(|key| finding[key].as_str().unwrap());
        assert!(
            manual.contains(&format!("### {code}\n")) && !fix.is_empty(),
            "{code}"
        );
        format!("{severity} {code} {}", subject.rsplit('/').next().unwrap())
    };
    report["findings"]
        .as_array()
        .unwrap()
        .iter()
        .map(line)
        .collect()
}

fn set(lines: &[&str]) -> BTreeSet<String> {
    lines.iter().map(|line| line.to_string()).collect()
}

/// A node's file system under a host root, whose kubelet root is behind an absolute symlink.
fn mounted_node() -> (Root, Root, String) {
    let host = Root::new();
    for dir in [
        "data/kubelet/plugins_registry",
        "data/kubelet/plugins",
        "data/kubelet/device-plugins",
        "var/lib/k0s",
        "proc/1",
    ] {
        fs::create_dir_all(host.path(dir)).unwrap();
    }
    symlink("/data/kubelet", host.path("var/lib/k0s/kubelet")).unwrap();
    let flags = format!(
        "--host-root {} --kubeconfig /no/cluster",
        host.path("").display()
    );
    (
        Root::at(host.path("data/kubelet").to_str().unwrap()),
        host,
        flags,
    )
}

#[test]
fn each_fault_on_disk_has_its_code_and_nothing_is_told() {
    let (root, host, flags) = mounted_node();
    let good = root.serve("good", Script::device("example.com/good"));
    let healthy = doctor(&flags).ok().json();
    assert_eq!(
        json!([
            healthy["root"],
            healthy["findings"],
            healthy["healthy"][0]["name"]
        ]),
        json!(["/var/lib/k0s/kubelet", [], "example.com/good"])
    );
    assert_eq!(healthy["skipped"][0]["subject"], "the cluster");

    let long = "x".repeat(90);
    let scripts = [
        ("../plugins/legacy", Script::csi("legacy")),
        (
            "../device-plugins/misplaced",
            Script::device("example.com/misplaced"),
        ),
        ("hangs", Script::csi("a").hanging("GetInfo")),
        ("slow-node", Script::csi("b").hanging("NodeGetInfo")),
        (
            "other-api",
            Script::csi("c").failing("GetInfo", Status::unimplemented("")),
        ),
        (
            "tonic",
            Script::csi("d").with(|script| script.stock_tonic = true),
        ),
        (&long, Script::csi("e")),
        ("twin-1", Script::csi("twin")),
        ("twin-2", Script::csi("twin")),
        ("lost", Script::csi("f").endpoint("/csi/csi.sock")),
        ("type", Script::new("csi", "g", "1.0.0")),
        ("name", Script::csi("h_")),
        ("version", Script::new("DRAPlugin", "i", "1.0.0")),
        ("node", Script::csi("j").node_id("")),
    ];
    let fakes = scripts.map(|(file, script)| root.serve(file, script));
    drop(UnixListener::bind(root.path("plugins_registry/stale")).unwrap());
    let drivers = host.path("usr/libexec/kubernetes/kubelet-plugins/volume/exec/acme~flex");
    fs::create_dir_all(&drivers).unwrap();
    fs::write(drivers.join("flex"), "#!/bin/sh\n").unwrap();

    let expected = set(&[
        "error unwatched-directory legacy",
        "error unwatched-directory misplaced",
        "error stale-socket stale",
        "error plugin-hangs hangs",
        "error plugin-hangs slow-node",
        "warning not-a-registration-socket other-api",
        "error authority-rejected tonic",
        &format!("error socket-path-too-long {long}"),
        "warning duplicate-name twin",
        "error endpoint-unreachable lost",
        "error unknown-type type",
        "error invalid-name name",
        "error unsupported-version version",
        "error invalid-node-info node",
        "error flex-driver-broken flex",
    ]);
    let ran = doctor(&flags).fails(1, "");
    assert_eq!(
        (
            findings(&ran),
            ran.json()["healthy"].as_array().unwrap().len()
        ),
        (expected, 1)
    );
    assert!(
        fakes
            .iter()
            .chain([&good])
            .all(|fake| fake.verdicts().is_empty() && fake.calls("ListAndWatch") == 0)
    );
}

#[test]
fn with_no_registry_it_could_not_look() {
    let empty = Root::new();
    fs::create_dir_all(empty.path("proc/1")).unwrap();
    doctor(&format!("--host-root {}", empty.path("").display())).fails(2, "--root-dir");
    doctor(&format!("--root-dir {}", empty.path("").display())).fails(2, "cannot read");
}

#[test]
#[ignore = "needs namespaces: run scripts/cluster-tests"]
fn mounts_and_inotify_limits_are_found() {
    in_namespaces(|| {
        let root = Root::new();
        let _host = root.host("");
        fs::create_dir(root.path("plugins_registry/volume")).unwrap();
        assert!(
            Command::new("mount")
                .args(["-t", "tmpfs", "none"])
                .arg(root.path("plugins_registry/volume"))
                .status()
                .unwrap()
                .success()
        );
        let watch = rustix::fs::inotify::init(rustix::fs::inotify::CreateFlags::CLOEXEC).unwrap();
        for dir in (0..200).map(|index| root.path(index.to_string())) {
            fs::create_dir(&dir).unwrap();
            rustix::fs::inotify::add_watch(&watch, dir, rustix::fs::inotify::WatchFlags::CREATE)
                .unwrap();
        }
        for (limit, severity) in [("220", "warning"), ("200", "error")] {
            // This limit belongs to the test's own user namespace.
            fs::write("/proc/sys/user/max_inotify_watches", limit).unwrap();
            let expected = set(&[
                "warning mount-in-registry volume",
                &format!("{severity} inotify-limit fs.inotify.max_user_watches"),
            ]);
            assert_eq!(findings(&root.run("doctor -o json")), expected);
        }
    });
}

fn pod(name: &str, node: &str, volume: serde_json::Value) -> serde_json::Value {
    let containers = json!([{"name": "c", "image": "none"}]);
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": {"nodeName": node, "containers": containers, "volumes": [volume]}})
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn beside_a_real_kubelet_it_finds_the_root_and_what_the_cluster_has_wrong() {
    in_lab(&["--kubelet"], || {
        lab::control("stop-kubelet");
        lab::control("start-kubelet --root-dir /var/lib/elsewhere");
        let (root, usual) = (Root::at("/var/lib/elsewhere"), Root::at(KUBELET_ROOT));
        eventually("the kubelet has its new root", || {
            root.path("plugins_registry").exists()
        });
        let [changes, dies] = ["changes", "dies"].map(|name| root.serve(name, Script::csi(name)));
        let mut devices = usual.spawn("mock device --kubelet-socket");
        lab::expect_csi_drivers(&["changes", "dies"]);
        lab::expect_allocatable("example.com/widget", "4");
        let healthy = doctor("").ok().json();
        assert_eq!(
            json!([
                healthy["root"],
                healthy["node"],
                healthy["findings"],
                healthy["skipped"]
            ]),
            json!(["/var/lib/elsewhere", NODE, [], []])
        );
        assert_eq!(healthy["healthy"].as_array().unwrap().len(), 3);

        changes.edit(|script| script.node.max_volumes_per_node = 5);
        drop(dies);
        devices.terminate();
        lab::kubectl(&format!("label node {NODE} zone=east"));
        let collides = root.serve("collides", Script::csi("collides").topology("zone", "west"));
        let once = root.serve(
            "once",
            Script::csi("once").failing("NodeGetInfo", Status::internal("")),
        );
        let unheard = [
            usual.serve("unwatched", Script::csi("unwatched")),
            root.serve(
                "tonic",
                Script::csi("tonic").with(|script| script.stock_tonic = true),
            ),
        ];
        eventually("the kubelet has refused both", || {
            collides.verdicts() == [false] && once.verdicts() == [false]
        });
        once.edit(|script| script.failing.clear());
        fs::create_dir_all("/var/lib/kubelet/volumeplugins/acme~flex").unwrap();
        lab::create(&pod(
            "p",
            NODE,
            json!({"name": "v", "awsElasticBlockStore": {"volumeID": "vol-1"}}),
        ));
        lab::expect_allocatable("example.com/widget", "0");

        let expected = set(&[
            "error csinode-out-of-date changes",
            "error stale-socket dies",
            "warning orphaned-csinode-entry dies",
            "error no-allocatable-devices widget",
            "error topology-collision collides",
            "error missing-from-csinode once",
            "error unwatched-directory unwatched",
            "error authority-rejected tonic",
            "error flex-driver-broken flex",
            "error migrated-without-driver lab-node",
        ]);
        assert_eq!(findings(&doctor("").fails(1, "")), expected);
        assert_eq!(
            findings(&doctor(&format!(
                "--kubeconfig {}",
                std::env::var("NODE_KUBECONFIG").unwrap()
            ))),
            expected
        );
        assert!(
            unheard.iter().all(|fake| fake.verdicts().is_empty()),
            "the kubelet agrees"
        );
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn the_cluster_view_shows_nodes_that_lack_a_driver() {
    in_lab(&[], || {
        for (node, has_driver) in [
            ("a", true),
            ("b", true),
            ("needs", false),
            ("unlike", false),
        ] {
            lab::create(&json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": node}}));
            let drivers = Vec::from_iter(has_driver.then(|| json!({"name": "d", "nodeID": node})));
            lab::create(
                &json!({"apiVersion": "storage.k8s.io/v1", "kind": "CSINode", "metadata": {"name": node}, "spec": {"drivers": drivers}}),
            );
        }
        lab::create(
            &json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "windows", "labels": {"kubernetes.io/os": "windows"}}}),
        );
        assert_eq!(findings(&doctor("--cluster").ok()).len(), 2);
        for node in ["a", "needs"] {
            lab::create(&pod(
                node,
                node,
                json!({"name": "v", "csi": {"driver": "d"}}),
            ));
        }
        lab::create(&pod(
            "old",
            "b",
            json!({"name": "v", "gcePersistentDisk": {"pdName": "x"}}),
        ));
        let expected = set(&[
            "error missing-from-csinode needs",
            "warning missing-unlike-peers unlike",
            "error migrated-without-driver b",
        ]);
        assert_eq!(findings(&doctor("--cluster").fails(1, "")), expected);
    });
}
