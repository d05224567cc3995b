//! A node agent that hosts CSI drivers and publishes them: `node_agent NODE_NAME REGISTRY_DIR`.
//! It finds the cluster as kubectl does.

use nodeplug::{Host, csi};
use nodeplug_kube::Publisher;

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut args = std::env::args().skip(1);
    let (node, dir) = args
        .next()
        .zip(args.next())
        .ok_or("usage: node_agent NODE_NAME REGISTRY_DIR")?;

    let publisher =
        Publisher::new(kube::Client::try_default().await?, &node)?.yield_to_kubelet(true);
    let host = Host::builder(dir)
        .handler(csi::PLUGIN_TYPE, publisher.csi_handler())
        .build()?;
    let registry = host.registry();
    tokio::spawn(host.run(std::future::pending()));

    publisher
        .run(registry, async { drop(tokio::signal::ctrl_c().await) })
        .await?;
    Ok(())
}
