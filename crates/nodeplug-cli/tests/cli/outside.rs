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
