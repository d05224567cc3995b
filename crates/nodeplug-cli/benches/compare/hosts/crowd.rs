//! The CPU time that a host takes to register thousands of plugins at once.
//!
//! One process could not hold the descriptors of ten thousand plugins. So the benchmark starts
//! itself again with `--crowd` for each thousand.

use std::process::Command;
use std::time::Duration;

use nodeplug_testkit::{Process, Script, usage};

use super::arrivals::last_notified;
use super::host::Host;
use crate::figure::median;

const RUNS: usize = 3;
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

    let mut children = Vec::new();
    for index in 0..thousands {
        let prefix = host.registry().join(format!("c{index}"));
        let mut command = Command::new(std::env::current_exe().unwrap());
        children.push(Process::spawn(command.arg("--crowd").arg(prefix)));
    }
    for child in &children {
        child.wait_for_log(DONE);
    }

    let used = usage::cpu_time(host.pid()).saturating_sub(before);
    host.stop();
    used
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
