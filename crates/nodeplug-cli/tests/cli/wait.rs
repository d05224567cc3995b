//! `nodeplug wait`, whose exit status distinguishes "not registered" from "unknown".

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
fn a_name_that_no_plugin_has_is_a_failure() {
    let root = Root::new();
    let _host = root.host("");
    let _mock = root.spawn("mock csi --name a_b");
    root.expect("a_b", "failed");

    root.run("wait a --timeout 3s")
        .fails(1, "no plugin has that name");
}

#[test]
fn a_plugin_that_is_refused_is_a_failure_with_the_reason() {
    let root = Root::new();
    let _host = root.host("");
    let _mock = root.spawn("mock csi --name a_b");
    root.expect("a_b", "failed");

    root.run("wait a_b --timeout 3s")
        .fails(1, "not a valid driver name");
}
