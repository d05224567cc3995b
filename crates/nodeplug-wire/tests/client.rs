//! The typed client on real sockets: what each kind of failure looks like to a caller.
#![allow(clippy::unwrap_used, reason = "tests")]

use std::error::Error as _;
use std::os::unix::net::{UnixDatagram, UnixListener};
use std::path::PathBuf;
use std::time::Duration;

use nodeplug_testkit::{Fake, Script, eventually_async};
use nodeplug_wire::client::{Client, DraService, ErrorKind, VolumeCall, limits};
use nodeplug_wire::text::with_causes;
use nodeplug_wire::tonic::{Code, Status};
use tempfile::TempDir;
use tokio::time::timeout;

/// For a call that is meant to time out.
const SHORT: Duration = Duration::from_millis(50);
/// For everything else, so that a slow machine fails no test.
const LONG: Duration = Duration::from_secs(60);

/// A path for a socket, in a directory of its own.
struct Socket {
    path: PathBuf,
    _dir: TempDir,
}

impl Socket {
    fn new() -> Self {
        let dir = TempDir::new().unwrap();
        Self {
            path: dir.path().join("plugin.sock"),
            _dir: dir,
        }
    }

    fn serve(&self, script: Script) -> Fake {
        script.serve(&self.path)
    }

    async fn client(&self) -> Client {
        let client = Client::connect(&self.path).await.unwrap();
        client.with_deadline(LONG)
    }
}

#[tokio::test]
async fn a_call_gives_the_plugins_reply() {
    let socket = Socket::new();
    let _plugin = socket.serve(Script::csi("a"));

    let info = socket.client().await.get_info().await.unwrap();

    assert_eq!(info.name, "a");
}

#[tokio::test]
async fn a_missing_socket_is_named_with_its_cause_once() {
    let socket = Socket::new();

    let error = Client::connect(&socket.path).await.unwrap_err();

    assert_eq!(error.kind(), ErrorKind::Missing);
    let path = socket.path.display();
    let message = format!("cannot connect to {path}, which is missing");
    assert_eq!(error.to_string(), message);
    let cause = error.source().unwrap();
    assert_eq!(with_causes(&error), format!("{message}: {cause}"));
}

#[tokio::test]
async fn the_socket_of_a_dead_plugin_has_no_listener() {
    let socket = Socket::new();
    drop(UnixListener::bind(&socket.path).unwrap());

    let error = Client::connect(&socket.path).await.unwrap_err();

    assert_eq!(error.kind(), ErrorKind::NoListener);
}

#[tokio::test]
async fn a_datagram_socket_is_of_the_wrong_type() {
    let socket = Socket::new();
    let _datagrams = UnixDatagram::bind(&socket.path).unwrap();

    let error = Client::connect(&socket.path).await.unwrap_err();

    assert_eq!(error.kind(), ErrorKind::WrongSocketType);
}

#[tokio::test]
async fn a_call_times_out_at_its_own_deadline() {
    let socket = Socket::new();
    let _plugin = socket.serve(Script::csi("a").hanging("GetInfo"));
    let client = Client::connect(&socket.path).await.unwrap();

    let error = timeout(LONG, client.get_info()).await.unwrap().unwrap_err();

    assert_eq!(error.kind(), ErrorKind::TimedOut);
    assert_eq!(error.to_string(), "GetInfo gave no answer within 2s");
}

#[tokio::test]
async fn a_callers_deadline_replaces_that_of_the_call() {
    let socket = Socket::new();
    let _plugin = socket.serve(Script::csi("a").hanging("NodeGetInfo"));
    let client = socket.client().await.with_deadline(SHORT);

    let error = client.node_get_info().await.unwrap_err();

    assert_eq!(error.kind(), ErrorKind::TimedOut);
    assert_eq!(error.to_string(), "NodeGetInfo gave no answer within 50ms");
}

#[tokio::test]
async fn a_callers_deadline_covers_the_first_device_list() {
    let socket = Socket::new();
    let _plugin = socket.serve(Script::device("a/b").hanging("ListAndWatch"));
    let client = socket.client().await.with_deadline(SHORT);

    let result = timeout(LONG, client.list_and_watch()).await.unwrap();

    assert_eq!(result.unwrap_err().kind(), ErrorKind::TimedOut);
}

#[tokio::test]
async fn a_refusal_keeps_the_plugins_status() {
    let socket = Socket::new();
    let refusal = Status::failed_precondition("no disk");
    let _plugin = socket.serve(Script::csi("a").failing("NodeGetInfo", refusal));

    let error = socket.client().await.node_get_info().await.unwrap_err();

    assert_eq!(error.kind(), ErrorKind::Refused);
    assert_eq!(error.status().unwrap().code(), Code::FailedPrecondition);
    assert_eq!(
        with_causes(&error),
        "NodeGetInfo failed: FailedPrecondition: no disk"
    );
}

#[tokio::test]
async fn the_text_of_a_refusal_is_escaped() {
    let socket = Socket::new();
    let refusal = Status::internal("two\nlines");
    let _plugin = socket.serve(Script::csi("a").failing("GetInfo", refusal));

    let error = socket.client().await.get_info().await.unwrap_err();

    assert_eq!(error.to_string(), r"GetInfo failed: Internal: two\nlines");
}

