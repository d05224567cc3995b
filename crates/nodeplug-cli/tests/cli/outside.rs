//! Real Go plugins, unmodified, against our host.

use std::path::Path;

use nodeplug_testkit::isolation::{in_lab, outside_program};
use nodeplug_testkit::lab::{self, KUBELET_ROOT};
use nodeplug_testkit::{Process, eventually};

use crate::check::{blemishes, check};
use crate::fixture::Root;

pub(crate) const HOSTPATH: &str = "hostpath.csi.k8s.io";

pub(crate) fn hostpath(root: &Root, socket: &Path) -> Process {
    let endpoint = format!("unix://{}", socket.display());
    let mut command = outside_program("hostpathplugin");
    command.args([
        "--nodeid",
        "node-1",
        "--maxvolumespernode",
        "7",
        "--endpoint",
        &endpoint,
    ]);
    Process::spawn(command.arg("--statedir").arg(root.path("hostpath")))
}

pub(crate) fn registrar(root: &Root, socket: &Path) -> Process {
    let mut command = outside_program("csi-node-driver-registrar");
    command
        .arg("--csi-address")
        .arg(socket)
        .arg("--kubelet-registration-path")
        .arg(socket);
    Process::spawn(
        command
            .arg("--plugin-registration-path")
            .arg(root.path("plugins_registry")),
    )
}

#[test]
#[ignore = "needs NODEPLUG_TEST_PROGRAMS: see docs/testing.md"]
fn the_hostpath_driver_registers_crashes_recovers_and_leaves() {
    let root = Root::new();
    let _host = root.host("");
    let socket = root.path("csi.sock");
    let (mut driver, mut registrar) = (hostpath(&root, &socket), registrar(&root, &socket));
    root.expect(HOSTPATH, "registered");
    registrar.wait_for_log("plugin_registered:true");

    driver.kill();
    root.expect(HOSTPATH, "unreachable");
    let mut driver = hostpath(&root, &socket);
    root.expect(HOSTPATH, "registered");

    // Its graceful stop would hang if we held our idle connection open.
    assert_eq!(driver.terminate(), Some(0));
    root.expect(HOSTPATH, "unreachable");
    assert_eq!(registrar.terminate(), Some(0));
    root.expect_no_plugins();
}

const DEVICES: &str = r#"{"name":"null","groups":[{"count":3,"paths":[{"path":"/dev/null"}]}]}"#;
const NULL_DEVICES: &str = "devic.es/null";

pub(crate) fn generic_device_plugin(root: &Root) -> Process {
    let mut command = outside_program("generic-device-plugin");
    command.args([
        "--listen",
        "127.0.0.1:0",
        "--domain",
        "devic.es",
        "--device",
        DEVICES,
    ]);
    Process::spawn(
        command
            .arg("--plugin-directory")
            .arg(root.path("device-plugins")),
    )
}

#[test]
#[ignore = "needs NODEPLUG_TEST_PROGRAMS: see docs/testing.md"]
fn the_generic_device_plugin_is_allocated_from_and_comes_back() {
    let root = Root::new();
    let mut host = root.host("");
    let _plugin = generic_device_plugin(&root);
    let allocate = |owner| {
        root.run(&format!(
            "device allocate {NULL_DEVICES} --owner {owner} --wait 60s -o json"
        ))
        .ok()
        .json()
    };
    let first = allocate("a");
    assert_eq!(first["devices"][0]["hostPath"], "/dev/null");
    host.kill();
    let _host = root.host("");
    assert_ne!(allocate("b")["deviceIds"], first["deviceIds"]);
    assert_eq!(allocate("a"), first);
}

#[test]
#[ignore = "needs the lab and NODEPLUG_TEST_PROGRAMS: see docs/testing.md"]
fn the_generic_device_plugins_counts_equal_the_kubelets() {
    crate::devices::counts_equal_the_kubelets(NULL_DEVICES, generic_device_plugin);
}

