//! Tests of commands whose host is suspended, or has not started yet.

use nodeplug_testkit::Process;
use rustix::process::Signal;

use crate::fixture::Root;

#[track_caller]
fn assert_times_out(mut client: Process) {
    assert_eq!(client.wait(), Some(2));
    assert!(
        client.log().contains("the host did not respond"),
        "{}",
        client.log()
    );
}

#[test]
fn every_client_of_a_suspended_host_times_out() {
    let root = Root::new();
    let host = root.start_host("");
    let watch = root.spawn("status --watch");
    watch.wait_for_log("No plugins yet");

    host.signal(Signal::STOP);

    let clients = [
        "status",
        "device list",
        "device allocate example.com/widget --owner a",
        "device release --owner a",
        "dra prepare a --claim default/a:1",
        "dra unprepare a --claim default/a:1",
    ];
    for client in clients.map(|args| root.spawn(args)) {
        assert_times_out(client);
    }
    assert_times_out(watch);
}

#[test]
fn an_allocation_waits_for_the_host_to_start() {
    let root = Root::new();
    let mut client = root.spawn("device allocate example.com/widget --owner a --wait 60s");
    // By the time this second command has timed out, the first has also failed to find a host.
    root.run("device allocate example.com/widget --owner b --wait 200ms")
        .fails(2, "no host is running");

    let _host = root.start_host("--with-samples");

    assert_eq!(client.wait(), Some(0));
}
