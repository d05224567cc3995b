//! Prints the CSI drivers in `demo/plugins_registry`, and exits. The README shows this program.

use nodeplug::{Host, csi};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let drivers = csi::Drivers::new();
    let host = Host::builder("demo/plugins_registry")
        .handler(csi::PLUGIN_TYPE, drivers.clone())
        .build()?;
    let registry = host.registry();
    tokio::spawn(host.run(std::future::pending()));

    // Wait until the host has tried to register every plugin that existed at startup.
    registry.synced().await;
    for driver in drivers.list() {
        println!("{} calls this node {}", driver.name(), driver.node_id());
    }
    Ok(())
}
