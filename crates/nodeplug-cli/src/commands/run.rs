//! `nodeplug run`: hosts plugins until SIGTERM or SIGINT.

use std::path::PathBuf;
use std::process::ExitCode;

use crate::daemon;
use crate::flags;
use crate::flags::cluster::PublishArgs;
use crate::root::Root;

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// Read settings from this YAML file, whose keys are the names of these flags. A flag overrides
    /// the file
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Also serve one sample plugin of each type
    #[arg(long)]
    with_samples: bool,
    /// Register the CSI driver on this socket directly, without a registrar; may be repeated
    #[arg(long, value_name = "SOCKET", value_parser = parse_absolute_socket)]
    csi_endpoint: Vec<PathBuf>,
    /// The socket of a CSI driver's controller service, if it runs in a separate process; may be
    /// repeated
    #[arg(long, value_name = "DRIVER=SOCKET", value_parser = parse_csi_controller)]
    csi_controller: Vec<(String, PathBuf)>,
    /// Serve volumes to Podman and Docker on this socket; may be repeated [default: the sockets
    /// that systemd passes, if any]
    #[arg(long, value_name = "SOCKET", value_parser = parse_absolute_socket)]
    serve_volumes: Vec<PathBuf>,
    /// How long a container's start may wait for a driver or its storage. Keep this below the
    /// engine's own timeout, which is 2 minutes for Docker
    #[arg(long, value_name = "DURATION", default_value = "110s")]
    engine_mount_wait: humantime::Duration,
    /// A file or a directory of StorageClass manifests, with the Secrets that they name. It is read
    /// at each use
    #[arg(long, value_name = "PATH", value_parser = flags::absolute_path)]
    classes: Option<PathBuf>,
    /// The directory in which to write a CDI device for each allocation, such as /var/run/cdi
    /// [default: off]
    #[arg(long, value_name = "DIR", value_parser = flags::absolute_path)]
    cdi_dir: Option<PathBuf>,
    /// Serve /metrics, /healthz and /readyz on this address, such as 127.0.0.1:9810 [default: off]
    #[arg(long, value_name = "HOST:PORT")]
    metrics_address: Option<String>,
    /// Also look for sockets in the root's plugins directory, as kubelets before 1.17 did
    #[arg(long)]
    legacy_plugins_dir: bool,
    /// How many levels of subdirectories to search for sockets
    #[arg(long, value_name = "N", default_value_t = 8)]
    max_depth: usize,
    /// The maximum number of inotify watches for the registry; further directories are polled
    #[arg(long, value_name = "N", default_value_t = 256)]
    max_watches: usize,
    #[command(flatten)]
    cluster: PublishArgs,
}

fn parse_absolute_socket(text: &str) -> Result<PathBuf, String> {
    flags::absolute_path(flags::socket_path(text)?)
}

fn parse_csi_controller(text: &str) -> Result<(String, PathBuf), String> {
    let (driver, socket) = text.split_once('=').ok_or("expected DRIVER=SOCKET")?;
    nodeplug_wire::names::check_driver_name(driver).map_err(|error| error.to_string())?;
    Ok((driver.to_owned(), parse_absolute_socket(socket)?))
}

pub(crate) async fn run(args: Args, root: Root) -> anyhow::Result<ExitCode> {
    // Take the sockets before any other program is started, so that none inherits them.
    let passed_sockets = daemon::take_passed_sockets()?;
    let shutdown = nodeplug_util::signals::termination_token()?;
    // A credential helper can block indefinitely, so let a signal interrupt it.
    let Some(publisher) = shutdown
        .run_until_cancelled(args.cluster.build_publisher())
        .await
    else {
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
        engine_mount_wait: *args.engine_mount_wait,
        classes: args.classes,
        cdi_dir: args.cdi_dir,
    };
    daemon::run(&root, &settings, publisher?, passed_sockets, &shutdown).await?;
    Ok(ExitCode::SUCCESS)
}
