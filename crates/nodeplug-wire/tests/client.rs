//! Tests the typed client on real sockets, and how it reports each kind of failure to its caller.
#![allow(clippy::unwrap_used, reason = "tests")]

use std::error::Error as _;
use std::os::unix::net::{UnixDatagram, UnixListener};
use std::path::PathBuf;
use std::time::Duration;

use nodeplug_testkit::{FakePlugin, Script, eventually_async};
use nodeplug_util::text::with_causes;
use nodeplug_wire::client::{Client, Detail, DraService, VolumeCall, limits};
use nodeplug_wire::tonic::{Code, Status};
use tempfile::TempDir;
use tokio::time::timeout;

/// The deadline for a call that is expected to time out.
const SHORT_DEADLINE: Duration = Duration::from_millis(50);
/// The deadline for all other calls. It is long so that the tests pass on a slow machine.
const LONG_DEADLINE: Duration = Duration::from_secs(60);

/// A socket path in its own temporary directory.
struct TempSocket {
    path: PathBuf,
    _dir: TempDir,
}

impl TempSocket {
    fn new() -> Self {
        let dir = TempDir::new().unwrap();
        Self {
            path: dir.path().join("plugin.sock"),
            _dir: dir,
        }
    }

    fn serve(&self, script: Script) -> FakePlugin {
        script.serve(&self.path)
    }

    async fn connect(&self) -> Client {
        let client = Client::connect(&self.path).await.unwrap();
        client.with_deadline(LONG_DEADLINE)
    }
}

#[tokio::test]
async fn a_call_returns_the_plugins_reply() {
    let socket = TempSocket::new();
    let _plugin = socket.serve(Script::csi("a"));

    let info = socket.connect().await.get_info().await.unwrap();

    assert_eq!(info.name, "a");
}

#[tokio::test]
async fn the_error_for_a_missing_socket_has_the_path_and_does_not_repeat_the_cause() {
    let socket = TempSocket::new();

    let error = Client::connect(&socket.path).await.unwrap_err();

    assert_eq!(error.detail(), Detail::Missing);
    let path = socket.path.display();
    let message = format!("cannot connect to {path}, which is missing");
    assert_eq!(error.to_string(), message);
    let cause = error.source().unwrap();
    assert_eq!(with_causes(&error), format!("{message}: {cause}"));
}

#[tokio::test]
async fn the_socket_of_a_dead_plugin_has_no_listener() {
    let socket = TempSocket::new();
    drop(UnixListener::bind(&socket.path).unwrap());

    let error = Client::connect(&socket.path).await.unwrap_err();

    assert_eq!(error.detail(), Detail::NoListener);
}

#[tokio::test]
async fn a_datagram_socket_is_of_the_wrong_type() {
    let socket = TempSocket::new();
    let _datagrams = UnixDatagram::bind(&socket.path).unwrap();

    let error = Client::connect(&socket.path).await.unwrap_err();

    assert_eq!(error.detail(), Detail::WrongSocketType);
}

#[tokio::test]
async fn a_call_times_out_at_its_default_deadline() {
    let socket = TempSocket::new();
    let _plugin = socket.serve(Script::csi("a").hanging("GetInfo"));
    let client = Client::connect(&socket.path).await.unwrap();

    let error = timeout(LONG_DEADLINE, client.get_info())
        .await
        .unwrap()
        .unwrap_err();

    assert_eq!(error.detail(), Detail::TimedOut);
    assert_eq!(error.to_string(), "GetInfo timed out after 2s");
}

#[tokio::test]
async fn with_deadline_overrides_the_default_deadline() {
    let socket = TempSocket::new();
    let _plugin = socket.serve(Script::csi("a").hanging("NodeGetInfo"));
    let client = socket.connect().await.with_deadline(SHORT_DEADLINE);

    let error = client.node_get_info().await.unwrap_err();

    assert_eq!(error.detail(), Detail::TimedOut);
    assert_eq!(error.to_string(), "NodeGetInfo timed out after 50ms");
}

