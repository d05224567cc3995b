//! Tests of the registrar binary when it runs under the name `livenessprobe`.

use std::net::TcpListener;
use std::os::unix::process::CommandExt;
use std::process::Command;

use nodeplug_testkit::isolation::in_lab;
use nodeplug_testkit::{FakePlugin, Process, Script, eventually, http_get};
use tonic::Status;

use crate::fixture::{CommandOutput, Root, crash, metrics_address};
use crate::registrar::{expect_probe, registrar_program, serve_driver};

const LOOPBACK_ENDPOINT_FLAG: &str = "--http-endpoint=127.0.0.1:0";

/// Builds the sidecar's command. `args` is split at spaces.
fn sidecar_command(root: &Root, args: &str) -> Command {
    let mut command = Command::new(registrar_program());
    command
        .arg0("/livenessprobe")
        .arg("--csi-address")
        .arg(root.path("csi.sock"));
    command.args(args.split(' '));
    command
}

fn root_with_driver(script: Script) -> (Root, FakePlugin) {
    let root = Root::new();
    let driver = serve_driver(&root, script);
    (root, driver)
}

#[test]
fn the_sidecar_listens_only_after_the_driver_has_responded() {
    let (root, driver) = root_with_driver(Script::csi("a"));
    crash(driver);
    let mut sidecar = Process::spawn(&mut sidecar_command(&root, LOOPBACK_ENDPOINT_FLAG));
    sidecar.wait_for_log("waiting for the driver");
    assert!(!sidecar.log().contains("address="));

    let _driver = serve_driver(&root, Script::csi("a"));

    expect_probe(&sidecar, "/healthz", 200, "ok");
    assert_eq!(sidecar.terminate(), Some(0));
}

#[test]
fn healthz_reports_each_driver_failure_and_the_recovery() {
    let (root, driver) = root_with_driver(Script::csi("a"));
    let args = format!("{LOOPBACK_ENDPOINT_FLAG} --probe-timeout=1s");
    let sidecar = Process::spawn(&mut sidecar_command(&root, &args));
    expect_probe(&sidecar, "/healthz", 200, "ok");

    driver.edit(|script| *script = Script::csi("a").failing("Probe", Status::internal("sick")));
    expect_probe(&sidecar, "/healthz", 500, "sick");

    driver.edit(|script| *script = Script::csi("a").hanging("Probe"));
    expect_probe(&sidecar, "/healthz", 500, "Probe timed out");

    drop(driver);
    expect_probe(&sidecar, "/healthz", 500, "no process listens");

    let _driver = serve_driver(&root, Script::csi("a"));
    expect_probe(&sidecar, "/healthz", 200, "ok");
}

#[test]
fn metric_names_and_labels_match_upstream() {
    let (root, _driver) =
        root_with_driver(Script::csi("a\"b").failing("Probe", Status::cancelled("")));
    let args = format!("{LOOPBACK_ENDPOINT_FLAG} --metrics-path=/m --probe-timeout=60s");
    let sidecar = Process::spawn(&mut sidecar_command(&root, &args));
    expect_probe(&sidecar, "/healthz", 500, "");

    let (_, metrics) = http_get(&metrics_address(&sidecar), "/m");

    for expected in [
        r#"csi_sidecar_operations_seconds_bucket{driver_name="a\"b",grpc_status_code="Canceled",method_name="/csi.v1.Identity/Probe",le="600"} 1"#,
        r#"csi_sidecar_operations_seconds_count{driver_name="unknown-driver",grpc_status_code="OK",method_name="/csi.v1.Identity/GetPluginInfo"} 1"#,
        "\nprocess_start_time_seconds ",
    ] {
        assert!(metrics.contains(expected), "{metrics}");
    }
    expect_probe(&sidecar, "/metrics", 404, "");
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn without_http_endpoint_health_is_on_9808_and_metrics_are_separate() {
    in_lab(&[], || {
        let (root, _driver) = root_with_driver(Script::csi("a"));

        let _sidecar = Process::spawn(&mut sidecar_command(&root, "--metrics-address=:8080"));

        eventually("the sidecar responds", || {
            http_get("[::1]:9808", "/healthz").0 == 200
        });
        assert_eq!(http_get("127.0.0.1:9808", "/metrics").0, 404);
        assert_eq!(http_get("127.0.0.1:8080", "/metrics").0, 200);
        assert_eq!(http_get("127.0.0.1:8080", "/healthz").0, 404);
    });
}

#[test]
fn exit_statuses_match_upstream() {
    let (root, _driver) = root_with_driver(Script::csi("a"));
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let busy_address = listener.local_addr().unwrap();

    for (args, status, message) in [
        (
            format!("{LOOPBACK_ENDPOINT_FLAG} --health-port=1"),
            1,
            "only one of -health-port",
        ),
        (
            format!("{LOOPBACK_ENDPOINT_FLAG} --metrics-address=:1"),
            1,
            "only one of -metrics-address",
        ),
        ("--logging-format=xml".into(), 1, "-logging-format"),
        (
            format!("--metrics-address={busy_address}"),
            1,
            "cannot serve metrics",
        ),
        (
            format!("--http-endpoint={busy_address} --health-port=9808"),
            0,
            "cannot serve /healthz",
        ),
        ("--kubelet-registration-path=/a".into(), 2, "not defined"),
        ("--probe-timeout=3".into(), 2, "a duration"),
        (
            format!("{LOOPBACK_ENDPOINT_FLAG} --metrics-path=m"),
            2,
            "must start with a slash",
        ),
        (
            format!("{LOOPBACK_ENDPOINT_FLAG} --metrics-path=/healthz"),
            2,
            "cannot be /healthz",
        ),
        ("-h".into(), 0, "-probe-timeout"),
    ] {
        CommandOutput::run(&mut sidecar_command(&root, &args)).fails(status, message);
    }
}

#[test]
fn the_sidecar_exits_if_the_driver_reports_no_name() {
    let failing_driver =
        Script::csi("a").failing("GetPluginInfo", Status::unavailable("no version"));
    for (script, message) in [
        (failing_driver, "no version"),
        (Script::csi(""), "empty name"),
    ] {
        let (root, _driver) = root_with_driver(script);

        CommandOutput::run(&mut sidecar_command(&root, LOOPBACK_ENDPOINT_FLAG)).fails(1, message);
    }
}
