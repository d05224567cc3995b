//! Tests the task against an API server whose lists are stale compared with a direct read.

use std::error::Error;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use http::{Method, Request, Response};
use nodeplug_kube::ApiClient;
use nodeplug_util::lock;
use serde_json::{Value, json};
use tokio::time::timeout;

use crate::taints::Untainter;

/// A server that computes the body of each response from the request.
struct Server<F>(F);

impl<F: Fn(Request<Vec<u8>>) -> String + Send + Sync + 'static> ApiClient for Server<F> {
    type Body = String;

    async fn send(
        &self,
        request: Request<Vec<u8>>,
    ) -> Result<Response<String>, Box<dyn Error + Send + Sync>> {
        Ok(Response::new(self.0(request)))
    }
}

fn csinode(driver: &str) -> Value {
    let owner = json!({"apiVersion": "v1", "kind": "Node", "name": "n", "uid": "1"});
    json!({
        "metadata": {"name": "n", "ownerReferences": [owner]},
        "spec": {"drivers": [{"name": driver}]},
    })
}

/// Runs the controller for a minute, and returns the methods of its requests. The listed CSINode
/// has the driver `a`, and `read_csinode` returns the response to a direct read of the CSINode.
async fn run_controller(read_csinode: impl Fn() -> Value + Send + Sync + 'static) -> Vec<Method> {
    let methods = Arc::new(Mutex::new(Vec::new()));
    let recorded = methods.clone();
    let server = move |request: Request<Vec<u8>>| {
        lock(&recorded).push(request.method().clone());
        let node = json!({
            "metadata": {"name": "n", "uid": "1"},
            "spec": {"taints": [{"key": "a/agent-not-ready"}]},
        });
        let list = |item| json!({"metadata": {"resourceVersion": "1"}, "items": [item]});
        let body = match request.uri().path() {
            "/api/v1/nodes" => list(node),
            "/apis/storage.k8s.io/v1/csinodes" => list(csinode("a")),
            "/apis/storage.k8s.io/v1/csinodes/n" => read_csinode(),
            _ => node,
        };
        let is_watch = request.uri().to_string().contains("watch=true");
        if is_watch {
            String::new()
        } else {
            body.to_string()
        }
    };

    let untainter = Untainter::new(Server(server), []);
    timeout(Duration::from_secs(60), untainter.run())
        .await
        .unwrap_err();
    lock(&methods).clone()
}

/// Returns whether the Node is patched if a direct read finds `driver` in the CSINode.
async fn is_patched(driver: &'static str) -> bool {
    run_controller(move || csinode(driver))
        .await
        .contains(&Method::PATCH)
}

#[tokio::test(start_paused = true)]
async fn removal_depends_on_a_direct_read_instead_of_the_watch_cache() {
    assert!(is_patched("a").await);
    assert!(!is_patched("b").await);
}

#[tokio::test(start_paused = true)]
#[should_panic(expected = "a bug in an attempt")]
async fn a_panic_in_an_attempt_stops_the_controller_instead_of_stalling_the_node() {
    run_controller(|| unreachable!("a bug in an attempt")).await;
}
