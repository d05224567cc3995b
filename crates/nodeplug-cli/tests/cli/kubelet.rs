//! Tests of nodeplug's mocks, registrar and SDK against a real kubelet.

use std::time::Duration;
use std::{env, fs};

use nodeplug_testkit::isolation::{in_lab, in_lab_with};
use nodeplug_testkit::lab::{self, KUBELET_ROOT};
use nodeplug_testkit::{FakePlugin, Process, Script, eventually, eventually_within};
use nodeplug_util::FileId;

use crate::fixture::Root;
use crate::registrar::{confirmation_count, registrar_command, serve_driver, spawn_registrar};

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
fn the_host_refuses_to_run_in_a_live_kubelets_root() {
    in_lab(&["--kubelet"], || {
        let root = Root::at(KUBELET_ROOT);
        root.run("run").fails(1, "a live kubelet owns");
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn the_registrar_and_the_sdk_stay_registered_with_kubelet_1_34() {
    in_lab(&["--kubelet"], assert_plugins_stay_registered);
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn the_registrar_and_the_sdk_stay_registered_with_kubelet_1_25() {
    let kubelet = env::var("OLD_KUBELET").unwrap();
    in_lab_with(
        &["--kubelet"],
        &[("KUBELET", &kubelet)],
        assert_plugins_stay_registered,
    );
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
        let registrar = spawn_registrar(&root);
        registrar.wait_for_log("collision");

        lab::kubectl(&format!("label node {} zone-", lab::NODE));
        lab::expect_csi_drivers(&["a"]);

        let _changed = serve_driver(&root, script.node_id("new").max_volumes(3));
        eventually("the CSINode entry is updated", || {
            lab::csinode()["spec"]["drivers"][0]["allocatable"]["count"] == 3
        });
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn the_registrar_blames_the_registration_path_flag_when_the_kubelet_cannot_dial() {
    in_lab(&["--kubelet"], || {
        let root = Root::at(KUBELET_ROOT);
        let _driver = serve_driver(&root, Script::csi("a"));
        let mut command = registrar_command(&root);

        let registrar = Process::spawn(command.arg("-kubelet-registration-path=/csi/csi.sock"));

        registrar.wait_for_log("--kubelet-registration-path=/csi/csi.sock is wrong");
    });
}

/// Puts a CSI driver and a device plugin through each event that could deregister them.
fn assert_plugins_stay_registered() {
    let root = Root::at(KUBELET_ROOT);
    let driver = serve_driver(&root, Script::csi("a"));
    let mut first = Plugins::start(&root);
    first.registrar.wait_for_log("INFO registered");
    first.device.wait_for_log("INFO registered");
    wait_until_usable();

    restart_the_kubelet(&root, &driver, &first);

    let before = first.registration_counts();
    fs::remove_file(root.path("plugins_registry/a-reg.sock")).unwrap();
    fs::remove_file(root.path("device-plugins/example.com_widget.sock")).unwrap();
    first.wait_for_new_registrations(before, "a deleted socket");

    // In a rolling update, the new instances start before the old ones stop.
    let second = Plugins::start(&root);
    second.wait_for_new_registrations(RegistrationCounts::default(), "an update");
    assert_eq!(first.registrar.terminate(), Some(0));
    assert_eq!(first.device.terminate(), Some(0));
    wait_until_usable();

    let before = second.registration_counts();
    let mut third = Plugins::start(&root);
    third.wait_for_new_registrations(RegistrationCounts::default(), "a second update");
    third.registrar.kill();
    third.device.kill();
    second.wait_for_new_registrations(before, "the new instances were killed");
}

fn restart_the_kubelet(root: &Root, driver: &FakePlugin, plugins: &Plugins) {
    let kubelet_socket = root.path("device-plugins/kubelet.sock");
    let old_socket = FileId::at(&kubelet_socket).unwrap();
    lab::run_command("stop-kubelet");
    let calls_before = driver.call_count("NodeGetInfo");
    let before = plugins.registration_counts();

    lab::run_command("start-kubelet");
    eventually("the kubelet has restarted", || {
        FileId::at(&kubelet_socket).is_ok_and(|socket| socket != old_socket)
    });

    // The registrar's status does not change in a restart, so count the kubelet's calls instead.
    let what = "both are registered after a restart";
    eventually_within(RECOVERY_DEADLINE, what, || {
        driver.call_count("NodeGetInfo") > calls_before
            && plugins.registration_counts().device > before.device
    });
    wait_until_usable();
}

/// Waits until the cluster shows the driver and the devices.
fn wait_until_usable() {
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
struct RegistrationCounts {
    registrar: usize,
    device: usize,
}

impl Plugins {
    fn start(root: &Root) -> Self {
        Self {
            registrar: spawn_registrar(root),
            device: root.spawn("mock device --kubelet-socket"),
        }
    }

    fn registration_counts(&self) -> RegistrationCounts {
        RegistrationCounts {
            registrar: confirmation_count(&self.registrar),
            device: confirmation_count(&self.device),
        }
    }

    #[track_caller]
    fn wait_for_new_registrations(&self, before: RegistrationCounts, event: &str) {
        let what = format!("both are registered after {event}");
        eventually_within(RECOVERY_DEADLINE, &what, || {
            let now = self.registration_counts();
            now.registrar > before.registrar && now.device > before.device
        });
        wait_until_usable();
    }
}
