//! Tests of `DeviceRegistration`: when it calls `Register`, and which calls reach the user's
//! plugin.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use futures_util::FutureExt;
use nodeplug_sdk::proto::device::{Device, HEALTHY, KUBELET_SOCKET, RegisterRequest, UNHEALTHY};
use nodeplug_sdk::{DeviceRegistration, ErrorKind, SocketFile, Status, StatusStream, tonic};
use nodeplug_testkit::{Script, skip_time};
use nodeplug_wire::client::DeviceListStream;
use tempfile::TempDir;
use tokio::time::{Instant, timeout};

use crate::fixture::{RunningTask, expect_in_time, expect_status, wait_and_connect};
use crate::kubelet::FakeKubelet;
use crate::widgets::{OPTIONS, WidgetPlugin};

const RESOURCE: &str = "example.com/widget";
const SOCKET_NAME: &str = "example.com_widget.sock";
/// How long the plugin waits for a kubelet to open a stream, before it registers again.
const STREAM_OPEN_DEADLINE: Duration = Duration::from_secs(10);

/// A running instance of the plugin.
struct Plugin {
    running: RunningTask,
    statuses: StatusStream,
    widgets: WidgetPlugin,
    path: PathBuf,
}

impl Plugin {
    fn start(dir: &Path) -> Self {
        let widgets = WidgetPlugin::default();
        let registration = DeviceRegistration::new(RESOURCE, widgets.clone());
        Self {
            statuses: registration.status(),
            running: RunningTask::start(|shutdown| registration.run(dir.to_owned(), shutdown)),
            widgets,
            path: dir.join(SOCKET_NAME),
        }
    }

    /// Accepts the plugin's next `Register` and opens its stream, as a kubelet does.
    ///
    /// Keep the returned stream open. Otherwise the plugin registers again because it has no
    /// stream.
    async fn register_with(&mut self, kubelet: &mut FakeKubelet) -> DeviceListStream {
        kubelet.accept_register().await;
        self.expect_status(Status::Registered).await;

        let client = wait_and_connect(&self.path).await;
        let (_, lists) = client.list_and_watch().await.unwrap();
        lists
    }

    async fn expect_status(&mut self, status: Status) {
        expect_status(&mut self.statuses, status).await;
    }
}

fn device(id: &str, health: &str) -> Device {
    Device {
        id: id.into(),
        health: health.into(),
        topology: None,
    }
}

#[tokio::test]
async fn register_sends_the_resource_socket_and_options() {
    let dir = TempDir::new().unwrap();
    let mut kubelet = FakeKubelet::start(dir.path());
    let mut plugin = Plugin::start(dir.path());

    let request = kubelet.accept_register().await;

    let expected = RegisterRequest {
        version: "v1beta1".into(),
        endpoint: SOCKET_NAME.into(),
        resource_name: RESOURCE.into(),
        options: Some(OPTIONS),
    };
    assert_eq!(request, expected);
    plugin.expect_status(Status::Registered).await;
}

#[tokio::test]
async fn the_plugin_waits_for_a_kubelet_that_starts_late() {
    let dir = TempDir::new().unwrap();
    let mut plugin = Plugin::start(dir.path());
    wait_and_connect(&plugin.path).await;
    assert_eq!(plugin.statuses.next().await, Some(Status::Waiting));

    let mut kubelet = FakeKubelet::start(dir.path());

    plugin.register_with(&mut kubelet).await;
}

#[tokio::test]
async fn a_refusal_is_reported_with_its_reason_escaped() {
    let dir = TempDir::new().unwrap();
    let mut kubelet = FakeKubelet::start(dir.path());
    let mut plugin = Plugin::start(dir.path());

    kubelet
        .fail_register(tonic::Status::unknown("two\nlines"))
        .await;

    plugin
        .expect_status(Status::Refused(r"two\nlines".into()))
        .await;
}

#[tokio::test]
async fn each_refusal_is_retried_after_a_longer_delay() {
    let dir = TempDir::new().unwrap();
    let mut kubelet = FakeKubelet::start(dir.path());
    let mut plugin = Plugin::start(dir.path());

    kubelet.fail_register(tonic::Status::unknown("no")).await;
    let first_refusal = Instant::now();
    kubelet.fail_register(tonic::Status::unknown("no")).await;
    assert!(first_refusal.elapsed() >= Duration::from_secs(1));

    let second_refusal = Instant::now();
    plugin.register_with(&mut kubelet).await;
    assert!(second_refusal.elapsed() >= Duration::from_secs(2));
}