#[tokio::test]
async fn with_deadline_applies_to_the_first_device_list() {
    let socket = TempSocket::new();
    let _plugin = socket.serve(Script::device("a/b").hanging("ListAndWatch"));
    let client = socket.connect().await.with_deadline(SHORT_DEADLINE);

    let result = timeout(LONG_DEADLINE, client.list_and_watch())
        .await
        .unwrap();

    assert_eq!(result.unwrap_err().detail(), Detail::TimedOut);
}

#[tokio::test]
async fn an_error_status_from_the_plugin_is_preserved() {
    let socket = TempSocket::new();
    let status = Status::failed_precondition("no disk");
    let _plugin = socket.serve(Script::csi("a").failing("NodeGetInfo", status));

    let error = socket.connect().await.node_get_info().await.unwrap_err();

    assert_eq!(error.detail(), Detail::Refused);
    assert_eq!(error.status().unwrap().code(), Code::FailedPrecondition);
    assert_eq!(
        with_causes(&error),
        "NodeGetInfo failed: FailedPrecondition: no disk"
    );
}

#[tokio::test]
async fn the_message_of_an_error_status_is_escaped() {
    let socket = TempSocket::new();
    let status = Status::internal("two\nlines");
    let _plugin = socket.serve(Script::csi("a").failing("GetInfo", status));

    let error = socket.connect().await.get_info().await.unwrap_err();

    assert_eq!(error.to_string(), r"GetInfo failed: Internal: two\nlines");
}

#[tokio::test]
async fn a_service_that_the_plugin_lacks_is_reported_as_unimplemented() {
    let socket = TempSocket::new();
    // The scripted driver serves only v1beta1.
    let _plugin = socket.serve(Script::dra("a"));
    let client = socket.connect().await;

    let call = client.node_prepare_resources(DraService::V1, Vec::new());

    assert_eq!(call.await.unwrap_err().detail(), Detail::Unimplemented);
}

#[tokio::test]
async fn a_reply_over_the_limit_is_too_large() {
    let socket = TempSocket::new();
    let _plugin = socket.serve(Script::csi(&"a".repeat(limits::MAX_MESSAGE_BYTES)));

    let error = socket.connect().await.get_info().await.unwrap_err();

    assert_eq!(error.detail(), Detail::TooLarge);
}

#[tokio::test]
async fn with_size_limit_overrides_the_default_size_limit() {
    let socket = TempSocket::new();
    let _plugin = socket.serve(Script::csi(&"a".repeat(limits::MAX_MESSAGE_BYTES)));
    let client = socket.connect().await;

    let client = client.with_size_limit(limits::KUBELET_MAX_MESSAGE_BYTES);

    let info = client.get_info().await.unwrap();
    assert_eq!(info.name.len(), limits::MAX_MESSAGE_BYTES);
}

#[tokio::test]
async fn a_later_device_list_over_the_limit_is_too_large() {
    let socket = TempSocket::new();
    let plugin = socket.serve(Script::device("a/b").devices(1));
    let client = socket.connect().await.with_size_limit(100);
    let (first, mut lists) = client.list_and_watch().await.unwrap();
    assert_eq!(first.devices.len(), 1);

    plugin.edit(|script| script.devices[0].id = "a".repeat(100));

    let error = timeout(LONG_DEADLINE, lists.next())
        .await
        .unwrap()
        .unwrap_err();
    assert_eq!(error.detail(), Detail::TooLarge);
}

#[tokio::test]
async fn a_call_fails_as_broken_if_the_plugin_exits_during_it() {
    let socket = TempSocket::new();
    let plugin = socket.serve(Script::csi("a").hanging("GetInfo"));
    let client = socket.connect().await;

    let call = tokio::spawn(async move { client.get_info().await });
    eventually_async("the call arrives", || plugin.call_count("GetInfo") == 1).await;
    drop(plugin);

    let error = call.await.unwrap().unwrap_err();
    assert_eq!(error.detail(), Detail::Broken);
    assert!(error.status().is_none());
    assert!(error.source().is_some());
}

