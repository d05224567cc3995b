//! Measurements of the library that have no counterpart in the kubelet.

use std::future::pending;
use std::path::Path;
use std::time::{Duration, Instant};

use nodeplug::{Host, Registry, device, flex};
use nodeplug_testkit::{Script, usage};
use nodeplug_wire::proto::device::{HEALTHY, UNHEALTHY};

use crate::figure::{Figure, format_count, median};
use crate::program::spawn_in_root;
use crate::table::Table;

const ROUNDS: usize = 20;
const FLEX_DRIVER: &[u8] = b"#!/bin/sh\necho '{\"status\":\"Success\"}'";
/// The time for the host to finish processing one health change before the next.
const HEALTH_CHANGE_GAP: Duration = Duration::from_millis(10);

pub(crate) async fn measure(table: &Table) {
    let dir = tempfile::tempdir().unwrap();
    let registry_dir = dir.path().join("registry");
    let flex_dir = dir.path().join("flex");

    let devices = device::Manager::open(dir.path().join("allocations"));
    let host = Host::builder(&registry_dir)
        .handler(device::PLUGIN_TYPE, devices.clone())
        .build()
        .unwrap();
    let registry = host.registry();
    let prober = flex::Prober::with_host(&host, &flex_dir);
    let running = tokio::spawn(async { tokio::join!(host.run(pending()), prober.run(pending())) });
    registry.synced().await;

    table.add(&measure_flex_install(&registry, &flex_dir).await);
    for count in [8, 10_000, 100_000] {
        table.add(&measure_health_change(&devices, &registry_dir, count).await);
    }
    running.abort();

    for count in [10_000, 100_000] {
        for figure in measure_device_loading(count) {
            table.add(&figure);
        }
    }
}

async fn measure_flex_install(registry: &Registry, dir: &Path) -> Figure {
    let mut times = Vec::new();
    for round in 0..ROUNDS {
        let name = format!("d{round}");
        let driver = flex::Executable::new(dir, &name).unwrap();
        driver.install(FLEX_DRIVER).unwrap();

        let installed = Instant::now();
        registry.wait_for(flex::PLUGIN_TYPE, &name).await;
        times.push(installed.elapsed());
    }
    let label = "Flexvolume install until usable, with `init`, p50";
    Figure::time(label, median(&times))
}

/// Measures health changes, with one of `count` devices alternating between unhealthy and healthy.
async fn measure_health_change(
    devices: &device::Manager,
    registry_dir: &Path,
    count: usize,
) -> Figure {
    let name = format!("example.com/d{count}");
    let socket = registry_dir.join(count.to_string());
    let fake = Script::device(&name).devices(count).serve(socket);
    devices.wait_for(&name).await;

    let mut watch = devices.watch();
    let mut times = Vec::new();
    for round in 0..ROUNDS {
        let (health, allocatable) = match round % 2 {
            0 => (UNHEALTHY, count - 1),
            _ => (HEALTHY, count),
        };
        tokio::time::sleep(HEALTH_CHANGE_GAP).await;

        let changed = Instant::now();
        fake.edit(|script| script.devices[0].health = health.into());
        while devices.resource(&name).unwrap().allocatable() != allocatable {
            watch.changed().await;
        }
        times.push(changed.elapsed());
    }

    let count = format_count(count);
    let label = format!("Health change until in the inventory, {count} devices, p50");
    Figure::time(label, median(&times))
}

/// Measures the cost of loading `count` devices. The host is a fresh process, so it has no freed
/// memory to reuse. The plugin runs in a separate process.
fn measure_device_loading(count: usize) -> [Figure; 2] {
    let root = tempfile::tempdir().unwrap();
    let host = spawn_in_root(&root, "run --with-samples");
    assert_eq!(
        spawn_in_root(&root, "wait example.com/widget").wait(),
        Some(0)
    );
    let peak_before = usage::memory(host.id()).peak;
    let cpu_time_before = usage::cpu_time(host.id());

    let mock = spawn_in_root(
        &root,
        &format!("mock device --name example.com/many --count {count}"),
    );
    mock.wait_for_log("INFO registered");
    let peak = usage::memory(host.id()).peak - peak_before;
    let cpu_time = usage::cpu_time(host.id()).saturating_sub(cpu_time_before);

    let subject = format!("Loading {} devices", format_count(count));
    [
        Figure::new(format!("{subject}: the host's peak memory"), peak, "MiB"),
        Figure::time(format!("{subject}: the host's CPU time"), cpu_time),
    ]
}
