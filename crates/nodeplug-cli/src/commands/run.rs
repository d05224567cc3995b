//! `nodeplug run`: hosts plugins until it is told to stop.

use std::path::PathBuf;
use std::process::ExitCode;

use crate::daemon;
use crate::flags;
use crate::flags::cluster::Membership;
use crate::root::Root;

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// Also serve one sample plugin of each type
    #[arg(long)]
    with_samples: bool,
    /// Also take the CSI driver on this socket, which has no registrar; repeat it for more
    #[arg(long, value_name = "SOCKET", value_parser = absolute_socket)]
    csi_endpoint: Vec<PathBuf>,
    /// Where a CSI driver's controller is, if that is another process; repeat it for more
    #[arg(long, value_name = "DRIVER=SOCKET", value_parser = controller)]
    csi_controller: Vec<(String, PathBuf)>,
    /// Serve volumes to Podman and Docker on this socket [default: off]
    #[arg(long, value_name = "SOCKET", value_parser = absolute_socket)]
    serve_volumes: Option<PathBuf>,
    /// Keep a CDI device for each allocation here, such as in /var/run/cdi [default: off]
    #[arg(long, value_name = "DIR", value_parser = flags::absolute_path)]
    cdi_dir: Option<PathBuf>,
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

fn absolute_socket(text: &str) -> Result<PathBuf, String> {
    flags::absolute_path(flags::socket_path(text)?)
}

fn controller(text: &str) -> Result<(String, PathBuf), String> {
    let (driver, socket) = text.split_once('=').ok_or("write it as DRIVER=SOCKET")?;
    nodeplug_wire::names::check_driver_name(driver).map_err(|error| error.to_string())?;
    Ok((driver.to_owned(), absolute_socket(socket)?))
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
        csi_endpoints: args.csi_endpoint,
        csi_controllers: args.csi_controller,
        serve_volumes: args.serve_volumes,
        cdi_dir: args.cdi_dir,
    };
    daemon::run(&root, &settings, publisher?, &shutdown).await?;
    Ok(ExitCode::SUCCESS)
}
