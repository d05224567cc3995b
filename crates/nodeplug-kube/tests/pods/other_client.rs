//! Tests an API client other than kube against a real API server.

use std::error::Error;
use std::process::Command;

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::Full;
use hyper::body::Incoming;
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use nodeplug_kube::pods::Pod;
use nodeplug_kube::{ApiClient, Node, Publisher};
use nodeplug_testkit::isolation::in_lab;
use nodeplug_testkit::{Process, Script, lab};
use serde_json::json;

/// A plain hyper client that connects through a `kubectl proxy` with the node's credentials.
struct ProxyClient(Client<HttpConnector, Full<Bytes>>);

impl ApiClient for ProxyClient {
    type Body = Incoming;

    async fn send(
        &self,
        mut request: Request<Vec<u8>>,
    ) -> Result<Response<Incoming>, Box<dyn Error + Send + Sync>> {
        *request.uri_mut() = format!("http://127.0.0.1:8001{}", request.uri()).parse()?;
        Ok(self.0.request(request.map(Full::from)).await?)
    }
}

fn create_pod_with_secret() -> Pod {
    let spec = json!({"volumeLifecycleModes": ["Ephemeral"]});
    lab::create(&json!({
        "apiVersion": "storage.k8s.io/v1", "kind": "CSIDriver", "metadata": {"name": "a"}, "spec": spec,
    }));
    lab::kubectl("create secret generic login --from-literal=password=hunter2");
    let source = json!({"driver": "a", "nodePublishSecretRef": {"name": "login"}});
    let spec = json!({
        "nodeName": lab::NODE,
        "containers": [{"name": "main", "image": "none"}],
        "volumes": [{"name": "v", "csi": source}],
    });
    lab::create(
        &json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "p"}, "spec": spec}),
    );
    Pod::new(&lab::get("pod/p")).unwrap()
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn a_plain_hyper_client_publishes_watches_and_mounts() {
    in_lab(&[], || {
        lab::create_node();
        let mut proxy = Command::new("kubectl");
        let proxy = Process::spawn(proxy.args(["proxy", "--kubeconfig", &lab::node_kubeconfig()]));
        proxy.wait_for_log("Starting to serve");
        let runtime = tokio::runtime::Runtime::new().unwrap();
        let _runtime_guard = runtime.enter();
        let client = ProxyClient(Client::builder(TokioExecutor::new()).build_http());
        let one_hour = std::time::Duration::from_secs(3600);
        let publisher = Publisher::with_client(client, lab::NODE)
            .unwrap()
            .resync_period(one_hour);
        let node = Node::builder("/var/lib/agent")
            .publisher(publisher)
            .build()
            .unwrap();
        let pods = node.handle().pods().clone();
        runtime.spawn(node.run(std::future::pending()));

        let script = Script::csi("a").topology("example.com/zone", "west");
        let driver = script.serve("/var/lib/agent/plugins_registry/a.sock");
        lab::expect_csi_drivers(&["a"]);

        // Resync is effectively off, so only a watch can notice this change.
        lab::kubectl(&format!("label node {} example.com/zone-", lab::NODE));
        nodeplug_testkit::eventually("the label is back", || {
            lab::node()["metadata"]["labels"]["example.com/zone"] == "west"
        });

        let volumes = runtime.block_on(pods.mount_volumes(&create_pod_with_secret()));
        assert_eq!(volumes.unwrap().complete().unwrap().mounted().len(), 1);
        assert!(
            driver
                .script()
                .storage
                .last_request("NodePublishVolume")
                .contains("hunter2")
        );
    });
}
