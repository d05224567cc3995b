//! `nodeplug wait`. It exits with 1 if the plugin is not registered, and with 2 if it cannot tell.

use crate::fixture::Root;

#[test]
fn it_exits_with_2_if_no_host_is_running() {
    let output = Root::new().run("wait a --timeout 2s");
    output.fails(2, "no host is running");
}

#[test]
fn an_invalid_timeout_is_a_usage_error() {
    let output = Root::new().run("wait a --timeout soon");
    output.fails(2, "--timeout");
}

#[test]
fn it_exits_with_1_if_no_plugin_has_the_name() {
    let root = Root::new();
    let _host = root.start_host("");
    let _mock = root.spawn("mock csi --name a_b");
    root.wait_for_state("a_b", "failed");

    root.run("wait a --timeout 3s")
        .fails(1, "no plugin has that name");
}

#[test]
fn it_exits_with_1_and_prints_the_reason_if_the_plugin_is_refused() {
    let root = Root::new();
    let _host = root.start_host("");
    let _mock = root.spawn("mock csi --name a_b");
    root.wait_for_state("a_b", "failed");

    root.run("wait a_b --timeout 3s")
        .fails(1, "not a valid driver name");
}
