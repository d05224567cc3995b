//! Figures of the library that have no counterpart in the kubelet.

use std::time::{Duration, Instant};

use nodeplug::{Host, device, flex};
use nodeplug_testkit::{Script, usage};

use crate::table::{Table, millis, percentile};

pub(crate) async fn measure(table: &mut Table) {
    let dir = tempfile::tempdir().unwrap();
    let devices = device::Manager::open(dir.path().join("allocations"));
    let host =
        Host::builder(dir.path().join("registry")).handler(device::PLUGIN_TYPE, devices.clone()).build().unwrap();
    let (registry, prober) = (host.registry(), flex::Prober::beside(&host, dir.path().join("flex")));
    let running =
        tokio::spawn(async { tokio::join!(host.run(std::future::pending()), prober.run(std::future::pending())) });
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
    table.row("Flexvolume install until usable, with `init`, p50", "ms", None, percentile(installs, 50));

    for (label, count) in [("8", 8), ("10,000", 10_000), ("100,000", 100_000)] {
        let (name, before) = (format!("example.com/d{count}"), usage::memory(std::process::id(), "RssAnon:"));
        let fake = Script::device(&name).devices(count).serve(dir.path().join(format!("registry/{count}")));
        devices.wait_for(&name).await;
        let (mut watch, mut changes) = (devices.watch(), Vec::new());
        for round in 1..=20 {
            tokio::time::sleep(Duration::from_millis(10)).await;
            let changed = Instant::now();
            fake.edit(|script| script.devices[0].health = ["Healthy", "Unhealthy"][round % 2].into());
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
        if count > 8 {
            table.row(
                &format!("Heap for {label} devices, the plugin's included"),
                "MiB",
                None,
                usage::memory(std::process::id(), "RssAnon:") - before,
            );
        }
    }
    running.abort();
}
