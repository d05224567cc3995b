//! Tests the task against an API server whose lists are stale compared with a direct read.

use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use http::{Method, Request, Response};
use kube::Client;
use kube::client::Body;
use nodeplug_util::lock;
use serde_json::{Value, json};
use tokio::time::timeout;

use crate::taints::Untainter;

fn csinode(driver: &str) -> Value {
    let owner = json!({"apiVersion": "v1", "kind": "Node", "name": "n", "uid": "1"});
    json!({
        "metadata": {"name": "n", "ownerReferences": [owner]},
        "spec": {"drivers": [{"name": driver}]},
    })
}

/// Returns whether the Node is patched when the listed CSINode has the driver `a`, and a direct
/// read of the CSINode returns the driver `present`.
async fn is_patched(present: &'static str) -> bool {
    let methods = Arc::new(Mutex::new(Vec::new()));
    let recorded = methods.clone();
    let server = tower::service_fn(move |request: Request<Body>| {
        lock(&recorded).push(request.method().clone());
        let node = json!({
            "metadata": {"name": "n", "uid": "1"},
            "spec": {"taints": [{"key": "a/agent-not-ready"}]},
        });
        let list = |item| json!({"metadata": {"resourceVersion": "1"}, "items": [item]});
        let answer = match request.uri().path() {
            "/api/v1/nodes" => list(node),
            "/apis/storage.k8s.io/v1/csinodes" => list(csinode("a")),
            "/apis/storage.k8s.io/v1/csinodes/n" => csinode(present),
            _ => node,
        };
        let is_watch = request.uri().to_string().contains("watch=true");
        let body = if is_watch {
            String::new()
        } else {
            answer.to_string()
        };
        async { Ok::<_, Infallible>(Response::new(Body::from(body.into_bytes()))) }
    });

    let untainter = Untainter::new(Client::new(server, "default"), []);
    timeout(Duration::from_secs(60), untainter.run())
        .await
        .unwrap_err();
    lock(&methods).contains(&Method::PATCH)
}

#[tokio::test(start_paused = true)]
async fn removal_depends_on_a_direct_read_instead_of_the_watch_cache() {
    assert!(is_patched("a").await);
    assert!(!is_patched("b").await);
}
