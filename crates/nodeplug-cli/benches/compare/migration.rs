//! Measures the commands that read many objects. Those that read the cluster are compared with
//! kubectl.

use std::process::Command;

use serde_json::{Value, json};

use crate::cluster::{CSINODES_PATH, NODES_PATH, create_all};
use crate::cost::Cost;
use crate::figure::{Figure, format_count};
use crate::program::nodeplug;
use crate::table::Table;

pub(crate) const NODES: usize = 5000;
const VOLUMES: usize = 20_000;
/// A fixed path is safe, because the lab (the isolated test cluster) has a private `/run`.
const MANIFESTS_PATH: &str = "/run/volumes.yaml";

pub(crate) async fn compare(table: &mut Table) {
    for count in [2000, VOLUMES] {
        table.add(&measure_translate(count));
    }

    fill_cluster().await;
    let kubectl =
        Cost::measure(Command::new("kubectl").args(["get", "nodes,csinodes,pv,pods", "-A"]));

    let status = Cost::measure(&mut nodeplug("migration status"));
    let label = "`migration status`, 5,000 nodes and 20,000 PVs";
    table.add_comparison(&kubectl.time_figure(label), &status.time_figure(label));
    let label = "`migration status`: peak resident";
    table.add_comparison(&kubectl.memory_figure(label), &status.memory_figure(label));

    let doctor = Cost::measure(&mut nodeplug("doctor --cluster"));
    let label = "`doctor --cluster`, the same cluster";
    table.add_comparison(&kubectl.time_figure(label), &doctor.time_figure(label));
}

fn measure_translate(count: usize) -> Figure {
    let mut manifests = String::new();
    for index in 0..count {
        manifests += "---\n";
        manifests += &serde_saphyr::to_string(&volume(index)).unwrap();
    }
    std::fs::write(MANIFESTS_PATH, manifests).unwrap();

    let cost = Cost::measure(nodeplug("migration translate --to csi").arg(MANIFESTS_PATH));
    cost.time_figure(&format!(
        "`migration translate` of {} PVs",
        format_count(count)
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

pub(crate) async fn create_nodes() {
    create_all(NODES_PATH, (0..NODES).map(node)).await;
    create_all(CSINODES_PATH, (0..NODES).map(csinode)).await;
}

async fn fill_cluster() {
    create_nodes().await;
    create_all("/api/v1/persistentvolumes", (0..VOLUMES).map(volume)).await;
}
