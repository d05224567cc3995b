//! Our plugins against the real kubelet.

use std::time::Duration;

use nodeplug_testkit::isolation::{in_lab, in_lab_with, repository};
use nodeplug_testkit::lab::{self, KUBELET_ROOT};
use nodeplug_testkit::{Process, Script, eventually, within};
use nodeplug_wire::FileId;

use crate::fixture::Root;
use crate::registrar::registrar;

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn the_kubelet_registers_the_mocks() {
    in_lab(&["--kubelet"], || {
        let root = Root::at(KUBELET_ROOT);
        let mut mocks = ["csi", "device", "dra"].map(|kind| root.spawn(&format!("mock {kind}")));
        mocks
            .iter()
            .for_each(|mock| mock.wait_for_log("registered"));
        lab::expect_csi_drivers(&["csi.example.com"]);
        lab::expect_allocatable("example.com/widget", "4");
        root.run("run").fails(1, "a live kubelet owns");
        mocks[0].terminate();
        lab::expect_csi_drivers(&[]);
    });
}

/// Within this, a plugin has to be registered again.
const PROMISE: Duration = Duration::from_secs(5);

fn stays_registered() {
    let root = Root::at(KUBELET_ROOT);
    let driver = root.serve("../csi.sock", Script::csi("a"));
    let start = || [registrar(&root), root.spawn("mock device --kubelet-socket")];
    let confirmations = |plugins: &[Process; 2]| {
        plugins
            .each_ref()
            .map(|plugin| plugin.log().matches("INFO registered").count())
    };
    let expect_usable = || {
        lab::expect_csi_drivers(&["a"]);
        let stays = |_| lab::node()["status"]["allocatable"]["example.com/widget"] == "4";
        eventually("the devices are allocatable", || (0..3).all(stays));
    };
    let expect_again = |plugins: &[Process; 2], before: [usize; 2], what: &str| {
        within(
            PROMISE,
            &format!("both are registered after {what}"),
            || {
                confirmations(plugins)
                    .iter()
                    .zip(before)
                    .all(|(now, before)| *now > before)
            },
        );
        expect_usable();
    };
    let mut old = start();
    old.iter()
        .for_each(|plugin| plugin.wait_for_log("INFO registered"));
    expect_usable();

    // The registrar's status does not change in a restart of the kubelet, so that is read from the driver.
    lab::control("stop-kubelet");
    let (asked, [_, confirmed]) = (driver.calls("NodeGetInfo"), confirmations(&old));
    let first_socket = FileId::at(&root.path("device-plugins/kubelet.sock")).ok();
    lab::control("start-kubelet");
    eventually("the kubelet is back", || {
        FileId::at(&root.path("device-plugins/kubelet.sock"))
            .is_ok_and(|id| Some(id) != first_socket)
    });
    within(PROMISE, "both are registered after a restart", || {
        driver.calls("NodeGetInfo") > asked && confirmations(&old)[1] > confirmed
    });
    expect_usable();

    let before = confirmations(&old);
    for socket in [
        "plugins_registry/a-reg.sock",
        "device-plugins/example.com_widget.sock",
    ] {
        std::fs::remove_file(root.path(socket)).unwrap();
    }
    expect_again(&old, before, "a deleted socket");

    let new = start();
    expect_again(&new, [0, 0], "an update");
    old.iter_mut()
        .for_each(|plugin| assert_eq!(plugin.terminate(), Some(0)));
    expect_usable();

    let (before, mut rolled_back) = (confirmations(&new), start());
    expect_again(&rolled_back, [0, 0], "a second update");
    rolled_back.iter_mut().for_each(Process::kill);
    expect_again(&new, before, "the death of the replacement");
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn the_registrar_and_the_sdk_stay_registered_with_1_34() {
    in_lab(&["--kubelet"], stays_registered);
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn the_registrar_and_the_sdk_stay_registered_with_1_25() {
    in_lab_with(
        &["--kubelet"],
        &[("KUBELET", &std::env::var("OLD_KUBELET").unwrap())],
        stays_registered,
    );
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn the_registrar_heals_a_refusal_and_publishes_a_changed_driver() {
    in_lab(&["--kubelet"], || {
        let root = Root::at(KUBELET_ROOT);
        lab::kubectl(&format!("label node {} zone=east", lab::NODE));
        let script = || Script::csi("a").topology("zone", "west");
        let _driver = root.serve("../csi.sock", script());
        let registrar = registrar(&root);
        registrar.wait_for_log("collision");
        lab::kubectl(&format!("label node {} zone-", lab::NODE));
        lab::expect_csi_drivers(&["a"]);

        let _driver = root.serve("../csi.sock", script().node_id("new").max_volumes(3));
        eventually("the entry is new", || {
            lab::csinode()["spec"]["drivers"][0]["allocatable"]["count"] == 3
        });
        lab::kubectl(&format!(
            "create -f {}",
            repository().join("deploy").display()
        ));
    });
}
