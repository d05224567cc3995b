//! Tests of the warnings about paths and device lists that the kubelet would reject.

use nodeplug_sdk::Registration;
use nodeplug_sdk::device::Device;
use tempfile::TempDir;
use tokio::sync::watch;

use crate::device_service::serve_card_plugin;
use crate::fixture::{CapturedLog, RunningTask};

async fn expect_warning(registration: Registration, text: &str) {
    let (dir, log) = (TempDir::new().unwrap(), CapturedLog::capture());
    let _running = RunningTask::start(|shutdown| registration.run(dir.path().to_owned(), shutdown));
    log.wait_for_text(text).await;
}

#[tokio::test]
async fn warns_about_an_endpoint_that_is_too_long() {
    let registration = Registration::csi("a", format!("/{}", "e".repeat(107)));
    expect_warning(registration, "which has 108 bytes").await;
}

#[tokio::test]
async fn warns_about_an_endpoint_that_is_a_url() {
    expect_warning(Registration::csi("a", "unix:///e.sock"), "with no unix://").await;
}

#[tokio::test]
async fn warns_about_a_socket_name_that_is_too_long_only_under_the_kubelet_root() {
    let registration = Registration::csi("a", "/e.sock").socket_name("s".repeat(74));
    expect_warning(
        registration,
        "cannot dial \"/var/lib/kubelet/plugins_registry/sss",
    )
    .await;
}

#[tokio::test]
async fn warns_about_a_device_list_that_is_too_large() {
    let log = CapturedLog::capture();
    let list = (0..5000).map(|number| Device::healthy(format!("{number:01000}")));
    let (client, _running, _dir) = serve_card_plugin(watch::channel(list.collect()).1).await;

    let _lists = client.list_and_watch().await.unwrap();

    log.wait_for_text("the list of 5000 devices").await;
}
