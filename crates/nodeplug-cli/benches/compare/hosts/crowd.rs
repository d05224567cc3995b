//! Measures a host's CPU time and memory when thousands of plugins register at the same time.
//!
//! One process could not hold the file descriptors of ten thousand plugins, so the benchmark starts
//! a copy of itself with `--crowd` for each thousand.

use std::fs;
use std::process::Command;
use std::time::Duration;

use nodeplug_testkit::{Process, Script, usage};
use tokio::time::sleep;

use super::arrivals::last_notified;
use super::host::Host;
use crate::figure::{Figure, median};

const RUNS: usize = 3;
/// The host returns freed memory to the operating system every 30 s.
const MEMORY_RELEASE_WAIT: Duration = Duration::from_secs(35);
/// The line that a child prints once its plugins are registered.
const DONE: &str = "all notified";

/// Returns the median CPU time of a few runs. Leaves the host stopped.
pub(super) async fn cpu_time(host: &mut Host, thousands: usize) -> Duration {
    let mut samples = Vec::new();
    for _ in 0..RUNS {
        samples.push(run_once(host, thousands).await);
    }
    median(&samples)
}

async fn run_once(host: &mut Host, thousands: usize) -> Duration {
    host.restart_empty().await;
    let before = usage::cpu_time(host.pid());
    let _children = register(host, thousands);
    let used = usage::cpu_time(host.pid()).saturating_sub(before);
    host.stop();
    used
}

/// Measures the memory per plugin, and how much of it is released later. Leaves the host stopped.
pub(super) async fn memory(host: &mut Host) -> [Figure; 3] {
    const THOUSANDS: usize = 9;
    host.restart_empty().await;
    let empty = usage::memory(host.pid()).resident;

    let children = register(host, THOUSANDS);
    sleep(MEMORY_RELEASE_WAIT).await;
    let full = usage::memory(host.pid());
    // With a low descriptor limit, the host would hold no connections and would use less memory.
    assert!(usage::descriptors(host.pid()) > THOUSANDS * 1000);

    for entry in fs::read_dir(host.registry()).unwrap() {
        fs::remove_file(entry.unwrap().path()).unwrap();
    }
    drop(children);
    sleep(MEMORY_RELEASE_WAIT).await;
    let left = usage::memory(host.pid()).resident;
    host.stop();

    let each = |mebibytes: f64| (mebibytes - empty) * 1024.0 / (THOUSANDS * 1000) as f64;
    let released = 100.0 * (full.resident - left) / (full.resident - empty);
    [
        Figure::new(
            "9,000 plugins: resident memory per plugin",
            each(full.resident),
            "KiB",
        ),
        Figure::new(
            "9,000 plugins: peak memory per plugin",
            each(full.peak),
            "KiB",
        ),
        Figure::new(
            "9,000 plugins: memory released after they deregister",
            released,
            "%",
        ),
    ]
}

/// Starts the child processes, and returns them once all their plugins are registered.
fn register(host: &Host, thousands: usize) -> Vec<Process> {
    let mut children = Vec::new();
    for index in 0..thousands {
        let prefix = host.registry().join(format!("c{index}"));
        let mut command = Command::new(std::env::current_exe().unwrap());
        children.push(Process::spawn(command.arg("--crowd").arg(prefix)));
    }
    for child in &children {
        child.wait_for_log(DONE);
    }
    children
}

/// Runs in a child process. Serves 1,000 plugins whose paths start with `prefix`, until it is
/// killed.
pub(crate) async fn serve(prefix: &str) {
    let name = prefix.rsplit('/').next().unwrap();
    let fakes: Vec<_> = (0..1000)
        .map(|index| Script::dra(&format!("{name}-{index}")).serve(format!("{prefix}-{index}")))
        .collect();

    last_notified(&fakes).await;
    println!("{DONE}");
    std::future::pending().await
}
