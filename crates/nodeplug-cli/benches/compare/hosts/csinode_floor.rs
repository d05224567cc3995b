//! A minimal host for CSI drivers, which is the baseline for the CSINode figures. It is given each
//! socket's path, reads no object from the API server, and validates nothing.

use std::path::PathBuf;

use kube::Client;
use nodeplug_testkit::lab::{self, NODE};
use nodeplug_wire::client::Client as Plugin;
use serde_json::{Map, Value, json};
use tokio::sync::mpsc;

use crate::cluster::{CSINODES_PATH, NODES_PATH};

/// The minimal host. It runs on its own thread until it is dropped.
pub(super) struct MinimalHost {
    sockets: mpsc::UnboundedSender<PathBuf>,
}

impl MinimalHost {
    pub(super) fn start() -> Self {
        lab::create(&json!({
            "apiVersion": "storage.k8s.io/v1",
            "kind": "CSINode",
            "metadata": {"name": NODE},
            "spec": {"drivers": []},
        }));
        let csinode = lab::csinode();
        let (sockets, receiver) = mpsc::unbounded_channel();
        std::thread::spawn(|| publish_each(receiver, csinode));
        Self { sockets }
    }

    pub(super) fn register(&self, socket: PathBuf) {
        self.sockets.send(socket).unwrap();
    }
}

#[tokio::main(flavor = "current_thread")]
async fn publish_each(mut sockets: mpsc::UnboundedReceiver<PathBuf>, mut csinode: Value) {
    let kubeconfig = PathBuf::from(lab::node_kubeconfig());
    let connecting =
        nodeplug_kube::ClusterConfig::like_kubectl(Some(&kubeconfig), None).connect_once();
    let client = connecting.await.unwrap();

    let mut node_ids = Map::new();
    let mut entries = Vec::new();
    while let Some(socket) = sockets.recv().await {
        let plugin = Plugin::connect(&socket).await.unwrap();
        let name = plugin.get_info().await.unwrap().name;
        let node_id = plugin.node_get_info().await.unwrap().node_id;

        entries.push(json!({"name": name, "nodeID": node_id}));
        node_ids.insert(name, node_id.into());
        annotate_node(&client, &node_ids).await;
        csinode["spec"]["drivers"] = json!(entries);
        csinode = put_csinode(&client, &csinode).await;
    }
}

async fn annotate_node(client: &Client, node_ids: &Map<String, Value>) {
    let annotations = json!({"csi.volume.kubernetes.io/nodeid": json!(node_ids).to_string()});
    let patch = json!({"metadata": {"annotations": annotations}});
    let request = http::Request::patch(format!("{NODES_PATH}/{NODE}/status"))
        .header("Content-Type", "application/merge-patch+json")
        .body(patch.to_string().into_bytes());
    client.request_text(request.unwrap()).await.unwrap();
}

async fn put_csinode(client: &Client, csinode: &Value) -> Value {
    let request = http::Request::put(format!("{CSINODES_PATH}/{NODE}"))
        .header("Content-Type", "application/json")
        .body(csinode.to_string().into_bytes());
    client.request(request.unwrap()).await.unwrap()
}
