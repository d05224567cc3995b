//! Tests of `nodeplug-registrar` and the SDK against nodeplug's own host.

use std::fs;
use std::io::Write;
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use nodeplug_testkit::disks::mount_small_disk;
use nodeplug_testkit::isolation::{in_lab, in_namespaces};
use nodeplug_testkit::{FakePlugin, Process, Script, eventually, eventually_within, http_get};
use nodeplug_util::FileId;
use rustix::process::Signal;

use crate::fixture::{NODEPLUG, Root, metrics_address};

/// The registration socket of the driver `a`.
const SOCKET: &str = "plugins_registry/a-reg.sock";

pub(crate) fn registrar_program() -> PathBuf {
    let program = Path::new(NODEPLUG).with_file_name("nodeplug-registrar");
    assert!(
        program.exists(),
        "the registrar is not built; pass --workspace to cargo test"
    );
    program
}

/// Builds the registrar's command for the driver at `csi.sock` in the root.
pub(crate) fn registrar_command(root: &Root) -> Command {
    fs::create_dir_all(root.path("plugins_registry")).unwrap();

    let mut command = Command::new(registrar_program());
    command
        .arg("-csi-address")
        .arg(root.path("csi.sock"))
        .arg("-kubelet-registration-path")
        .arg(root.path("csi.sock"))
        .arg("-plugin-registration-path")
        .arg(root.path("plugins_registry"))
        .args(["-http-endpoint", "127.0.0.1:0"]);
    command
}

pub(crate) fn spawn_registrar(root: &Root) -> Process {
    Process::spawn(&mut registrar_command(root))
}

/// Serves a driver at the path that [`registrar_command`] makes the registrar connect to, replacing
/// any existing driver.
pub(crate) fn serve_driver(root: &Root, script: Script) -> FakePlugin {
    fs::create_dir_all(root.path("plugins_registry")).unwrap();
    root.serve("../csi.sock", script)
}

/// Counts how often a registrar or a mock has logged that the host confirmed its registration.
pub(crate) fn confirmation_count(plugin: &Process) -> usize {
    plugin.log().matches("INFO registered").count()
}

#[track_caller]
pub(crate) fn expect_probe(registrar: &Process, path: &str, status: u16, text: &str) {
    let address = metrics_address(registrar);
    eventually(&format!("{path} returns {status} and {text:?}"), || {
        let (actual_status, body) = http_get(&address, path);
        actual_status == status && body.contains(text)
    });
}

/// A host, and a registrar that has registered the driver `a` with it.
struct RegisteredDriver {
    registrar: Process,
    driver: FakePlugin,
    _host: Process,
    root: Root,
}

impl RegisteredDriver {
    fn start() -> Self {
        let root = Root::new();
        let host = root.start_host("");
        // Start the driver first, so that the registrar does not log that it is waiting for the
        // driver.
        let driver = serve_driver(&root, Self::script());
        let registrar = spawn_registrar(&root);

        registrar.wait_for_log("INFO registered");
        // The registrar can detect a change in the driver's node info only after it has received
        // the first `NodeGetInfo` response.
        eventually("the host and the registrar have called NodeGetInfo", || {
            driver.call_count("NodeGetInfo") >= 2
        });
        Self {
            registrar,
            driver,
            _host: host,
            root,
        }
    }

    fn script() -> Script {
        Script::csi("a").topology("zone", "1")
    }
}

#[test]
fn the_registrar_logs_why_it_waits_for_the_driver() {
    let root = Root::new();
    let registrar = spawn_registrar(&root);
    registrar.wait_for_log("which is missing");

    drop(UnixListener::bind(root.path("csi.sock")).unwrap());
    registrar.wait_for_log("where no process listens");

    let driver = serve_driver(&root, Script::csi("a").hanging("GetPluginInfo"));
    registrar.wait_for_log("GetPluginInfo timed out");

    driver.edit(|script| script.hanging.clear());
    expect_probe(&registrar, "/healthz", 200, "ok");
}

#[test]
fn without_a_driver_it_is_neither_healthy_nor_ready() {
    let root = Root::new();
    let registrar = spawn_registrar(&root);

    expect_probe(&registrar, "/healthz", 404, "");
    expect_probe(&registrar, "/readyz", 503, "the driver does not respond");
}

