//! The daemon behind `nodeplug run`: the library's `Node`, and the services around it.

mod agent;
mod api;
mod caller;
mod cdi;
mod classes;
mod control_socket;
pub(crate) mod descriptors;
mod engines;
mod http;
#[cfg(target_env = "gnu")]
mod memory;
mod metrics;
mod retry;
mod start;
mod systemd;
mod usage;
mod volume_metrics;
mod volumes;

use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::anyhow;
use futures_util::FutureExt;
use nodeplug_kube::Publisher;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use crate::root::Root;
use crate::{mocks, monitoring};
use control_socket::ControlSocket;
use start::HostParts;
pub(crate) use systemd::take_passed_sockets;

/// The settings from the flags of `nodeplug run`. Each flag's help text describes its field.
#[derive(Clone)]
pub(crate) struct Settings {
    pub(crate) with_samples: bool,
    pub(crate) metrics_address: Option<String>,
    pub(crate) legacy_plugins_dir: bool,
    pub(crate) max_depth: usize,
    pub(crate) max_watches: usize,
    pub(crate) csi_endpoints: Vec<PathBuf>,
    /// Pairs of a driver name and the socket of its controller service.
    pub(crate) csi_controllers: Vec<(String, PathBuf)>,
    pub(crate) serve_volumes: Vec<PathBuf>,
    pub(crate) engine_mount_wait: Duration,
    pub(crate) classes: Option<PathBuf>,
    pub(crate) cdi_dir: Option<PathBuf>,
}

/// Hosts the plugins of `root` until `shutdown`, and publishes them if there is a `publisher`.
/// Container engines are also served on the `passed_sockets`.
///
/// Returns early with an error if the host loses the lock on the root, or if the publisher fails.
pub(crate) async fn run(
    root: &Root,
    settings: &Settings,
    publisher: Option<Publisher>,
    passed_sockets: Vec<UnixListener>,
    shutdown: &CancellationToken,
) -> anyhow::Result<()> {
    descriptors::raise_limit();
    let startup = start::start(root, settings, publisher);
    let Some(started) = shutdown.run_until_cancelled(startup).await else {
        return Ok(());
    };
    let HostParts {
        lock,
        node,
        mut agent,
    } = started?;

    // These services have nothing to clean up, so they run until they are aborted.
    let mut services = JoinSet::new();
    #[cfg(target_env = "gnu")]
    services.spawn(memory::trim_periodically());
    cdi::clean_previous_directories(root, settings.cdi_dir.as_deref()).await;
    if let Some(cdi) = &agent.cdi {
        // Write the files before reporting readiness. After a reboot, a container that starts as
        // soon as the host is ready must find its device.
        cdi.start().await?;
        services.spawn(cdi.clone().keep_updated());
    }
    if let Some(address) = &settings.metrics_address {
        let listener = monitoring::bind(address).await?;
        services.spawn(monitoring::serve(listener, agent.clone()));
        services.spawn(
            agent
                .usage
                .clone()
                .measure_periodically()
                .map(|never| match never {}),
        );
    }
    let engine_sockets = engines::open_sockets(passed_sockets, &settings.serve_volumes).await?;
    agent.engine_sockets = engine_sockets.iter().map(engines::Socket::path).collect();
    services.spawn(agent.classes.clone().log_warnings());
    // Bind the socket before notifying systemd, so that clients can connect once the host is ready.
    let control_socket = ControlSocket::bind(root, lock).await?;
    services.spawn(systemd::notify_when_ready(agent.clone()));

    // These services remove their files at shutdown, so the host waits for them.
    let mut graceful_services = JoinSet::new();
    if settings.with_samples {
        graceful_services = mocks::start_samples(root, shutdown).await?;
    }
    for socket in engine_sockets {
        graceful_services.spawn(engines::serve(socket, agent.clone(), shutdown.clone()));
    }

    tracing::info!(registry = %root.registry_dir().display(), "watching");
    let run_node = async {
        let result = node.run(shutdown.cancelled()).await;
        // The `Node` returns before shutdown if its publisher finds that a kubelet is running.
        // Cancel the token so that the control socket stops too.
        shutdown.cancel();
        Ok(result.map_err(|error| anyhow!("{error}, or pass --force")))
    };
    // Hold the root's lock until the `Node` has saved its files. If the lock is lost, `try_join!`
    // drops the `Node` immediately.
    let result = tokio::try_join!(control_socket.serve(agent, shutdown), run_node);
    shutdown.cancel();

    systemd::notify_stopping();
    services.shutdown().await;
    graceful_services.join_all().await;
    let (_lock, outcome) = result?;
    outcome?;
    tracing::info!("stopped");
    Ok(())
}
