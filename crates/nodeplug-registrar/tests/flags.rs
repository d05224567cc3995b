//! Tests that each kind of command line has the same exit status as in the upstream program,
//! node-driver-registrar.
//!
//! The registrar's behaviour with a host is tested in the `nodeplug-cli` crate.
#![allow(clippy::unwrap_used, reason = "tests")]

use std::process::Command;

/// With these flags, the program exits 0 as soon as it has validated its other flags.
const PROBE_MODE_FLAGS: &str =
    "--kubelet-registration-path=/csi.sock --mode=kubelet-registration-probe";

/// Runs the registrar with `args`, which are split at spaces. Asserts that it exits with `code`,
/// and that its output contains `text`.
#[track_caller]
fn expect_exit(args: &str, code: i32, text: &str) {
    let output = Command::new(env!("CARGO_BIN_EXE_nodeplug-registrar"))
        .args(args.split(' '))
        .output()
        .unwrap();
    let printed = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();

    assert_eq!(output.status.code(), Some(code), "{args}: {printed}");
    assert!(printed.contains(text), "{args}: {printed}");
}

#[test]
fn the_flags_of_old_and_new_releases_are_accepted() {
    let old = "-logtostderr -alsologtostderr=false -add_dir_header -skip_headers \
               -skip_log_headers -one_output -log_dir /x -log_file=x -log_backtrace_at=a:1 \
               -stderrthreshold INFO -log_file_max_size 0x10 -connection-timeout=1m";
    let new = "--v 5 -vmodule=a=1,b*=2 -log-flush-frequency=5s -log-text-split-stream=false \
               -log-json-info-buffer-size=0 -automaxprocs -enable-pprof -timeout=2s \
               -csi-address=unix:///x -health-port=1 -http-endpoint=:2";
    expect_exit(&format!("{old} {new} {PROBE_MODE_FLAGS}"), 0, "");
}

#[test]
fn empty_values_are_accepted_where_upstream_accepts_them() {
    let args = format!("-automaxprocs= -vmodule=, -logging-format=json {PROBE_MODE_FLAGS}");
    expect_exit(&args, 0, "");
}

#[test]
fn version_prints_the_name_and_the_version() {
    expect_exit("--version", 0, "nodeplug-registrar v");
}

#[test]
fn help_lists_the_flags() {
    expect_exit("-h", 0, "-csi-address");
}

#[test]
fn an_unknown_flag_is_a_usage_error() {
    expect_exit("--csi_address=x", 2, "not defined: -csi_address");
}

#[test]
fn a_malformed_value_is_a_usage_error() {
    expect_exit(&format!("-v=+5 {PROBE_MODE_FLAGS}"), 2, "for flag -v");
    expect_exit(
        &format!("--timeout=1 {PROBE_MODE_FLAGS}"),
        2,
        "for flag -timeout",
    );
}

#[test]
fn even_the_probe_mode_needs_the_registration_path() {
    let args = "--mode=kubelet-registration-probe";
    expect_exit(args, 1, "-kubelet-registration-path is required");
}

#[test]
fn log_settings_that_upstream_refuses_are_refused() {
    for (args, flag) in [
        ("-log-flush-frequency=0", "-log-flush-frequency"),
        ("--logging-format=xml", "-logging-format"),
        ("--logging-format=json --vmodule=a=1", "-vmodule"),
        ("--log-json-split-stream", "-log-json-split-stream"),
    ] {
        expect_exit(&format!("{args} {PROBE_MODE_FLAGS}"), 1, flag);
    }
}

#[test]
fn health_port_and_http_endpoint_are_mutually_exclusive() {
    let args = "--kubelet-registration-path=/x --health-port=1 --http-endpoint=:2";
    expect_exit(args, 1, "only one");
}
