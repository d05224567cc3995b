//! Measures the host's CPU time per device allocation, with few and with many existing allocations.

use std::fs;
use std::path::Path;
use std::time::Duration;

use nodeplug_testkit::{Process, usage};
use serde_json::{Value, json};

use crate::figure::{Figure, with_comma};
use crate::program::{nodeplug, spawn_in};
use crate::table::Table;

const RESOURCE: &str = "example.com/widget";
const ROUNDS: usize = 100;
const FEW: usize = 100;
const MANY: usize = 10_000;

/// The host's CPU time for one request.
struct Costs {
    new: Duration,
    repeated: Duration,
}

pub(crate) fn measure(table: &Table) {
    let (few, many) = (costs_with(FEW), costs_with(MANY));
    for (held, costs) in [(FEW, &few), (MANY, &many)] {
        let label = |kind| {
            format!(
                "A {kind} allocation, {} existing: CPU time",
                with_comma(held)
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

fn costs_with(held: usize) -> Costs {
    let root = tempfile::tempdir().unwrap();
    let allocations: Vec<_> = (0..held).map(record).collect();
    let file = json!({"version": 1, "resources": [RESOURCE], "allocations": allocations});
    fs::write(
        root.path().join("device-allocations.json"),
        file.to_string(),
    )
    .unwrap();

    let host = spawn_in(&root, "run");
    let _mock = spawn_in(&root, &format!("mock device --count {}", held + ROUNDS));
    assert_eq!(spawn_in(&root, &format!("wait {RESOURCE}")).wait(), Some(0));

    Costs {
        new: cost_of_one_request(&host, root.path()),
        repeated: cost_of_one_request(&host, root.path()),
    }
}

/// Returns the stored record of an allocation of the mock's device number `index`.
fn record(index: usize) -> Value {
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

/// Returns the mean CPU time per request. Every call uses the same owners, so a second call
/// measures repeated allocations.
fn cost_of_one_request(host: &Process, root: &Path) -> Duration {
    let before = usage::cpu_time(host.id());
    for owner in 0..ROUNDS {
        let mut command = nodeplug(&format!("device allocate {RESOURCE} --owner {owner}"));
        let output = command.arg("--root-dir").arg(root).output().unwrap();
        assert!(output.status.success(), "{output:?}");
    }
    (usage::cpu_time(host.id()) - before) / ROUNDS as u32
}
