//! Measures the host's CPU time per device allocation, with few and with many existing allocations.

use std::fs;
use std::path::Path;
use std::time::Duration;

use nodeplug_testkit::{Process, usage};
use serde_json::{Value, json};

use crate::figure::{Figure, format_count};
use crate::program::{nodeplug, spawn_in_root};
use crate::table::Table;

const RESOURCE: &str = "example.com/widget";
const ROUNDS: usize = 100;
const FEW: usize = 100;
const MANY: usize = 10_000;

/// The host's CPU time for one request that creates an allocation, and for one that repeats it.
struct Costs {
    new: Duration,
    repeated: Duration,
}

pub(crate) fn measure(table: &Table) {
    let (few, many) = (measure_costs(FEW), measure_costs(MANY));
    for (existing_count, costs) in [(FEW, &few), (MANY, &many)] {
        let label = |kind| {
            format!(
                "A {kind} allocation, {} existing: CPU time",
                format_count(existing_count)
            )
        };
        table.add(&Figure::time(label("new"), costs.new));
        table.add(&Figure::time(label("repeated"), costs.repeated));
    }
    let ratio = many.new.div_duration_f64(few.new);
    table.add(&Figure::new(
        "A new allocation: ratio of 10,000 existing to 100",
        ratio,
        "",
    ));
}

fn measure_costs(existing_count: usize) -> Costs {
    let root = tempfile::tempdir().unwrap();
    let allocations: Vec<_> = (0..existing_count).map(allocation_record).collect();
    let file = json!({"version": 1, "resources": [RESOURCE], "allocations": allocations});
    fs::write(
        root.path().join("device-allocations.json"),
        file.to_string(),
    )
    .unwrap();

    let host = spawn_in_root(&root, "run");
    let _mock = spawn_in_root(
        &root,
        &format!("mock device --count {}", existing_count + ROUNDS),
    );
    assert_eq!(
        spawn_in_root(&root, &format!("wait {RESOURCE}")).wait(),
        Some(0)
    );

    Costs {
        new: measure_cpu_per_request(&host, root.path()),
        repeated: measure_cpu_per_request(&host, root.path()),
    }
}

/// Returns the stored record that allocates the mock plugin's device number `index`.
fn allocation_record(index: usize) -> Value {
    let id = format!("widget-{index}");
    json!({
        "resource": RESOURCE,
        "owner": format!("held-{index}"),
        "deviceIds": [id],
        "envs": {"WIDGETS": id},
        "mounts": [],
        "devices": [],
        "annotations": {},
        "cdiDevices": [],
    })
}

/// Runs `ROUNDS` allocation requests, and returns the mean CPU time per request. Every call of this
/// function uses the same owners, so a second call measures repeated allocations.
fn measure_cpu_per_request(host: &Process, root: &Path) -> Duration {
    let before = usage::cpu_time(host.id());
    for owner in 0..ROUNDS {
        let mut command = nodeplug(&format!("device allocate {RESOURCE} --owner {owner}"));
        let output = command.arg("--root-dir").arg(root).output().unwrap();
        assert!(output.status.success(), "{output:?}");
    }
    (usage::cpu_time(host.id()) - before) / ROUNDS as u32
}
