use nodeplug::State;
use nodeplug_testkit::{Script, eventually_async};
use tokio::io::AsyncWriteExt;
use tokio::net::{UnixDatagram, UnixListener};
use tonic::Status;

use crate::fixture::{Node, plugin};

#[tokio::test]
async fn a_plugin_at_fault_is_refused_with_the_reason() {
    let node = Node::running().await;
    let cases = [
        (
            Script::new("csiplugin", "a", "1.0.0"),
            "unknown plugin type \"csiplugin\"",
        ),
        (Script::csi("under_score"), "not a valid driver name"),
        (Script::csi("\x1b[2J"), r"\u{1b}[2J"),
        (
            Script::new("CSIPlugin", "b", "0.3.0"),
            "unsupported versions",
        ),
        (Script::csi("c").node_id(""), "node ID is empty"),
        (Script::csi("d").node_id(&"x".repeat(257)), "257 bytes"),
        (
            Script::csi("e").topology("zone", "two words"),
            "not a valid label value",
        ),
        (Script::csi("f").endpoint("unix:///csi.sock"), "no unix://"),
        (Script::device("gpu"), "not a valid resource name"),
        (
            Script::new("DevicePlugin", "example.com/gpu", "v1"),
            "unsupported versions",
        ),
        (
            Script::new("DRAPlugin", "g", "1.0.0"),
            "unsupported versions",
        ),
    ];
    for (index, (script, reason)) in cases.into_iter().enumerate() {
        let path = format!("registry/{index}");
        let fake = script.serve(node.path(&path));
        let status = node.expect_state(&path, State::Failed).await;
        assert!(
            status.error().unwrap().contains(reason) && !status.name().unwrap().contains('\x1b'),
            "{status:?}"
        );
        eventually_async("it is told", || fake.verdicts() == [false]).await;
        assert!(fake.script().notices[0].error.contains(reason));
    }
}

#[tokio::test]
async fn a_misbehaving_plugin_fails_alone() {
    let node = Node::running().await;
    let garbage = UnixListener::bind(node.path("registry/garbage")).unwrap();
    tokio::spawn(async move {
        while let Ok((mut stream, _)) = garbage.accept().await {
            let _ = stream.write_all(b"HTTP/1.1 400 Bad Request\r\n\r\n").await;
        }
    });
    let cases = [
        (
            "hangs",
            plugin("a").hanging("GetInfo"),
            "GetInfo gave no answer within 2s",
        ),
        (
            "huge",
            plugin(&"x".repeat(1 << 20)),
            "the limit is: 65536 bytes",
        ),
        ("panics", plugin("panic"), "the handler panicked"),
        (
            "endpoint",
            Script::dra("c").endpoint(node.path("registry/garbage")),
            "does not speak gRPC",
        ),
        (
            "node-info",
            Script::csi("b").hanging("NodeGetInfo"),
            "NodeGetInfo gave no answer",
        ),
    ];
    let fakes = cases.map(|(file, script, reason)| {
        (file, script.serve(node.path("registry").join(file)), reason)
    });
    let _good = plugin("good").serve(node.path("registry/good"));
    node.expect_state("registry/good", State::Registered).await;

    for (file, fake, reason) in &fakes {
        let status = node
            .expect_state(&format!("registry/{file}"), State::Failed)
            .await;
        assert!(status.error().unwrap().contains(reason), "{status:?}");
        assert_eq!(fake.verdicts(), [false; 0], "a passing failure is not told");
    }
    assert!(
        node.expect_state("registry/garbage", State::Failed)
            .await
            .error()
            .unwrap()
            .contains("does not speak gRPC")
    );
    fakes[4].1.edit(|script| script.hanging.clear());
    node.expect_state("registry/node-info", State::Registered)
        .await;
}

#[tokio::test]
async fn a_hung_plugin_that_leaves_frees_its_name() {
    let node = Node::running().await;
    let hung = Script::csi("a")
        .hanging("NodeGetInfo")
        .serve(node.path("registry/s"));
    eventually_async("it is asked", || hung.calls("NodeGetInfo") == 1).await;
    let _fixed = Script::csi("a").serve(node.path("registry/s"));
    node.expect(&["a"]).await;
}

#[tokio::test]
async fn a_socket_with_no_registration_api_is_ignored() {
    let node = Node::running().await;
    let _other = plugin("a")
        .failing("GetInfo", Status::unimplemented(""))
        .serve(node.path("registry/grpc"));
    let _datagram = UnixDatagram::bind(node.path("registry/datagram")).unwrap();
    node.expect_state("registry/grpc", State::Ignored).await;
    node.expect_state("registry/datagram", State::Ignored).await;
}
