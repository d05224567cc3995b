//! Plugins that are misconfigured or misbehave, and sockets that are not plugins.

use std::path::Path;

use nodeplug::State;
use nodeplug_testkit::{Script, eventually_async};
use tokio::io::AsyncWriteExt;
use tokio::net::{UnixDatagram, UnixListener};
use tonic::Status;

use crate::fixture::{Node, plugin_script, wait_for_success_notification};
use crate::recorder::{HANGING_VERSION, PANICKING_NAME, PLUGIN_TYPE};

/// Serves the plugin, and asserts that the host refuses it. The registry must show `reason` in
/// escaped form, and the plugin must be notified of `reason`.
async fn assert_refused(script: Script, reason: &str) {
    let node = Node::running().await;
    let fake = script.serve(node.path("registry/s"));

    let status = node.wait_for_state("registry/s", State::Failed).await;
    assert!(status.error().unwrap().contains(reason), "{status:?}");
    assert!(!status.name().unwrap().contains('\x1b'), "{status:?}");

    eventually_async("the plugin is notified", || {
        fake.registration_results() == [false]
    })
    .await;
    let notice = &fake.script().notifications[0];
    assert!(notice.error.contains(reason), "{notice:?}");
}

#[tokio::test]
async fn an_unknown_type_is_refused() {
    let script = Script::new("csiplugin", "a", "1.0.0");
    assert_refused(script, "unknown plugin type \"csiplugin\"").await;
}

#[tokio::test]
async fn an_invalid_name_is_refused() {
    assert_refused(Script::csi("under_score"), "not a valid driver name").await;
    assert_refused(Script::device("gpu"), "not a valid resource name").await;
}

#[tokio::test]
async fn control_characters_in_a_refused_name_are_escaped() {
    assert_refused(Script::csi("\x1b[2J"), r"\u{1b}[2J").await;
}

#[tokio::test]
async fn an_unsupported_version_is_refused() {
    for script in [
        Script::new("CSIPlugin", "a", "0.3.0"),
        Script::new("DevicePlugin", "example.com/gpu", "v1"),
        Script::new("DRAPlugin", "a", "1.0.0"),
    ] {
        assert_refused(script, "unsupported versions").await;
    }
}

#[tokio::test]
async fn an_invalid_node_id_is_refused() {
    assert_refused(Script::csi("a").node_id(""), "node ID is empty").await;
    assert_refused(Script::csi("a").node_id(&"x".repeat(257)), "257 bytes").await;
}

#[tokio::test]
async fn an_invalid_topology_is_refused() {
    let script = Script::csi("a").topology("zone", "two words");
    assert_refused(script, "not a valid label value").await;
}

#[tokio::test]
async fn an_endpoint_with_a_scheme_is_refused() {
    assert_refused(Script::csi("a").endpoint("unix:///csi.sock"), "no unix://").await;
}

/// Asserts that the plugin of `script` fails with `reason` while a healthy plugin registers. The
/// failing plugin must not be notified of the failure, and must register after `repair`.
async fn assert_failure_is_isolated(
    node: &Node,
    script: Script,
    reason: &str,
    repair: impl FnOnce(&mut Script),
) {
    let bad = script.serve(node.path("registry/bad"));
    let _good = plugin_script("good").serve(node.path("registry/good"));
    node.wait_for_state("registry/good", State::Registered)
        .await;
    let status = node.wait_for_state("registry/bad", State::Failed).await;
    assert!(status.error().unwrap().contains(reason), "{status:?}");

    // The registry shows a failure before any notification is sent, so a failure notification could
    // still arrive. Wait for the later success notification to prove that none was sent.
    bad.edit(repair);
    let results = wait_for_success_notification(&bad).await;
    assert_eq!(results, [true], "a transient failure must not be reported");
    node.wait_for_state("registry/bad", State::Registered).await;
}

#[tokio::test]
async fn a_plugin_that_hangs_in_get_info_fails_without_affecting_others() {
    let node = Node::running().await;
    let script = plugin_script("a").hanging("GetInfo");
    let reason = "GetInfo timed out after 2s";
    assert_failure_is_isolated(&node, script, reason, |script| script.hanging.clear()).await;
}

