//! Tests of single requests and lists against scripted servers, on a paused clock.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use bytes::Bytes;
use http::{Method, Request, Response};
use http_body_util::Full;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::{ApiClient, Client, ErrorKind, paths};

/// A server that computes each response from the request's query. If the function returns `None`,
/// the server never responds.
pub(super) struct ScriptedServer<F>(pub(super) F);

impl<F> ApiClient for ScriptedServer<F>
where
    F: Fn(&str) -> Option<(u16, String)> + Send + Sync + 'static,
{
    type Body = Full<Bytes>;

    async fn send(
        &self,
        request: Request<Vec<u8>>,
    ) -> Result<Response<Self::Body>, Box<dyn std::error::Error + Send + Sync>> {
        let Some((status, body)) = self.0(request.uri().query().unwrap_or_default()) else {
            return std::future::pending().await;
        };
        let response = Response::builder()
            .status(status)
            .header("Retry-After", 30)
            .header("Date", "Sat, 01 Jan 2000 00:00:00 GMT");
        Ok(response.body(body.into())?)
    }
}

fn scripted_client(
    respond: impl Fn(&str) -> Option<(u16, String)> + Send + Sync + 'static,
) -> Client {
    Client::new(ScriptedServer(respond))
}

fn client_with_fixed_status(status: u16) -> Client {
    scripted_client(move |_| Some((status, r#"{"message": "no"}"#.into())))
}

/// Returns a client whose first request gets a 429, and whose later requests succeed.
fn client_that_is_throttled_once() -> Client {
    let requests = AtomicUsize::new(0);
    scripted_client(move |_| match requests.fetch_add(1, Ordering::Relaxed) {
        0 => Some((429, String::new())),
        _ => Some((200, "{}".into())),
    })
}

#[tokio::test]
async fn an_error_is_classified_by_its_status() {
    for (status, kind, should_retry) in [
        (401, ErrorKind::Unauthorized, true),
        (403, ErrorKind::Rejected, false),
        (409, ErrorKind::Conflict, true),
        (422, ErrorKind::Rejected, false),
        (429, ErrorKind::Throttled, true),
        (503, ErrorKind::Unavailable, true),
    ] {
        let error = client_with_fixed_status(status)
            .get_bytes("/")
            .await
            .unwrap_err();
        assert_eq!((error.kind(), error.should_retry()), (kind, should_retry));
    }
}

#[tokio::test]
async fn a_missing_object_is_none_but_a_missing_collection_is_an_error() {
    let client = client_with_fixed_status(404);
    assert_eq!(client.get::<Value>("/").await, Ok(None));

    let error = client.list::<Value>(paths::PODS).next().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::NotFound);
    assert_eq!(error.to_string(), "cannot list pods: no");
}

#[tokio::test]
async fn an_empty_name_does_not_read_the_collection() {
    let client = client_with_fixed_status(200);
    assert_eq!(client.get_named::<Value>(paths::NODES, "").await, Ok(None));
}

#[tokio::test]
async fn a_list_keeps_its_selector_on_every_page() {
    let client = scripted_client(|query| {
        let page = match query.strip_prefix("fieldSelector=a%3Db&limit=500").unwrap() {
            "" => json!({"metadata": {"continue": "x+y"}, "items": [1, 2]}),
            "&continue=x%2By" => json!({"metadata": {}, "items": null}),
            other => unreachable!("{other}"),
        };
        Some((200, page.to_string()))
    });

    let mut pages = client.list::<u32>(&paths::with_field_selector(paths::PODS, "a=b"));
    assert_eq!(pages.next().await, Ok(Some(vec![1, 2])));
    assert_eq!(pages.next().await, Ok(Some(vec![])));
    assert_eq!(pages.next().await, Ok(None));
}

#[tokio::test]
async fn a_page_that_is_too_large_is_requested_again_at_half_the_size() {
    let client = scripted_client(|query| match query {
        "limit=500" => Some((200, "x".repeat(65 << 20))),
        "limit=250" => Some((200, json!({"metadata": {}, "items": [1]}).to_string())),
        other => unreachable!("{other}"),
    });

    assert_eq!(client.list(paths::PODS).next().await, Ok(Some(vec![1])));
}

#[tokio::test(start_paused = true)]
async fn only_reads_and_deletions_are_retried_and_only_after_a_503_or_504() {
    for (method, status, failures, succeeds) in [
        (Method::GET, 503, 3, true),
        (Method::DELETE, 504, 3, true),
        (Method::GET, 503, 4, false),
        (Method::GET, 500, 1, false),
        (Method::POST, 503, 1, false),
    ] {
        let requests = AtomicUsize::new(0);
        let client = scripted_client(move |_| {
            let fails = requests.fetch_add(1, Ordering::Relaxed) < failures;
            Some((if fails { status } else { 200 }, String::new()))
        });
        let client = client.retry_when_unavailable(3);

        let result = client.request(method.clone(), "/", None).await;
        assert_eq!(result.is_ok(), succeeds, "{method} {status} {failures}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_client_with_a_rate_limit_resends_a_request_after_a_429() {
    let client = client_that_is_throttled_once().rate_limited(100);
    let started = Instant::now();

    assert_eq!(client.get("/").await, Ok(Some(json!({}))));
    assert_eq!(started.elapsed().as_secs(), 30);
}

#[tokio::test(start_paused = true)]
async fn a_429_pauses_every_clone_of_the_client() {
    let client = client_that_is_throttled_once();
    let clone = client.clone();
    client.get_bytes("/").await.unwrap_err();

    let error = clone.get_bytes("/").await.unwrap_err();
    assert_eq!(error.retry_after(), Some(Duration::from_secs(30)));
}

#[tokio::test(start_paused = true)]
async fn a_request_beyond_the_concurrency_limit_waits_for_a_slot() {
    let client = scripted_client(|_| None).max_in_flight(1);
    let started = Instant::now();

    let (first, second) = tokio::join!(client.get_bytes("/"), client.get_bytes("/"));
    assert!(first.is_err() && second.is_err());
    assert_eq!(started.elapsed().as_secs(), 20);
}

#[tokio::test(start_paused = true)]
async fn the_server_time_comes_from_the_date_header() {
    let client = client_with_fixed_status(200);
    client.get_bytes("/").await.unwrap();
    tokio::time::advance(Duration::from_secs(5)).await;

    assert_eq!(client.server_time().to_string(), "2000-01-01T00:00:05Z");
}

#[cfg(feature = "kube")]
#[tokio::test]
async fn a_connection_error_does_not_show_kubes_wrappers() {
    type Body = kube::client::Body;
    let failing_service = tower::service_fn(|_: Request<Body>| async {
        Err::<Response<Body>, _>(std::io::Error::other("connection refused"))
    });
    // Wrap one kube client in another, as `ClusterConfig::connect` does to reload credentials.
    let inner = kube::Client::new(failing_service, "default");
    let outer = tower::service_fn(move |request: Request<Body>| {
        let inner = inner.clone();
        async move { kube::Client::send(&inner, request).await }
    });

    let client = Client::new(kube::Client::new(outer, "default"));
    let error = client.get_bytes("/").await.unwrap_err();
    assert_eq!(error.message(), "connection refused");
}
