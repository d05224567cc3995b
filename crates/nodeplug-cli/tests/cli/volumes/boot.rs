//! Tests of a machine's start: the engine may come up before the host, the driver or the storage.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;
use std::process::Command;

use nodeplug_testkit::read_http_response;
use serde_json::json;
use tonic::Status;

use super::engines::node_with_engine_socket_and_flags;
use super::*;
use crate::fixture::NODEPLUG;

fn request_mount(node: &Node) -> UnixStream {
    node.send_engine_request("Mount", &json!({"Name": "data", "ID": "a"}))
}

#[test]
fn mount_waits_for_a_late_driver_while_get_and_list_do_not() {
    let mut node = node_with_engine_socket_and_flags("--engine-mount-wait 100s");
    let script = node.driver.script();
    node.driver.unlink();
    node.root.wait_for_no_plugins();

    let mount = request_mount(&node);
    node.host.wait_for_log("retrying for up to");
    node.engine_call("Get", &json!({"Name": "data"})).unwrap();
    node.engine_call("List", &json!({})).unwrap();
    node.driver = node.root.serve("disk.sock", script);

    assert_eq!(read_http_response(mount).unwrap().0, 200);
}

#[test]
fn mount_retries_while_the_storage_is_late_and_counts_the_container_once() {
    let node = node_with_engine_socket_and_flags("--engine-mount-wait 100s");
    node.fail_call(STAGE, Status::internal("no route to host"));

    let mount = request_mount(&node);
    node.host.wait_for_log("no route to host");
    node.clear_faults();

    assert_eq!(read_http_response(mount).unwrap().0, 200);
    node.engine_call_ok("Unmount", "a");
    assert!(node.storage().is_idle());
}

#[test]
fn a_mount_that_never_succeeds_returns_the_drivers_error() {
    let node = node_with_engine_socket_and_flags("--engine-mount-wait 300ms");
    node.fail_call(STAGE, Status::internal("no route to host"));

    let (status, body) = read_http_response(request_mount(&node)).unwrap();

    assert_eq!(status, 500);
    assert!(body.contains("no route to host"), "{body}");
}

/// Starts a host as systemd does, with `listener` as the file descriptor 3.
fn start_activated_host(root: &Root, listener: &UnixListener) -> Process {
    let mut shell = Command::new("sh");
    shell
        .args([
            "-c",
            r#"LISTEN_PID=$$ LISTEN_FDS=1 exec "$0" run 3<&0 </dev/null"#,
            NODEPLUG,
        ])
        .env("NODEPLUG_ROOT_DIR", root.path(""));
    Process::spawn_with_stdin(&mut shell, OwnedFd::from(listener.try_clone().unwrap()))
}

#[test]
fn a_request_on_systemds_socket_waits_for_the_next_host() {
    let root = Root::new();
    let socket = root.path("engines.sock");
    let listener = UnixListener::bind(&socket).unwrap();

    for _ in 0..2 {
        let request = http_post(&socket, "/VolumeDriver.List", &json!({}));
        let mut host = start_activated_host(&root, &listener);

        assert_eq!(read_http_response(request).unwrap().0, 200);
        assert_eq!(host.terminate(), Some(0));
    }
}

#[test]
fn two_sockets_serve_the_same_volumes() {
    let other = Root::new();
    let socket = other.path("second.sock");
    let _node = node_with_engine_socket_and_flags(&format!("--serve-volumes {}", socket.display()));

    let request = http_post(&socket, "/VolumeDriver.Get", &json!({"Name": "data"}));

    assert_eq!(read_http_response(request).unwrap().0, 200);
}