/// Each verdict of `check` that is not a pass, and then the same event against the real kubelet.
#[test]
#[ignore = "needs the lab and NODEPLUG_TEST_PROGRAMS: see docs/testing.md"]
fn the_verdicts_on_upstreams_registrar_hold_against_the_kubelet() {
    in_lab(&["--kubelet"], || {
        let script = r#"S={root}/plugins/csi.sock; cd "$NODEPLUG_TEST_PROGRAMS"
            ./hostpathplugin --nodeid n --endpoint unix://$S --statedir {root}/state &
            exec ./csi-node-driver-registrar --csi-address $S --kubelet-registration-path $S --plugin-registration-path {root}/plugins_registry"#;
        let ran = check("-o json", &["sh", "-c", script]).ok();
        assert_eq!(
            blemishes(&ran),
            ["warn deleted-socket", "warn overlap"],
            "{ran:?}"
        );

        let root = Root::at(KUBELET_ROOT);
        let socket = root.path("csi.sock");
        let _driver = hostpath(&root, &socket);
        let mut old = registrar(&root, &socket);
        old.wait_for_log("plugin_registered:true");
        lab::control("stop-kubelet");
        lab::control("start-kubelet");
        eventually("it survives a restart", || {
            old.log().matches("plugin_registered:true").count() == 2
        });
        old.kill();
        let mut old = registrar(&root, &socket);
        old.wait_for_log("plugin_registered:true");
        let mut new = registrar(&root, &socket);
        new.wait_for_log("plugin_registered:true");
        old.terminate();
        lab::expect_csi_drivers(&[]);
        assert!(
            new.is_running(),
            "it lives on unregistered, with its socket deleted"
        );
    });
}

#[test]
#[ignore = "needs the lab and NODEPLUG_TEST_PROGRAMS: see docs/testing.md"]
fn the_verdicts_on_the_generic_device_plugin_hold_against_the_kubelet() {
    in_lab(&["--kubelet"], || {
        let program = outside_program("generic-device-plugin");
        let args = [
            "--listen",
            "127.0.0.1:0",
            "--device",
            DEVICES,
            "--plugin-directory",
            "{root}/device-plugins",
        ];
        let ran = check(
            "-o json",
            &[&[program.get_program().to_str().unwrap()], &args[..]].concat(),
        )
        .ok();
        assert_eq!(
            blemishes(&ran),
            ["warn dropped-stream", "warn overlap"],
            "{ran:?}"
        );

        let root = Root::at(KUBELET_ROOT);
        let mut plugin = generic_device_plugin(&root);
        let registrations = || {
            lab::file("kubelet.log")
                .matches("Got registration request")
                .count()
        };
        lab::control("stop-kubelet");
        lab::control("start-kubelet -v=2");
        eventually("it comes back after a restart", || registrations() > 0);
        lab::expect_allocatable(NULL_DEVICES, "3");
        let sockets = || {
            std::fs::read_dir(root.path("device-plugins"))
                .unwrap()
                .flatten()
                .filter(|entry| entry.file_name().to_string_lossy().starts_with("gdp"))
        };
        let before = registrations();
        sockets().for_each(|socket| std::fs::remove_file(socket.path()).unwrap());
        eventually("it comes back after a deleted socket", || {
            registrations() > before
        });
        let before = registrations();
        let mut successor = generic_device_plugin(&root);
        eventually("its successor registers", || registrations() > before);
        plugin.terminate();
        lab::expect_allocatable(NULL_DEVICES, "0");
        successor.terminate();
        assert_eq!(sockets().count(), 0);

        // Twice, so that the second start follows a kill.
        for _ in 0..2 {
            lab::expect_allocatable(NULL_DEVICES, "0");
            let mut plugin = generic_device_plugin(&root);
            lab::expect_allocatable(NULL_DEVICES, "3");
            plugin.kill();
        }
    });
}
