//! What a host takes from its machine: wake-ups, memory and inotify watches.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use nodeplug_testkit::{Script, lab, usage};
use tokio::time::sleep;

use super::arrivals::{last_notified, notified};
use super::host::{Host, Mode, SETTLE_TIME};
use crate::figure::Figure;

/// It falls between two of nodeplug's periodic scans.
const IDLE_TIME: Duration = Duration::from_secs(20);

pub(super) async fn when_idle(host: &mut Host) -> [Figure; 2] {
    host.restart_empty().await;
    let fakes = host.serve_many(100);
    last_notified(&fakes).await;
    sleep(SETTLE_TIME).await;

    let before = usage::context_switches(host.pid());
    sleep(IDLE_TIME).await;
    let mut switches = 0;
    for (thread, count) in usage::context_switches(host.pid()) {
        switches += count - before.get(&thread).unwrap_or(&0);
    }

    let resident = usage::memory(host.pid()).resident;
    [
        Figure::count("Idle for 20 s with 100 plugins: context switches", switches),
        Figure::new("Idle with 100 plugins: resident", resident, "MiB"),
    ]
}

/// The watches on a registry that is full of directories and has a mount. It stops the host.
pub(super) async fn watches(host: &mut Host) -> [Figure; 2] {
    host.stop();
    let mount = host.registry().join("a-volume");
    fs::create_dir(&mount).unwrap();
    lab::control(&format!("mount -t tmpfs none {}", mount.display()));
    make_directories(&host.registry(), 5000);
    make_directories(&mount, 100);

    // The kubelet walks in order of name, so it finds this last.
    let last = host.serve(Script::dra("z"));
    host.start(Mode::Alone);
    notified(&last).await;

    let devices = usage::watches(host.pid());
    let mounted = mount.metadata().unwrap().dev();
    let in_mount = devices.iter().filter(|&&device| device == mounted).count();

    lab::control(&format!("umount {}", mount.display()));
    host.stop();
    [
        Figure::count("5,000 directories: inotify watches", devices.len() as u64),
        Figure::count("5,000 directories: watches inside a mount", in_mount as u64),
    ]
}

fn make_directories(parent: &Path, count: usize) {
    for index in 0..count {
        fs::create_dir(parent.join(format!("d{index}"))).unwrap();
    }
}
