//! Tests for a patch of the Node's `volumesInUse` that reaches a real API server after the client
//! has timed out.

use std::error::Error;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use http::{Method, Request, Response, StatusCode};
use nodeplug_kube::kube::config::Kubeconfig;
use nodeplug_kube::kube::{Client, Config};
use nodeplug_kube::pods::Pod;
use nodeplug_kube::{ApiClient, Node, Publisher};
use nodeplug_testkit::isolation::in_lab;
use nodeplug_testkit::{Script, eventually_async, lab};
use serde_json::{Value, json};

/// A client on a network that can delay a patch until after its sender has given up.
#[derive(Clone)]
struct SlowNetwork {
    client: Client,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    delays_patches: bool,
    delayed_patches: Vec<Request<Vec<u8>>>,
}

impl ApiClient for SlowNetwork {
    type Body = <Client as ApiClient>::Body;

    async fn send(
        &self,
        request: Request<Vec<u8>>,
    ) -> Result<Response<Self::Body>, Box<dyn Error + Send + Sync>> {
        {
            let mut state = self.state.lock().unwrap();
            if state.delays_patches && request.method() == Method::PATCH {
                state.delayed_patches.push(request);
                return Err("timed out".into());
            }
        }
        ApiClient::send(&self.client, request).await
    }
}

impl SlowNetwork {
    async fn connect_to_lab() -> Self {
        let file = Kubeconfig::read_from(lab::node_kubeconfig()).unwrap();
        let config = Config::from_custom_kubeconfig(file, &Default::default()).await;
        Self {
            client: Client::try_from(config.unwrap()).unwrap(),
            state: Arc::default(),
        }
    }

    /// Runs `work`, and returns the first patch that is sent from then on, without delivering it.
    async fn intercept_first_patch(&self, work: impl Future) -> Request<Vec<u8>> {
        self.state.lock().unwrap().delays_patches = true;
        work.await;
        let is_sent = || !self.state.lock().unwrap().delayed_patches.is_empty();
        eventually_async("a patch is sent", is_sent).await;
        let mut state = std::mem::take(&mut *self.state.lock().unwrap());
        state.delayed_patches.remove(0)
    }
}

/// Returns two pods that use the same in-tree disk, which is migrated and requires attachment.
fn pods_sharing_a_disk() -> [Pod; 2] {
    let volume = json!({"name": "v", "awsElasticBlockStore": {"volumeID": "vol-1"}});
    ["a", "b"].map(|name| {
        let metadata = json!({"namespace": "default", "name": name, "uid": name});
        Pod::new(&json!({"metadata": metadata, "spec": {"volumes": [volume]}})).unwrap()
    })
}

fn volumes_in_use() -> Value {
    lab::node()["status"]["volumesInUse"].take()
}

/// Runs `test` against a node that does not wait for attachments.
fn with_node(test: impl AsyncFnOnce(&nodeplug_kube::pods::Pods, &SlowNetwork)) {
    in_lab(&[], || {
        lab::create_node();
        let annotation = "volumes.kubernetes.io/controller-managed-attach-detach=true";
        lab::kubectl(&format!("annotate node {} {annotation}", lab::NODE));
        tokio::runtime::Runtime::new().unwrap().block_on(async {
            let network = SlowNetwork::connect_to_lab().await;
            let node = Node::builder("/var/lib/agent")
                .publisher(Publisher::with_client(network.clone(), lab::NODE).unwrap())
                .attach_deadline(Duration::ZERO)
                .build()
                .unwrap();
            let pods = node.handle().pods().clone();
            tokio::spawn(node.run(std::future::pending()));
            let driver = "ebs.csi.aws.com";
            let _driver = Script::csi(driver).serve("/var/lib/agent/plugins_registry/ebs.sock");
            lab::expect_csi_drivers(&[driver]);
            test(&pods, &network).await;
        });
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn a_late_removal_does_not_drop_the_entry_of_the_next_pod() {
    with_node(async |pods, network| {
        let [first, second] = pods_sharing_a_disk();
        let _ = pods.mount_volumes(&first).await.unwrap();
        let in_use = volumes_in_use();
        assert!(in_use.is_array());
        let removal = network
            .intercept_first_patch(pods.unmount_volumes("a"))
            .await;
        let _ = pods.mount_volumes(&second).await.unwrap();

        let response = network.send(removal).await.unwrap();

        assert_eq!(response.status(), StatusCode::CONFLICT);
        assert_eq!(volumes_in_use(), in_use);
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn a_late_addition_does_not_leave_an_entry_behind() {
    with_node(async |pods, network| {
        let [pod, _] = pods_sharing_a_disk();
        let addition = network
            .intercept_first_patch(async {
                let _ = pods.mount_volumes(&pod).await.unwrap();
                pods.unmount_volumes("a").await.unwrap();
            })
            .await;
        let record = std::path::Path::new("/var/lib/agent/pod-records/a.json");
        eventually_async("the pod's record is deleted", || !record.exists()).await;

        network.send(addition).await.unwrap();

        assert_eq!(volumes_in_use(), Value::Null);
    });
}
