//! A complete device plugin that offers `/dev/null` as four devices. Usage: `device_plugin [DIR]`.

use nodeplug_sdk::device::{Allocation, Device, Plugin, Service};
use nodeplug_sdk::{DeviceRegistration, Failure};
use tokio::signal::unix::{SignalKind, signal};

struct Null;

impl Plugin for Null {
    async fn allocate(&self, _ids: Vec<String>) -> Result<Allocation, Failure> {
        Ok(Allocation::new().device_file("/dev/null", "/dev/void", "rw"))
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    tracing_subscriber::fmt::init();
    let dir = std::env::args().nth(1);
    let dir = dir.as_deref().unwrap_or("/var/lib/kubelet/device-plugins");
    let mut terminate = signal(SignalKind::terminate())?;

    let list = (0..4).map(|number| Device::healthy(format!("null-{number}")));
    let (_sender, devices) = tokio::sync::watch::channel(list.collect());

    let registration = DeviceRegistration::new("example.com/null", Service::new(Null, devices));
    let shutdown = async { terminate.recv().await.unwrap_or_default() };
    Ok(registration.run(dir, shutdown).await?)
}
