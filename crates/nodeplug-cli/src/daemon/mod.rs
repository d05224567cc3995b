//! What `nodeplug run` runs: the library's host, with a handler for each type of plugin, and the
//! services around it.

mod agent;
mod api;
mod control_socket;
pub(crate) mod descriptors;
mod metrics;
mod systemd;

use std::future;

use anyhow::anyhow;
use nodeplug::{Host, Registry, csi, device, dra, flex};
use nodeplug_kube::Publisher;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use crate::mocks;
use crate::root::{Root, RootLock};
use agent::Agent;
use control_socket::ControlSocket;

/// What the flags of `run` choose. Their help says what each means.
pub(crate) struct Settings {
    pub(crate) with_samples: bool,
    pub(crate) metrics_address: Option<String>,
    pub(crate) legacy_plugins_dir: bool,
    pub(crate) max_depth: usize,
    pub(crate) max_watches: usize,
}

/// Hosts the plugins of `root` until `shutdown`, and publishes them if there is a `publisher`.
///
/// It ends early, with an error, if it loses the root or the publisher gives up.
pub(crate) async fn run(
    root: &Root,
    settings: &Settings,
    publisher: Option<Publisher>,
    shutdown: &CancellationToken,
) -> anyhow::Result<()> {
    let lock = RootLock::acquire(root)?;
    descriptors::raise_limit();

    let devices = device::Manager::open(root.allocations());
    let publisher = publisher.map(|publisher| publisher.devices(devices.clone()));
    let (host, agent) = build_host(root, settings, devices, publisher.as_ref())?;

    // These have nothing to clean up, so they run until they are aborted.
    let mut services = JoinSet::new();
    let prober = flex::Prober::beside(&host, &root.volume_plugins);
    services.spawn(prober.run(future::pending()));
    if let Some(address) = &settings.metrics_address {
        let listener = metrics::bind(address).await?;
        services.spawn(metrics::serve(listener, agent.clone()));
    }
    // The socket comes before the notice, so that whoever hears of readiness can connect.
    let control_socket = ControlSocket::bind(root, lock)?;
    services.spawn(systemd::notify_when_ready(agent.clone()));

    // These remove their files at shutdown, so they are waited for.
    let mut samples = JoinSet::new();
    if settings.with_samples {
        samples = mocks::start_samples(root, shutdown)?;
    }

    tracing::info!(registry = %root.registry().display(), "watching");
    let ((), served, published) = tokio::join!(
        host.run(shutdown.cancelled()),
        control_socket.serve(agent.clone(), shutdown),
        publish(publisher, agent.registry.clone(), shutdown),
    );

    systemd::notify_stopping();
    services.shutdown().await;
    samples.join_all().await;
    served?;
    published?;
    tracing::info!("stopped");
    Ok(())
}

/// Gives each type of plugin its handler. The handler of a new type goes here.
fn build_host(
    root: &Root,
    settings: &Settings,
    devices: device::Manager,
    publisher: Option<&Publisher>,
) -> anyhow::Result<(Host, Agent)> {
    let dra = dra::Drivers::new();
    let mut builder = Host::builder(root.registry())
        .device_plugin_dir(&root.device_plugins)
        .max_depth(settings.max_depth)
        .max_watches(settings.max_watches)
        .handler(device::PLUGIN_TYPE, devices.clone())
        .handler(dra::PLUGIN_TYPE, dra.clone());
    // In a cluster, a CSI driver counts as registered only once it is in the CSINode.
    builder = match publisher {
        Some(publisher) => builder.handler(csi::PLUGIN_TYPE, publisher.csi_handler()),
        None => builder.handler(csi::PLUGIN_TYPE, csi::Drivers::new()),
    };
    if settings.legacy_plugins_dir {
        builder = builder.legacy_dir(root.plugins());
    }

    let host = builder.build()?;
    let agent = Agent {
        registry: host.registry(),
        devices,
        dra,
        cluster: publisher.map(Publisher::health),
    };
    Ok((host, agent))
}

/// Publishes until `shutdown`. A publisher that gives way to a live kubelet stops the host too.
async fn publish(
    publisher: Option<Publisher>,
    registry: Registry,
    shutdown: &CancellationToken,
) -> anyhow::Result<()> {
    let Some(publisher) = publisher else {
        return Ok(());
    };
    let result = publisher.run(registry, shutdown.cancelled()).await;
    shutdown.cancel();
    result.map_err(|error| anyhow!("{error}, or pass --force"))
}
