//! Exit statuses for flags. What the registrar does beside a host is tested with the `nodeplug` program.
#![allow(clippy::unwrap_used, reason = "tests")]

use std::process::Command;

const PROBE: &str = "--kubelet-registration-path=/csi.sock --mode=kubelet-registration-probe";

#[test]
fn exit_statuses_are_upstreams() {
    let old = "-logtostderr -alsologtostderr=false -add_dir_header -skip_headers -skip_log_headers -one_output -log_dir /x \
               -log_file=x -log_backtrace_at=a:1 -stderrthreshold INFO -log_file_max_size 0x10 -connection-timeout=1m";
    let new = "--v 5 -vmodule=a=1,b*=2 -log-flush-frequency=5s -log-text-split-stream=false -log-json-info-buffer-size=0 \
               -automaxprocs -enable-pprof -timeout=2s -csi-address=unix:///x -health-port=1 -http-endpoint=:2";
    for (args, code, text) in [
        (format!("{old} {new} {PROBE}"), 0, ""),
        (
            format!("-automaxprocs= -vmodule=, -logging-format=json {PROBE}"),
            0,
            "",
        ),
        (
            format!("-log-flush-frequency=0 {PROBE}"),
            1,
            "-log-flush-frequency",
        ),
        (format!("-v=+5 {PROBE}"), 2, "-v"),
        ("--version".into(), 0, "nodeplug-registrar v"),
        ("-h".into(), 0, "-csi-address"),
        ("--csi_address=x".into(), 2, "not defined: -csi_address"),
        (format!("--timeout=1 {PROBE}"), 2, "-timeout"),
        (
            "--mode=kubelet-registration-probe".into(),
            1,
            "-kubelet-registration-path is required",
        ),
        (
            format!("--logging-format=xml {PROBE}"),
            1,
            "-logging-format",
        ),
        (
            format!("--logging-format=json --vmodule=a=1 {PROBE}"),
            1,
            "-vmodule",
        ),
        (
            format!("--log-json-split-stream {PROBE}"),
            1,
            "-log-json-split-stream",
        ),
        (
            "--kubelet-registration-path=/x --health-port=1 --http-endpoint=:2".into(),
            1,
            "only one",
        ),
    ] {
        let output = Command::new(env!("CARGO_BIN_EXE_nodeplug-registrar"))
            .args(args.split(' '))
            .output()
            .unwrap();
        let printed = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(
            output.status.code() == Some(code) && printed.contains(text),
            "{args}: {:?} {printed}",
            output.status
        );
    }
}
