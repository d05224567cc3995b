//! Measures a host's resource usage: context switches, memory and inotify watches.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use nodeplug_testkit::{Script, lab, usage};
use tokio::time::{Instant, sleep, sleep_until};

use super::arrivals::{wait_until_all_notified, wait_until_notified};
use super::host::{Host, Mode, NODEPLUG_ROOT, SETTLE_TIME};
use crate::figure::Figure;
use crate::program::{nodeplug, spawn_in_root};

const IDLE_TIME: Duration = Duration::from_secs(20);
/// An idle period that starts after this delay includes the host's first periodic scan, at 30 s.
const IDLE_START_DELAY: Duration = Duration::from_secs(15);

pub(super) async fn measure_idle(host: &mut Host) -> [Figure; 2] {
    host.restart_empty().await;
    let fakes = host.serve_many(100);
    wait_until_all_notified(&fakes).await;
    sleep(SETTLE_TIME).await;

    measure_idle_period(host, "100 plugins").await
}

/// Measures an idle host with 100 plugins and 100 mounted volumes. One of the plugins is the sample
/// driver. The host must be nodeplug, and is left stopped.
pub(super) async fn measure_idle_with_volumes(host: &mut Host) -> [Figure; 2] {
    host.restart_empty().await;
    let started = Instant::now();
    let fakes = host.serve_many(99);
    wait_until_all_notified(&fakes).await;

    let _driver = spawn_in_root(NODEPLUG_ROOT, "mock csi");
    let run_volume_command = |args: String| {
        let mut command = nodeplug(&format!("volume {args} --wait 10s"));
        let output = command
            .args(["--root-dir", NODEPLUG_ROOT])
            .output()
            .unwrap();
        assert!(output.status.success(), "{output:?}");
    };
    for index in 0..100 {
        run_volume_command(format!("create v{index} --driver csi.example.com"));
        run_volume_command(format!("mount v{index} --owner bench"));
    }

    assert!(started.elapsed() < IDLE_START_DELAY);
    sleep_until(started + IDLE_START_DELAY).await;
    let figures = measure_idle_period(host, "100 plugins and 100 mounts, and a scan").await;
    host.stop();
    figures
}

async fn measure_idle_period(host: &Host, load: &str) -> [Figure; 2] {
    let before = usage::context_switches(host.pid());
    sleep(IDLE_TIME).await;
    let switches = usage::context_switches_since(host.pid(), &before);

    let resident = usage::memory(host.pid()).resident;
    [
        Figure::count(
            format!("Idle for 20 s with {load}: context switches"),
            switches,
        ),
        Figure::new(format!("Idle with {load}: resident"), resident, "MiB"),
    ]
}

/// Counts the inotify watches on a registry that contains many directories and a mount. Leaves the
/// host stopped.
pub(super) async fn count_watches(host: &mut Host) -> [Figure; 2] {
    host.stop();
    let mount = host.registry_dir().join("a-volume");
    fs::create_dir(&mount).unwrap();
    lab::run_command(&format!("mount -t tmpfs none {}", mount.display()));
    create_directories(&host.registry_dir(), 5000);
    create_directories(&mount, 100);

    // The kubelet walks the directory in name order, so it finds this socket last.
    let last = host.serve(Script::dra("z"));
    host.start(Mode::Standalone);
    wait_until_notified(&last).await;

    let watched_devices = usage::watched_devices(host.pid());
    let mount_device = mount.metadata().unwrap().dev();
    let in_mount = watched_devices
        .iter()
        .filter(|&&device| device == mount_device)
        .count();

    lab::run_command(&format!("umount {}", mount.display()));
    host.stop();
    [
        Figure::count(
            "5,000 directories: inotify watches",
            watched_devices.len() as u64,
        ),
        Figure::count("5,000 directories: watches inside a mount", in_mount as u64),
    ]
}

fn create_directories(parent: &Path, count: usize) {
    for index in 0..count {
        fs::create_dir(parent.join(format!("d{index}"))).unwrap();
    }
}
