//! Tests of `Endpoint`, which keeps a plugin's own service bound at its socket path.

use std::fs;
use std::path::Path;

use nodeplug_sdk::Endpoint;
use nodeplug_sdk::proto::device::device_plugin_server::DevicePluginServer;
use nodeplug_wire::client::Client;
use tempfile::TempDir;

use crate::fixture::{RunningTask, wait_and_connect};
use crate::widgets::{OPTIONS, WidgetPlugin};

/// Starts the service, and returns once the socket is listening.
async fn serve(path: &Path) -> RunningTask {
    let service = DevicePluginServer::new(WidgetPlugin::default());
    let running = RunningTask::start(|shutdown| Endpoint::new(path, service).run(shutdown));
    wait_and_connect(path).await;
    running
}

#[tokio::test]
async fn a_client_that_sends_the_path_as_authority_is_answered() {
    let dir = TempDir::new().unwrap();
    let path = dir.path().join("e.sock");
    let _running = serve(&path).await;

    let authority = path.to_str().unwrap();
    let client = Client::connect_with_authority(&path, authority)
        .await
        .unwrap();

    assert_eq!(client.get_device_plugin_options().await.unwrap(), OPTIONS);
}

#[tokio::test]
async fn a_removed_socket_is_bound_again() {
    let dir = TempDir::new().unwrap();
    let path = dir.path().join("e.sock");
    let _running = serve(&path).await;

    fs::remove_file(&path).unwrap();

    let client = wait_and_connect(&path).await;
    assert_eq!(client.get_device_plugin_options().await.unwrap(), OPTIONS);
}

#[tokio::test]
async fn shutdown_removes_the_socket() {
    let dir = TempDir::new().unwrap();
    let path = dir.path().join("e.sock");
    let running = serve(&path).await;

    running.shut_down().await;

    assert!(!path.exists());
}

#[tokio::test]
async fn a_failed_endpoint_removes_its_registration_socket() {
    let dir = TempDir::new().unwrap();
    let (path, registry) = (dir.path().join("e.sock"), dir.path().to_owned());
    let registration = nodeplug_sdk::Registration::dra("a", &path).socket_name("r.sock");
    let endpoint = Endpoint::new(&path, DevicePluginServer::new(WidgetPlugin::default()));
    let running = RunningTask::start(|stop| endpoint.register(registration, registry).run(stop));
    wait_and_connect(&dir.path().join("r.sock")).await;

    fs::write(dir.path().join("file"), "").unwrap();
    fs::rename(dir.path().join("file"), &path).unwrap();

    running.wait_for_error().await;
    assert!(!dir.path().join("r.sock").exists());
}
