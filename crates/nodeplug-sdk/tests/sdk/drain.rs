//! Tests that calls in flight can finish, within a deadline, after their socket is removed or
//! replaced.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use nodeplug_sdk::device::{Allocation, Plugin, Service};
use nodeplug_sdk::proto::device::device_plugin_server::DevicePluginServer;
use nodeplug_sdk::{DeviceRegistration, Endpoint, Failure, Registration};
use nodeplug_testkit::eventually_async;
use nodeplug_wire::client::{Client, Error};
use nodeplug_wire::is_listening;
use tempfile::TempDir;
use tokio::sync::{Notify, watch};
use tokio::task::JoinHandle;

use crate::fixture::{RunningTask, expect_in_time, wait_and_connect};

const LONG_DRAIN_DEADLINE: Duration = Duration::from_secs(600);

/// A plugin whose `Allocate` blocks until the test releases it.
#[derive(Clone, Default)]
struct BlockingPlugin {
    call_started: Arc<Notify>,
    call_may_finish: Arc<Notify>,
}

impl Plugin for BlockingPlugin {
    async fn allocate(&self, _: Vec<String>) -> Result<Allocation, Failure> {
        self.call_started.notify_one();
        self.call_may_finish.notified().await;
        Ok(Allocation::new())
    }
}

impl BlockingPlugin {
    fn service(&self) -> Service<Self> {
        Service::new(self.clone(), watch::channel(Vec::new()).1)
    }

    fn serve(&self, path: &Path, drain_deadline: Duration) -> RunningTask {
        let endpoint = Endpoint::new(path, DevicePluginServer::new(self.service()));
        RunningTask::start(|shutdown| endpoint.drain_within(drain_deadline).run(shutdown))
    }

    async fn begin_call(&self, client: Client) -> JoinHandle<Result<(), Error>> {
        let call = tokio::spawn(async move { client.allocate(Vec::new()).await.map(drop) });
        expect_in_time("the call begins", self.call_started.notified()).await;
        call
    }
}

fn temp_socket_path() -> (TempDir, PathBuf) {
    let dir = TempDir::new().unwrap();
    let path = dir.path().join("e.sock");
    (dir, path)
}

#[tokio::test]
async fn a_call_is_answered_after_shutdown_has_removed_the_socket() {
    let ((_dir, path), plugin) = (temp_socket_path(), BlockingPlugin::default());
    let running = plugin.serve(&path, LONG_DRAIN_DEADLINE);
    let call = plugin.begin_call(wait_and_connect(&path).await).await;

    let stopping = tokio::spawn(running.shut_down());
    eventually_async("the socket is removed", || !path.exists()).await;
    plugin.call_may_finish.notify_one();

    call.await.unwrap().unwrap();
    stopping.await.unwrap();
}

#[tokio::test]
async fn a_call_is_answered_after_a_replacement_has_taken_the_path() {
    let ((_dir, path), plugin) = (temp_socket_path(), BlockingPlugin::default());
    let _old = plugin.serve(&path, LONG_DRAIN_DEADLINE);
    let idle_client = wait_and_connect(&path).await;
    let call = plugin.begin_call(wait_and_connect(&path).await).await;

    let _new = BlockingPlugin::default().serve(&path, LONG_DRAIN_DEADLINE);
    expect_in_time("an idle connection is closed", idle_client.closed()).await;
    plugin.call_may_finish.notify_one();

    call.await.unwrap().unwrap();
}

#[tokio::test]
async fn a_call_that_exceeds_the_drain_deadline_is_cancelled() {
    let ((_dir, path), plugin) = (temp_socket_path(), BlockingPlugin::default());
    let running = plugin.serve(&path, Duration::from_millis(50));
    let call = plugin.begin_call(wait_and_connect(&path).await).await;

    running.shut_down().await;

    call.await.unwrap().unwrap_err();
}

#[tokio::test]
async fn by_default_a_device_plugin_answers_an_allocate_at_shutdown() {
    let ((dir, path), plugin) = (temp_socket_path(), BlockingPlugin::default());
    let registration =
        DeviceRegistration::new("example.com/a", plugin.service()).socket_name("e.sock");
    let running = RunningTask::start(|shutdown| registration.run(dir.path().to_owned(), shutdown));
    let idle_client = wait_and_connect(&path).await;
    let call = plugin.begin_call(wait_and_connect(&path).await).await;

    let stopping = tokio::spawn(running.shut_down());
    expect_in_time("an idle connection is closed", idle_client.closed()).await;
    plugin.call_may_finish.notify_one();

    call.await.unwrap().unwrap();
    stopping.await.unwrap();
}

#[tokio::test]
async fn at_shutdown_list_and_watch_stays_open_until_the_calls_in_flight_finish() {
    let ((dir, path), plugin) = (temp_socket_path(), BlockingPlugin::default());
    let registration = DeviceRegistration::new("example.com/a", plugin.service())
        .socket_name("e.sock")
        .drain_within(LONG_DRAIN_DEADLINE);
    let running = RunningTask::start(|shutdown| registration.run(dir.path().to_owned(), shutdown));
    let client = wait_and_connect(&path).await;
    let (_, mut lists) = client.list_and_watch().await.unwrap();
    let call = plugin.begin_call(client).await;

    let stopping = tokio::spawn(running.shut_down());
    eventually_async("the socket is removed", || !path.exists()).await;
    let next_list = tokio::time::timeout(Duration::from_millis(100), lists.next()).await;
    assert!(next_list.is_err(), "{next_list:?}");
    plugin.call_may_finish.notify_one();

    call.await.unwrap().unwrap();
    assert_eq!(lists.next().await.unwrap(), None);
    stopping.await.unwrap();
}

#[tokio::test]
async fn the_endpoint_is_bound_before_the_registration_and_both_are_removed() {
    let (dir, path) = temp_socket_path();
    let registration_path = dir.path().join("a-reg.sock");
    let endpoint = Endpoint::new(
        &path,
        DevicePluginServer::new(BlockingPlugin::default().service()),
    )
    .register(Registration::csi("a", &path), dir.path());
    let running = RunningTask::start(|shutdown| endpoint.run(shutdown));

    wait_and_connect(&registration_path).await;
    assert!(is_listening(&path));

    running.shut_down().await;
    assert!(!path.exists() && !registration_path.exists());
}
