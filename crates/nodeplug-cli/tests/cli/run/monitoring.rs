//! How a host is monitored: logs, probes, metrics and systemd notifications.

use std::os::unix::net::UnixDatagram;
use std::time::Duration;

use nodeplug_testkit::{Process, Script, eventually, http_get};
use serde_json::Value;
use tonic::Status;

use crate::fixture::{Root, metrics_address};

fn json_log_lines(host: &Process) -> Vec<Value> {
    let log = host.log();
    log.lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

fn failed_attempts(address: &str) -> u32 {
    let (_, metrics) = http_get(address, "/metrics");
    let count = metrics
        .lines()
        .find_map(|line| line.strip_prefix("nodeplug_failures_total "));
    count.unwrap().parse().unwrap()
}

#[test]
fn logs_have_a_line_for_each_change_and_no_more() {
    let root = Root::new();
    let host =
        root.start_host("--log-format json --legacy-plugins-dir --metrics-address 127.0.0.1:0");
    host.wait_for_log("watching");
    let startup_lines = json_log_lines(&host);
    let address = startup_lines
        .iter()
        .find_map(|line| line["address"].as_str());
    let address = address.unwrap();

    // A file that is not a socket, a plugin that is refused, and a socket that is not a plugin's.
    root.write("plugins_registry/file", "");
    let _refused = root.serve("bad", Script::csi("a_b"));
    let other = Script::csi("b").failing("GetInfo", Status::unimplemented(""));
    let _other = root.serve("../plugins/other", other);
    eventually("the refused plugin has been retried", || {
        failed_attempts(address) >= 4
    });
    host.wait_for_log("ignored");

    let lines = json_log_lines(&host);
    let mut messages: Vec<_> = lines[startup_lines.len()..]
        .iter()
        .map(|line| line["message"].as_str().unwrap())
        .collect();
    messages.sort();
    assert_eq!(messages, ["failed", "ignored"]);
}

#[test]
fn the_probes_pass_and_other_paths_are_not_found() {
    let root = Root::new();
    let host = root.start_host("--with-samples --metrics-address 127.0.0.1:0");
    let address = metrics_address(&host);

    for (path, expected) in [("/healthz", 200), ("/readyz", 200), ("/other", 404)] {
        let (status, _) = http_get(&address, path);
        assert_eq!(status, expected, "{path}");
    }
}

#[test]
fn metrics_count_plugins_by_type_and_state() {
    let root = Root::new();
    let host = root.start_host("--with-samples --metrics-address 127.0.0.1:0");
    root.run("wait dra.example.com").succeeds();

    let (_, metrics) = http_get(&metrics_address(&host), "/metrics");

    let series = r#"nodeplug_plugins{type="DRAPlugin",state="registered"} 1"#;
    assert!(metrics.contains(series), "{metrics}");
}

#[test]
fn a_metrics_address_that_is_in_use_is_an_error() {
    let root = Root::new();
    let host = root.start_host("--metrics-address 127.0.0.1:0");
    let used_address = metrics_address(&host);

    let second = Root::new().run(&format!("run --metrics-address {used_address}"));

    second.fails(1, "--metrics-address");
}

#[test]
fn systemd_is_notified_of_readiness() {
    let root = Root::new();
    let socket = root.path("notify");
    let systemd = UnixDatagram::bind(&socket).unwrap();
    systemd
        .set_read_timeout(Some(Duration::from_secs(60)))
        .unwrap();

    let _host = Process::spawn(root.command("run").env("NOTIFY_SOCKET", &socket));

    let mut message = [0; 64];
    let length = systemd.recv(&mut message).unwrap();
    assert_eq!(&message[..length], b"READY=1\n");
}
