//! Figures of the library that have no counterpart in the kubelet.

use std::process::Command;
use std::time::{Duration, Instant};

use nodeplug::{Host, device, flex};
use nodeplug_testkit::isolation::own_program;
use nodeplug_testkit::{Process, Script, usage};

use crate::table::{Table, millis, percentile};

pub(crate) async fn measure(table: &mut Table) {
    let dir = tempfile::tempdir().unwrap();
    let devices = device::Manager::open(dir.path().join("allocations"));
    let host = Host::builder(dir.path().join("registry"))
        .handler(device::PLUGIN_TYPE, devices.clone())
        .build()
        .unwrap();
    let (registry, prober) = (
        host.registry(),
        flex::Prober::beside(&host, dir.path().join("flex")),
    );
    let running = tokio::spawn(async {
        tokio::join!(
            host.run(std::future::pending()),
            prober.run(std::future::pending())
        )
    });
    registry.synced().await;

    let mut installs = Vec::new();
    for name in (0..20).map(|index| format!("d{index}")) {
        flex::Executable::new(dir.path().join("flex"), &name)
            .unwrap()
            .install(&b"#!/bin/sh\necho '{\"status\":\"Success\"}'"[..])
            .unwrap();
        let installed = Instant::now();
        registry.wait_for(flex::PLUGIN_TYPE, &name).await;
        installs.push(millis(installed.elapsed()));
    }
    table.row(
        "Flexvolume install until usable, with `init`, p50",
        "ms",
        None,
        percentile(installs, 50),
    );

    for (label, count) in [("8", 8), ("10,000", 10_000), ("100,000", 100_000)] {
        let name = format!("example.com/d{count}");
        let fake = Script::device(&name)
            .devices(count)
            .serve(dir.path().join(format!("registry/{count}")));
        devices.wait_for(&name).await;
        let (mut watch, mut changes) = (devices.watch(), Vec::new());
        for round in 1..=20 {
            tokio::time::sleep(Duration::from_millis(10)).await;
            let changed = Instant::now();
            fake.edit(|script| {
                script.devices[0].health = ["Healthy", "Unhealthy"][round % 2].into()
            });
            while devices.resource(&name).unwrap().allocatable() != count - round % 2 {
                watch.changed().await;
            }
            changes.push(millis(changed.elapsed()));
        }
        table.row(
            &format!("Health change until in the inventory, {label} devices, p50"),
            "ms",
            None,
            percentile(changes, 50),
        );
    }
    running.abort();
    for (label, count) in [("10,000", 10_000), ("100,000", 100_000)] {
        let (memory, cpu) = cost_of_devices(count);
        table.row(
            &format!("Taking in {label} devices: the host's peak memory"),
            "MiB",
            None,
            memory,
        );
        table.row(
            &format!("Taking in {label} devices: the host's CPU time"),
            "ms",
            None,
            cpu,
        );
    }
}

/// In a fresh process, which has no freed memory to reuse and no plugin inside.
fn cost_of_devices(count: usize) -> (f64, f64) {
    let root = tempfile::tempdir().unwrap();
    let nodeplug = |args: &str| {
        Process::spawn(
            Command::new(own_program("nodeplug"))
                .args(args.split(' '))
                .arg("--root-dir")
                .arg(root.path()),
        )
    };
    let host = nodeplug("run --with-samples");
    assert_eq!(nodeplug("wait example.com/widget").wait(), Some(0));
    let used = || {
        (
            usage::memory(host.id(), "VmHWM:"),
            millis(usage::cpu_time(host.id())),
        )
    };
    let before = used();
    let mock = nodeplug(&format!(
        "mock device --name example.com/many --count {count}"
    ));
    mock.wait_for_log("INFO registered");
    (used().0 - before.0, used().1 - before.1)
}
