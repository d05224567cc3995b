//! The CPU time and the memory that a host takes for thousands of plugins at once.
//!
//! One process could not hold the descriptors of ten thousand plugins. So the benchmark starts
//! itself again with `--crowd` for each thousand.

use std::fs;
use std::process::Command;
use std::time::Duration;

use nodeplug_testkit::{Process, Script, usage};
use tokio::time::sleep;

use super::arrivals::last_notified;
use super::host::Host;
use crate::figure::{Figure, median};

const RUNS: usize = 3;
/// The host gives freed memory back every 30 s.
const UNTIL_GIVEN_BACK: Duration = Duration::from_secs(35);
/// What a child prints once its plugins are registered.
const DONE: &str = "all notified";

/// The median of a few runs. It leaves the host stopped.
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

/// It leaves the host stopped.
pub(super) async fn memory(host: &mut Host) -> [Figure; 3] {
    const THOUSANDS: usize = 9;
    host.restart_empty().await;
    let empty = usage::memory(host.pid()).resident;

    let children = register(host, THOUSANDS);
    sleep(UNTIL_GIVEN_BACK).await;
    let full = usage::memory(host.pid());
    // Under a low limit it would hold no connections, and cost less.
    assert!(usage::descriptors(host.pid()) > THOUSANDS * 1000);

    for entry in fs::read_dir(host.registry()).unwrap() {
        fs::remove_file(entry.unwrap().path()).unwrap();
    }
    drop(children);
    sleep(UNTIL_GIVEN_BACK).await;
    let left = usage::memory(host.pid()).resident;
    host.stop();

    let each = |mebibytes: f64| (mebibytes - empty) * 1024.0 / (THOUSANDS * 1000) as f64;
    let given_back = 100.0 * (full.resident - left) / (full.resident - empty);
    [
        Figure::new(
            "9,000 plugins: resident for each",
            each(full.resident),
            "KiB",
        ),
        Figure::new("9,000 plugins: the peak for each", each(full.peak), "KiB"),
        Figure::new("9,000 plugins: given back when they leave", given_back, "%"),
    ]
}

/// Gives the children once all their plugins are registered.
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

/// The child's side: serves a thousand plugins whose paths start with `prefix`, until it is killed.
pub(crate) async fn serve(prefix: &str) {
    let name = prefix.rsplit('/').next().unwrap();
    let fakes: Vec<_> = (0..1000)
        .map(|index| Script::dra(&format!("{name}-{index}")).serve(format!("{prefix}-{index}")))
        .collect();

    last_notified(&fakes).await;
    println!("{DONE}");
    std::future::pending().await
}
