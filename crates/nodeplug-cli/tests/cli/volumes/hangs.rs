//! A hung driver call or mount blocks only the requests that depend on it.

use std::os::unix::net::UnixStream;

use nodeplug_testkit::HungMount;
use nodeplug_testkit::isolation::in_namespaces;
use nodeplug_testkit::usage::raise_descriptor_limit;
use serde_json::json;
use tonic::Status;

use super::*;

const HANG_COUNT: usize = 1000;
const STATS: &str = "NodeGetVolumeStats";

impl Node {
    /// Sends the request of a `volume` command directly, without starting a process.
    fn post(&self, verb: &str, body: &Value) -> UnixStream {
        http_post(
            &self.root.path("nodeplug.sock"),
            &format!("/volumes/{verb}"),
            body,
        )
    }
}

#[test]
fn hung_stats_calls_do_not_block_an_unmount() {
    raise_descriptor_limit();
    let node = Node::with_volume();
    node.mount("a");
    node.hang_call(STATS);
    let data = json!({"name": "data"});
    let callers = Vec::from_iter((0..HANG_COUNT).map(|_| node.post("stats", &data)));
    node.expect_call(STATS);
    drop(callers);

    let mut unmount = node.root.spawn("volume unmount data --owner a");

    assert_eq!(unmount.wait(), Some(0));
}

#[test]
fn requests_whose_callers_have_disconnected_are_dropped_before_they_start() {
    raise_descriptor_limit();
    let node = Node::with_volume();
    node.hang_call(STAGE);
    let mut first = node.root.spawn("volume mount data --owner first");
    node.expect_call(STAGE);
    let open_file_count = || nodeplug_testkit::usage::descriptor_count(node.host.id());
    let mount = |number: usize| {
        node.post(
            "mount",
            &json!({"name": "data", "owner": number.to_string()}),
        )
    };
    let callers = Vec::from_iter((0..HANG_COUNT).map(mount));
    eventually("the host has accepted the connections", || {
        open_file_count() > HANG_COUNT
    });
    node.run_volume_command("list").succeeds();
    drop(callers);
    eventually("the host has closed the connections", || {
        open_file_count() < 50
    });

    node.clear_faults();

    assert_eq!(first.wait(), Some(0));
    // This request waits behind any that are still queued.
    node.mount("last");
    assert_eq!(node.driver.call_count(PUBLISH), 2);
}

#[test]
fn another_drivers_registration_does_not_shorten_a_backoff() {
    const REGISTRATIONS: usize = 100;
    let node = Node::with_volume();
    node.fail_call(ATTACH, Status::unavailable("busy"));
    node.run_volume_command("mount data --owner a")
        .fails(1, "busy");

    for number in 0..REGISTRATIONS {
        let other = node
            .root
            .serve("other.sock", Script::csi(&format!("other-{number}")));
        eventually("the driver is registered", || {
            other.registration_results() == [true]
        });
        other.shut_down();
    }

    // If each registration triggered a retry, there would be about `REGISTRATIONS` attempts. With
    // the back-off alone, even half as many would take over an hour.
    assert!(node.driver.call_count(ATTACH) < REGISTRATIONS / 2);
}

#[test]
#[ignore = "mounts: run scripts/cluster-tests"]
fn hung_mounts_are_listed_with_a_warning_and_block_no_other_volume() {
    in_namespaces(|| {
        raise_descriptor_limit();
        let node = Node::with_volume();
        let request =
            |verb: &str, body: Value| std::io::read_to_string(node.post(verb, &body)).unwrap();
        let mut volume_dirs = Vec::new();
        for number in 0..HANG_COUNT {
            let name = format!("v{number}");
            request(
                "add",
                json!({"name": name, "driver": DRIVER, "handle": name}),
            );
            request("mount", json!({"name": name, "owner": "a"}));
            volume_dirs.push(node.root.path("disks").join(name));
        }
        let _hung = Vec::from_iter(volume_dirs.into_iter().map(HungMount::mount_at));

        let list = node.run_volume_command("list -o json").succeeds().stdout;

        assert_eq!(list.matches("is not responding").count(), HANG_COUNT);
        node.mount("a");
        node.run_volume_command("unmount data --owner a").succeeds();
        node.run_volume_command("remove data").succeeds();
    });
}
