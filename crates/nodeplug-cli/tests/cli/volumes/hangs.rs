//! A driver's call or a mount that hangs costs only what depends on it.

use std::os::unix::net::UnixStream;

use nodeplug_testkit::HungMount;
use nodeplug_testkit::isolation::in_namespaces;
use rustix::process::{Resource, getrlimit, setrlimit};
use serde_json::json;
use tonic::Status;

use super::*;

const HANGS: usize = 1000;
const STATS: &str = "NodeGetVolumeStats";

impl Node {
    /// Sends a request of a `volume` command, with no process for it.
    fn post(&self, verb: &str, body: &Value) -> UnixStream {
        send_post(
            &self.root.path("nodeplug.sock"),
            &format!("/volumes/{verb}"),
            body,
        )
    }
}

#[test]
fn stats_that_hang_hold_up_no_unmount() {
    raise_descriptor_limit();
    let node = Node::with_volume();
    node.mount("a");
    node.hang(STATS);
    let data = json!({"name": "data"});
    let callers = Vec::from_iter((0..HANGS).map(|_| node.post("stats", &data)));
    node.expect_call(STATS);
    drop(callers);

    let mut unmount = node.root.spawn("volume unmount data --owner a");

    assert_eq!(unmount.wait(), Some(0));
}

#[test]
fn requests_whose_callers_have_left_are_dropped_before_they_start() {
    raise_descriptor_limit();
    let node = Node::with_volume();
    node.hang(STAGE);
    let mut first = node.root.spawn("volume mount data --owner first");
    node.expect_call(STAGE);
    let open_files = || nodeplug_testkit::usage::descriptors(node.host.id());
    let mount = |number: usize| {
        node.post(
            "mount",
            &json!({"name": "data", "owner": number.to_string()}),
        )
    };
    let callers = Vec::from_iter((0..HANGS).map(mount));
    eventually("the host has accepted them", || open_files() > HANGS);
    node.volume("list").ok();
    drop(callers);
    eventually("the host has closed them", || open_files() < 50);

    node.mend();

    assert_eq!(first.wait(), Some(0));
    // This waits behind any that are still queued.
    node.mount("last");
    assert_eq!(node.driver.calls(PUBLISH), 2);
}

#[test]
fn another_drivers_registration_does_not_cut_a_back_off_short() {
    const REGISTRATIONS: usize = 100;
    let node = Node::with_volume();
    node.fail(ATTACH, Status::unavailable("busy"));
    node.volume("mount data --owner a").fails(1, "busy");

    for number in 0..REGISTRATIONS {
        let other = node
            .root
            .serve("other.sock", Script::csi(&format!("other-{number}")));
        eventually("it is registered", || other.verdicts() == [true]);
        other.uninstall();
    }

    // The back-off alone takes over an hour for this many.
    assert!(node.driver.calls(ATTACH) < REGISTRATIONS / 2);
}

#[test]
#[ignore = "mounts: run scripts/cluster-tests"]
fn mounts_that_hang_are_listed_as_such_and_hold_up_no_other_volume() {
    in_namespaces(|| {
        raise_descriptor_limit();
        let node = Node::with_volume();
        let ask =
            |verb: &str, body: Value| std::io::read_to_string(node.post(verb, &body)).unwrap();
        let mut hung = Vec::new();
        for number in 0..HANGS {
            let name = format!("v{number}");
            ask(
                "add",
                json!({"name": name, "driver": DRIVER, "handle": name}),
            );
            ask("mount", json!({"name": name, "owner": "a"}));
            hung.push(node.root.path("disks").join(name));
        }
        let _hung = Vec::from_iter(hung.into_iter().map(HungMount::at));

        let list = node.volume("list -o json").ok().stdout;

        assert_eq!(list.matches("does not answer").count(), HANGS);
        node.mount("a");
        node.volume("unmount data --owner a").ok();
        node.volume("remove data").ok();
    });
}

/// The host inherits it.
fn raise_descriptor_limit() {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    setrlimit(Resource::Nofile, limit).unwrap();
}
