use std::process::ExitCode;
use std::time::Duration;

use anyhow::Context;
use futures_util::FutureExt;
use nodeplug::{Host, csi, device, dra, flex};
use nodeplug_kube::Publisher;
use nodeplug_wire::{Listener, http_probe};
use sd_notify::NotifyState;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use crate::daemon::agent::Agent;
use crate::mocks;
use crate::root::{Root, RootLock};

/// Lets whoever is deleting the root finish.
const RECLAIM_DELAY: Duration = Duration::from_millis(500);

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// Also serve one sample plugin of each type
    #[arg(long)]
    with_samples: bool,
    /// Serve /metrics, /healthz and /readyz here, such as 127.0.0.1:9810 [default: off]
    #[arg(long, value_name = "HOST:PORT")]
    metrics_address: Option<String>,
    /// Also find sockets in the root's plugins directory, as kubelets before 1.17 did
    #[arg(long)]
    legacy_plugins_dir: bool,
    /// How many levels of subdirectories to enter
    #[arg(long, value_name = "N", default_value_t = 8)]
    max_depth: usize,
    /// How many inotify watches the registry may take; other directories are scanned
    #[arg(long, value_name = "N", default_value_t = 256)]
    max_watches: usize,
    #[command(flatten)]
    cluster: crate::flags::cluster::Membership,
}

pub(crate) async fn run(args: Args, root: Root) -> anyhow::Result<ExitCode> {
    let shutdown = nodeplug_wire::signals::termination()?;
    let publisher = args.cluster.publisher().await?;
    let claim = RootLock::acquire(&root)?;
    crate::daemon::descriptors::raise_limit();

    let (devices, dra) = (
        device::Manager::open(root.allocations()),
        dra::Drivers::new(),
    );
    let publisher = publisher.map(|publisher| publisher.devices(devices.clone()));
    let mut builder = Host::builder(root.registry())
        .device_plugin_dir(&root.device_plugins)
        .max_depth(args.max_depth)
        .max_watches(args.max_watches)
        .handler(device::PLUGIN_TYPE, devices.clone())
        .handler(dra::PLUGIN_TYPE, dra.clone());
    builder = match &publisher {
        Some(publisher) => builder.handler(csi::PLUGIN_TYPE, publisher.csi_handler()),
        None => builder.handler(csi::PLUGIN_TYPE, csi::Drivers::new()),
    };
    if args.legacy_plugins_dir {
        builder = builder.legacy_dir(root.plugins());
    }
    let host = builder.build()?;
    let agent = Agent {
        registry: host.registry(),
        devices,
        dra,
        cluster: publisher.as_ref().map(Publisher::health),
    };

    let mut services = JoinSet::new();
    services.spawn(flex::Prober::beside(&host, &root.volume_plugins).run(std::future::pending()));
    if let Some(address) = &args.metrics_address {
        let listener = http_probe::bind(address).await;
        let listener = listener.with_context(|| {
            format!("cannot listen on {address}; choose another --metrics-address")
        })?;
        tracing::info!(address = %listener.local_addr()?, "serving metrics");
        services.spawn(crate::daemon::metrics::serve(listener, agent.clone()));
    }
    let control = hold_root(
        &root,
        claim,
        Listener::bind(root.control_socket())?,
        agent.clone(),
        &shutdown,
    );
    services.spawn(report_readiness(agent.clone()));
    let samples = if args.with_samples {
        mocks::start_samples(&root, &shutdown)?
    } else {
        JoinSet::new()
    };

    tracing::info!(registry = %root.registry().display(), "watching");
    let publishing = async {
        let Some(publisher) = publisher else {
            return Ok(());
        };
        let result = publisher
            .run(agent.registry.clone(), shutdown.cancelled())
            .await;
        shutdown.cancel();
        result.map_err(|error| anyhow::anyhow!("{error}, or pass --force"))
    };
    let ((), held, published) = tokio::join!(host.run(shutdown.cancelled()), control, publishing);
    tell_systemd(NotifyState::Stopping);
    services.shutdown().await;
    samples.join_all().await;
    held.and(published)?;
    tracing::info!("stopped");
    Ok(ExitCode::SUCCESS)
}

/// Serves the control API. If somebody deletes the root, it is claimed again, so that no second host can start there.
async fn hold_root(
    root: &Root,
    mut claim: RootLock,
    mut control: Listener,
    agent: Agent,
    shutdown: &CancellationToken,
) -> anyhow::Result<()> {
    let _stop_the_host = shutdown.clone().drop_guard();
    loop {
        let file = control.file();
        tokio::select! {
            () = crate::control::serve(control, agent.clone()) => {}
            () = file.displaced().then(|()| tokio::time::sleep(RECLAIM_DELAY)) => {}
            () = shutdown.cancelled() => return file.remove().context("cannot remove the control socket"),
        }
        tracing::warn!("the control socket was removed; claiming the root again");
        claim = claim.renew(root)?;
        control = Listener::bind(root.control_socket())?;
    }
}

async fn report_readiness(agent: Agent) {
    agent.ready().await;
    tell_systemd(NotifyState::Ready);
}

fn tell_systemd(state: NotifyState<'_>) {
    if let Err(error) = sd_notify::notify(&[state]) {
        tracing::warn!("cannot reach systemd at NOTIFY_SOCKET: {error}");
    }
}
