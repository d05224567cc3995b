use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixDatagram, UnixListener};
use std::process::Command;
use std::time::Duration;

use nodeplug_testkit::{Process, Script, eventually, http_get};
use serde_json::{Value, json};

use crate::fixture::{NODEPLUG, Root, metrics_address};

#[test]
fn the_samples_register_and_are_cleaned_up() {
    let root = Root::new();
    let mut host = root.spawn("run --with-samples");
    for name in ["csi.example.com", "example.com/widget", "dra.example.com"] {
        root.run(&format!("wait {name}")).ok();
        assert!(root.run("status").ok().stdout.contains(name));
    }
    let mut csi = root.expect("csi.example.com", "registered");
    humantime::parse_rfc3339(csi["since"].take().as_str().unwrap()).unwrap();
    let expected = json!({
        "type": "CSIPlugin", "name": "csi.example.com", "versions": ["1.0.0"], "state": "registered", "active": true,
        "path": root.path("plugins_registry/sample-csi.sock"),
        "endpoint": root.path("plugins/sample-csi.sock"), "since": null, "error": null,
    });
    assert_eq!(csi, expected);
    assert!(
        root.run("status -o yaml")
            .stdout
            .contains("name: csi.example.com")
    );
    assert_eq!(
        fs::metadata(root.path("nodeplug.sock"))
            .unwrap()
            .permissions()
            .mode()
            & 0o077,
        0
    );
    assert_eq!(host.terminate(), Some(0));
    assert_eq!(
        fs::read_dir(root.path("plugins_registry")).unwrap().count(),
        0
    );
}

