//! A node agent that hosts CSI drivers and publishes them to the cluster.
//!
//! Usage: `node_agent NODE_NAME REGISTRY_DIR`. It finds its kubeconfig the same way as kubectl.

use nodeplug_kube::Publisher;
use nodeplug_kube::nodeplug::{Host, csi};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut args = std::env::args().skip(1);
    let (Some(node), Some(dir)) = (args.next(), args.next()) else {
        return Err("usage: node_agent NODE_NAME REGISTRY_DIR".into());
    };

    // A kubelet on the same node would overwrite what the agent publishes, so the agent stops if it
    // detects one.
    let client = nodeplug_kube::connect().await?;
    let publisher = Publisher::new(client, &node)?.yield_to_kubelet(true);

    // With the publisher's handler, a driver counts as registered only after it has been published.
    let host = Host::builder(dir)
        .handler(csi::PLUGIN_TYPE, publisher.csi_handler())
        .build()?;
    let registry = host.registry();
    tokio::spawn(host.run(std::future::pending()));

    let shutdown = async {
        let _ = tokio::signal::ctrl_c().await;
    };
    publisher.run(registry, shutdown).await?;
    Ok(())
}
