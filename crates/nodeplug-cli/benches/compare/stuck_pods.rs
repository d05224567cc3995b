//! Compares `doctor -A` with kubectl, in a cluster of 50,000 pods.

use std::process::Command;

use futures_util::{StreamExt, stream};
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod};
use kube::api::{Patch, PatchParams};
use kube::{Api, Client, Resource};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::cluster::{CONCURRENT_WRITES, create_all};
use crate::cost::Cost;
use crate::migration::NODES;
use crate::program::nodeplug;
use crate::table::Table;

const PODS: usize = 50_000;
/// The first pods have a claim each, and the first of those never start.
const CLAIMS: usize = 10_000;
const STUCK_PODS: usize = 500;

/// The cluster must already have its nodes.
pub(crate) async fn compare(table: &mut Table) {
    create_all("/api/v1/persistentvolumes", (0..CLAIMS).map(volume)).await;
    create_all(
        "/api/v1/namespaces/default/persistentvolumeclaims",
        (0..CLAIMS).map(claim),
    )
    .await;
    set_status::<PersistentVolumeClaim>(
        0..CLAIMS,
        json!({"phase": "Bound", "capacity": {"storage": "1Gi"}}),
    )
    .await;
    create_all("/api/v1/namespaces/default/pods", (0..PODS).map(pod)).await;
    let container = json!({"name": "app", "ready": true, "state": {"running": {"startedAt": "2026-01-01T00:00:00Z"}}});
    set_status::<Pod>(
        STUCK_PODS..PODS,
        json!({"phase": "Running", "containerStatuses": [container]}),
    )
    .await;

    let kubectl = Cost::measure(Command::new("kubectl").args(["get", "pods,pvc,pv", "-A"]));
    let doctor = Cost::measure_with_status(&mut nodeplug("doctor -A"), 1);
    let label = "`doctor -A`, 50,000 pods of which 500 are stuck";
    table.add_comparison(&kubectl.time_figure(label), &doctor.time_figure(label));
    let label = "`doctor -A`: peak resident";
    table.add_comparison(&kubectl.memory_figure(label), &doctor.memory_figure(label));
    let one_pod = Cost::measure_with_status(&mut nodeplug("doctor app-0"), 1);
    table.add(&one_pod.time_figure("`doctor POD`, the same cluster"));
}

/// The lab has no controllers that would set the status.
async fn set_status<K>(indices: std::ops::Range<usize>, status: Value)
where
    K: Resource<Scope = kube::core::NamespaceResourceScope, DynamicType = ()>
        + Clone
        + DeserializeOwned
        + std::fmt::Debug,
{
    let api = Api::<K>::namespaced(Client::try_default().await.unwrap(), "default");
    let (params, patch) = (
        PatchParams::default(),
        Patch::Merge(json!({"status": status})),
    );
    let write = async |index| {
        drop(
            api.patch_status(&format!("app-{index}"), &params, &patch)
                .await
                .unwrap(),
        )
    };
    stream::iter(indices)
        .for_each_concurrent(CONCURRENT_WRITES, write)
        .await;
}

fn volume(index: usize) -> Value {
    let name = format!("app-{index}");
    json!({
        "metadata": {"name": name},
        "spec": {
            "capacity": {"storage": "1Gi"},
            "accessModes": ["ReadWriteOnce"],
            "claimRef": {"namespace": "default", "name": name},
            "csi": {"driver": "ebs.csi.aws.com", "volumeHandle": name},
        },
    })
}

fn claim(index: usize) -> Value {
    let name = format!("app-{index}");
    json!({
        "metadata": {"name": name},
        "spec": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}, "volumeName": name},
    })
}

fn pod(index: usize) -> Value {
    let name = format!("app-{index}");
    let source = if index < CLAIMS {
        json!({"name": "data", "persistentVolumeClaim": {"claimName": name}})
    } else {
        json!({"name": "data", "configMap": {"name": "settings"}})
    };
    let container = json!({
        "name": "app",
        "image": "registry.example.com/shop/app:1.2.3",
        "env": [{"name": "MODE", "value": "production"}],
        "volumeMounts": [{"name": "data", "mountPath": "/data"}],
    });
    json!({
        "metadata": {"name": name, "labels": {"app": "shop"}},
        "spec": {"nodeName": format!("n{}", index % NODES), "containers": [container], "volumes": [source]},
    })
}
