//! Tests the host with real, unmodified Go plugins.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use nodeplug_testkit::isolation::{external_program, in_lab};
use nodeplug_testkit::lab::{self, KUBELET_ROOT};
use nodeplug_testkit::{Process, eventually};
use serde_json::json;

use crate::check::{case_observation, cases_not_passed, check};
use crate::fixture::Root;
use crate::pod_volumes::objects;
use crate::pod_volumes::resize_parity::{self, Case, Resize};

pub(crate) const HOSTPATH: &str = "hostpath.csi.k8s.io";

pub(crate) fn spawn_hostpath_driver(root: &Root, socket: &Path) -> Process {
    let endpoint = format!("unix://{}", socket.display());
    let mut command = external_program("hostpathplugin");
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

pub(crate) fn spawn_upstream_registrar(root: &Root, socket: &Path) -> Process {
    let mut command = external_program("csi-node-driver-registrar");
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
fn the_hostpath_driver_registers_crashes_recovers_and_deregisters() {
    let root = Root::new();
    let _host = root.start_host("");
    let socket = root.path("csi.sock");
    let (mut driver, mut registrar) = (
        spawn_hostpath_driver(&root, &socket),
        spawn_upstream_registrar(&root, &socket),
    );
    root.wait_for_state(HOSTPATH, "registered");
    registrar.wait_for_log("plugin_registered:true");

    driver.kill();
    root.wait_for_state(HOSTPATH, "unreachable");
    let mut driver = spawn_hostpath_driver(&root, &socket);
    root.wait_for_state(HOSTPATH, "registered");

    // The driver's graceful shutdown would hang if the host kept its idle connection open.
    assert_eq!(driver.terminate(), Some(0));
    root.wait_for_state(HOSTPATH, "unreachable");
    assert_eq!(registrar.terminate(), Some(0));
    root.wait_for_no_plugins();
}

const DEVICE_SPEC: &str =
    r#"{"name":"null","groups":[{"count":3,"paths":[{"path":"/dev/null"}]}]}"#;
const NULL_RESOURCE: &str = "devic.es/null";

pub(crate) fn spawn_generic_device_plugin(root: &Root) -> Process {
    let mut command = external_program("generic-device-plugin");
    command.args([
        "--listen",
        "127.0.0.1:0",
        "--domain",
        "devic.es",
        "--device",
        DEVICE_SPEC,
    ]);
    Process::spawn(
        command
            .arg("--plugin-directory")
            .arg(root.path("device-plugins")),
    )
}

#[test]
#[ignore = "needs NODEPLUG_TEST_PROGRAMS: see docs/testing.md"]
fn generic_device_plugin_allocations_survive_a_host_restart() {
    let root = Root::new();
    let mut host = root.start_host("");
    let _plugin = spawn_generic_device_plugin(&root);
    let allocate = |owner| {
        root.run(&format!(
            "device allocate {NULL_RESOURCE} --owner {owner} --wait 60s -o json"
        ))
        .succeeds()
        .json()
    };
    let first = allocate("a");
    assert_eq!(first["devices"][0]["hostPath"], "/dev/null");
    host.kill();
    let _host = root.start_host("");
    assert_ne!(allocate("b")["deviceIds"], first["deviceIds"]);
    assert_eq!(allocate("a"), first);
}

#[test]
#[ignore = "needs the lab and NODEPLUG_TEST_PROGRAMS: see docs/testing.md"]
fn the_generic_device_plugins_device_counts_match_the_kubelets() {
    crate::devices::assert_counts_match_kubelet(NULL_RESOURCE, spawn_generic_device_plugin);
}

/// Runs `check` on upstream's registrar, and then confirms its results by repeating the same
/// scenarios against the real kubelet.
mod check_matches_the_kubelet_for_upstreams_registrar {
    use super::*;

    const REGISTERED: &str = "plugin_registered:true";

    /// Runs a test with a kubelet and a driver. The test gets a function that starts a registrar
    /// and waits until it is registered.
    fn with_kubelet(test: impl FnOnce(&dyn Fn() -> Process)) {
        in_lab(&["--kubelet"], || {
            let root = Root::at(KUBELET_ROOT);
            let socket = root.path("csi.sock");
            let _driver = spawn_hostpath_driver(&root, &socket);
            test(&|| {
                let registrar = spawn_upstream_registrar(&root, &socket);
                registrar.wait_for_log(REGISTERED);
                registrar
            });
        });
    }

    #[test]
    #[ignore = "needs NODEPLUG_TEST_PROGRAMS: see docs/testing.md"]
    fn check_warns_of_a_deleted_socket_and_of_an_overlap() {
        let script = r#"S={root}/plugins/csi.sock; cd "$NODEPLUG_TEST_PROGRAMS"
            ./hostpathplugin --nodeid n --endpoint unix://$S --statedir {root}/state &
            exec ./csi-node-driver-registrar --csi-address $S --kubelet-registration-path $S \
                --plugin-registration-path {root}/plugins_registry"#;
        let output = check("-o json", &["sh", "-c", script]).succeeds();
        assert_eq!(
            cases_not_passed(&output),
            ["warn deleted-socket", "warn overlap"],
            "{output:?}"
        );
        assert!(case_observation(&output, "overlap").contains("the old csi-node-driver-registrar"));
    }

    #[test]
    #[ignore = "needs the lab and NODEPLUG_TEST_PROGRAMS: see docs/testing.md"]
    fn it_survives_a_restart_of_the_kubelet() {
        with_kubelet(|start_registrar| {
            let registrar = start_registrar();
            lab::run_command("stop-kubelet");
            lab::run_command("start-kubelet");
            eventually("the driver is registered again", || {
                registrar.log().matches(REGISTERED).count() == 2
            });
        });
    }

    #[test]
    #[ignore = "needs the lab and NODEPLUG_TEST_PROGRAMS: see docs/testing.md"]
    fn it_registers_after_a_kill() {
        with_kubelet(|start_registrar| {
            start_registrar().kill();
            let _second = start_registrar();
            lab::expect_csi_drivers(&[HOSTPATH]);
        });
    }

    /// In an overlap, the new registrar starts before the old one exits, as in a rolling update.
    #[test]
    #[ignore = "needs the lab and NODEPLUG_TEST_PROGRAMS: see docs/testing.md"]
    fn an_overlap_leaves_the_successor_running_with_its_socket_deleted() {
        with_kubelet(|start_registrar| {
            let mut old = start_registrar();
            let mut new = start_registrar();
            old.terminate();
            lab::expect_csi_drivers(&[]);
            assert!(new.is_running());
        });
    }
}

/// Runs `check` on the generic device plugin, and then confirms its results by repeating the same
/// scenarios against the real kubelet.
mod check_matches_the_kubelet_for_the_generic_device_plugin {
    use super::*;

    /// Runs a test with a plugin whose three devices the kubelet has made allocatable.
    fn with_kubelet(test: impl FnOnce(&Root, Process)) {
        in_lab(&["--kubelet"], || {
            restart_kubelet();
            let root = Root::at(KUBELET_ROOT);
            let plugin = spawn_generic_device_plugin(&root);
            lab::expect_allocatable(NULL_RESOURCE, "3");
            test(&root, plugin);
        });
    }

    /// Restarts the kubelet with `-v=2`, so that it logs the line that
    /// [`run_and_wait_for_device_list`] waits for.
    fn restart_kubelet() {
        lab::run_command("stop-kubelet");
        lab::run_command("start-kubelet -v=2");
    }

    /// Runs `action`, and waits until the kubelet has processed a new device list. The log line
    /// "Got registration request" is too early, because the kubelet logs it before it connects to
    /// the plugin.
    fn run_and_wait_for_device_list<T>(action: impl FnOnce() -> T) -> T {
        let list_count = || {
            lab::read_file("kubelet.log")
                .matches("Processed device updates")
                .count()
        };
        let before = list_count();
        let result = action();
        eventually("the kubelet has a new list of devices", || {
            list_count() > before
        });
        result
    }

    fn plugin_sockets(root: &Root) -> Vec<PathBuf> {
        let mut sockets = Vec::new();
        for entry in fs::read_dir(root.path("device-plugins")).unwrap().flatten() {
            if entry.file_name().to_string_lossy().starts_with("gdp") {
                sockets.push(entry.path());
            }
        }
        sockets
    }

    /// The plugin names its socket after its start time in seconds. Waiting ensures that the next
    /// plugin uses a different name.
    fn wait_for_the_next_second() {
        let second = || UNIX_EPOCH.elapsed().unwrap().as_secs();
        let start = second();
        eventually("the next second has begun", || second() > start);
    }

    #[test]
    #[ignore = "needs NODEPLUG_TEST_PROGRAMS: see docs/testing.md"]
    fn check_warns_of_a_dropped_stream_and_of_an_overlap() {
        let program = external_program("generic-device-plugin");
        let command = [
            program.get_program().to_str().unwrap(),
            "--listen",
            "127.0.0.1:0",
            "--device",
            DEVICE_SPEC,
            "--plugin-directory",
            "{root}/device-plugins",
        ];
        let output = check("-o json", &command).succeeds();
        assert_eq!(
            cases_not_passed(&output),
            ["warn dropped-stream", "warn overlap"],
            "{output:?}"
        );
    }

    #[test]
    #[ignore = "needs the lab and NODEPLUG_TEST_PROGRAMS: see docs/testing.md"]
    fn it_survives_a_restart_of_the_kubelet() {
        with_kubelet(|_, _plugin| {
            run_and_wait_for_device_list(restart_kubelet);
            lab::expect_allocatable(NULL_RESOURCE, "3");
        });
    }

    #[test]
    #[ignore = "needs the lab and NODEPLUG_TEST_PROGRAMS: see docs/testing.md"]
    fn it_survives_a_deleted_socket() {
        with_kubelet(|root, _plugin| {
            run_and_wait_for_device_list(|| fs::remove_file(&plugin_sockets(root)[0]).unwrap());
            lab::expect_allocatable(NULL_RESOURCE, "3");
        });
    }

    #[test]
    #[ignore = "needs the lab and NODEPLUG_TEST_PROGRAMS: see docs/testing.md"]
    fn it_registers_after_a_kill() {
        with_kubelet(|root, mut plugin| {
            plugin.kill();
            lab::expect_allocatable(NULL_RESOURCE, "0");
            wait_for_the_next_second();
            let _second = spawn_generic_device_plugin(root);
            lab::expect_allocatable(NULL_RESOURCE, "3");
        });
    }

    /// In an overlap, the successor starts before the old plugin exits. The test waits for the
    /// successor's device list before it stops the old plugin. If the old plugin's `ListAndWatch`
    /// stream ended in the few milliseconds in which the kubelet connects to the successor, the
    /// successor's list would arrive last and its devices would stay online.
    #[test]
    #[ignore = "needs the lab and NODEPLUG_TEST_PROGRAMS: see docs/testing.md"]
    fn an_overlap_takes_the_successors_devices_offline() {
        with_kubelet(|root, mut old| {
            wait_for_the_next_second();
            let mut successor = run_and_wait_for_device_list(|| spawn_generic_device_plugin(root));
            old.terminate();
            lab::expect_allocatable(NULL_RESOURCE, "0");
            assert!(successor.is_running());
        });
    }

    #[test]
    #[ignore = "needs the lab and NODEPLUG_TEST_PROGRAMS: see docs/testing.md"]
    fn it_removes_its_socket_on_sigterm() {
        with_kubelet(|root, mut plugin| {
            assert_eq!(plugin_sockets(root).len(), 1);
            plugin.terminate();
            assert_eq!(plugin_sockets(root).len(), 0);
            lab::expect_allocatable(NULL_RESOURCE, "0");
        });
    }
}

#[test]
#[ignore = "needs the lab and NODEPLUG_TEST_PROGRAMS: see docs/testing.md"]
fn the_hostpath_drivers_volumes_are_expanded_and_measured_as_under_the_kubelet() {
    in_lab(&["--pods"], || {
        lab::run_command("stop-kubelet");
        let root = Root::at(KUBELET_ROOT);
        let socket = root.path("csi.sock");
        let _driver = spawn_hostpath_driver(&root, &socket);
        let _registrar = crate::registrar::spawn_registrar(&root);
        objects::create_csidriver(HOSTPATH, json!({"attachRequired": false}));

        let mut host = root.start_host("--force");
        root.wait_for_state(HOSTPATH, "registered");
        let cases = [
            ("online", Resize::AfterMount),
            ("at-mount", Resize::BeforeMount),
        ]
        .map(|(name, resize)| {
            root.run(&format!(
                "volume create {name} --driver {HOSTPATH} --size 2Gi"
            ))
            .succeeds();
            let handle = root
                .run(&format!("volume inspect {name} -o json"))
                .succeeds()
                .json()["handle"]
                .take();
            root.run(&format!("volume forget {name}")).succeeds();
            Case {
                name,
                source: json!({"driver": HOSTPATH, "volumeHandle": handle}),
                resize,
                last_event: "FileSystemResizeSuccessful",
            }
        });
        assert_eq!(host.terminate(), Some(0));

        resize_parity::compare(&root, &cases, None);
    });
}
