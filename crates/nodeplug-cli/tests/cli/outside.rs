//! Real Go plugins, unmodified, against our host.

use std::path::Path;

use nodeplug_testkit::Process;
use nodeplug_testkit::isolation::outside_program;

use crate::fixture::Root;

pub(crate) const HOSTPATH: &str = "hostpath.csi.k8s.io";

pub(crate) fn hostpath(root: &Root, socket: &Path) -> Process {
    let endpoint = format!("unix://{}", socket.display());
    let mut command = outside_program("hostpathplugin");
    command.args(["--nodeid", "node-1", "--maxvolumespernode", "7", "--endpoint", &endpoint]);
    Process::spawn(command.arg("--statedir").arg(root.path("hostpath")))
}

pub(crate) fn registrar(root: &Root, socket: &Path) -> Process {
    let mut command = outside_program("csi-node-driver-registrar");
    command.arg("--csi-address").arg(socket).arg("--kubelet-registration-path").arg(socket);
    Process::spawn(command.arg("--plugin-registration-path").arg(root.path("plugins_registry")))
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

pub(crate) const NULL_DEVICES: &str = "devic.es/null";

pub(crate) fn generic_device_plugin(root: &Root) -> Process {
    let mut command = outside_program("generic-device-plugin");
    let devices = r#"{"name":"null","groups":[{"count":3,"paths":[{"path":"/dev/null"}]}]}"#;
    command.args(["--listen", "127.0.0.1:0", "--domain", "devic.es", "--device", devices]);
    Process::spawn(command.arg("--plugin-directory").arg(root.path("device-plugins")))
}

#[test]
#[ignore = "needs NODEPLUG_TEST_PROGRAMS: see docs/testing.md"]
fn the_generic_device_plugin_is_allocated_from_and_comes_back() {
    let root = Root::new();
    let mut host = root.host("");
    let _plugin = generic_device_plugin(&root);
    let allocate =
        |owner| root.run(&format!("device allocate {NULL_DEVICES} --owner {owner} --wait 60s -o json")).ok().json();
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
