//! Compares nodeplug's sidecars with upstream's.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use nodeplug_testkit::isolation::workspace_binary_path;
use nodeplug_testkit::{Process, eventually, http_get, usage};
use nodeplug_wire::is_listening;

use crate::figure::{Figure, median};
use crate::program::spawn_in_root;
use crate::table::Table;

// Fixed paths and ports are safe, because the lab (the isolated test cluster) has a private
// `/var/lib` and a private network.
const ROOT: &str = "/var/lib/registrar";
const SOCKET: &str = "/var/lib/registrar/plugins_registry/a-reg.sock";
const REGISTRAR_ADDRESS: &str = "127.0.0.1:9809";
const LIVENESS_ADDRESS: &str = "127.0.0.1:9808";

const PROBES: [&str; 3] = ["/healthz", "/healthz/driver", "/readyz"];
const STARTS: usize = 21;
/// A start takes a few milliseconds, so the testkit's own polling would be too coarse.
const POLL_PERIOD: Duration = Duration::from_micros(100);

pub(crate) fn compare(
    upstream_registrar: Option<&Path>,
    upstream_liveness: Option<&Path>,
    table: &mut Table,
) {
    let _host = spawn_in_root(ROOT, "run");
    let driver = spawn_in_root(ROOT, "mock csi --name a --socket driver");
    driver.wait_for_log("registered");

    let our_program = workspace_binary_path("nodeplug-registrar");
    let upstream = upstream_registrar.map(measure_footprint);
    for (index, ours) in measure_footprint(&our_program).iter().enumerate() {
        match &upstream {
            Some(upstream) => table.add_comparison(&upstream[index], ours),
            None => table.add(ours),
        }
    }
    table.add(&measure_heap_growth(&our_program));

    let ours = measure_combined_rss(&our_program, &our_program);
    match upstream_registrar.zip(upstream_liveness) {
        Some((registrar, liveness)) => {
            table.add_comparison(&measure_combined_rss(registrar, liveness), &ours)
        }
        None => table.add(&ours),
    }
}

/// Measures the summed resident memory of both sidecars, after each has answered 100 probes. Shared
/// pages count twice.
fn measure_combined_rss(registrar: &Path, liveness: &Path) -> Figure {
    let mut registrar = start_registrar(registrar);
    let liveness = Process::spawn(
        Command::new(liveness)
            .arg0("livenessprobe")
            .args(["-csi-address", &format!("{ROOT}/plugins/driver")])
            .args(["-http-endpoint", LIVENESS_ADDRESS]),
    );
    for _ in 0..100 {
        for address in [REGISTRAR_ADDRESS, LIVENESS_ADDRESS] {
            eventually("the sidecar is healthy", || {
                http_get(address, "/healthz").0 == 200
            });
        }
    }

    let resident = usage::memory(registrar.id()).resident + usage::memory(liveness.id()).resident;
    registrar.terminate();
    Figure::new("Both sidecars: resident after 100 probes", resident, "MiB")
}

fn start_registrar(program: &Path) -> Process {
    let driver = format!("{ROOT}/plugins/driver");
    let registry = format!("{ROOT}/plugins_registry");
    Process::spawn(
        Command::new(program)
            .args(["-csi-address", &driver])
            .args(["-kubelet-registration-path", &driver])
            .args(["-plugin-registration-path", &registry])
            .args(["-http-endpoint", REGISTRAR_ADDRESS]),
    )
}

fn probe_succeeds(probe: &str) -> bool {
    let (status, _) = http_get(REGISTRAR_ADDRESS, probe);
    status == 200
}

fn measure_footprint(program: &Path) -> [Figure; 3] {
    let mut times = Vec::new();
    let mut resident = Vec::new();
    for _ in 0..STARTS {
        let started = Instant::now();
        let mut process = start_registrar(program);
        while !is_listening(SOCKET.as_ref()) {
            assert!(process.is_running());
            std::thread::sleep(POLL_PERIOD);
        }
        times.push(started.elapsed());

        eventually("the registrar is healthy", || probe_succeeds("/healthz"));
        resident.push(usage::memory(process.id()).resident);
        process.terminate();
    }

    let megabytes = program.metadata().unwrap().len() as f64 / 1e6;
    [
        Figure::new("Registrar: size", megabytes, "MB"),
        Figure::new("Registrar: resident", median(&resident), "MiB"),
        Figure::time("Registrar: start to listening, p50", median(&times)),
    ]
}

fn measure_heap_growth(program: &Path) -> Figure {
    let registrar = start_registrar(program);
    // Warm up first, so that one-time allocations do not count as growth.
    for _ in 0..10 {
        probe_and_register_again(&registrar);
    }

    let before = usage::memory(registrar.id()).heap;
    for _ in 0..100 {
        probe_and_register_again(&registrar);
    }
    let growth = usage::memory(registrar.id()).heap - before;

    let label = "Registrar: heap growth over 10,000 probes and 100 registrations";
    Figure::new(label, growth * 1024.0, "KiB")
}

/// Sends 100 probes, removes the registrar's socket, and waits until the registrar has registered
/// again.
fn probe_and_register_again(registrar: &Process) {
    eventually("the registrar is ready", || probe_succeeds("/readyz"));
    for probe in PROBES.iter().cycle().take(100) {
        assert!(probe_succeeds(probe), "{probe}");
    }

    let registrations = || registrar.log().matches("INFO registered").count();
    let before = registrations();
    std::fs::remove_file(SOCKET).unwrap();
    eventually("the driver is registered again", || {
        registrations() > before
    });
}
