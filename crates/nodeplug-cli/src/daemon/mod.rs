//! What `nodeplug run` runs: the library's host, with a handler for each type of plugin, and the
//! services around it.

mod agent;
mod api;
mod cdi;
mod control_socket;
pub(crate) mod descriptors;
mod engines;
mod http;
mod metrics;
mod start;
mod systemd;

use std::future;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::anyhow;
use nodeplug::{Registry, device, flex};
use nodeplug_kube::Publisher;
use nodeplug_wire::text::with_causes;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::root::Root;
use crate::{mocks, monitoring};
use control_socket::ControlSocket;
use start::Started;

/// How long the end waits for the allocation file.
const LAST_SYNC_DEADLINE: Duration = Duration::from_secs(3);

/// What the flags of `run` choose. Their help says what each means.
#[derive(Clone)]
pub(crate) struct Settings {
    pub(crate) with_samples: bool,
    pub(crate) metrics_address: Option<String>,
    pub(crate) legacy_plugins_dir: bool,
    pub(crate) max_depth: usize,
    pub(crate) max_watches: usize,
    pub(crate) csi_endpoints: Vec<PathBuf>,
    /// Each with its driver's name.
    pub(crate) csi_controllers: Vec<(String, PathBuf)>,
    pub(crate) serve_volumes: Option<PathBuf>,
    pub(crate) cdi_dir: Option<PathBuf>,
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
    descriptors::raise_limit();
    let starting = start::start(root, settings, publisher);
    let Some(started) = shutdown.run_until_cancelled(starting).await else {
        return Ok(());
    };
    let Started {
        lock,
        host,
        agent,
        publisher,
    } = started?;

    // These have nothing to clean up, so they run until they are aborted.
    let mut services = JoinSet::new();
    let devices = agent.devices.clone();
    // From this call on, the allocation file is looked after. A failure shows in `status`.
    services.spawn(async move { drop(devices.sync().await) });
    let prober = flex::Prober::beside(&host, &root.volume_plugins);
    services.spawn(prober.run(future::pending()));
    services.spawn(agent.volumes.clone().run(future::pending()));
    if let Some(cdi) = &agent.cdi {
        // After a reboot, a container that starts once the host is ready has to find its device.
        cdi.sync().await?;
        services.spawn(cdi.clone().keep());
    }
    if let Some(address) = &settings.metrics_address {
        let listener = monitoring::bind(address).await?;
        services.spawn(monitoring::serve(listener, agent.clone()));
    }
    let mut engines_listener = None;
    if let Some(socket) = &settings.serve_volumes {
        engines_listener = Some(engines::bind(socket).await?);
    }
    // The socket comes before the notice, so that whoever hears of readiness can connect.
    let control_socket = ControlSocket::bind(root, lock).await?;
    services.spawn(systemd::notify_when_ready(agent.clone()));

    // These remove their files at shutdown, so they are waited for.
    let mut tidy_services = JoinSet::new();
    if settings.with_samples {
        tidy_services = mocks::start_samples(root, shutdown).await?;
    }
    if let Some(listener) = engines_listener {
        tidy_services.spawn(engines::serve(listener, agent.clone(), shutdown.clone()));
    }

    tracing::info!(registry = %root.registry().display(), "watching");
    let ((), served, published) = tokio::join!(
        host.run(shutdown.cancelled()),
        control_socket.serve(agent.clone(), shutdown),
        publish(publisher, agent.registry.clone(), shutdown),
    );

    systemd::notify_stopping();
    services.shutdown().await;
    // `served` still holds the lock, so no other host has the file yet.
    if served.is_ok() {
        save_allocations(&agent.devices).await;
    }
    tidy_services.join_all().await;
    served?;
    published?;
    tracing::info!("stopped");
    Ok(())
}

/// Somebody may have changed the file a moment ago.
async fn save_allocations(devices: &device::Manager) {
    match timeout(LAST_SYNC_DEADLINE, devices.sync()).await {
        Ok(Ok(())) => {}
        Ok(Err(error)) => tracing::warn!("{}", with_causes(&error)),
        Err(_) => tracing::warn!("the allocation file gives no answer, and is left as it is"),
    }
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