#[test]
fn it_is_healthy_but_not_ready_until_a_host_confirms() {
    let root = Root::new();
    let registrar = spawn_registrar(&root);
    // The registration must not wait for the registrar's own call of `NodeGetInfo`.
    let driver = serve_driver(&root, Script::csi("a").hanging("NodeGetInfo"));

    expect_probe(&registrar, "/healthz", 200, "ok");
    expect_probe(&registrar, "/readyz", 503, "the kubelet has not confirmed");

    driver.edit(|script| script.hanging.clear());
    let _host = root.start_host("");
    expect_probe(&registrar, "/readyz", 200, "ok");
    expect_probe(&registrar, "/healthz/driver", 200, "ok");
}

#[test]
fn it_warns_when_only_probes_call_it_and_no_kubelet_does() {
    let root = Root::new();
    let registrar = spawn_registrar(&root);
    let _driver = serve_driver(&root, Script::csi("a"));

    expect_probe(&registrar, "/healthz", 200, "ok");

    registrar.wait_for_log("probably not the kubelet's");
}

#[test]
fn a_dead_driver_fails_readyz_and_driver_health_but_not_healthz() {
    let node = RegisteredDriver::start();

    drop(node.driver);

    let registrar = &node.registrar;
    expect_probe(registrar, "/readyz", 503, "the driver does not respond");
    expect_probe(registrar, "/healthz/driver", 500, "no process listens");
    expect_probe(registrar, "/healthz", 200, "ok");
}

