//! Tests of `device::Service`: what the kubelet receives from a small plugin and its device
//! channel.

use nodeplug_sdk::device::{Allocation, Device, Plugin, Preference, Service};
use nodeplug_sdk::tonic::Code;
use nodeplug_sdk::{DeviceRegistration, Failure};
use nodeplug_wire::client::Client;
use tempfile::TempDir;
use tokio::sync::watch;

use crate::fixture::{Running, connect, expect_in_time};

pub(crate) struct Cards;

impl Plugin for Cards {
    const NEEDS_PRE_START: bool = true;

    async fn allocate(&self, ids: Vec<String>) -> Result<Allocation, Failure> {
        let allocation = Allocation::new().env("CARDS", ids.join(","));
        Ok(allocation
            .device_file("/dev/host", "/dev/card", "rw")
            .read_only_mount("/lib/host", "/lib/card"))
    }

    async fn prefer(&self, preference: Preference) -> Result<Vec<String>, Failure> {
        let last_ones = preference.available().iter().rev().take(preference.count());
        Ok(last_ones.cloned().collect())
    }

    async fn pre_start(&self, ids: Vec<String>) -> Result<(), Failure> {
        Err(Failure::not_found(format!("{ids:?} have gone")))
    }
}

pub(crate) async fn serve(devices: watch::Receiver<Vec<Device>>) -> (Client, Running, TempDir) {
    let dir = TempDir::new().unwrap();
    let registration = DeviceRegistration::new("example.com/card", Service::new(Cards, devices));
    let running = Running::start(|shutdown| registration.run(dir.path().to_owned(), shutdown));
    let client = connect(&dir.path().join("example.com_card.sock")).await;
    (client, running, dir)
}

#[tokio::test]
async fn each_device_list_from_the_channel_is_sent() {
    let (sender, devices) = watch::channel(vec![Device::healthy("a").numa_node(1)]);
    let (client, _running, _dir) = serve(devices).await;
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
    let (client, _running, _dir) = serve(watch::channel(Vec::new()).1).await;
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

    let answer = client.allocate(ids()).await.unwrap();
    assert_eq!(answer.envs["CARDS"], "a,b");
    assert_eq!(answer.devices[0].host_path, "/dev/host");
    assert_eq!(answer.mounts[0].container_path, "/lib/card");
    assert!(answer.mounts[0].read_only);

    let error = client.pre_start_container(ids()).await.unwrap_err();
    assert_eq!(error.status().unwrap().code(), Code::NotFound);
}
