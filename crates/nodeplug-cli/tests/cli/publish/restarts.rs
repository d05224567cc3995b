//! Tests of a host that finds the entries of its previous run.

use nodeplug_testkit::{Script, eventually, lab};

use super::{Start, expect_registered, published, under_both_identities};
use crate::fixture::Root;

under_both_identities!(a_restart_writes_nothing);
fn a_restart_writes_nothing(start: Start) {
    lab::create_node();
    let root = Root::new();
    let mut host = start(&root, "--resync-period 1h");
    let driver = root.serve("a", Script::csi("a").topology("zone", "1"));
    expect_registered(&driver);
    let before = published();
    let writes = lab::writes();

    assert_eq!(host.terminate(), Some(0));
    let _host = start(&root, "--resync-period 1h");
    root.expect("a", "registered");
    assert_eq!(published(), before);
    assert_eq!(lab::writes(), writes);
}

under_both_identities!(after_the_grace_period_only_drivers_without_a_socket_are_removed);
fn after_the_grace_period_only_drivers_without_a_socket_are_removed(start: Start) {
    lab::create_node();
    let root = Root::new();
    let mut host = start(&root, "--resync-period 1h");
    let endpoint = root.serve("../csi.sock", Script::csi("crashed"));
    let gone = root.serve("gone", Script::csi("gone"));
    let crashed = root.serve("crashed", Script::csi("crashed").endpoint(endpoint.path()));
    let stays = root.serve("stays", Script::csi("stays"));
    for driver in [&gone, &crashed, &stays] {
        expect_registered(driver);
    }
    host.terminate();
    gone.unlink();
    drop(endpoint);

    let mut host = start(&root, "--orphan-grace 1h");
    root.expect("stays", "registered");
    assert_eq!(lab::csi_drivers(), ["crashed", "gone", "stays"]);
    host.terminate();

    let _host = start(&root, "--orphan-grace 1s");
    lab::expect_csi_drivers(&["crashed", "stays"]);
    eventually("the driver's node ID is removed", || {
        !published().to_string().contains("gone")
    });
}