#[tokio::test]
async fn a_driver_that_hangs_in_node_get_info_fails_without_affecting_others() {
    let node = Node::running().await;
    let script = Script::csi("a").hanging("NodeGetInfo");
    let reason = "NodeGetInfo timed out";
    assert_failure_is_isolated(&node, script, reason, |script| script.hanging.clear()).await;
}

#[tokio::test]
async fn a_plugin_with_a_huge_reply_fails_without_affecting_others() {
    let node = Node::running().await;
    let script = plugin_script(&"x".repeat(1 << 20));
    let reason = "the limit is: 65536 bytes";
    assert_failure_is_isolated(&node, script, reason, |script| script.info.name.truncate(1)).await;
}

#[tokio::test]
async fn a_handler_panic_fails_only_that_plugin() {
    let node = Node::running().await;
    let rename = |script: &mut Script| script.info.name = "a".into();
    let reason = "the handler panicked: as the test asked";
    assert_failure_is_isolated(&node, plugin_script(PANICKING_NAME), reason, rename).await;
}

#[tokio::test]
async fn a_plugin_with_a_non_grpc_endpoint_fails_without_affecting_others() {
    let node = Node::running().await;
    serve_http1(&node.path("http"));
    let script = Script::dra("a").endpoint(node.path("http"));
    let reason = "does not speak gRPC";
    assert_failure_is_isolated(&node, script, reason, |script| script.info.endpoint.clear()).await;
}

#[tokio::test]
async fn a_non_grpc_socket_fails_without_affecting_others() {
    let node = Node::running().await;
    serve_http1(&node.path("registry/http"));
    let _good = plugin_script("good").serve(node.path("registry/good"));

    node.wait_for_state("registry/good", State::Registered)
        .await;
    let status = node.wait_for_state("registry/http", State::Failed).await;
    let error = status.error().unwrap();
    assert!(error.contains("does not speak gRPC"), "{error}");
}

/// Answers every connection as an HTTP/1.1 server would, until the test ends.
fn serve_http1(path: &Path) {
    let listener = UnixListener::bind(path).unwrap();
    tokio::spawn(async move {
        while let Ok((mut stream, _)) = listener.accept().await {
            // The host may already have disconnected.
            let _ = stream.write_all(b"HTTP/1.1 400 Bad Request\r\n\r\n").await;
        }
    });
}

#[tokio::test]
async fn replacing_a_hung_plugin_frees_its_name() {
    let node = Node::running().await;
    let hung = Script::csi("a")
        .hanging("NodeGetInfo")
        .serve(node.path("registry/s"));
    eventually_async("NodeGetInfo is called", || {
        hung.call_count("NodeGetInfo") > 0
    })
    .await;

    let _fixed = Script::csi("a").serve(node.path("registry/s"));
    node.wait_for_plugins(&["a"]).await;
}

#[tokio::test]
async fn a_hung_handler_call_is_dropped_when_its_socket_is_replaced() {
    let node = Node::running().await;
    let _hung = Script::new(PLUGIN_TYPE, "a", HANGING_VERSION).serve(node.path("registry/s"));
    eventually_async("the handler hangs", || {
        node.recorder.calls().hung_count == 1
    })
    .await;

    // This wait times out long before the handler's deadline would free the name, so it succeeds
    // only if the hung call is dropped.
    let _fixed = plugin_script("a").serve(node.path("registry/s"));
    node.wait_for_plugins(&["a"]).await;
}

#[tokio::test]
async fn a_socket_with_no_registration_api_is_ignored() {
    let node = Node::running().await;
    let _other_service = plugin_script("a")
        .failing("GetInfo", Status::unimplemented(""))
        .serve(node.path("registry/s"));
    node.wait_for_state("registry/s", State::Ignored).await;
}

#[tokio::test]
async fn a_datagram_socket_is_ignored() {
    let node = Node::running().await;
    let _datagram = UnixDatagram::bind(node.path("registry/s")).unwrap();
    node.wait_for_state("registry/s", State::Ignored).await;
}