#[tokio::test]
async fn an_aborted_register_call_does_not_count_as_a_refusal() {
    let dir = TempDir::new().unwrap();
    let mut kubelet = FakeKubelet::start(dir.path());
    let mut plugin = Plugin::start(dir.path());
    assert_eq!(plugin.statuses.next().await, Some(Status::Waiting));

    // The second call proves that the plugin has processed the response to the first.
    kubelet
        .fail_register(tonic::Status::aborted("stopping"))
        .await;
    kubelet
        .fail_register(tonic::Status::aborted("stopping"))
        .await;

    assert_eq!(plugin.statuses.next().now_or_never(), None);
}

#[tokio::test]
async fn each_device_list_reaches_the_kubelet() {
    let dir = TempDir::new().unwrap();
    let mut kubelet = FakeKubelet::start(dir.path());
    let mut plugin = Plugin::start(dir.path());
    let mut lists = plugin.register_with(&mut kubelet).await;

    for devices in [
        vec![device("0", HEALTHY), device("1", HEALTHY)],
        vec![device("0", HEALTHY), device("1", UNHEALTHY)],
        vec![],
    ] {
        plugin.widgets.set_devices(&devices);

        let list = expect_in_time("a device list arrives", lists.next())
            .await
            .unwrap();
        assert_eq!(list.unwrap().devices, devices);
    }
}

#[tokio::test]
async fn unary_calls_are_forwarded_to_the_plugin() {
    let dir = TempDir::new().unwrap();
    let plugin = Plugin::start(dir.path());
    let client = wait_and_connect(&plugin.path).await;
    let ids = || vec!["3".to_owned(), "5".to_owned()];

    assert_eq!(client.get_device_plugin_options().await.unwrap(), OPTIONS);

    let preferred = client
        .get_preferred_allocation(ids(), Vec::new(), 2)
        .await
        .unwrap();
    assert_eq!(preferred, ids());

    assert_eq!(client.allocate(ids()).await.unwrap().envs["IDS"], "3,5");

    let error = client.pre_start_container(ids()).await.unwrap_err();
    assert_eq!(error.status().unwrap().message(), "cannot reset 3,5");
}

#[tokio::test]
async fn the_plugin_registers_again_after_a_kubelet_restart() {
    let dir = TempDir::new().unwrap();
    let mut kubelet = FakeKubelet::start(dir.path());
    let mut plugin = Plugin::start(dir.path());
    let lists = plugin.register_with(&mut kubelet).await;

    // On startup, a kubelet removes every socket in the directory.
    drop(lists);
    drop(kubelet);
    fs::remove_file(&plugin.path).unwrap();
    fs::remove_file(dir.path().join(KUBELET_SOCKET)).unwrap();
    plugin.expect_status(Status::Waiting).await;
    let mut kubelet = FakeKubelet::start(dir.path());

    plugin.register_with(&mut kubelet).await;
}

#[tokio::test]
async fn the_plugin_registers_again_when_only_kubelet_sock_is_replaced() {
    let dir = TempDir::new().unwrap();
    let mut old_kubelet = FakeKubelet::start(dir.path());
    let mut plugin = Plugin::start(dir.path());
    let _lists = plugin.register_with(&mut old_kubelet).await;

    let mut new_kubelet = FakeKubelet::start(dir.path());

    plugin.register_with(&mut new_kubelet).await;
}

#[tokio::test]
async fn the_plugin_registers_again_when_the_kubelet_drops_the_stream() {
    let dir = TempDir::new().unwrap();
    let mut kubelet = FakeKubelet::start(dir.path());
    let mut plugin = Plugin::start(dir.path());
    let lists = plugin.register_with(&mut kubelet).await;

    drop(lists);

    plugin.register_with(&mut kubelet).await;
}

#[tokio::test]
async fn the_plugin_registers_again_when_the_kubelet_opens_no_stream() {
    let dir = TempDir::new().unwrap();
    let mut kubelet = FakeKubelet::start(dir.path());
    let mut plugin = Plugin::start(dir.path());

    kubelet.accept_register().await;
    let accepted = Instant::now();
    plugin.expect_status(Status::Registered).await;

    skip_time(STREAM_OPEN_DEADLINE - Duration::from_secs(1)).await;

    plugin.register_with(&mut kubelet).await;
    assert!(accepted.elapsed() >= STREAM_OPEN_DEADLINE);
}

#[tokio::test]
async fn the_plugin_stays_registered_while_the_stream_is_open() {
    let dir = TempDir::new().unwrap();
    let mut kubelet = FakeKubelet::start(dir.path());
    let mut plugin = Plugin::start(dir.path());
    let _lists = plugin.register_with(&mut kubelet).await;

    skip_time(STREAM_OPEN_DEADLINE).await;
    let change = timeout(Duration::from_secs(1), plugin.statuses.next()).await;

    assert!(change.is_err(), "{change:?}");
}

