//! A mock device plugin. It lists an allocation's device IDs in the environment variable `WIDGETS`.

use nodeplug_sdk::Failure;
use nodeplug_sdk::device::{Allocation, Device, Plugin, Service};
use tokio::sync::watch;

#[derive(Debug, Clone, clap::Args)]
pub(crate) struct Args {
    /// The resource's name
    #[arg(long, default_value = "example.com/widget")]
    pub(super) name: String,
    /// The number of devices
    #[arg(long, value_name = "N", default_value_t = 4)]
    count: u32,
    /// How many of the devices are unhealthy
    #[arg(long, value_name = "N", default_value_t = 0)]
    unhealthy: u32,
    /// Register through kubelet.sock, as most real plugins do
    #[arg(long)]
    pub(super) kubelet_socket: bool,
}

impl Args {
    pub(super) fn service(&self) -> Service<WidgetPlugin> {
        let list = (0..self.count).map(|index| self.device(index)).collect();
        let (_, devices) = watch::channel(list);
        Service::new(WidgetPlugin, devices)
    }

    /// Returns the device at `index`. The first `self.unhealthy` devices are unhealthy.
    fn device(&self, index: u32) -> Device {
        let id = format!("widget-{index}");
        if index < self.unhealthy {
            Device::unhealthy(id)
        } else {
            Device::healthy(id)
        }
    }
}

pub(crate) struct WidgetPlugin;

impl Plugin for WidgetPlugin {
    async fn allocate(&self, ids: Vec<String>) -> Result<Allocation, Failure> {
        Ok(Allocation::new().env("WIDGETS", ids.join(",")))
    }
}
