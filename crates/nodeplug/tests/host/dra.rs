//! Calls to DRA drivers: which instance receives them, and the result for each claim.

use nodeplug::dra::Claim;
use nodeplug::{CallError, ErrorKind, State};
use nodeplug_testkit::{FakePlugin, Script, eventually_async};

use crate::fixture::Node;

const DRIVER: &str = "dra.example.com";
const NO_ENTRY_MESSAGE: &str = "the driver's reply has no entry for this claim";

async fn serve_and_register(node: &Node, socket: &str, script: Script) -> FakePlugin {
    let fake = script.serve(node.path(socket));
    node.wait_for_state(socket, State::Registered).await;
    fake
}

/// Returns a claim for each name. The fake driver fails a claim named `bad`, and omits one named
/// `forgotten` from its reply.
fn claims<const N: usize>(names: [&str; N]) -> [Claim; N] {
    names.map(|name| Claim::new("default", name, &format!("uid-of-{name}")))
}

/// Converts the errors to strings, because a test cannot construct a `CallError`.
fn stringify_errors<T>(results: Vec<Result<T, CallError>>) -> Vec<Result<T, String>> {
    results
        .into_iter()
        .map(|result| result.map_err(|error| error.to_string()))
        .collect()
}

#[tokio::test]
async fn prepare_returns_a_result_for_each_claim_in_order() {
    let node = Node::running().await;
    let _fake = serve_and_register(&node, "registry/a", Script::dra(DRIVER)).await;

    let claims = claims(["good", "bad", "forgotten"]);
    let results = node.dra.prepare(DRIVER, &claims).await.unwrap();
    assert_eq!(
        stringify_errors(results),
        [
            Ok(Vec::new()),
            Err("no such device".into()),
            Err(NO_ENTRY_MESSAGE.into())
        ]
    );
}

#[tokio::test]
async fn unprepare_returns_a_result_for_each_claim_in_order() {
    let node = Node::running().await;
    let _fake = serve_and_register(&node, "registry/a", Script::dra(DRIVER)).await;

    let claims = claims(["good", "bad", "forgotten"]);
    let results = node.dra.unprepare(DRIVER, &claims).await.unwrap();
    assert_eq!(
        stringify_errors(results),
        [
            Ok(()),
            Err("no such device".into()),
            Err(NO_ENTRY_MESSAGE.into())
        ]
    );
}

#[tokio::test]
async fn calls_use_the_first_known_version_that_the_driver_lists() {
    let node = Node::running().await;
    let mut script = Script::dra(DRIVER);
    let versions = ["v9", "v1beta1.DRAPlugin", "v1.DRAPlugin"];
    script.info.supported_versions = versions.map(String::from).into();
    let _fake = serve_and_register(&node, "registry/a", script).await;

    // The fake serves only v1beta1, so a v1 call would fail.
    let results = node.dra.prepare(DRIVER, &claims(["good"])).await.unwrap();
    assert_eq!(stringify_errors(results), [Ok(Vec::new())]);
}

#[tokio::test]
async fn calls_go_to_the_newest_instance() {
    let node = Node::running().await;
    let old = serve_and_register(&node, "registry/a", Script::dra(DRIVER)).await;
    let new = serve_and_register(&node, "registry/b", Script::dra(DRIVER)).await;

    node.dra.prepare(DRIVER, &claims(["good"])).await.unwrap();
    assert_eq!(old.call_count("NodePrepareResources"), 0);
    assert_eq!(new.call_count("NodePrepareResources"), 1);
}

#[tokio::test]
async fn calls_go_to_the_older_instance_once_the_newest_has_crashed() {
    let node = Node::running().await;
    let old = serve_and_register(&node, "registry/a", Script::dra(DRIVER)).await;
    let new = serve_and_register(&node, "registry/b", Script::dra(DRIVER)).await;

    drop(new);
    eventually_async("the older instance is active", || {
        node.registry().snapshot().plugins()[0].is_active()
    })
    .await;

    let results = node.dra.unprepare(DRIVER, &claims(["good"])).await.unwrap();
    assert_eq!(stringify_errors(results), [Ok(())]);
    assert_eq!(old.call_count("NodeUnprepareResources"), 1);
}

#[tokio::test]
async fn an_unknown_name_has_no_driver() {
    let node = Node::running().await;
    let _fake = serve_and_register(&node, "registry/a", Script::dra(DRIVER)).await;

    assert!(node.dra.get("other").is_none());
    let result = node.dra.prepare("other", &claims(["good"])).await;
    assert_eq!(result.unwrap_err().kind(), ErrorKind::Absent);
}