#[tokio::test]
async fn the_plugin_registers_again_when_its_socket_is_removed() {
    let dir = TempDir::new().unwrap();
    let mut kubelet = FakeKubelet::start(dir.path());
    let mut plugin = Plugin::start(dir.path());
    let _lists = plugin.register_with(&mut kubelet).await;

    fs::remove_file(&plugin.path).unwrap();

    plugin.register_with(&mut kubelet).await;
}

#[tokio::test]
async fn the_plugin_registers_again_when_a_lingering_predecessor_stops() {
    let dir = TempDir::new().unwrap();
    let mut kubelet = FakeKubelet::start(dir.path());
    // Like most plugins, this one keeps serving after its path is taken over.
    let predecessor = Script::device(RESOURCE).serve(dir.path().join(SOCKET_NAME));
    let mut plugin = Plugin::start(dir.path());
    let _lists = plugin.register_with(&mut kubelet).await;

    drop(predecessor);

    assert_eq!(kubelet.accept_register().await.resource_name, RESOURCE);
}

fn already_connected_error() -> tonic::Status {
    tonic::Status::unknown("device plugin already connected: /a.sock")
}

#[tokio::test]
async fn the_plugin_waits_for_a_predecessor_whose_stream_the_kubelet_keeps() {
    let dir = TempDir::new().unwrap();
    let mut kubelet = FakeKubelet::start(dir.path());
    let predecessor = Script::device(RESOURCE).serve(dir.path().join(SOCKET_NAME));
    let mut plugin = Plugin::start(dir.path());
    assert_eq!(plugin.statuses.next().await, Some(Status::Waiting));

    for _ in 0..3 {
        kubelet.fail_register(already_connected_error()).await;
    }
    assert_eq!(plugin.statuses.next().now_or_never(), None);

    drop(predecessor);
    plugin.register_with(&mut kubelet).await;
}

#[tokio::test]
async fn an_already_connected_error_leaves_the_plugin_registered_if_its_own_stream_is_open() {
    let dir = TempDir::new().unwrap();
    let mut kubelet = FakeKubelet::start(dir.path());
    let predecessor = Script::device(RESOURCE).serve(dir.path().join(SOCKET_NAME));
    let mut plugin = Plugin::start(dir.path());
    let lists = plugin.register_with(&mut kubelet).await;

    drop(predecessor);
    kubelet.fail_register(already_connected_error()).await;
    let change = timeout(Duration::from_millis(500), plugin.statuses.next()).await;
    assert!(change.is_err(), "{change:?}");

    drop(lists);
    plugin.expect_status(Status::Waiting).await;
    plugin.register_with(&mut kubelet).await;
}

#[tokio::test]
async fn a_replaced_instance_ends_its_stream_and_stands_by() {
    let dir = TempDir::new().unwrap();
    let mut kubelet = FakeKubelet::start(dir.path());
    let mut old = Plugin::start(dir.path());
    let old_lists = old.register_with(&mut kubelet).await;

    let mut new = Plugin::start(dir.path());

    expect_in_time("the old stream ends", old_lists.client().closed()).await;
    old.expect_status(Status::StandingBy).await;
    new.register_with(&mut kubelet).await;
}

#[tokio::test]
async fn shutdown_removes_only_its_own_socket() {
    let dir = TempDir::new().unwrap();
    let mut kubelet = FakeKubelet::start(dir.path());
    let mut plugin = Plugin::start(dir.path());
    let _lists = plugin.register_with(&mut kubelet).await;

    plugin.running.shut_down().await;

    assert!(!plugin.path.exists());
    assert!(dir.path().join(KUBELET_SOCKET).exists());
}

#[tokio::test]
async fn kubelet_sock_is_rejected_as_a_socket_name() {
    let dir = TempDir::new().unwrap();
    let _kubelet = FakeKubelet::start(dir.path());
    let kubelet_socket = SocketFile::at(dir.path().join(KUBELET_SOCKET))
        .await
        .unwrap();
    let registration =
        DeviceRegistration::new(RESOURCE, WidgetPlugin::default()).socket_name(KUBELET_SOCKET);

    let running = RunningTask::start(|shutdown| registration.run(dir.path().to_owned(), shutdown));

    let error = running.wait_for_error().await;
    assert_eq!(error.kind(), ErrorKind::Invalid, "{error:?}");
    assert!(!kubelet_socket.is_displaced().await);
}
