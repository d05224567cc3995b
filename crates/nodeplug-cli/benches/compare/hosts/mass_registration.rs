//! Measures a host's CPU time and memory when thousands of plugins register at the same time.
//!
//! One process could not hold the file descriptors of ten thousand plugins, so the benchmark starts
//! a copy of itself with `--crowd` for each thousand.

use std::fs;
use std::process::Command;
use std::time::Duration;

use nodeplug_testkit::{Process, Script, usage};
use tokio::time::sleep;

use super::arrivals::wait_until_all_notified;
use super::host::Host;
use crate::figure::{Figure, median};

const RUNS: usize = 3;
/// The host returns freed memory to the operating system every 30 s.
const MEMORY_RELEASE_WAIT: Duration = Duration::from_secs(35);
/// The line that a child process prints once its plugins are registered.
const REGISTERED_MESSAGE: &str = "all notified";

/// Returns the median CPU time that the host uses to register `thousands` thousand plugins, over a
/// few runs. Leaves the host stopped.
pub(super) async fn measure_cpu_time(host: &mut Host, thousands: usize) -> Duration {
    let mut samples = Vec::new();
    for _ in 0..RUNS {
        samples.push(run_once(host, thousands).await);
    }
    median(&samples)
}

async fn run_once(host: &mut Host, thousands: usize) -> Duration {
    host.restart_empty().await;
    let before = usage::cpu_time(host.pid());
    let _children = spawn_and_register(host, thousands);
    let used = usage::cpu_time(host.pid()).saturating_sub(before);
    host.stop();
    used
}

/// Measures the memory per plugin, and how much of it is released later. Leaves the host stopped.
pub(super) async fn measure_memory(host: &mut Host) -> [Figure; 3] {
    const THOUSANDS: usize = 9;
    host.restart_empty().await;
    let baseline = usage::memory(host.pid()).resident;

    let children = spawn_and_register(host, THOUSANDS);
    sleep(MEMORY_RELEASE_WAIT).await;
    let full = usage::memory(host.pid());
    // With a low descriptor limit, the host would hold no connections and would use less memory.
    assert!(usage::descriptor_count(host.pid()) > THOUSANDS * 1000);

    for entry in fs::read_dir(host.registry_dir()).unwrap() {
        fs::remove_file(entry.unwrap().path()).unwrap();
    }
    drop(children);
    sleep(MEMORY_RELEASE_WAIT).await;
    let after_deregistration = usage::memory(host.pid()).resident;
    host.stop();

    let kib_per_plugin =
        |mebibytes: f64| (mebibytes - baseline) * 1024.0 / (THOUSANDS * 1000) as f64;
    let released = 100.0 * (full.resident - after_deregistration) / (full.resident - baseline);
    [
        Figure::new(
            "9,000 plugins: resident memory per plugin",
            kib_per_plugin(full.resident),
            "KiB",
        ),
        Figure::new(
            "9,000 plugins: peak memory per plugin",
            kib_per_plugin(full.peak),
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
fn spawn_and_register(host: &Host, thousands: usize) -> Vec<Process> {
    let mut children = Vec::new();
    for index in 0..thousands {
        let prefix = host.registry_dir().join(format!("c{index}"));
        let mut command = Command::new(std::env::current_exe().unwrap());
        children.push(Process::spawn(command.arg("--crowd").arg(prefix)));
    }
    for child in &children {
        child.wait_for_log(REGISTERED_MESSAGE);
    }
    children
}

/// Serves 1,000 plugins whose socket paths start with `prefix`. This runs in a child process, until
/// the process is killed.
pub(crate) async fn serve(prefix: &str) {
    let name = prefix.rsplit('/').next().unwrap();
    let fakes: Vec<_> = (0..1000)
        .map(|index| Script::dra(&format!("{name}-{index}")).serve(format!("{prefix}-{index}")))
        .collect();

    wait_until_all_notified(&fakes).await;
    println!("{REGISTERED_MESSAGE}");
    std::future::pending().await
}
