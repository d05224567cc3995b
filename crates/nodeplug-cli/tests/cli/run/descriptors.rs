//! A host under a low limit on open files.

use std::fs;
use std::io::Write;
use std::os::unix::net::UnixStream;
use std::process::Command;

use nodeplug_testkit::{FakePlugin, Process, Script, eventually, usage};

use crate::fixture::{NODEPLUG, Root};

fn host_with_limits(root: &Root, soft: u32, hard: u32) -> Process {
    let script = format!(r#"ulimit -Sn {soft}; ulimit -Hn {hard}; exec "$0" run --root-dir "$1""#);
    Process::spawn(
        Command::new("sh")
            .args(["-c", &script, NODEPLUG])
            .arg(root.path("")),
    )
}

#[test]
fn the_soft_limit_is_raised_to_the_hard_one() {
    let root = Root::new();
    let host = host_with_limits(&root, 64, 900);
    host.wait_for_log("watching");

    let limits = fs::read_to_string(format!("/proc/{}/limits", host.id())).unwrap();
    let line = limits
        .lines()
        .find_map(|line| line.strip_prefix("Max open files"));
    let soft_and_hard: Vec<_> = line.unwrap().split_whitespace().take(2).collect();
    assert_eq!(soft_and_hard, ["900", "900"]);
}

/// Serves 150 plugins, `d0` to `d149`, which is more than a host with 64 file descriptors can stay
/// connected to.
fn serve_150_plugins(root: &Root) -> Vec<FakePlugin> {
    fs::create_dir(root.path("plugins_registry")).unwrap();
    (0..150)
        .map(|index| root.serve(&index.to_string(), Script::dra(&format!("d{index}"))))
        .collect()
}

fn wait_until_notified_once(fakes: &[FakePlugin]) {
    eventually("every plugin is registered", || {
        fakes
            .iter()
            .all(|fake| fake.registration_results() == [true])
    });
}

#[test]
fn a_host_that_lacks_descriptors_registers_every_plugin() {
    let root = Root::new();
    let fakes = serve_150_plugins(&root);

    let _host = host_with_limits(&root, 64, 64);

    wait_until_notified_once(&fakes);
}

#[test]
fn a_host_that_lacks_descriptors_notices_a_crash() {
    let root = Root::new();
    let mut fakes = serve_150_plugins(&root);
    let _host = host_with_limits(&root, 64, 64);
    wait_until_notified_once(&fakes);

    drop(fakes.pop());

    root.wait_for_state("d149", "unreachable");
}

#[test]
fn idle_connections_do_not_block_plugins_or_clients() {
    usage::raise_descriptor_limit();

    for socket in ["device-plugins/kubelet.sock", "nodeplug.sock"] {
        let root = Root::new();
        let mut host = host_with_limits(&root, 1024, 1024);
        eventually("the host listens", || root.path(socket).exists());
        let connect = |_| UnixStream::connect(root.path(socket)).unwrap();
        let _idle: Vec<_> = (0..1100).map(connect).collect();

        let _csi = root.serve("a", Script::csi("a"));
        let _device = root.spawn("mock device --kubelet-socket");

        root.wait_for_state("a", "registered");
        root.wait_for_state("example.com/widget", "registered");
        assert!(usage::descriptor_count(host.id()) < 256);
        assert_eq!(host.terminate(), Some(0));
    }
}

#[test]
fn hung_handshakes_do_not_exhaust_file_descriptors() {
    let root = Root::new();
    fs::create_dir(root.path("plugins_registry")).unwrap();
    let serve = |index: usize| root.serve(&index.to_string(), Script::dra("a").hanging("GetInfo"));
    let fakes: Vec<_> = (0..300).map(serve).collect();

    let host = host_with_limits(&root, 256, 256);
    // Until its exec has finished, a new process has copies of all of this test's descriptors.
    host.wait_for_log("watching");

    eventually("a second batch of handshakes has started", || {
        assert!(usage::descriptor_count(host.id()) < 128);
        fakes
            .iter()
            .filter(|fake| fake.call_count("GetInfo") > 0)
            .count()
            > 16
    });
}

#[test]
fn instances_queued_for_one_name_do_not_block_other_names() {
    let root = Root::new();
    let _host = host_with_limits(&root, 256, 256);
    eventually("the host has started", || {
        root.path("plugins_registry").exists()
    });
    let hung = Script::csi("a").hanging("NodeGetInfo");
    let serve = |index: usize| root.serve(&index.to_string(), hung.clone());
    let _queued: Vec<_> = (0..100).map(serve).collect();

    let _other = root.serve("other", Script::csi("b"));

    root.wait_for_state("b", "registered");
}

#[test]
fn long_running_requests_do_not_block_status_or_teardown() {
    const BUSY: &str = "other requests are in progress";
    let root = Root::new();
    let _host = host_with_limits(&root, 256, 256);
    eventually("the host listens", || root.path("nodeplug.sock").exists());
    let watch = |_| {
        let mut client = UnixStream::connect(root.path("nodeplug.sock")).unwrap();
        client
            .write_all(b"GET /status/watch HTTP/1.1\r\n\r\n")
            .unwrap();
        client
    };
    let _watchers: Vec<_> = (0..100).map(watch).collect();
    eventually("the host has read the requests", || {
        root.run("volume stats a").stderr.contains(BUSY)
    });

    root.run("status").succeeds();
    root.run("volume stats a").fails(1, BUSY);
    root.run("device release --owner a").succeeds();
}
