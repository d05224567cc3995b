//! Only one host may run in a root, and only the user who runs the host may connect to it.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;

use nodeplug_testkit::eventually;

use crate::fixture::Root;

#[test]
fn a_second_host_is_refused_and_disturbs_no_plugin() {
    let root = Root::new();
    let _mock = root.spawn("mock dra --name a");
    let _host = root.start_host("");

    root.run("run").fails(1, "another nodeplug owns");

    root.wait_for_state("a", "registered");
}

#[test]
fn a_new_host_takes_over_the_root_and_plugins_of_a_killed_host() {
    let root = Root::new();
    let _mock = root.spawn("mock dra --name a");
    let mut host = root.start_host("");
    root.wait_for_state("a", "registered");

    host.kill();
    let _successor = root.start_host("");

    root.wait_for_state("a", "registered");
}

#[test]
fn a_host_recreates_and_locks_its_deleted_root() {
    let root = Root::new();
    let _host = root.start_host("");

    fs::remove_dir_all(root.path("")).unwrap();

    eventually("the host has recreated its control socket", || {
        root.run("status").code == 0
    });
    root.run("run").fails(1, "another nodeplug owns");
}

#[test]
fn the_root_of_a_live_kubelet_is_left_untouched() {
    let root = Root::new();
    fs::create_dir(root.path("device-plugins")).unwrap();
    let _kubelet = UnixListener::bind(root.path("device-plugins/kubelet.sock")).unwrap();

    root.run("run").fails(1, "a live kubelet owns");

    assert_eq!(fs::read_dir(root.path("")).unwrap().count(), 1);
}

#[test]
fn the_control_socket_is_closed_to_other_users() {
    let root = Root::new();
    let _host = root.start_host("");

    let socket = fs::metadata(root.path("nodeplug.sock")).unwrap();
    assert_eq!(socket.permissions().mode() & 0o077, 0);
}

#[test]
fn a_host_starts_while_the_previous_one_is_still_exiting() {
    let root = Root::new();
    let old_listener = UnixListener::bind(root.path("nodeplug.sock")).unwrap();
    let _host = root.spawn("run");

    drop(old_listener.accept().unwrap());
    drop(old_listener);

    eventually("the host answers", || root.run("status").code == 0);
}
