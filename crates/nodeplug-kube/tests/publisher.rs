//! Tests a host whose publisher is not running.
#![allow(clippy::unwrap_used, reason = "tests")]

use std::convert::Infallible;
use std::future::{pending, ready};
use std::time::Duration;

use http::{Request, Response};
use kube::client::Body;
use nodeplug::{Host, State, csi};
use nodeplug_kube::{Node, Publisher};
use nodeplug_testkit::{Script, eventually_async, skip_time};

/// Returns a client whose server never responds.
fn unresponsive_client() -> kube::Client {
    let service =
        tower::service_fn(|_: Request<Body>| pending::<Result<Response<Body>, Infallible>>());
    kube::Client::new(service, "default")
}

#[tokio::test]
async fn a_node_without_warnings_reports_only_that_its_csinode_is_not_written_yet() {
    let dir = tempfile::tempdir().unwrap();
    let publisher = Publisher::new(unresponsive_client(), "a").unwrap();
    let node = Node::builder(dir.path()).publisher(publisher);

    let reason = node.build().unwrap().handle().why_not_ready();
    assert_eq!(reason.unwrap(), "the CSINode has not been written yet");
}

#[tokio::test]
async fn a_driver_that_starts_after_the_publisher_has_stopped_stays_pending() {
    let dir = tempfile::tempdir().unwrap();
    let publisher = Publisher::new(unresponsive_client(), "a").unwrap();
    let builder = Host::builder(dir.path()).handler(csi::PLUGIN_TYPE, publisher.csi_handler());
    let host = builder.build().unwrap();
    let registry = host.registry();
    tokio::spawn(host.run(pending()));
    publisher.run(registry.clone(), ready(())).await.unwrap();

    let driver = Script::csi("a").serve(dir.path().join("a"));

    // Each round advances the clock by a minute, and waits for the next registration attempt.
    for _ in 0..10 {
        let calls_before = driver.call_count("NodeGetInfo");
        let failures_before = registry.statistics().failures();
        skip_time(Duration::from_secs(60)).await;
        eventually_async("NodeGetInfo is called again", || {
            driver.call_count("NodeGetInfo") > calls_before
        })
        .await;
        // The attempt must end before the next round. Otherwise, advancing the clock would make its
        // call time out.
        eventually_async("the attempt has ended", || {
            registry.statistics().failures() > failures_before
        })
        .await;
    }
    let snapshot = registry.snapshot();
    let status = &snapshot.plugins()[0];
    assert_eq!(status.state(), State::Pending);
    assert_eq!(status.error(), Some("the publisher has stopped"));
    assert_eq!(driver.registration_results(), Vec::<bool>::new());
}
