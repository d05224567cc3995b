//! Measures the overhead of a mount beyond the driver's own calls, with few and with many volumes
//! mounted.
//!
//! The driver is the sample driver, which runs in its own process and creates real bind mounts.

use std::fs::{self, File};
use std::future::pending;
use std::io::Write;
use std::path::Path;
use std::time::{Duration, Instant};

use nodeplug::volume::{self, Definition, MountRequest};
use nodeplug::{Host, csi};
use nodeplug_testkit::usage;
use tokio::time::sleep;

use crate::figure::{Figure, format_count, median};
use crate::program::spawn_in_root;
use crate::table::Table;

const DRIVER: &str = "csi.example.com";
const OWNER: &str = "bench";
const ROUNDS: usize = 100;
const FEW_VOLUMES: usize = 100;
const MANY_VOLUMES: usize = 1000;
/// Filler of about the size of a volume record.
const DUMMY_RECORD: [u8; 800] = [b' '; 800];
/// The idle period starts after idle threads have exited, and falls between two of the scans that
/// run every 30 s.
const IDLE_START: Duration = Duration::from_secs(14);
const IDLE_TIME: Duration = Duration::from_secs(14);

/// The median times of a mount and of its floor. The floor is the minimum work that a mount needs.
struct MedianTimes {
    mount: Duration,
    floor: Duration,
}

pub(crate) async fn measure(table: &Table) {
    // The mounts and the floor both use this root, so they write to the same disk. The mounts need
    // no cleanup, because they disappear when the lab (the isolated test cluster) exits.
    let root = Path::new("/var/lib/volumes");
    let drivers = csi::Drivers::new();
    let host = Host::builder(root.join("plugins_registry"))
        .handler(csi::PLUGIN_TYPE, drivers.clone())
        .build()
        .unwrap();
    let registry = host.registry();
    let volumes = volume::Manager::open(root, drivers.clone(), registry.clone());
    let running = tokio::spawn({
        let volumes = volumes.clone();
        async { tokio::join!(host.run(pending()), volumes.run(pending())) }
    });
    let _driver = spawn_in_root(root, "mock csi");
    registry.wait_for(csi::PLUGIN_TYPE, DRIVER).await;

    let mut mount_times = Vec::new();
    for count in [FEW_VOLUMES, MANY_VOLUMES] {
        for index in volumes.list().len()..count {
            create_and_mount(&volumes, &format!("held-{index}")).await;
        }
        let times = measure_mount_and_floor(&volumes, &drivers.client(DRIVER), root).await;

        let label = |what| format!("{what}, {} mounted, p50", format_count(count));
        let mount = Figure::time(label("A mount"), times.mount);
        table.add(&mount);
        table.add_floor(&mount, &Figure::time(label("Its floor"), times.floor));
        mount_times.push(times.mount);
    }
    let ratio = mount_times[1].div_duration_f64(mount_times[0]);
    table.add(&Figure::new(
        "A mount: ratio of 1,000 mounted to 100",
        ratio,
        "",
    ));

    running.abort();
    let _ = running.await;
    table.add(&count_idle_switches(root).await);
}

/// Alternates between mounts and floor measurements, so that a slow period of the disk affects
/// both.
async fn measure_mount_and_floor(
    volumes: &volume::Manager,
    driver: &csi::Client,
    root: &Path,
) -> MedianTimes {
    let (mut mounts, mut floors) = (Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        mounts.push(create_and_mount(volumes, "timed").await);
        volumes.unmount("timed", OWNER).await.unwrap();
        volumes.remove("timed").await.unwrap();
        floors.push(measure_floor(driver, root).await);
    }
    MedianTimes {
        mount: median(&mounts),
        floor: median(&floors),
    }
}

/// Creates a volume, and returns the duration of its first mount.
async fn create_and_mount(volumes: &volume::Manager, name: &str) -> Duration {
    let definition = Definition::create(DRIVER, csi::NewVolume::new());
    volumes.add(name, definition).await.unwrap();

    let started = Instant::now();
    volumes.mount(name, MountRequest::new(OWNER)).await.unwrap();
    started.elapsed()
}

/// Measures the driver's own stage and publish calls, plus one synced write.
async fn measure_floor(driver: &csi::Client, root: &Path) -> Duration {
    let secrets = csi::Secrets::none();
    let new = csi::NewVolume::new();
    let volume = driver.create("floor", &new, &secrets).await.unwrap();
    let dir = root.join("floor");
    fs::create_dir_all(dir.join("staging")).unwrap();
    let target = csi::Target::at(dir.join("target")).staged_at(dir.join("staging"));

    let started = Instant::now();
    replace_and_sync(&dir);
    driver.stage(&volume, &target, &secrets).await.unwrap();
    driver.publish(&volume, &target, &secrets).await.unwrap();
    let time = started.elapsed();

    driver.unpublish(&volume, &target).await.unwrap();
    driver.unstage(&volume, &target).await.unwrap();
    driver.delete(&volume, &secrets).await.unwrap();
    time
}

/// Replaces a file, with the minimum work that is safe against a power failure.
fn replace_and_sync(dir: &Path) {
    let mut file = File::create(dir.join("new")).unwrap();
    file.write_all(&DUMMY_RECORD).unwrap();
    file.sync_all().unwrap();
    fs::rename(dir.join("new"), dir.join("record")).unwrap();
    File::open(dir).unwrap().sync_all().unwrap();
}

/// Counts the context switches of an idle `nodeplug run` that has taken over the mounted volumes.
async fn count_idle_switches(root: &Path) -> Figure {
    let host = spawn_in_root(root, "run");
    sleep(IDLE_START).await;
    let before = usage::context_switches(host.id());
    sleep(IDLE_TIME).await;
    let switches = usage::context_switches_since(host.id(), &before);

    let mut list = spawn_in_root(root, "volume list");
    assert_eq!(list.wait(), Some(0));
    assert_eq!(list.log().matches(OWNER).count(), 2 * MANY_VOLUMES);

    let label = format!(
        "Idle for {IDLE_TIME:?} with {} mounted: context switches",
        format_count(MANY_VOLUMES)
    );
    Figure::count(label, switches)
}