#[tokio::test]
async fn a_service_that_the_plugin_lacks_is_unimplemented() {
    let socket = Socket::new();
    // The scripted driver serves only v1beta1.
    let _plugin = socket.serve(Script::dra("a"));
    let client = socket.client().await;

    let call = client.node_prepare_resources(DraService::V1, Vec::new());

    assert_eq!(call.await.unwrap_err().kind(), ErrorKind::Unimplemented);
}

#[tokio::test]
async fn a_reply_over_the_limit_is_too_large() {
    let socket = Socket::new();
    let _plugin = socket.serve(Script::csi(&"a".repeat(limits::MAX_MESSAGE)));

    let error = socket.client().await.get_info().await.unwrap_err();

    assert_eq!(error.kind(), ErrorKind::TooLarge);
}

#[tokio::test]
async fn a_callers_size_limit_replaces_that_of_the_call() {
    let socket = Socket::new();
    let _plugin = socket.serve(Script::csi(&"a".repeat(limits::MAX_MESSAGE)));
    let client = socket.client().await;

    let client = client.with_size_limit(limits::KUBELET_MAX_MESSAGE);

    let info = client.get_info().await.unwrap();
    assert_eq!(info.name.len(), limits::MAX_MESSAGE);
}

#[tokio::test]
async fn a_later_device_list_over_the_limit_is_too_large() {
    let socket = Socket::new();
    let plugin = socket.serve(Script::device("a/b").devices(1));
    let client = socket.client().await.with_size_limit(100);
    let (first, mut lists) = client.list_and_watch().await.unwrap();
    assert_eq!(first.devices.len(), 1);

    plugin.edit(|script| script.devices[0].id = "a".repeat(100));

    let error = timeout(LONG, lists.next()).await.unwrap().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::TooLarge);
}

#[tokio::test]
async fn a_plugin_that_dies_in_a_call_breaks_it() {
    let socket = Socket::new();
    let plugin = socket.serve(Script::csi("a").hanging("GetInfo"));
    let client = socket.client().await;

    let call = tokio::spawn(async move { client.get_info().await });
    eventually_async("the call arrives", || plugin.calls("GetInfo") == 1).await;
    drop(plugin);

    let error = call.await.unwrap().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Broken);
    assert!(error.status().is_none());
    assert!(error.source().is_some());
}

#[tokio::test]
async fn an_idle_client_sees_the_plugin_die() {
    let socket = Socket::new();
    let plugin = socket.serve(Script::csi("a"));
    let client = socket.client().await;
    client.expect_grpc().await.unwrap();
    assert!(!client.is_closed());

    drop(plugin);

    timeout(LONG, client.closed()).await.unwrap();
    assert!(client.is_closed());
}

#[tokio::test]
async fn a_server_that_says_nothing_times_out() {
    let socket = Socket::new();
    let _server = UnixListener::bind(&socket.path).unwrap();
    let client = socket.client().await.with_deadline(SHORT);

    let error = client.expect_grpc().await.unwrap_err();

    assert_eq!(error.kind(), ErrorKind::TimedOut);
}

#[tokio::test]
async fn a_server_that_hangs_up_without_a_frame_is_broken() {
    let socket = Socket::new();
    let server = UnixListener::bind(&socket.path).unwrap();
    let client = socket.client().await;

    drop(server.accept().unwrap());

    let error = client.expect_grpc().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Broken);
}

#[tokio::test]
async fn a_path_as_authority_reaches_our_listener() {
    let socket = Socket::new();
    let _plugin = socket.serve(Script::csi("a"));
    let authority = socket.path.to_str().unwrap();

    let client = Client::connect_as(&socket.path, authority).await.unwrap();

    let info = client.with_deadline(LONG).get_info().await.unwrap();
    assert_eq!(info.name, "a");
}

#[tokio::test]
async fn a_path_as_authority_breaks_a_call_to_a_stock_tonic_server() {
    let socket = Socket::new();
    let _plugin = socket.serve(Script::csi("a").with(|script| script.stock_tonic = true));
    let authority = socket.path.to_str().unwrap();

    let client = Client::connect_as(&socket.path, authority).await.unwrap();

    let error = client.with_deadline(LONG).get_info().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Broken);
}

/// Asks for a CSI driver's node, and expects a number where the reply has a text.
#[derive(Clone, prost::Message)]
struct Misread {}

impl VolumeCall for Misread {
    type Reply = nodeplug_wire::proto::csi_volumes::CapacityRange;
    const METHOD: &'static str = "NodeGetInfo";
    const PATH: &'static str = "/csi.v1.Node/NodeGetInfo";
}

#[tokio::test]
async fn a_reply_that_does_not_decode_is_no_refusal() {
    let socket = Socket::new();
    let _plugin = socket.serve(Script::csi("a"));

    let error = socket
        .client()
        .await
        .call_for_volume(Misread {})
        .await
        .unwrap_err();

    assert_eq!(error.kind(), ErrorKind::Broken);
    assert!(error.status().is_none());
}