#[test]
fn it_logs_when_the_driver_is_back() {
    let node = RegisteredDriver::start();
    drop(node.driver);
    node.registrar.wait_for_log("waiting for the driver");
    assert!(!node.registrar.log().contains("the driver is back"));

    let _driver = serve_driver(&node.root, RegisteredDriver::script());

    node.registrar.wait_for_log("the driver is back");
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn each_wildcard_address_answers_over_ipv4_and_ipv6() {
    in_lab(&[], || {
        let root = Root::new();
        let _driver = serve_driver(&root, Script::csi("a"));
        // This sysctl only affects the lab's own network namespace.
        for is_ipv6_only in ["0", "1"] {
            fs::write("/proc/sys/net/ipv6/bindv6only", is_ipv6_only).unwrap();
            for address in ["0.0.0.0:9809", "[::]:9809", ":9809"] {
                let mut command = registrar_command(&root);

                let _registrar = Process::spawn(command.args(["-http-endpoint", address]));

                for client in ["127.0.0.1:9809", "[::1]:9809"] {
                    let what = format!("{address} answers at {client}");
                    eventually(&what, || http_get(client, "/healthz").0 == 200);
                }
            }
        }
    });
}

#[test]
fn only_the_owner_may_open_its_socket() {
    let node = RegisteredDriver::start();

    let socket = fs::metadata(node.root.path(SOCKET)).unwrap();

    assert_eq!(socket.permissions().mode() & 0o777, 0o700);
}

#[test]
fn a_flag_with_no_effect_gets_one_notice() {
    let root = Root::new();
    let registrar = Process::spawn(registrar_command(&root).arg("-enable-pprof"));

    // The registrar starts over for each driver, which must not repeat the notice.
    let driver = serve_driver(&root, Script::csi("a"));
    expect_probe(&registrar, "/healthz", 200, "ok");
    drop(driver);
    expect_probe(&registrar, "/healthz/driver", 500, "");
    let _driver = serve_driver(&root, Script::csi("a"));
    expect_probe(&registrar, "/healthz", 200, "ok");

    let log = registrar.log();
    assert_eq!(log.matches("-enable-pprof has no effect").count(), 1);
}

#[test]
fn sigint_stops_the_registrar_and_deregisters_the_driver() {
    let mut node = RegisteredDriver::start();

    node.registrar.signal(Signal::INT);

    assert_eq!(node.registrar.wait(), Some(0));
    node.root.wait_for_no_plugins();
}

#[test]
fn a_changed_node_id_limit_or_topology_key_registers_the_driver_again() {
    let node = RegisteredDriver::start();
    let new_id = RegisteredDriver::script().node_id("new");
    let new_limit = new_id.clone().max_volumes(3);
    let new_key = new_limit.clone().topology("rack", "1");

    // The old drivers keep running, so the replaced socket is the only sign of each new driver.
    let mut drivers = Vec::new();
    for script in [new_id, new_limit, new_key] {
        let before = confirmation_count(&node.registrar);

        let driver = serve_driver(&node.root, script);

        eventually("the driver is registered again", || {
            confirmation_count(&node.registrar) > before
        });
        // The host calls once. The registrar calls once to detect the change, and once more as the
        // baseline for the next comparison.
        eventually("the host and the registrar have called NodeGetInfo", || {
            driver.call_count("NodeGetInfo") >= 3
        });
        drivers.push(driver);
    }
}

#[test]
fn a_changed_topology_value_keeps_the_old_registration() {
    let node = RegisteredDriver::start();
    let socket = FileId::at(&node.root.path(SOCKET)).unwrap();

    let in_other_zone = RegisteredDriver::script()
        .topology("zone", "2")
        .max_volumes(9);
    let _driver = serve_driver(&node.root, in_other_zone);

    node.registrar.wait_for_log("zone was 1 and is 2");
    assert_eq!(FileId::at(&node.root.path(SOCKET)).unwrap(), socket);
}

#[test]
fn a_renamed_driver_is_registered_in_place_of_the_old_name() {
    let node = RegisteredDriver::start();

    let _driver = serve_driver(&node.root, Script::csi("b"));

    node.root.wait_for_state("b", "registered");
    assert!(!node.root.path(SOCKET).exists());
}

#[test]
fn a_bad_name_or_a_file_in_the_way_is_an_error_and_nothing_is_deleted() {
    for (name, message) in [
        ("../a", "the driver's name is invalid"),
        ("", "empty name"),
        ("a", "not a socket"),
    ] {
        let root = Root::new();
        let mut command = registrar_command(&root);
        // These are the paths that the sockets of `a` and `../a` would have.
        let files = [root.path(SOCKET), root.path("a-reg.sock")];
        for file in &files {
            fs::write(file, "data").unwrap();
        }
        let _driver = serve_driver(&root, Script::csi(name));

        let mut registrar = Process::spawn(&mut command);

        assert_eq!(registrar.wait(), Some(1));
        registrar.wait_for_log(message);
        for file in &files {
            assert_eq!(fs::read(file).unwrap(), b"data");
        }
    }
}

#[test]
fn slow_and_malformed_clients_do_not_block_the_probes() {
    let root = Root::new();
    let registrar = spawn_registrar(&root);
    let _driver = serve_driver(&root, Script::csi("a"));
    expect_probe(&registrar, "/healthz", 200, "ok");
    let address = metrics_address(&registrar);

    let unfinished: &[u8] = b"GET /healthz HTTP/1.1\r\nX: ";
    let garbage: &[u8] = &[0xff; 20_000];
    let nothing: &[u8] = b"";
    let mut clients = Vec::new();
    for request in [unfinished, garbage, nothing].repeat(100) {
        let mut client = TcpStream::connect(&address).unwrap();
        // The server may close the connection before it has read the whole request.
        let _ = client.write_all(request);
        clients.push(client);
    }

    let (status, _) = http_get(&address, "/healthz");
    assert_eq!(status, 200);
    let descriptors = fs::read_dir(format!("/proc/{}/fd", registrar.id())).unwrap();
    assert!(descriptors.count() < 100);
}

#[test]
fn a_device_plugin_registers_through_kubelet_sock_and_again_after_a_restart() {
    let root = Root::new();
    let mock = root.spawn("mock device --kubelet-socket");
    mock.wait_for_log("waiting for the kubelet");

    let mut first_host = root.start_host("");
    root.wait_for_state("example.com/widget", "registered");
    first_host.kill();

    let _second_host = root.start_host("");
    root.wait_for_state("example.com/widget", "registered");
}

#[test]
fn a_device_plugin_logs_why_kubelet_sock_refuses_it() {
    let root = Root::new();
    let mock = root.spawn("mock device --kubelet-socket --name widget");

    let _host = root.start_host("");

    mock.wait_for_log("not a valid resource name");
}

#[test]
#[ignore = "needs namespaces, and takes 2 minutes: run scripts/cluster-tests"]
fn a_persistent_refusal_exits_with_the_reason_in_the_termination_log() {
    in_namespaces(|| {
        // Mount a private /dev for the termination log. Spawning a process also needs a /dev/null
        // there.
        mount_small_disk(Path::new("/dev"));
        fs::write("/dev/null", "").unwrap();
        fs::write("/dev/termination-log", "").unwrap();

        let root = Root::new();
        let _host = root.start_host("");
        let _driver = serve_driver(&root, Script::csi("a").node_id(""));
        let started = Instant::now();
        let mut registrar = spawn_registrar(&root);

        eventually_within(Duration::from_secs(200), "the registrar exits", || {
            !registrar.is_running()
        });
        assert_eq!(registrar.wait(), Some(1));
        assert!(started.elapsed() >= Duration::from_secs(120));
        let reason = fs::read_to_string("/dev/termination-log").unwrap();
        assert!(reason.contains("the node ID is empty"), "{reason}");
    });
}
