//! Tests of the reads against a scripted API server, on a paused clock.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use http::{Request, Response};
use http_body_util::Full;
use hyper::body::Bytes;
use nodeplug_kube::ApiClient;
use serde_json::{Value, json};

use super::cluster::read_daemonset_pods;
use super::node_objects::{read_node, read_volume_uses};
use super::reader::Reader;

const ROUND_TRIP: Duration = Duration::from_millis(250);

/// A server behind a slow link, which computes each response from the request's path.
struct SlowServer<F>(F);

impl<F: Fn(&str) -> (u16, Value) + Send + Sync + 'static> ApiClient for SlowServer<F> {
    type Body = Full<Bytes>;

    async fn send(
        &self,
        request: Request<Vec<u8>>,
    ) -> Result<Response<Self::Body>, Box<dyn std::error::Error + Send + Sync>> {
        tokio::time::sleep(ROUND_TRIP).await;
        let (status, body) = self.0(request.uri().path());
        let response = Response::builder().status(status).header("Retry-After", 5);
        Ok(response.body(body.to_string().into())?)
    }
}

fn reader_with_responses(
    respond: impl Fn(&str) -> (u16, Value) + Send + Sync + 'static,
) -> Reader<'static> {
    Reader::new(SlowServer(respond), &|_| {}).with_timeout(5 * ROUND_TRIP)
}

#[tokio::test(start_paused = true)]
async fn the_claims_of_a_full_node_are_read_concurrently_and_once_each() {
    let requests = Arc::new(AtomicUsize::new(0));
    let counter = Arc::clone(&requests);
    let reader = reader_with_responses(move |path| {
        counter.fetch_add(1, Ordering::Relaxed);
        let body = if path.ends_with("/pods") {
            let volumes = (0..110)
                .map(|index| json!({"persistentVolumeClaim": {"claimName": index.to_string()}}));
            let pod = json!({"spec": {"volumes": Vec::from_iter(volumes)}});
            json!({"metadata": {}, "items": [pod, pod]})
        } else {
            // This is both a bound claim and its PersistentVolume.
            json!({"spec": {"volumeName": "pv", "csi": {"driver": "d", "volumeHandle": "h"}}})
        };
        (200, body)
    });

    assert_eq!(
        read_volume_uses(&reader, "n", None).await.unwrap().len(),
        220
    );
    assert_eq!(requests.load(Ordering::Relaxed), 1 + 2 * 110);
}

#[tokio::test(start_paused = true)]
async fn a_retry_after_that_outlasts_the_deadline_is_reported_as_a_429() {
    let failure = read_node(&reader_with_responses(|_| (429, Value::Null)), "n")
        .await
        .unwrap_err();

    assert!(failure.reason.contains("429"), "{failure}");
}

#[tokio::test(start_paused = true)]
async fn a_daemonsets_pods_are_kept_without_their_annotations() {
    let reader = reader_with_responses(|_| {
        let owned = json!({"annotations": {"a": "b"}, "ownerReferences": [{"uid": "set"}]});
        (
            200,
            json!({"metadata": {}, "items": [{"metadata": owned}, {"metadata": {}}]}),
        )
    });
    let daemonset = json!({"metadata": {"uid": "set"}, "spec": {"template": {"spec": {}}}});

    let pods = read_daemonset_pods(&reader, &serde_json::from_value(daemonset).unwrap())
        .await
        .unwrap();

    assert_eq!(pods.len(), 1);
    assert!(pods[0].metadata.annotations.is_empty());
}
