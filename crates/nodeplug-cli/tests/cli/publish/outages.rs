//! Tests with a cluster that is temporarily unable to accept a driver.

use nodeplug_testkit::{Script, eventually, lab};

use super::{StartHost, expect_registered, under_both_identities};
use crate::fixture::Root;

fn expect_pending_with_error(root: &Root, name: &str, reason: &str) {
    eventually(reason, || {
        let plugin = root.wait_for_state(name, "pending");
        plugin["error"]
            .as_str()
            .unwrap_or_default()
            .contains(reason)
    });
}

under_both_identities!(a_driver_is_pending_until_the_node_exists);
fn a_driver_is_pending_until_the_node_exists(start: StartHost) {
    let root = Root::new();
    let _host = start(&root, "--resync-period 1h");
    let driver = root.serve("a", Script::csi("a"));
    expect_pending_with_error(&root, "a", "does not exist yet");
    lab::create_node();
    expect_registered(&driver);
}

under_both_identities!(changes_during_an_outage_are_published_afterwards);
fn changes_during_an_outage_are_published_afterwards(start: StartHost) {
    lab::create_node();
    let root = Root::new();
    let _host = start(&root, "--resync-period 1h");
    let early = root.serve("a", Script::csi("a"));
    expect_registered(&early);

    lab::run_command("stop-apiserver");
    early.shut_down();
    let late = root.serve("b", Script::csi("b"));
    expect_pending_with_error(&root, "b", "the API server is not available");
    let status = root.run("status").succeeds();
    assert!(
        status.stdout.contains("warning: the API server"),
        "{status:?}"
    );

    lab::run_command("start-apiserver");
    expect_registered(&late);
    assert_eq!(lab::csi_drivers(), ["b"]);
    assert_eq!(late.registration_results(), [true]);
}
