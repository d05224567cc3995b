//! `nodeplug-registrar` and the SDK, beside our own host.

use std::fs;
use std::io::Write;
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use nodeplug_testkit::isolation::in_namespaces;
use nodeplug_testkit::{Process, Script, eventually, http_get, within};
use nodeplug_wire::FileId;

use crate::fixture::{NODEPLUG, Root, metrics_address};

/// For the driver at `csi.sock` in the root.
pub(crate) fn registrar_command(root: &Root) -> Command {
    let program = Path::new(NODEPLUG).with_file_name("nodeplug-registrar");
    assert!(
        program.exists(),
        "the registrar is not built; pass --workspace to cargo test"
    );
    fs::create_dir_all(root.path("plugins_registry")).unwrap();
    let mut command = Command::new(program);
    command
        .arg("-csi-address")
        .arg(root.path("csi.sock"))
        .arg("-kubelet-registration-path")
        .arg(root.path("csi.sock"));
    command
        .arg("-plugin-registration-path")
        .arg(root.path("plugins_registry"))
        .args(["-http-endpoint", "127.0.0.1:0"]);
    command
}

pub(crate) fn registrar(root: &Root) -> Process {
    Process::spawn(&mut registrar_command(root))
}

#[track_caller]
fn expect_probe(registrar: &Process, path: &str, status: u16, text: &str) {
    let address = metrics_address(registrar);
    eventually(
        &format!("{path} gives {status} and {text:?}"),
        || matches!(http_get(&address, path), (found, body) if found == status && body.contains(text)),
    );
}

#[test]
fn it_waits_for_the_driver_and_the_kubelet_and_says_so() {
    let root = Root::new();
    let mut registrar = Process::spawn(registrar_command(&root).arg("-enable-pprof"));
    registrar.wait_for_log("which is missing");
    drop(UnixListener::bind(root.path("csi.sock")).unwrap());
    registrar.wait_for_log("where no process listens");
    expect_probe(&registrar, "/healthz", 404, "");
    expect_probe(&registrar, "/readyz", 503, "the driver does not answer");

    let driver = root.serve(
        "../csi.sock",
        Script::csi("a")
            .hanging("GetPluginInfo")
            .hanging("NodeGetInfo"),
    );
    registrar.wait_for_log("GetPluginInfo gave no answer");
    driver.edit(|script| script.hanging = ["NodeGetInfo"].into());
    expect_probe(&registrar, "/healthz", 200, "ok");
    expect_probe(&registrar, "/readyz", 503, "the kubelet has not confirmed");
    assert_eq!(
        fs::metadata(root.path("plugins_registry/a-reg.sock"))
            .unwrap()
            .permissions()
            .mode()
            & 0o777,
        0o700
    );
    registrar.wait_for_log("probably not the kubelet's");

    driver.edit(|script| script.hanging.clear());
    let _host = root.host("");
    expect_probe(&registrar, "/readyz", 200, "ok");
    expect_probe(&registrar, "/healthz/driver", 200, "ok");
    drop(driver);
    expect_probe(&registrar, "/readyz", 503, "the driver does not answer");
    expect_probe(&registrar, "/healthz/driver", 500, "no process listens");
    expect_probe(&registrar, "/healthz", 200, "ok");

    assert_eq!(
        registrar
            .log()
            .matches("-enable-pprof has no effect")
            .count(),
        1
    );
    registrar.signal(rustix::process::Signal::INT);
    assert_eq!(registrar.wait(), Some(0));
    root.expect_no_plugins();
}

