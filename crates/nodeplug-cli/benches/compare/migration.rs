//! Commands that read a large cluster, beside kubectl.

use std::process::Command;
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use nodeplug_testkit::isolation::own_program;
use nodeplug_testkit::{Process, usage};
use serde_json::{Value, json};

use crate::table::{Table, millis};

fn volume(index: usize) -> Value {
    let spec = json!({"capacity": {"storage": "1Gi"}, "accessModes": ["ReadWriteOnce"], "awsElasticBlockStore": {"volumeID": format!("aws://z/vol-{index}")}});
    json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": format!("v{index}")}, "spec": spec})
}

async fn fill_cluster() {
    let client = kube::Client::try_default().await.unwrap();
    let nodes = (0..5000).map(|index| format!("n{index}")).flat_map(|name| {
        let spec = json!({"drivers": [{"name": "ebs.csi.aws.com", "nodeID": name}]});
        [
            ("/api/v1/nodes", json!({"metadata": {"name": name}})),
            (
                "/apis/storage.k8s.io/v1/csinodes",
                json!({"metadata": {"name": name}, "spec": spec}),
            ),
        ]
    });
    let objects =
        nodes.chain((0..20_000).map(|index| ("/api/v1/persistentvolumes", volume(index))));
    let create = async |(path, object): (&str, Value)| {
        let request =
            kube::core::Request::new(path).create(&Default::default(), object.to_string().into());
        client.request_text(request.unwrap()).await.unwrap();
    };
    futures_util::stream::iter(objects)
        .for_each_concurrent(32, create)
        .await;
}

/// Time and peak memory.
fn run(command: &mut Command, args: &str) -> (f64, f64) {
    let (started, mut process, mut peak) = (
        Instant::now(),
        Process::spawn(command.args(args.split(' '))),
        0_f64,
    );
    while process.is_running() {
        peak = peak.max(usage::memory(process.id(), "VmHWM:"));
        std::thread::sleep(Duration::from_millis(2));
    }
    assert_eq!(process.wait(), Some(0));
    (millis(started.elapsed()), peak)
}

pub(crate) async fn compare(table: &mut Table) {
    let nodeplug = |args: &str| run(&mut Command::new(own_program("nodeplug")), args);
    for (label, count) in [("2,000", 2000), ("20,000", 20_000)] {
        let documents = (0..count)
            .map(|index| format!("---\n{}", serde_saphyr::to_string(&volume(index)).unwrap()));
        std::fs::write("/run/volumes.yaml", String::from_iter(documents)).unwrap();
        table.row(
            &format!("`migration translate` of {label} PVs"),
            "ms",
            None,
            nodeplug("migration translate --to csi /run/volumes.yaml").0,
        );
    }
    fill_cluster().await;
    let kubectl = run(
        &mut Command::new("kubectl"),
        "get nodes,csinodes,pv,pods -A",
    );
    let status = nodeplug("migration status");
    table.row(
        "`migration status`, 5,000 nodes and 20,000 PVs",
        "ms",
        Some(kubectl.0),
        status.0,
    );
    table.row(
        "`migration status`: peak resident",
        "MiB",
        Some(kubectl.1),
        status.1,
    );
    table.row(
        "`doctor --cluster`, the same cluster",
        "ms",
        Some(kubectl.0),
        nodeplug("doctor --cluster").0,
    );
}
