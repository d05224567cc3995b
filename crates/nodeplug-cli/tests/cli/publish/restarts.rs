//! Tests of a restarted host that finds the CSINode entries of its previous run.

use nodeplug_testkit::{Script, eventually, lab};

use super::{StartHost, expect_registered, published_state, under_both_identities};
use crate::fixture::Root;

under_both_identities!(a_restart_writes_nothing);
fn a_restart_writes_nothing(start: StartHost) {
    lab::create_node();
    let root = Root::new();
    let mut host = start(&root, "--resync-period 1h");
    let driver = root.serve("a", Script::csi("a").topology("zone", "1"));
    expect_registered(&driver);
    let before = published_state();
    let writes = lab::write_count();

    assert_eq!(host.terminate(), Some(0));
    let _host = start(&root, "--resync-period 1h");
    root.wait_for_state("a", "registered");
    assert_eq!(published_state(), before);
    assert_eq!(lab::write_count(), writes);
}

under_both_identities!(after_the_grace_period_only_drivers_without_a_socket_are_removed);
fn after_the_grace_period_only_drivers_without_a_socket_are_removed(start: StartHost) {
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
    root.wait_for_state("stays", "registered");
    assert_eq!(lab::csi_drivers(), ["crashed", "gone", "stays"]);
    host.terminate();

    let _host = start(&root, "--orphan-grace 1s");
    lab::expect_csi_drivers(&["crashed", "stays"]);
    eventually("the driver's node ID is removed", || {
        !published_state().to_string().contains("gone")
    });
}
