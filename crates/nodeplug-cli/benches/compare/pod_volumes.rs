//! Measures the time from a pod's creation until its volume is published, first with the kubelet
//! and then with an agent that is built on the library.
//!
//! Each pod has its own claim, on a driver that stages volumes and needs no attachment. Both the
//! kubelet and the agent use the node's own credentials.

use std::future::pending;
use std::path::Path;
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use k8s_openapi::api::core::v1 as core;
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client};
use nodeplug_kube::pods::{Pod, Pods};
use nodeplug_kube::{ClusterConfig, Node, Publisher};
use nodeplug_testkit::storage::{NodeCapability, Storage};
use nodeplug_testkit::{Script, lab};
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use crate::cluster::create;
use crate::figure::{Figure, median};
use crate::table::Table;

const DRIVER: &str = "disk.example.com";
const ROUNDS: usize = 30;
const AGENT_ROOT: &str = "/var/lib/agent";
const NAMESPACE_PATH: &str = "/api/v1/namespaces/default";
const DEADLINE: Duration = Duration::from_secs(60);

/// Requires a running kubelet, and leaves it stopped.
pub(crate) async fn compare(table: &mut Table) {
    let admin = Client::try_default().await.unwrap();
    let csidriver = json!({"metadata": {"name": DRIVER}, "spec": {"attachRequired": false}});
    create(&admin, "/apis/storage.k8s.io/v1/csidrivers", csidriver).await;

    let upstream = measure(&admin, "kubelet", lab::KUBELET_ROOT).await;
    lab::run_command("stop-kubelet");

    let kubeconfig = lab::node_kubeconfig();
    let client = ClusterConfig::like_kubectl(Some(kubeconfig.as_ref()), None).connect();
    let client = client.await.unwrap();
    let publisher = Publisher::new(client.clone(), lab::NODE).unwrap();
    let node = Node::builder(AGENT_ROOT)
        .publisher(publisher)
        .build()
        .unwrap();
    let pods = node.handle().pods().clone();
    let ours = tokio::select! {
        figure = measure(&admin, "agent", AGENT_ROOT) => figure,
        result = node.run(pending()) => panic!("{result:?}"),
        () = mount_new_pods(client, pods) => panic!("the watch has ended"),
    };
    table.add_comparison(&upstream, &ours);
}

async fn mount_new_pods(client: Client, pods: Pods) {
    let config = watcher::Config::default().fields(&format!("spec.nodeName={}", lab::NODE));
    let objects = watcher(Api::<core::Pod>::all(client), config).applied_objects();
    let mount = async |object: watcher::Result<core::Pod>| {
        let object = object.unwrap();
        // The watch also reports a pod that is being deleted, whose driver may have exited already.
        if object.metadata.deletion_timestamp.is_some() {
            return;
        }
        let volumes = pods.mount_volumes(&Pod::new(&object).unwrap()).await;
        let _ = volumes.unwrap().complete().unwrap();
    };
    objects.for_each_concurrent(None, mount).await;
}

async fn measure(admin: &Client, host_name: &str, root: &str) -> Figure {
    let storage = Storage {
        node_capabilities: vec![NodeCapability::StageUnstageVolume],
        ..Storage::default()
    };
    let socket = Path::new(root).join("plugins_registry").join(DRIVER);
    let driver = Script::csi(DRIVER).storage(storage).serve(socket);
    driver
        .wait_until(|script| !script.notifications.is_empty())
        .await;

    let mut times = Vec::new();
    for round in 0..ROUNDS {
        let name = format!("{host_name}-{round}");
        create_bound_claim(admin, &name).await;
        // The kubelet's loops have a period of 100 ms. Spread the pods over that period.
        sleep(Duration::from_millis(fastrand::u64(500..600))).await;

        let is_published = |script: &Script| {
            let volume = script.storage.volumes.get(&name);
            volume.is_some_and(|volume| !volume.targets.is_empty())
        };
        let started = Instant::now();
        create(admin, &format!("{NAMESPACE_PATH}/pods"), pod(&name)).await;
        timeout(DEADLINE, driver.wait_until(is_published))
            .await
            .unwrap();
        times.push(started.elapsed());
    }

    sleep(Duration::from_secs(1)).await;
    let pods = Api::<core::Pod>::default_namespaced(admin.clone());
    let no_grace_period = kube::api::DeleteParams::default().grace_period(0);
    pods.delete_collection(&no_grace_period, &Default::default())
        .await
        .unwrap();
    driver.shut_down();
    while !lab::csi_drivers().is_empty() {
        sleep(Duration::from_millis(100)).await;
    }
    Figure::time("Pod created to volume published, p50", median(&times))
}

/// Creates a claim and a PersistentVolume, and binds them, because this lab runs no controller.
async fn create_bound_claim(admin: &Client, name: &str) {
    let (modes, size) = (["ReadWriteOnce"], json!({"storage": "1Gi"}));
    let spec = json!({"accessModes": modes, "resources": {"requests": size}, "volumeName": name});
    let path = format!("{NAMESPACE_PATH}/persistentvolumeclaims");
    let claim = create(
        admin,
        &path,
        json!({"metadata": {"name": name}, "spec": spec}),
    )
    .await;

    let spec = json!({
        "accessModes": modes,
        "capacity": size,
        "claimRef": {"namespace": "default", "name": name, "uid": claim["uid"]},
        "csi": {"driver": DRIVER, "volumeHandle": name},
    });
    let volume = json!({"metadata": {"name": name}, "spec": spec});
    create(admin, "/api/v1/persistentvolumes", volume).await;

    let claims = Api::<core::PersistentVolumeClaim>::default_namespaced(admin.clone());
    let bound = kube::api::Patch::Merge(json!({"status": {"phase": "Bound"}}));
    claims
        .patch_status(name, &Default::default(), &bound)
        .await
        .unwrap();
}

fn pod(name: &str) -> Value {
    let mounts = json!([{"name": "data", "mountPath": "/data"}]);
    let spec = json!({
        "nodeName": lab::NODE,
        // This lab has no pod network, and the kubelet would wait for one.
        "hostNetwork": true,
        "containers": [{"name": "main", "image": "lab.invalid/none:1", "volumeMounts": mounts}],
        "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": name}}],
    });
    json!({"metadata": {"name": name}, "spec": spec})
}