#[test]
fn a_changed_driver_is_registered_afresh_unless_only_a_topology_value_changed() {
    let root = Root::new();
    let _host = root.host("");
    let registrar = registrar(&root);
    let socket = || FileId::at(&root.path("plugins_registry/a-reg.sock")).ok();
    let mut script = Script::csi("a").topology("zone", "1");
    let mut drivers = Vec::new();
    let changes: [fn(Script) -> Script; 4] = [
        |s| s,
        |s| s.node_id("new"),
        |s| s.max_volumes(3),
        |s| s.topology("rack", "1"),
    ];
    for (round, change) in changes.into_iter().enumerate() {
        script = change(script);
        drivers.push(root.serve("../csi.sock", script.clone()));
        eventually("it is registered afresh", || {
            registrar.log().matches("INFO registered").count() > round
        });
        // The host has asked, and the registrar to compare and then to remember.
        eventually("all have asked", || {
            drivers[round].calls("NodeGetInfo") >= if round == 0 { 2 } else { 3 }
        });
    }

    let before = socket();
    let _moved = root.serve(
        "../csi.sock",
        script.clone().topology("zone", "2").max_volumes(9),
    );
    registrar.wait_for_log("zone was 1 and is 2");
    assert_eq!(socket(), before);

    let _renamed = root.serve("../csi.sock", Script::csi("b"));
    root.expect("b", "registered");
    assert_eq!(socket(), None);
}

#[test]
fn a_bad_name_or_a_file_in_the_way_is_an_error_and_nothing_is_deleted() {
    for (name, message) in [
        ("../a", "the driver's name will not do"),
        ("", "empty name"),
        ("a", "not a socket"),
    ] {
        let root = Root::new();
        let mut command = registrar_command(&root);
        let files = ["plugins_registry/a-reg.sock", "a-reg.sock"].map(|file| root.path(file));
        files
            .iter()
            .for_each(|file| fs::write(file, "data").unwrap());
        let _driver = root.serve("../csi.sock", Script::csi(name));
        let mut registrar = Process::spawn(&mut command);
        assert_eq!(registrar.wait(), Some(1));
        registrar.wait_for_log(message);
        assert!(files.iter().all(|file| fs::read(file).unwrap() == b"data"));
    }
}

#[test]
fn slow_and_malformed_clients_do_not_block_the_probes() {
    let root = Root::new();
    let registrar = registrar(&root);
    let _driver = root.serve("../csi.sock", Script::csi("a"));
    expect_probe(&registrar, "/healthz", 200, "ok");
    let address = metrics_address(&registrar);
    let client = |index: usize| {
        let mut stream = TcpStream::connect(&address).unwrap();
        let _ = stream
            .write_all([&b"GET /healthz HTTP/1.1\r\nX: "[..], &[0xff; 20_000], b""][index % 3]);
        stream
    };
    let _clients: Vec<_> = (0..300).map(client).collect();
    assert_eq!(http_get(&address, "/healthz").0, 200);
    assert!(
        fs::read_dir(format!("/proc/{}/fd", registrar.id()))
            .unwrap()
            .count()
            < 100
    );
}

#[test]
fn a_device_plugin_registers_through_kubelet_sock_and_again_after_a_restart() {
    let root = Root::new();
    let mock = root.spawn("mock device --kubelet-socket");
    let refused = root.spawn("mock device --kubelet-socket --name widget");
    mock.wait_for_log("waiting for the kubelet");
    for _ in 0..2 {
        let mut host = root.host("");
        root.expect("example.com/widget", "registered");
        refused.wait_for_log("not a valid resource name");
        host.kill();
    }
}

#[test]
#[ignore = "needs namespaces, and takes 2 minutes: run scripts/cluster-tests"]
fn a_lasting_refusal_ends_it_with_the_reason_in_the_termination_log() {
    in_namespaces(|| {
        assert!(
            Command::new("mount")
                .args(["-t", "tmpfs", "none", "/dev"])
                .status()
                .unwrap()
                .success()
        );
        ["/dev/null", "/dev/termination-log"]
            .into_iter()
            .for_each(|file| fs::write(file, "").unwrap());
        let root = Root::new();
        let _host = root.host("");
        let _driver = root.serve("../csi.sock", Script::csi("a").node_id(""));
        let (started, mut registrar) = (std::time::Instant::now(), registrar(&root));
        within(Duration::from_secs(200), "it gives up", || {
            !registrar.is_running()
        });
        assert!(registrar.wait() == Some(1) && started.elapsed() >= Duration::from_secs(120));
        assert!(
            fs::read_to_string("/dev/termination-log")
                .unwrap()
                .contains("the node ID is empty")
        );
    });
}
