//! Our plugins against the real kubelet.

use std::time::Duration;
use std::{env, fs};

use nodeplug_testkit::isolation::{in_lab, in_lab_with};
use nodeplug_testkit::lab::{self, KUBELET_ROOT};
use nodeplug_testkit::{Fake, Process, Script, eventually, within};
use nodeplug_util::FileId;

use crate::fixture::Root;
use crate::registrar::{confirmations, registrar, registrar_command, serve_driver};

/// The time within which a plugin must be registered again.
const RECOVERY_DEADLINE: Duration = Duration::from_secs(5);

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn the_kubelet_registers_the_mocks() {
    in_lab(&["--kubelet"], || {
        let root = Root::at(KUBELET_ROOT);
        let mut csi = root.spawn("mock csi");
        let device = root.spawn("mock device");
        let dra = root.spawn("mock dra");

        for mock in [&csi, &device, &dra] {
            mock.wait_for_log("registered");
        }
        lab::expect_csi_drivers(&["csi.example.com"]);
        lab::expect_allocatable("example.com/widget", "4");

        csi.terminate();
        lab::expect_csi_drivers(&[]);
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn our_host_will_not_run_in_a_live_kubelets_root() {
    in_lab(&["--kubelet"], || {
        let root = Root::at(KUBELET_ROOT);
        root.run("run").fails(1, "a live kubelet owns");
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn the_registrar_and_the_sdk_stay_registered_with_1_34() {
    in_lab(&["--kubelet"], stays_registered);
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn the_registrar_and_the_sdk_stay_registered_with_1_25() {
    let kubelet = env::var("OLD_KUBELET").unwrap();
    in_lab_with(&["--kubelet"], &[("KUBELET", &kubelet)], stays_registered);
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn the_registrar_recovers_from_a_refusal_and_publishes_a_changed_driver() {
    in_lab(&["--kubelet"], || {
        let root = Root::at(KUBELET_ROOT);
        let script = Script::csi("a").topology("zone", "west");

        // The kubelet refuses a driver whose topology contradicts a label of the Node.
        lab::kubectl(&format!("label node {} zone=east", lab::NODE));
        let _driver = serve_driver(&root, script.clone());
        let registrar = registrar(&root);
        registrar.wait_for_log("collision");

        lab::kubectl(&format!("label node {} zone-", lab::NODE));
        lab::expect_csi_drivers(&["a"]);

        let _changed = serve_driver(&root, script.node_id("new").max_volumes(3));
        eventually("the entry is new", || {
            lab::csinode()["spec"]["drivers"][0]["allocatable"]["count"] == 3
        });
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn the_registrar_names_its_flag_when_the_kubelet_cannot_dial() {
    in_lab(&["--kubelet"], || {
        let root = Root::at(KUBELET_ROOT);
        let _driver = serve_driver(&root, Script::csi("a"));
        let mut command = registrar_command(&root);

        let registrar = Process::spawn(command.arg("-kubelet-registration-path=/csi/csi.sock"));

        registrar.wait_for_log("--kubelet-registration-path=/csi/csi.sock is wrong");
    });
}

/// Puts a CSI driver and a device plugin through each event that could deregister them.
fn stays_registered() {
    let root = Root::at(KUBELET_ROOT);
    let driver = serve_driver(&root, Script::csi("a"));
    let mut first = Plugins::start(&root);
    first.registrar.wait_for_log("INFO registered");
    first.device.wait_for_log("INFO registered");
    expect_usable();

    restart_the_kubelet(&root, &driver, &first);

    let before = first.confirmations();
    fs::remove_file(root.path("plugins_registry/a-reg.sock")).unwrap();
    fs::remove_file(root.path("device-plugins/example.com_widget.sock")).unwrap();
    first.expect_confirmed_since(before, "a deleted socket");

    // In a rolling update, the new instances start before the old ones stop.
    let second = Plugins::start(&root);
    second.expect_confirmed_since(Confirmations::default(), "an update");
    assert_eq!(first.registrar.terminate(), Some(0));
    assert_eq!(first.device.terminate(), Some(0));
    expect_usable();

    let before = second.confirmations();
    let mut third = Plugins::start(&root);
    third.expect_confirmed_since(Confirmations::default(), "a second update");
    third.registrar.kill();
    third.device.kill();
    second.expect_confirmed_since(before, "the death of the replacement");
}

fn restart_the_kubelet(root: &Root, driver: &Fake, plugins: &Plugins) {
    let kubelet_socket = root.path("device-plugins/kubelet.sock");
    let old_socket = FileId::at(&kubelet_socket).unwrap();
    lab::control("stop-kubelet");
    let calls_before = driver.calls("NodeGetInfo");
    let before = plugins.confirmations();

    lab::control("start-kubelet");
    eventually("the kubelet is back", || {
        FileId::at(&kubelet_socket).is_ok_and(|socket| socket != old_socket)
    });

    // The registrar's status does not change in a restart, so count the kubelet's calls instead.
    let what = "both are registered after a restart";
    within(RECOVERY_DEADLINE, what, || {
        driver.calls("NodeGetInfo") > calls_before && plugins.confirmations().device > before.device
    });
    expect_usable();
}

/// Waits until the cluster shows the driver and the devices.
fn expect_usable() {
    lab::expect_csi_drivers(&["a"]);

    // A single reading could be from before the event, so three in a row must agree.
    let has_devices = || lab::node()["status"]["allocatable"]["example.com/widget"] == "4";
    eventually("the devices are allocatable", || {
        has_devices() && has_devices() && has_devices()
    });
}

/// One instance each of the registrar and of a device plugin that is built on the SDK.
struct Plugins {
    registrar: Process,
    device: Process,
}

/// How many times each plugin has logged that it is registered.
#[derive(Default)]
struct Confirmations {
    registrar: usize,
    device: usize,
}

impl Plugins {
    fn start(root: &Root) -> Self {
        Self {
            registrar: registrar(root),
            device: root.spawn("mock device --kubelet-socket"),
        }
    }

    fn confirmations(&self) -> Confirmations {
        Confirmations {
            registrar: confirmations(&self.registrar),
            device: confirmations(&self.device),
        }
    }

    #[track_caller]
    fn expect_confirmed_since(&self, before: Confirmations, event: &str) {
        let what = format!("both are registered after {event}");
        within(RECOVERY_DEADLINE, &what, || {
            let now = self.confirmations();
            now.registrar > before.registrar && now.device > before.device
        });
        expect_usable();
    }
}