#[tokio::test]
async fn an_idle_client_detects_that_the_plugin_has_exited() {
    let socket = TempSocket::new();
    let plugin = socket.serve(Script::csi("a"));
    let client = socket.connect().await;
    client.check_speaks_grpc().await.unwrap();
    assert!(!client.is_closed());

    drop(plugin);

    timeout(LONG_DEADLINE, client.closed()).await.unwrap();
    assert!(client.is_closed());
}

#[tokio::test]
async fn a_server_that_sends_nothing_times_out() {
    let socket = TempSocket::new();
    let _server = UnixListener::bind(&socket.path).unwrap();
    let client = socket.connect().await.with_deadline(SHORT_DEADLINE);

    let error = client.check_speaks_grpc().await.unwrap_err();

    assert_eq!(error.detail(), Detail::TimedOut);
}

#[tokio::test]
async fn a_server_that_disconnects_without_sending_a_frame_is_broken() {
    let socket = TempSocket::new();
    let server = UnixListener::bind(&socket.path).unwrap();
    let client = socket.connect().await;

    drop(server.accept().unwrap());

    let error = client.check_speaks_grpc().await.unwrap_err();
    assert_eq!(error.detail(), Detail::Broken);
}

#[tokio::test]
async fn our_listener_accepts_a_path_as_the_authority() {
    let socket = TempSocket::new();
    let _plugin = socket.serve(Script::csi("a"));
    let authority = socket.path.to_str().unwrap();

    let client = Client::connect_with_authority(&socket.path, authority)
        .await
        .unwrap();

    let info = client
        .with_deadline(LONG_DEADLINE)
        .get_info()
        .await
        .unwrap();
    assert_eq!(info.name, "a");
}

#[tokio::test]
async fn a_stock_tonic_server_resets_a_call_with_a_path_as_the_authority() {
    let socket = TempSocket::new();
    let _plugin = socket.serve(Script::csi("a").with(|script| script.is_stock_tonic = true));
    let authority = socket.path.to_str().unwrap();

    let client = Client::connect_with_authority(&socket.path, authority)
        .await
        .unwrap();

    let error = client
        .with_deadline(LONG_DEADLINE)
        .get_info()
        .await
        .unwrap_err();
    assert_eq!(error.detail(), Detail::Broken);
}

/// A `NodeGetInfo` request that is declared with the wrong reply type. That type expects a number
/// in field 1, where the real reply has a string.
#[derive(Clone, prost::Message)]
struct RequestWithWrongReplyType {}

impl VolumeCall for RequestWithWrongReplyType {
    type Reply = nodeplug_wire::proto::csi::CapacityRange;
    const METHOD: &'static str = "NodeGetInfo";
    const PATH: &'static str = "/csi.v1.Node/NodeGetInfo";
}

#[tokio::test]
async fn an_undecodable_reply_is_reported_as_broken_and_not_as_refused() {
    let socket = TempSocket::new();
    let _plugin = socket.serve(Script::csi("a"));

    let error = socket
        .connect()
        .await
        .call_csi(RequestWithWrongReplyType {})
        .await
        .unwrap_err();

    assert_eq!(error.detail(), Detail::Broken);
    assert!(error.status().is_none());
}

#[tokio::test]
async fn a_calls_deadline_is_sent_to_the_server() {
    let socket = TempSocket::new();
    let plugin = socket.serve(Script::csi("a"));
    let request = nodeplug_wire::proto::csi::NodePublishVolumeRequest {
        target_path: socket.path.with_file_name("target").display().to_string(),
        ..Default::default()
    };

    let client = Client::connect(&socket.path).await.unwrap();
    client.call_csi(request).await.unwrap();

    let timeout = plugin.script().storage.publish_timeout;
    assert_eq!(timeout.as_deref(), Some("120000m"));
}
