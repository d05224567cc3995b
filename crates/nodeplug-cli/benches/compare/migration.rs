//! Compares the commands that read many objects with kubectl.

use std::process::Command;
use std::time::{Duration, Instant};

use nodeplug_testkit::{Process, usage};
use serde_json::{Value, json};

use crate::cluster::{CSINODES_PATH, NODES_PATH, create_all};
use crate::figure::{Figure, with_comma};
use crate::program::nodeplug;
use crate::table::Table;

const NODES: usize = 5000;
const VOLUMES: usize = 20_000;
/// The lab has a private `/run`.
const MANIFESTS: &str = "/run/volumes.yaml";
/// A process's peak memory can be read only while it runs.
const SAMPLING_PERIOD: Duration = Duration::from_millis(2);

pub(crate) async fn compare(table: &mut Table) {
    for count in [2000, VOLUMES] {
        table.add(&translate(count));
    }

    fill_cluster().await;
    let kubectl = Cost::of(Command::new("kubectl").args(["get", "nodes,csinodes,pv,pods", "-A"]));

    let status = Cost::of(&mut nodeplug("migration status"));
    let label = "`migration status`, 5,000 nodes and 20,000 PVs";
    table.compare(&kubectl.time(label), &status.time(label));
    let label = "`migration status`: peak resident";
    table.compare(&kubectl.memory(label), &status.memory(label));

    let doctor = Cost::of(&mut nodeplug("doctor --cluster"));
    let label = "`doctor --cluster`, the same cluster";
    table.compare(&kubectl.time(label), &doctor.time(label));
}

fn translate(count: usize) -> Figure {
    let mut manifests = String::new();
    for index in 0..count {
        manifests += "---\n";
        manifests += &serde_saphyr::to_string(&volume(index)).unwrap();
    }
    std::fs::write(MANIFESTS, manifests).unwrap();

    let cost = Cost::of(nodeplug("migration translate --to csi").arg(MANIFESTS));
    cost.time(&format!(
        "`migration translate` of {} PVs",
        with_comma(count)
    ))
}

fn volume(index: usize) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "PersistentVolume",
        "metadata": {"name": format!("v{index}")},
        "spec": {
            "capacity": {"storage": "1Gi"},
            "accessModes": ["ReadWriteOnce"],
            "awsElasticBlockStore": {"volumeID": format!("aws://z/vol-{index}")},
        },
    })
}

fn node(index: usize) -> Value {
    json!({"metadata": {"name": format!("n{index}")}})
}

fn csinode(index: usize) -> Value {
    let name = format!("n{index}");
    json!({
        "metadata": {"name": name},
        "spec": {"drivers": [{"name": "ebs.csi.aws.com", "nodeID": name}]},
    })
}

async fn fill_cluster() {
    create_all(NODES_PATH, (0..NODES).map(node)).await;
    create_all(CSINODES_PATH, (0..NODES).map(csinode)).await;
    create_all("/api/v1/persistentvolumes", (0..VOLUMES).map(volume)).await;
}

/// The time and the memory of one run of a command.
struct Cost {
    time: Duration,
    /// In MiB.
    peak_memory: f64,
}

impl Cost {
    /// Runs a command, which must succeed.
    fn of(command: &mut Command) -> Self {
        let started = Instant::now();
        let mut process = Process::spawn(command);
        let mut peak_memory = 0_f64;
        while process.is_running() {
            peak_memory = peak_memory.max(usage::memory(process.id()).peak);
            std::thread::sleep(SAMPLING_PERIOD);
        }

        assert_eq!(process.wait(), Some(0));
        Self {
            time: started.elapsed(),
            peak_memory,
        }
    }

    fn time(&self, label: &str) -> Figure {
        Figure::time(label, self.time)
    }

    fn memory(&self, label: &str) -> Figure {
        Figure::new(label, self.peak_memory, "MiB")
    }
}
