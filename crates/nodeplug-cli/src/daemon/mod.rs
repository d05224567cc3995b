//! What `nodeplug run` runs: the library's node, and the services around it.

mod agent;
mod api;
mod cdi;
mod control_socket;
pub(crate) mod descriptors;
mod engines;
mod http;
#[cfg(target_env = "gnu")]
mod memory;
mod metrics;
mod start;
mod systemd;

use std::path::PathBuf;

use anyhow::anyhow;
use nodeplug_kube::Publisher;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use crate::root::Root;
use crate::{mocks, monitoring};
use control_socket::ControlSocket;
use start::Started;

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
    let Started { lock, node, agent } = started?;

    // These have nothing to clean up, so they run until they are aborted.
    let mut services = JoinSet::new();
    #[cfg(target_env = "gnu")]
    services.spawn(memory::keep_giving_back());
    cdi::clean_former_directories(root, settings.cdi_dir.as_deref()).await;
    if let Some(cdi) = &agent.cdi {
        // After a reboot, a container that starts once the host is ready has to find its device.
        cdi.start().await?;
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
    let running = async {
        let result = node.run(shutdown.cancelled()).await;
        // A publisher that gives way to a live kubelet stops the control socket too.
        shutdown.cancel();
        Ok(result.map_err(|error| anyhow!("{error}, or pass --force")))
    };
    // The lock is held until the node has saved its files. If it is lost, the node is dropped.
    let result = tokio::try_join!(control_socket.serve(agent, shutdown), running);
    shutdown.cancel();

    systemd::notify_stopping();
    services.shutdown().await;
    tidy_services.join_all().await;
    let (_lock, ran) = result?;
    ran?;
    tracing::info!("stopped");
    Ok(())
}
