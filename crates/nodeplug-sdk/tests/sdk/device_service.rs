//! Tests of `device::Service`: what the kubelet receives from a small plugin and its device
//! channel.

use nodeplug_sdk::device::{Allocation, Device, Plugin, Preference, Service};
use nodeplug_sdk::tonic::Code;
use nodeplug_sdk::{DeviceRegistration, Failure};
use nodeplug_wire::client::Client;
use tempfile::TempDir;
use tokio::sync::watch;

use crate::fixture::{RunningTask, expect_in_time, wait_and_connect};

pub(crate) struct CardPlugin;

impl Plugin for CardPlugin {
    const NEEDS_PRE_START: bool = true;

    async fn allocate(&self, ids: Vec<String>) -> Result<Allocation, Failure> {
        let allocation = Allocation::new().env("CARDS", ids.join(","));
        Ok(allocation
            .device_file("/dev/host", "/dev/card", "rw")
            .read_only_mount("/lib/host", "/lib/card"))
    }

    async fn prefer(&self, preference: Preference) -> Result<Vec<String>, Failure> {
        let last_ids = preference.available().iter().rev().take(preference.count());
        Ok(last_ids.cloned().collect())
    }

    async fn pre_start(&self, ids: Vec<String>) -> Result<(), Failure> {
        Err(Failure::not_found(format!("{ids:?} do not exist")))
    }
}

pub(crate) async fn serve_card_plugin(
    devices: watch::Receiver<Vec<Device>>,
) -> (Client, RunningTask, TempDir) {
    let dir = TempDir::new().unwrap();
    let registration =
        DeviceRegistration::new("example.com/card", Service::new(CardPlugin, devices));
    let running = RunningTask::start(|shutdown| registration.run(dir.path().to_owned(), shutdown));
    let client = wait_and_connect(&dir.path().join("example.com_card.sock")).await;
    (client, running, dir)
}

#[tokio::test]
async fn each_device_list_from_the_channel_is_sent() {
    let (sender, devices) = watch::channel(vec![Device::healthy("a").numa_node(1)]);
    let (client, _running, _dir) = serve_card_plugin(devices).await;
    let (first, mut lists) = client.list_and_watch().await.unwrap();
    assert_eq!(first.devices[0].health, "Healthy");
    assert_eq!(first.devices[0].topology.as_ref().unwrap().nodes[0].id, 1);

    sender.send(vec![Device::unhealthy("a")]).unwrap();

    let second = expect_in_time("a device list arrives", lists.next())
        .await
        .unwrap()
        .unwrap();
    assert_eq!(second.devices[0].health, "Unhealthy");
}

#[tokio::test]
async fn each_call_reaches_the_plugin() {
    let (client, _running, _dir) = serve_card_plugin(watch::channel(Vec::new()).1).await;
    let ids = || vec!["a".to_owned(), "b".to_owned()];

    assert!(
        client
            .get_device_plugin_options()
            .await
            .unwrap()
            .pre_start_required
    );

    let preferred = client.get_preferred_allocation(ids(), Vec::new(), 1);
    assert_eq!(preferred.await.unwrap(), ["b"]);

    let response = client.allocate(ids()).await.unwrap();
    assert_eq!(response.envs["CARDS"], "a,b");
    assert_eq!(response.devices[0].host_path, "/dev/host");
    assert_eq!(response.mounts[0].container_path, "/lib/card");
    assert!(response.mounts[0].read_only);

    let error = client.pre_start_container(ids()).await.unwrap_err();
    assert_eq!(error.status().unwrap().code(), Code::NotFound);
}
