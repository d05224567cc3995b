//! Our registrar beside upstream's.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use nodeplug_testkit::isolation::own_program;
use nodeplug_testkit::{Process, eventually, http_get, usage};
use nodeplug_wire::is_listening;

use crate::table::{Table, millis, percentile};

const ROOT: &str = "/var/lib/registrar";
const SOCKET: &str = "/var/lib/registrar/plugins_registry/a-reg.sock";
const PROBES: &str = "127.0.0.1:9809";

fn start(program: &Path) -> Process {
    let driver = format!("{ROOT}/plugins/driver");
    let args = format!(
        "-csi-address {driver} -kubelet-registration-path {driver} -plugin-registration-path {ROOT}/plugins_registry -http-endpoint {PROBES}"
    );
    Process::spawn(Command::new(program).args(args.split(' ')))
}

/// Size, resident memory and time to listening.
fn footprint(program: &Path) -> [f64; 3] {
    let run = |_| {
        let (started, mut process) = (Instant::now(), start(program));
        while !is_listening(SOCKET.as_ref()) {
            assert!(process.is_running());
            std::thread::sleep(Duration::from_micros(100));
        }
        let took = millis(started.elapsed());
        eventually("it is healthy", || http_get(PROBES, "/healthz").0 == 200);
        let resident = usage::memory(process.id(), "VmRSS:");
        process.terminate();
        (resident, took)
    };
    let (resident, took) = (0..21).map(run).unzip();
    [
        program.metadata().unwrap().len() as f64 / 1e6,
        percentile(resident, 50),
        percentile(took, 50),
    ]
}

pub(crate) fn compare(upstream: Option<PathBuf>, table: &mut Table) {
    let nodeplug = |args: &str| {
        Process::spawn(
            Command::new(own_program("nodeplug"))
                .args(args.split(' '))
                .args(["--root-dir", ROOT]),
        )
    };
    let (host, driver) = (
        nodeplug("run"),
        nodeplug("mock csi --name a --socket driver"),
    );
    driver.wait_for_log("registered");
    let ours = own_program("nodeplug-registrar");
    let theirs = upstream.map(|program| footprint(&program));
    let measures = [
        ("Registrar: size", "MB"),
        ("Registrar: resident", "MiB"),
        ("Registrar: start until listening, p50", "ms"),
    ];
    for (index, ((measure, unit), ours)) in measures.into_iter().zip(footprint(&ours)).enumerate() {
        table.row(measure, unit, theirs.map(|theirs| theirs[index]), ours);
    }

    let registrar = start(&ours);
    let exercise = |rounds: usize| {
        for _ in 0..rounds {
            eventually("it is ready", || http_get(PROBES, "/readyz").0 == 200);
            (0..100).for_each(|index| {
                assert_eq!(
                    http_get(
                        PROBES,
                        ["/healthz", "/healthz/driver", "/readyz"][index % 3]
                    )
                    .0,
                    200
                )
            });
            let confirmations = || registrar.log().matches("INFO registered").count();
            let before = confirmations();
            std::fs::remove_file(SOCKET).unwrap();
            eventually("it is registered again", || confirmations() > before);
        }
        usage::memory(registrar.id(), "RssAnon:") * 1024.0
    };
    let warm = exercise(10);
    table.row(
        "Registrar: heap growth over 10,000 probes and 100 registrations",
        "KiB",
        None,
        exercise(100) - warm,
    );
    drop(host);
}
