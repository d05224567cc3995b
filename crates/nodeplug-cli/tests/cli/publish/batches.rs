//! Tests with many drivers at the same time, and with concurrent writers.

use std::fs;
use std::process::Command;

use nodeplug_testkit::lab::{self, NODE};
use nodeplug_testkit::{Process, Script, eventually};

use super::{StartHost, expect_registered, under_both_identities};
use crate::fixture::Root;

under_both_identities!(a_hundred_drivers_share_their_writes);
fn a_hundred_drivers_share_their_writes(start: StartHost) {
    lab::create_node();
    let root = Root::new();
    let _host = start(&root, "--resync-period 1h");
    lab::expect_csi_drivers(&[]);
    let before = lab::write_count();

    // A single rename makes all sockets appear at the same moment.
    let staged = root.path("staged");
    fs::create_dir(&staged).unwrap();
    let mut drivers = Vec::new();
    for n in 0..100 {
        drivers.push(root.serve(&format!("../staged/{n}"), Script::csi(&format!("d{n}"))));
    }
    fs::rename(staged, root.path("plugins_registry/all")).unwrap();

    for driver in &drivers {
        expect_registered(driver);
    }
    assert_eq!(lab::csi_drivers().len(), 100);
    let writes = lab::write_count() - before;
    assert!(writes <= 10, "{writes} writes");
}

under_both_identities!(conflicts_with_another_writer_lose_nothing);
fn conflicts_with_another_writer_lose_nothing(start: StartHost) {
    lab::create_node();
    let root = Root::new();
    let _host = start(&root, "--resync-period 1h");
    let mut stable_drivers = Vec::new();
    for n in 0..100 {
        stable_drivers.push(root.serve(&n.to_string(), Script::csi(&format!("d{n}"))));
    }
    for driver in &stable_drivers {
        expect_registered(driver);
    }
    let names = lab::csi_drivers();
    assert_eq!(names.len(), 100);

    let annotate = format!("kubectl annotate node/{NODE} csinode/{NODE}");
    let script = format!("for i in $(seq 15); do {annotate} theirs$i=1; done");
    let mut writer = Process::spawn(Command::new("sh").args(["-ec", &script]));
    while writer.is_running() {
        let transient = root.serve("transient", Script::csi("transient"));
        expect_registered(&transient);
        transient.shut_down();
    }

    eventually("the transient driver is removed", || {
        lab::csi_drivers() == names
    });
    for object in [lab::node(), lab::csinode()] {
        let annotations = object["metadata"]["annotations"].as_object().unwrap();
        assert_eq!(
            annotations.len(),
            16,
            "expected the other writer's 15 annotations and ours: {annotations:?}"
        );
    }
}
