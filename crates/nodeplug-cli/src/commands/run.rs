//! `nodeplug run`: hosts plugins until it is told to stop.

use std::process::ExitCode;

use crate::daemon;
use crate::flags::cluster::Membership;
use crate::root::Root;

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
    cluster: Membership,
}

pub(crate) async fn run(args: Args, root: Root) -> anyhow::Result<ExitCode> {
    let shutdown = nodeplug_wire::signals::termination()?;
    // A credential helper may take any time.
    let Some(publisher) = shutdown.run_until_cancelled(args.cluster.publisher()).await else {
        return Ok(ExitCode::SUCCESS);
    };
    let settings = daemon::Settings {
        with_samples: args.with_samples,
        metrics_address: args.metrics_address,
        legacy_plugins_dir: args.legacy_plugins_dir,
        max_depth: args.max_depth,
        max_watches: args.max_watches,
    };
    daemon::run(&root, &settings, publisher?, &shutdown).await?;
    Ok(ExitCode::SUCCESS)
}