#[test]
fn a_killed_plugin_is_unreachable_and_a_stopped_one_is_gone() {
    let root = Root::new();
    let _host = root.host("");
    let watch = root.spawn("status --watch -o json");
    let mut mock = root.spawn("mock csi --name a");
    watch.wait_for_log(r#""state":"registered""#);
    mock.kill();
    watch.wait_for_log(r#""state":"unreachable""#);
    let mut mock = root.spawn("mock csi --name a");
    root.expect("a", "registered");
    assert_eq!(mock.terminate(), Some(0));
    root.expect_no_plugins();
}

#[test]
fn exit_statuses_tell_no_from_do_not_know() {
    let root = Root::new();
    root.run("status").fails(2, "no host is running");
    root.run("wait a --timeout 50ms")
        .fails(2, "no host is running");
    root.run("wait a --timeout soon").fails(2, "--timeout");
    let _processes = [root.host(""), root.spawn("mock csi --name a_b")];
    root.expect("a_b", "failed");
    root.run("status").ok();
    root.run("wait a --timeout 1s")
        .fails(1, "no plugin has that name");
    root.run("wait a_b --timeout 1s")
        .fails(1, "not a valid driver name");
}

#[test]
fn a_root_has_one_owner_until_it_dies() {
    let root = Root::new();
    let mut mock = root.spawn("mock dra --name a");
    let mut host = root.host("");
    root.run("run").fails(1, "another nodeplug owns");
    root.expect("a", "registered");
    host.kill();
    let _host = root.host("");
    root.expect("a", "registered");

    mock.terminate();
    fs::remove_dir_all(root.path("")).unwrap();
    eventually("the host is back in its root", || {
        root.run("status").code == 0
    });
    root.run("run").fails(1, "another nodeplug owns");
}

#[test]
fn a_root_whose_kubelet_answers_is_left_untouched() {
    let root = Root::new();
    fs::create_dir(root.path("device-plugins")).unwrap();
    let _kubelet = UnixListener::bind(root.path("device-plugins/kubelet.sock")).unwrap();
    root.run("run").fails(1, "a live kubelet owns");
    assert_eq!(fs::read_dir(root.path("")).unwrap().count(), 1);
}

#[test]
fn logs_have_a_line_for_each_change_and_no_more() {
    let root = Root::new();
    let host = root.host("--log-format json --legacy-plugins-dir --metrics-address 127.0.0.1:0");
    let lines = || {
        host.log()
            .lines()
            .map(|line| serde_json::from_str(line).unwrap())
            .collect::<Vec<Value>>()
    };
    let address = lines()
        .iter()
        .find_map(|line| Some(line["address"].as_str()?.to_owned()))
        .unwrap();
    host.wait_for_log("watching");
    let before = lines().len();
    fs::write(root.path("plugins_registry/file"), "").unwrap();
    let _fakes = [
        root.serve("bad", Script::csi("a_b")),
        root.serve(
            "../plugins/other",
            Script::csi("b").failing("GetInfo", tonic::Status::unimplemented("")),
        ),
    ];
    eventually("it has been retried", || {
        let metrics = http_get(&address, "/metrics").1;
        let failures = metrics
            .lines()
            .find_map(|line| line.strip_prefix("nodeplug_failures_total "));
        failures.unwrap().parse::<u32>().unwrap() >= 4
    });
    let mut messages: Vec<_> = lines()[before..]
        .iter()
        .map(|line| line["message"].to_string())
        .collect();
    messages.sort();
    assert_eq!(messages, [r#""failed""#, r#""ignored""#]);
}

#[test]
fn metrics_and_probes_are_served() {
    let root = Root::new();
    let host = root.host("--with-samples --metrics-address 127.0.0.1:0");
    let address = metrics_address(&host);
    root.run("wait dra.example.com").ok();
    assert_eq!(
        ["/healthz", "/readyz", "/other"].map(|path| http_get(&address, path).0),
        [200, 200, 404]
    );
    assert!(
        http_get(&address, "/metrics")
            .1
            .contains(r#"nodeplug_plugins{type="DRAPlugin",state="registered"} 1"#)
    );
    Root::new()
        .run(&format!("run --metrics-address {address}"))
        .fails(1, "--metrics-address");
}

#[test]
fn systemd_hears_of_readiness() {
    let root = Root::new();
    let systemd = UnixDatagram::bind(root.path("notify")).unwrap();
    systemd
        .set_read_timeout(Some(Duration::from_secs(60)))
        .unwrap();
    let _host = Process::spawn(
        root.command("run")
            .env("NOTIFY_SOCKET", root.path("notify")),
    );
    let mut message = [0; 64];
    let length = systemd.recv(&mut message).unwrap();
    assert_eq!(&message[..length], b"READY=1\n");
}

#[test]
fn the_descriptor_limit_is_raised() {
    let root = Root::new();
    let script = r#"ulimit -Sn 64; ulimit -Hn 900; exec "$0" run --root-dir "$1""#;
    let host = Process::spawn(
        Command::new("sh")
            .args(["-c", script, NODEPLUG])
            .arg(root.path("")),
    );
    host.wait_for_log("watching");
    let limits = fs::read_to_string(format!("/proc/{}/limits", host.id())).unwrap();
    assert_eq!(
        limits
            .lines()
            .find(|line| line.contains("open files"))
            .unwrap()
            .matches(" 900 ")
            .count(),
        2
    );
}

#[test]
fn a_lack_of_descriptors_only_slows_it_down() {
    let root = Root::new();
    fs::create_dir(root.path("plugins_registry")).unwrap();
    let mut fakes: Vec<_> = (0..150)
        .map(|n| root.serve(&n.to_string(), Script::dra(&format!("d{n}"))))
        .collect();
    let script = r#"ulimit -n 64; exec "$0" run --root-dir "$1""#;
    let _host = Process::spawn(
        Command::new("sh")
            .args(["-c", script, NODEPLUG])
            .arg(root.path("")),
    );
    eventually("all are registered", || {
        fakes.iter().all(|fake| fake.verdicts() == [true])
    });
    fakes.truncate(149);
    root.expect("d149", "unreachable");
}

#[test]
fn version_and_completions_are_printed() {
    let root = Root::new();
    assert_eq!(
        root.run("--version").ok().stdout,
        format!("nodeplug {}\n", env!("CARGO_PKG_VERSION"))
    );
    assert!(
        root.run("completions bash")
            .ok()
            .stdout
            .contains("--with-samples")
    );
}
